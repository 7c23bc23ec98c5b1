"""The Markov chain that a fixed policy makes of a table."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import spsolve

from sb3_robust.kernels.tables.layout import TransitionTable

# Discounted visits tend to the long-run shares, also in a periodic chain or one with several classes.
_NEARLY_ONE = 1 - 1e-11
MAX_HORIZON = 1_000_000


class Chain(NamedTuple):
    moves: sparse.csr_array
    """``[S, S]``. A row falls short of 1 by the probability of terminating."""
    rewards: np.ndarray
    """``[S]``: the mean reward of a step."""
    ending: np.ndarray
    """``[S]``: the probability of terminating."""


def _moves(table: TransitionTable, weights: np.ndarray) -> sparse.csr_array:
    parts = (weights * ~table.terminated, table.next_states, table.offsets[:: table.n_actions])
    moves = sparse.csr_array(parts, shape=(table.n_states, table.n_states), copy=True)
    moves.eliminate_zeros()
    return moves


def chain_of(table: TransitionTable, policy: np.ndarray) -> Chain:
    pairs = table.pairs()
    weights = policy.ravel()[pairs] * table.probabilities
    states = pairs // table.n_actions
    moves = _moves(table, weights)
    moves.sum_duplicates()
    rewards = np.bincount(states, weights * table.rewards, table.n_states)
    ending = np.bincount(states, weights * table.terminated, table.n_states)
    return Chain(moves, rewards, ending)


def reachable(moves: sparse.csr_array, start_distribution: np.ndarray) -> np.ndarray:
    """The states that the stored entries of ``moves`` lead to from the start states."""
    n_states = len(start_distribution)
    # One more node, which leads to every start state, makes it a single search.
    targets = np.concatenate([moves.indices, np.flatnonzero(start_distribution)])
    offsets = np.append(moves.indptr, len(targets))
    graph = sparse.csr_array((np.ones(len(targets)), targets, offsets), shape=(n_states + 1, n_states + 1))
    found = np.zeros(n_states + 1, dtype=bool)
    found[breadth_first_order(graph, n_states, return_predecessors=False)] = True
    return found[:-1]


def live_states(table: TransitionTable) -> np.ndarray:
    if table.start_distribution.all():
        return np.ones(table.n_states, dtype=bool)
    return reachable(_moves(table, table.probabilities), table.start_distribution)


def expected_visits(chain: Chain, start_distribution: np.ndarray, n_steps: int, gamma: float = 1.0) -> np.ndarray:
    """How often each state is acted from in an episode of at most ``n_steps``, discounted."""
    backward = chain.moves.T.tocsr()
    visits = np.zeros(len(start_distribution))
    distribution = start_distribution
    for step in range(n_steps):
        visits += distribution
        distribution = gamma * (backward @ distribution)
        if step % 256 == 255 and distribution.sum() * (n_steps - step) < 1e-18:
            break
        if step == MAX_HORIZON:
            raise ValueError(
                f"Episodes still go on after the limit of {MAX_HORIZON:,} steps. Use a shorter time limit."
            )
    return visits


def stationary_distribution(chain: Chain, start_distribution: np.ndarray, time_limit: int | None) -> np.ndarray:
    """The long-run share of steps taken from each state, with a new episode after each that ends."""
    if time_limit is None:
        system = sparse.eye_array(len(start_distribution)) - _NEARLY_ONE * chain.moves.T
        visits = np.maximum(spsolve(system.tocsc(), start_distribution), 0.0)
    else:
        visits = expected_visits(chain, start_distribution, time_limit)
    return visits / visits.sum()
