"""The table. Saved models name this module."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_robust.common.policy import ArrayPolicy
from sb3_robust.common.scaling import Grid
from sb3_robust.common.validation import check_size, number
from sb3_robust.sets.outcomes import WEIGHT, Outcomes


class TabularPolicy(ArrayPolicy):
    """
    One value for each state and action: ``q_table``, with the counts in ``visits``.

    :param initial_value: What every entry starts at.
    :param bins: For a Box, the number of bins: one for all dimensions, or one for each. The default is 12, or
        a bin for each value of a Box of integers.
    :param low: For a Box, bounds to use instead of the space's. An unbounded dimension is otherwise squashed.
    :param high: The same for the upper bounds.
    """

    growing = ("outcome_keys", "outcome_rewards")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        initial_value: float = 0.0,
        bins: Any = None,
        low: Any = None,
        high: Any = None,
    ) -> None:
        super().__init__(observation_space, action_space, initial_value=initial_value, bins=bins, low=low, high=high)
        self.grid = Grid(self.observations, bins, low, high)
        shape = (self.grid.n_states, self.actions.n)
        check_size("The table of states and actions", shape[0] * shape[1], "Use fewer bins, or RobustTDC with tiles.")
        self._add_values("q_table", np.full(shape, number("initial_value", initial_value)))
        self._add_record("visits", np.zeros(shape, dtype=np.int64))
        self._add_record("any_terminated", np.zeros(1, dtype=bool))
        self._set_outcomes(Outcomes.spare(0))

    def q_values(self, points: np.ndarray) -> np.ndarray:
        return self.view("q_table")[self.grid.locate(points)]

    def outcomes(self) -> Outcomes:
        return Outcomes(self.view("outcome_keys"), self.view("outcome_rewards"))

    def _set_outcomes(self, outcomes: Outcomes) -> None:
        self._add_record("outcome_keys", outcomes.keys)
        self._add_record("outcome_rewards", outcomes.rewards)

    def grow_outcomes(self, at_least: int) -> None:
        outcomes = self.outcomes()
        spare = Outcomes.spare(max(at_least, len(outcomes.keys), 64))
        self._set_outcomes(Outcomes(*map(np.vstack, zip(outcomes, spare, strict=True))))

    def _check_indices(self, state: dict[str, np.ndarray]) -> None:
        if (state["visits"] < 0).any():
            raise ValueError("The parameter visits must not be negative.")
        keys, weights = state["outcome_keys"], state["outcome_rewards"][:, WEIGHT]
        limits = (self.grid.n_states, self.actions.n, self.grid.n_states, 2)
        used_rows_lead = (weights[: np.count_nonzero(weights)] > 0).all()
        if len(keys) != len(weights) or ((keys < 0) | (keys >= limits)).any() or not used_rows_lead:
            raise ValueError("The parameters outcome_keys and outcome_rewards do not describe outcomes of this table.")
