"""Gauss-Seidel sweeps of the robust Bellman operator: the learner's target, with the mean in place of a sample."""

from typing import Any, NamedTuple

import numpy as np

from sb3_robust.envs.table import Table
from sb3_robust.kernels.jit import kernel
from sb3_robust.planning.mdp import FiniteMDP
from sb3_robust.sets import interface as sets


class Means(NamedTuple):
    """The mean rewards, and the moves that do not terminate as a CSR matrix with unsigned indices."""

    rewards: np.ndarray
    offsets: np.ndarray
    next_states: np.ndarray
    probabilities: np.ndarray


def means_of(mdp: FiniteMDP) -> Means:
    moves = mdp._continuing
    return Means(mdp._mean_rewards, moves.indptr.astype(np.uint64), moves.indices.astype(np.uint32), moves.data)


def extrapolate(iterates: list[np.ndarray]) -> np.ndarray:
    """Where a sequence is heading: the mix of its members whose steps cancel best (reduced rank extrapolation)."""
    steps = np.diff(iterates, axis=0)
    amounts, *_ = np.linalg.lstsq(np.diff(steps, axis=0).T, steps[-1], rcond=1e-8)
    return iterates[-1] - amounts @ steps[1:]


@kernel
def note_outcomes(rule: Any, table: Table) -> None:
    for pair in range(len(table.offsets) - 1):
        state, action = divmod(pair, table.n_actions)
        for entry in range(table.offsets[pair], table.offsets[pair + 1]):
            weight, reached, ended = table.probabilities[entry], table.next_states[entry], table.terminated[entry]
            if weight > 0:
                sets.note_outcome(rule, state, action, table.rewards[entry], reached, ended, weight)


@kernel
def sweep(
    rule: Any,
    means: Means,
    policy: np.ndarray,
    live: np.ndarray,
    backward: bool,
    q_values: np.ndarray,
    values: np.ndarray,
) -> float:
    """Update every state in place, greedily if ``policy`` is empty. Return the largest change in V."""
    n_states, n_actions = q_values.shape
    change = 0.0
    for position in range(n_states):
        state = n_states - 1 - position if backward else position
        row = np.uint64(state)
        adversary = sets.adversary_value(rule, values, state)
        best, worst, expected = -np.inf, np.inf, 0.0
        for action in range(n_actions):
            pair = np.uint64(state * n_actions + action)
            next_value = 0.0
            for entry in range(means.offsets[pair], means.offsets[pair + np.uint64(1)]):
                next_value += means.probabilities[entry] * values[means.next_states[entry]]
            q_value = q_values[row, action] = sets.target(rule, means.rewards[row, action], next_value, adversary)
            best, worst = max(best, q_value), min(worst, q_value)
            if len(policy):
                expected += policy[row, action] * q_value
        value = sets.state_value(rule, expected if len(policy) else best, worst)
        change = max(change, abs(value - values[row]))
        values[row] = value
        if live[row]:
            sets.note_live_value(rule, state, value)
    return change
