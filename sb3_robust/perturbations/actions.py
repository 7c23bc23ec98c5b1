"""Perturbations of the agent's actions."""

from collections import deque
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import ActionPerturbation, ResetResult, StepResult
from sb3_robust.kernels.tables.layout import TransitionTable
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, table_of, with_table


def check_table_size(n_outcomes: int) -> None:
    validation.check_size("The perturbed table", n_outcomes, "Use the wrapper, and sample episodes.")


def _uniform_action(space: Any, generator: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _uniform_action(part, generator) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_uniform_action(part, generator) for part in space)
    if isinstance(space, spaces.Discrete):
        return space.start + generator.integers(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return (space.start + generator.integers(space.nvec)).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return generator.integers(2, size=space.shape).astype(space.dtype)
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        raise ValueError(f"ActionSlip needs bounded actions to draw a uniform one from, not {space}. Bound them.")
    if np.issubdtype(space.dtype, np.floating):
        return generator.uniform(space.low, space.high).astype(space.dtype)
    return generator.integers(space.low, space.high, endpoint=True).astype(space.dtype)


class ActionSlip(ActionPerturbation):
    """
    With some probability, the action is replaced by a uniform legal one, which may be the same.

    :param env: An environment with bounded actions.
    :param probability: Of a slip, at each step.
    :param use_masking: None reads ``env.action_masks()`` if there is one, and ``info["action_mask"]`` if the model
        does. True reads either, and False neither.
    """

    def __init__(self, env: gym.Env, probability: float, *, use_masking: bool | None = None) -> None:
        super().__init__(env, use_masking, probability=probability)
        self.set_level(probability)
        if self.actions is None:
            _uniform_action(env.action_space, self.generator)

    def set_level(self, level: float) -> None:
        self.probability = validation.fraction("probability", level)

    def step(self, action: Any) -> StepResult:
        if self.generator.random() >= self.probability:
            return self.play(action)
        if self.actions is None:
            return self.play(_uniform_action(self.action_space, self.generator))
        if (legal := self.legal_actions()) is None:
            index = self.generator.integers(self.actions.n, size=1)
        else:
            index = np.flatnonzero(legal)[self.generator.integers(np.count_nonzero(legal), size=1)]
        return self.play(self.actions.from_indices(index)[0])

    @staticmethod
    def on_mdp(mdp: FiniteMDP, probability: float) -> FiniteMDP:
        """
        The same perturbation of a FiniteMDP.

        :param mdp: The problem without slips.
        :param probability: Of a slip, at each step.
        :return: The problem with slips.
        """
        return with_table(mdp, _slipping(table_of(mdp), validation.fraction("probability", probability)))

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return _slipping(table, self.probability)


def _slipping(table: TransitionTable, probability: float) -> TransitionTable:
    """Each legal action gets the outcomes of all of its state's. They are written in place, as they may be many."""
    entries = table.entries().where(table.probabilities > 0)
    if probability == 0:
        return entries.to_table(table.n_actions, table.start_distribution)
    legal = table.legal()
    (states, taken) = np.divmod(entries.pairs, table.n_actions)
    by_state = np.bincount(states, minlength=table.n_states)
    offsets = np.append(0, np.cumsum(legal * by_state[:, np.newaxis]))
    check_table_size(int(offsets[-1]))
    columns = [np.empty(offsets[-1], dtype=column.dtype) for column in entries[1:]]
    places = np.arange(len(states)) - (np.cumsum(by_state) - by_state)[states]
    slips = probability / legal.sum(axis=1)[states]
    for action in range(table.n_actions):
        shares = (1 - probability) * (taken == action) + slips
        kept = legal[states, action]
        destinations = (offsets[states * table.n_actions + action] + places)[kept]
        for column, source in zip(columns, (shares * entries.probabilities, *entries[2:]), strict=True):
            column[destinations] = source[kept]
    probabilities, next_states, rewards, terminated = columns
    return TransitionTable(
        table.n_actions, offsets, probabilities, next_states, rewards, terminated, table.start_distribution
    )


class _EarlierAction(ActionPerturbation):
    """Plays an action from before. One that is now illegal gives way to the agent's own."""

    earlier: deque[Any]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        self.earlier.clear()
        return super().reset(seed=seed, options=options)

    def _if_legal(self, earlier: Any, own: Any) -> Any:
        legal = self.legal_actions()
        if legal is None or self.actions is None or legal[self.actions.to_indices(earlier)[0]]:
            return earlier
        return own


class StuckAction(_EarlierAction):
    """
    A stuck actuator: with some probability, the last action played is played again.

    :param env: Any environment.
    :param probability: Of sticking, at each step.
    :param use_masking: As for :class:`ActionSlip`. An action that is now illegal gives way to the agent's own.
    """

    def __init__(self, env: gym.Env, probability: float, *, use_masking: bool | None = None) -> None:
        super().__init__(env, use_masking, probability=probability)
        self.set_level(probability)
        self.earlier = deque(maxlen=1)

    def set_level(self, level: float) -> None:
        self.probability = validation.fraction("probability", level)

    def step(self, action: Any) -> StepResult:
        if self.generator.random() < self.probability and self.earlier:
            action = self._if_legal(self.earlier[0], action)
        self.earlier.append(deepcopy(action))
        return self.play(action)


class DelayedAction(_EarlierAction):
    """
    Each action takes effect some steps late. Until the first has arrived, the agent's own are played.

    :param env: Any environment.
    :param delay: The number of steps.
    :param use_masking: As for :class:`ActionSlip`. An action that is now illegal gives way to the agent's own.
    """

    has_whole_levels = True

    def __init__(self, env: gym.Env, delay: int, *, use_masking: bool | None = None) -> None:
        super().__init__(env, use_masking, delay=delay)
        self.set_level(delay)

    def set_level(self, level: int) -> None:
        self.delay = validation.whole_number("delay, a number of steps,", level, 0, 1e9)
        self.earlier = deque(maxlen=self.delay + 1)

    def step(self, action: Any) -> StepResult:
        self.earlier.append(deepcopy(action))
        return self.play(self._if_legal(self.earlier[0], action) if len(self.earlier) > self.delay else action)
