"""The distinct outcomes seen from each state, with their mean rewards, for the sets that need them."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel

STATE, ACTION, REACHED, ENDED = range(4)
MEAN_REWARD, WEIGHT = range(2)


class Outcomes(NamedTuple):
    """One row an outcome, in the order first seen. Rows of weight 0, at the end, are spare."""

    keys: np.ndarray
    rewards: np.ndarray

    @staticmethod
    def spare(n_rows: int) -> "Outcomes":
        return Outcomes(np.zeros((n_rows, 4), dtype=np.int64), np.zeros((n_rows, 2)))


class OutcomeIndex(NamedTuple):
    """:class:`Outcomes`, with a chain of rows for each state. A chain ends at -1."""

    keys: np.ndarray
    rewards: np.ndarray
    n_used: np.ndarray
    latest: np.ndarray
    earlier: np.ndarray


def index_outcomes(outcomes: Outcomes, n_states: int) -> OutcomeIndex:
    index = OutcomeIndex(*outcomes, np.zeros(1, np.int64), np.full(n_states, -1), np.full(len(outcomes.keys), -1))
    _chain_all(index, int(np.count_nonzero(outcomes.rewards[:, WEIGHT])))
    return index


@inline
def _chain_next(index: OutcomeIndex) -> None:
    row = index.n_used[0]
    state = index.keys[row, STATE]
    index.earlier[row], index.latest[state] = index.latest[state], row
    index.n_used[0] += 1


@kernel
def _chain_all(index: OutcomeIndex, n_rows: int) -> None:
    for _ in range(n_rows):
        _chain_next(index)


@inline
def record(
    index: OutcomeIndex, state: int, action: int, reward: float, reached: int, ended: bool, weight: float
) -> None:
    """Add to an outcome's mean reward. The caller has made sure of a spare row."""
    keys, rewards = index.keys, index.rewards
    row = index.latest[state]
    while row >= 0 and (keys[row, ACTION] != action) | (keys[row, REACHED] != reached) | (keys[row, ENDED] != ended):
        row = index.earlier[row]
    if row < 0:
        row = index.n_used[0]
        keys[row, STATE], keys[row, ACTION], keys[row, REACHED], keys[row, ENDED] = state, action, reached, ended
        _chain_next(index)
    rewards[row, WEIGHT] += weight
    rewards[row, MEAN_REWARD] += (reward - rewards[row, MEAN_REWARD]) * (weight / rewards[row, WEIGHT])
