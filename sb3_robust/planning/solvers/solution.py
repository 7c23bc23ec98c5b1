"""What the solvers return: values, and a policy."""

import os
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.common.masks import parse_masks
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.kernels.scaling import Grid
from sb3_robust.kernels.tables.layout import Label, Labels
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, labels_of, state_columns_of, table_of, with_table
from sb3_robust.planning.mdp.policy_files import PolicyColumns, write_policy
from sb3_robust.planning.solvers.settings import Solved, notes_on
from sb3_robust.planning.solvers.worst_case import Adversary


@dataclass(frozen=True, repr=False)
class Solution(Solved):
    """
    Worst-case values, and a policy that goes wherever an SB3 model does. ``print`` gives the settings too.

    Under ``global`` the adversary moves the state and leaves the mean reward of ``(s, a)`` alone. Where the reward
    depends on the next state, a shift that also takes the reward away can score below these values.

    :ivar q_values: ``[S, A]``, with -inf for an illegal action.
    :ivar values: ``[S]``. At gamma 1, a state that loses for ever has -inf. One whose value has no limit has NaN.
    :ivar actions: ``[S]``: the best action or, from :func:`evaluate`, the policy's most likely one.
    :ivar start_value: The mean value of the start states.
    :ivar error_bound: No value is further than this from the exact one.
    :ivar actions_by_step: With a horizon, ``[horizon, S]``. The fields above are then those of the first step.
    """

    q_values: np.ndarray
    values: np.ndarray
    actions: np.ndarray
    start_value: float
    error_bound: float
    actions_by_step: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    _mdp: FiniteMDP | None = field(default=None, kw_only=True, repr=False)
    _adversary: Adversary | None = field(default=None, kw_only=True, repr=False)

    @property
    def observation_space(self) -> spaces.Discrete:
        """:return: The states' numbers, which :meth:`predict` takes."""
        return spaces.Discrete(len(self.actions))

    @property
    def action_space(self) -> spaces.Discrete:
        """:return: The actions' numbers, which :meth:`predict` gives."""
        return spaces.Discrete(self.q_values.shape[1])

    @property
    def labels(self) -> Labels:
        """:return: The MDP's ``states`` and ``actions``, each None if they are just numbered."""
        if self._mdp is None:
            return Labels()
        return labels_of(self._mdp)

    @property
    def policy(self) -> dict[Label, Label]:
        """:return: ``{state label: action label}``, for the states that are not terminal."""
        labels = self.labels
        return {labels.state(state): labels.action(self.actions[state]) for state in self._acting_states()}

    @cached_property
    def worst_mdp(self) -> FiniteMDP:
        """:return: The MDP that the adversary plays. With no adversary, the policy has these ``values`` there."""
        if self._mdp is None or self._adversary is None:
            raise ValueError(
                "There is no worst_mdp with a horizon, where the adversary's moves depend on the step, or with "
                "smoothing, where no MDP has the soft values. Solve without them."
            )
        return with_table(self._mdp, self._adversary.worst_table())

    @cached_property
    def _spaces(self) -> tuple[Grid, Actions]:
        return Grid(Observations(self.observation_space)), Actions(self.action_space)

    def _acting_states(self) -> list[int]:
        if self._mdp is None:
            return list(range(len(self.actions)))
        return np.flatnonzero(table_of(self._mdp).has_rows() | self._mdp.live).tolist()

    def _headline(self) -> str:
        return f"Value from the start: {self.start_value:.6g}"

    def __repr__(self) -> str:
        lines = [f"{self._headline()}, with an error of at most {self.error_bound:.2g}."]
        if self._mdp is not None and self._settings is not None:
            lines.append(f"Settings: {self._settings}.")
            lines += notes_on(self._mdp, self._settings)
        return "\n".join(lines)

    def predict(
        self,
        observation: ArrayLike,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        The action's number for a state's number, or for a batch, as ``mdp.to_env()`` has them. For labels: ``policy``.

        :param observation: A state's number, or an array of them.
        :param state: With a horizon, this counts the steps. Pass back what the last call returned.
        :param episode_start: Where True, that count starts again.
        :param deterministic: Has no effect: the policy is deterministic.
        :param action_masks: Where these forbid the policy's action, the best of those that they allow is taken.
        :return: The action or actions, and the next ``state``.
        """
        grid, numbering = self._spaces
        points, batched = grid.observations.parse(observation)
        states = grid.locate(points)
        if self.actions_by_step is None:
            actions = self.actions[states]
            state = None
        else:
            steps = np.zeros(len(states), dtype=np.int64)
            if state is not None:
                steps = state[0]
            if episode_start is not None:
                steps = np.where(episode_start, 0, steps)
            if (steps >= len(self.actions_by_step)).any():
                raise past_the_horizon(len(self.actions_by_step))
            actions = self.actions_by_step[steps, states]
            state = (steps + 1,)
        if action_masks is not None:
            legal = parse_masks(action_masks, numbering, len(states))
            # An allowed action that is worth -inf must still beat one that is forbidden.
            q_values = np.maximum(self.q_values[states], np.finfo(np.float64).min)
            best_legal = np.where(legal, q_values, -np.inf).argmax(axis=1)
            is_allowed = legal[np.arange(len(states)), actions]
            actions = np.where(is_allowed, actions, best_legal)
        if batched:
            return actions, state
        return actions[0], state

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write ``state, action, value`` in the MDP's labels or, with a horizon, ``step, state, action``.

        :param path: The file to write.
        """
        state_columns = None
        if self._mdp is not None:
            state_columns = state_columns_of(self._mdp)
        write_policy(path, self._columns(), state_columns)

    def _columns(self) -> PolicyColumns:
        labels = self.labels
        states = self._acting_states()
        named = [labels.state(each) for each in states]
        if self.actions_by_step is None:
            return {
                "state": named,
                "action": [labels.action(each) for each in self.actions[states]],
                "value": list(self.values[states]),
            }
        horizon = len(self.actions_by_step)
        actions = self.actions_by_step[:, states].ravel()
        steps = np.repeat(np.arange(horizon), len(states)).tolist()
        return {"step": steps, "state": named * horizon, "action": [labels.action(each) for each in actions]}


@dataclass(frozen=True, repr=False)
class AverageSolution(Solution):
    """
    ``values`` and ``q_values`` are relative, with the start's mean at 0, and ``error_bound`` is that of the gain.

    :ivar gain: The worst-case reward a step, in the long run.
    """

    gain: float = field(kw_only=True)

    def _headline(self) -> str:
        return f"Reward a step: {self.gain:.6g}"


def policy_columns(solution: Solution) -> PolicyColumns:
    """What :meth:`Solution.to_csv` writes."""
    return solution._columns()


def past_the_horizon(horizon: int) -> ValueError:
    return ValueError(
        f"An episode runs past the policy's horizon of {horizon} steps, where it has no action. Use "
        f"max_episode_steps={horizon}, or solve with a longer horizon."
    )
