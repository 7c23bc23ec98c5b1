"""The Q-table. Saved models name this module."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.common.validation import check_size, number
from sb3_robust.compiled.playing import Greedy
from sb3_robust.kernels.scaling import Grid
from sb3_robust.kernels.sets.outcomes import COUNT, Outcomes

# The sets of outcomes: by their mean rewards, and with their rewards kept apart.
_MEMORIES = ("outcome", "ball")


class TabularPolicy(ArrayPolicy):
    """
    One value for each state and action.

    :param observation_space: Discrete, MultiDiscrete, MultiBinary, Box, or a flat Tuple or Dict of those.
    :param action_space: Discrete or MultiDiscrete.
    :param initial_value: What every entry starts at.
    :param bins: For a Box, the number of bins: one for all dimensions, or one for each. The default is 12, or
        a bin for each value of a Box of integers.
    :param low: For a Box, bounds to use instead of the space's. An unbounded dimension is otherwise squashed.
    :param high: The same for the upper bounds.
    :ivar q_table: The ``[S, A]`` values.
    :ivar visits: How often each has been updated.
    """

    growing = (*ArrayPolicy.growing, "outcome_keys", "outcome_rewards", "ball_keys", "ball_rewards")
    grid: Grid

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        initial_value: float = 0.0,
        bins: ArrayLike | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, initial_value=initial_value, bins=bins, low=low, high=high)
        self.grid = Grid(self.observations, bins, low, high)
        self._scale_by(self.grid)
        shape = (self.grid.n_states, self.actions.n)
        check_size("The table of states and actions", shape[0] * shape[1], "Use fewer bins, or RobustTDC with tiles.")
        self._add_values("q_table", np.full(shape, number("initial_value", initial_value)))
        self._add_record("visits", np.zeros(shape, dtype=np.int64))
        self._add_record("any_terminated", np.zeros(1, dtype=bool))
        for memory in _MEMORIES:
            self._set_outcomes(memory, Outcomes.spare(0))

    @property
    def n_mask_rows(self) -> int:
        return self.grid.n_states

    def q_values(self, points: np.ndarray) -> np.ndarray:
        return self.view("q_table")[self.grid.locate(points)]

    def greedy(self) -> Greedy:
        return Greedy.of_table(self.view("q_table"), self.grid)

    def outcomes(self, memory: str = _MEMORIES[0]) -> Outcomes:
        """
        The outcomes that have been seen of each state and action.

        :param memory: "outcome" for those of the set "adjacent", or "ball" for those that keep rewards apart.
        :return: Views of the tensors.
        """
        return Outcomes(self.view(f"{memory}_keys"), self.view(f"{memory}_rewards"))

    def _set_outcomes(self, memory: str, outcomes: Outcomes) -> None:
        self._add_record(f"{memory}_keys", outcomes.keys)
        self._add_record(f"{memory}_rewards", outcomes.rewards)

    def grow_outcomes(self, at_least: int, memory: str = _MEMORIES[0]) -> None:
        """
        Make room for more outcomes.

        :param at_least: How many more.
        :param memory: As for :meth:`outcomes`.
        """
        outcomes = self.outcomes(memory)
        spare = Outcomes.spare(max(at_least, len(outcomes.keys), 64))
        keys = np.vstack([outcomes.keys, spare.keys])
        rewards = np.vstack([outcomes.rewards, spare.rewards])
        self._set_outcomes(memory, Outcomes(keys, rewards))

    def _check_indices(self, state: dict[str, np.ndarray]) -> None:
        super()._check_indices(state)
        if state["visits"].min() < 0:
            raise ValueError("The parameter visits must not be negative.")
        limits = (self.grid.n_states, self.actions.n, self.grid.n_states, 2)
        for memory in _MEMORIES:
            keys = state[f"{memory}_keys"]
            rewards = state[f"{memory}_rewards"]
            is_valid = (
                keys.shape == (len(keys), 4)
                and rewards.shape == (len(keys), 2)
                and ((keys >= 0) & (keys < limits)).all()
                and (rewards[: np.count_nonzero(rewards[:, COUNT]), COUNT] > 0).all()
            )
            if not is_valid:
                raise ValueError(f"The parameters {memory}_keys and {memory}_rewards are not outcomes of this model.")
