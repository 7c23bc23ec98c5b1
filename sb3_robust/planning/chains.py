"""The Markov chain that a fixed policy makes of an MDP."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import spsolve

if TYPE_CHECKING:
    from sb3_robust.planning.mdp import FiniteMDP

# Discounted visits tend to the long-run shares, also in a periodic chain or one with several classes.
_NEARLY_ONE = 1 - 1e-11


class Chain(NamedTuple):
    moves: sparse.csr_array
    """``[S, S]``. A row falls short of 1 by the probability of terminating."""
    rewards: np.ndarray
    ending: np.ndarray


def chain_of(mdp: "FiniteMDP", policy: np.ndarray) -> Chain:
    mixing = sparse.csr_array((policy.ravel(), np.arange(policy.size), np.arange(0, policy.size + 1, mdp.n_actions)))
    moves = mixing @ mdp._continuing
    moves.eliminate_zeros()
    return Chain(moves, (policy * mdp._mean_rewards).sum(axis=1), (policy * mdp._ending).sum(axis=1))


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


def expected_visits(chain: Chain, start_distribution: np.ndarray, n_steps: int, gamma: float = 1.0) -> np.ndarray:
    """How often each state is acted from in an episode of at most ``n_steps``, discounted."""
    backward = chain.moves.T.tocsr()
    visits, present = np.zeros(len(start_distribution)), start_distribution
    for _ in range(n_steps):
        visits += present
        present = gamma * (backward @ present)
    return visits


def stationary_distribution(chain: Chain, start_distribution: np.ndarray, time_limit: int | None) -> np.ndarray:
    """The long-run share of steps taken from each state, with a new episode after each that ends."""
    if time_limit is None:
        system = sparse.eye_array(len(start_distribution)) - _NEARLY_ONE * chain.moves.T
        visits = np.maximum(spsolve(system.tocsc(), start_distribution), 0.0)
    else:
        visits = expected_visits(chain, start_distribution, time_limit)
    return visits / visits.sum()
