"""Perturbations that move the state of a finite environment, and leave the step's reward alone."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation, StepResult
from sb3_robust.kernels.tables.layout import Entries, TransitionTable
from sb3_robust.perturbations.actions import check_table_size
from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.planning.mdp.finite_mdp import can_end, table_of, with_table


def _step_redirected(env: gym.Env, action: Any, state: int, ends: bool, also_endings: bool) -> StepResult:
    """Swap the transition table for one step, so that Monitor and the other wrappers below see where the jump leads."""
    core: Any = env.unwrapped
    table = core.P
    row = [
        [
            (share, reached, reward, True) if ended and not also_endings else (share, state, reward, ends)
            for share, reached, reward, ended in table[core.s][each]
        ]
        for each in range(core.action_space.n)
    ]
    core.P = {core.s: row}
    try:
        return env.step(action)
    finally:
        core.P = table


class RandomJump(Perturbation):
    """
    With some probability, a step that does not end the episode leads to a uniformly drawn reachable state instead.

    :param env: An environment that ``FiniteMDP.from_env`` can read.
    :param probability: Of a jump, at each step.
    """

    is_of_hardware = False

    def __init__(self, env: gym.Env, probability: float) -> None:
        super().__init__(env, probability=probability)
        self.set_level(probability)
        self._destinations = np.flatnonzero(FiniteMDP.from_env(env.unwrapped).live)

    def set_level(self, level: float) -> None:
        self.probability = validation.fraction("probability", level)

    def step(self, action: Any) -> StepResult:
        if self.generator.random() < self.probability:
            return _step_redirected(self.env, action, int(self.generator.choice(self._destinations)), False, False)
        return self.env.step(action)

    @staticmethod
    def on_mdp(mdp: FiniteMDP, probability: float) -> FiniteMDP:
        """
        The same perturbation of a FiniteMDP.

        :param mdp: The problem without jumps.
        :param probability: Of a jump, at each step.
        :return: The problem with jumps. Each of its actions has an outcome for every reachable state.
        """
        probability = validation.fraction("probability", probability)
        return with_table(mdp, _jump_to_any(table_of(mdp), probability, np.flatnonzero(mdp.live)))

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return _jump_to_any(table, self.probability, self._destinations)


def _with_outcomes(table: TransitionTable, *groups: Entries) -> TransitionTable:
    entries = Entries.joined(*groups)
    return entries.where(entries.probabilities > 0).to_table(table.n_actions, table.start_distribution)


def _jump_to_any(table: TransitionTable, probability: float, destinations: np.ndarray) -> TransitionTable:
    if probability == 0:
        return table
    pairs = table.pairs()
    jumping = probability * table.probabilities * ~table.terminated
    # Outcomes of a pair that earn the same become one, which keeps the transition table small.
    (merged_pairs, rewards), group = np.unique([pairs, table.rewards], axis=1, return_inverse=True)
    check_table_size(len(rewards) * len(destinations))
    shares = np.bincount(group.ravel(), jumping) / len(destinations)
    return _with_outcomes(
        table,
        table.entries()._replace(probabilities=table.probabilities - jumping),
        Entries(merged_pairs.astype(np.int64), shares, destinations[:, np.newaxis], rewards, False),
    )


class WorstJump(Perturbation):
    """
    The adversary of the ``global`` set, at R = ``probability``.

    With that probability any step, even one that would end the episode, leads to the live state of lowest value. If
    episodes can end and all values are above 0, it ends the episode instead.

    :param env: An environment that ``FiniteMDP.from_env`` can read.
    :param probability: Of a jump, at each step.
    :param policy: Whose values decide, in a form that ``planning.evaluate`` takes. By default, the best policy's.
    :param gamma: The discount of those values.
    """

    is_of_hardware = False

    def __init__(self, env: gym.Env, probability: float, policy: Any = None, gamma: float = 0.99) -> None:
        super().__init__(env, probability=probability, policy=policy, gamma=gamma)
        self._judged_by = policy, gamma
        self.set_level(probability)

    def set_level(self, level: float) -> None:
        self.probability = validation.fraction("probability", level)
        self._destination = _worst_state(FiniteMDP.from_env(self.unwrapped), self.probability, *self._judged_by)

    def step(self, action: Any) -> StepResult:
        if self.generator.random() < self.probability:
            return _step_redirected(self.env, action, *self._destination, True)
        return self.env.step(action)

    @staticmethod
    def on_mdp(mdp: FiniteMDP, probability: float, policy: Any = None, gamma: float = 0.99) -> FiniteMDP:
        """
        The same perturbation of a FiniteMDP.

        :param mdp: The problem without jumps.
        :param probability: Of a jump, at each step.
        :param policy: Whose values decide which state is the worst. By default, the best policy's.
        :param gamma: The discount of those values.
        :return: The problem with jumps.
        """
        probability = validation.fraction("probability", probability)
        return with_table(mdp, _jump_to_one(table_of(mdp), probability, *_worst_state(mdp, probability, policy, gamma)))

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return _jump_to_one(table, self.probability, *self._destination)


def _worst_state(mdp: FiniteMDP, probability: float, policy: Any, gamma: float) -> tuple[int, bool]:
    """The state, and whether the episode ends there."""
    settings: dict[str, Any] = {"contamination": probability, "uncertainty_set": "global", "horizon": math.inf}
    values = (solve(mdp, gamma, **settings) if policy is None else evaluate(mdp, policy, gamma, **settings)).values
    state = int(np.where(mdp.live, values, np.inf).argmin())
    return state, can_end(mdp) and bool(values[state] > 0)


def _jump_to_one(table: TransitionTable, probability: float, state: int, ends: bool) -> TransitionTable:
    own = table.entries()
    return _with_outcomes(
        table,
        own._replace(probabilities=(1 - probability) * table.probabilities),
        own._replace(probabilities=probability * table.probabilities, next_states=state, terminated=ends),
    )
