"""The distinct outcomes that a learner has seen, for the sets that need them. Unlike a table, they can grow."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel

STATE, ACTION, REACHED, ENDED = range(4)
MEAN_REWARD, COUNT = range(2)


class Outcomes(NamedTuple):
    """One row an outcome, in the order first seen. Rows with a count of 0, at the end, are spare."""

    keys: np.ndarray
    rewards: np.ndarray

    @staticmethod
    def spare(n_rows: int) -> "Outcomes":
        return Outcomes(np.zeros((n_rows, 4), dtype=np.int64), np.zeros((n_rows, 2)))


class OutcomeIndex(NamedTuple):
    """:class:`Outcomes`, with a chain of rows for each state or for each pair. A chain ends at -1."""

    keys: np.ndarray
    rewards: np.ndarray
    n_used: np.ndarray
    latest: np.ndarray
    """For each chain, its newest row."""
    earlier: np.ndarray
    """For each row, the one before it in its chain."""


def index_outcomes(outcomes: Outcomes, chains: np.ndarray, n_chains: int) -> OutcomeIndex:
    """
    :param chains: For each row, the chain that it belongs to.
    """
    n_used = np.count_nonzero(outcomes.rewards[:, COUNT])
    index = OutcomeIndex(
        keys=outcomes.keys,
        rewards=outcomes.rewards,
        n_used=np.zeros(1, np.int64),
        latest=np.full(n_chains, -1),
        earlier=np.full(len(chains), -1),
    )
    if n_used:
        _link_all(index, chains[:n_used].copy())
    return index


@inline
def _link_next(index: OutcomeIndex, chain: int) -> None:
    row = index.n_used[0]
    index.earlier[row] = index.latest[chain]
    index.latest[chain] = row
    index.n_used[0] += 1


@kernel
def _link_all(index: OutcomeIndex, chains: np.ndarray) -> None:
    for row in range(len(chains)):
        _link_next(index, chains[row])


@inline
def add_row(index: OutcomeIndex, chain: int, state: int, action: int, reached: int, ended: bool) -> int:
    """The caller has made sure of a spare row."""
    row = index.n_used[0]
    keys = index.keys
    keys[row, STATE] = state
    keys[row, ACTION] = action
    keys[row, REACHED] = reached
    keys[row, ENDED] = ended
    _link_next(index, chain)
    return row


@inline
def count_reward(index: OutcomeIndex, row: int, reward: float) -> None:
    rewards = index.rewards
    rewards[row, COUNT] += 1.0
    rewards[row, MEAN_REWARD] += (reward - rewards[row, MEAN_REWARD]) * (1.0 / rewards[row, COUNT])


@inline
def return_of(index: OutcomeIndex, row: int, gamma: float, values: np.ndarray) -> float:
    """r + gamma * V(s') of an outcome."""
    future = 0.0
    if not index.keys[row, ENDED]:
        future = values[index.keys[row, REACHED]]
    return index.rewards[row, MEAN_REWARD] + gamma * future


@inline
def n_spare(index: OutcomeIndex) -> int:
    return len(index.keys) - index.n_used[0]
