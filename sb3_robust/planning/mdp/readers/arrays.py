"""Reads a table from arrays, in the layouts that people have."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_robust.common import validation
from sb3_robust.kernels.tables.building import Bounds, build_table
from sb3_robust.kernels.tables.checks import checked_start
from sb3_robust.kernels.tables.layout import Entries, Labels, TransitionTable

Matrix: TypeAlias = np.ndarray | sparse.csr_array
MatrixLike: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix | Sequence[sparse.sparray | sparse.spmatrix]
"""A dense array, a sparse matrix, or a list of one sparse matrix for each action."""


def _is_sparse_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(sparse.issparse, value))
    return isinstance(value, list | tuple) and any(map(sparse.issparse, value))


def _state_first(matrix: sparse.csr_array) -> sparse.csr_array:
    """From the rows ``a * S + s`` to the rows ``s * A + a``."""
    n_pairs, n_states = matrix.shape
    return matrix[np.arange(n_pairs).reshape(-1, n_states).T.ravel()]


def _from_sparse(name: str, value: sparse.sparray, action_first: bool | None) -> sparse.csr_array:
    if value.ndim != 2 or 0 in value.shape or value.shape[0] % value.shape[1]:
        raise ValueError(f"Sparse {name} must have shape (S * A, S), not {value.shape}.")
    validation.check_size("The table of states and actions", value.shape[0], "Use fewer states or actions.")
    matrix = sparse.csr_array(value, dtype=np.float64)
    if action_first:
        return _state_first(matrix)
    return matrix


def _from_sparse_list(name: str, value: Sequence[sparse.sparray]) -> sparse.csr_array:
    n_pairs = sum(each.shape[0] for each in value if sparse.issparse(each))
    validation.check_size("The table of states and actions", n_pairs, "Use fewer states or actions.")
    by_action = [sparse.csr_array(each, dtype=np.float64) for each in value]
    n_states = by_action[0].shape[0]
    if any(matrix.shape != (n_states, n_states) for matrix in by_action):
        raise ValueError(f"As a list, {name} must hold one (S, S) matrix for each action, all of one shape.")
    return _state_first(sparse.csr_array(sparse.vstack(by_action)))


def _from_dense(name: str, value: MatrixLike, action_first: bool | None) -> np.ndarray:
    if action_first:
        layout = "(A, S, S)"
        other_layout = "(S, A, S)"
        state_axis = 1
    else:
        layout = "(S, A, S)"
        other_layout = "(A, S, S)"
        state_axis = 0
    dense = validation.float_array(name, value)
    if dense.ndim != 3 or dense.size == 0 or dense.shape[2] not in dense.shape[:2]:
        raise ValueError(f"{name} must have shape {layout}, not {dense.shape}.")
    n_states = dense.shape[2]
    if dense.shape[state_axis] != n_states:
        raise ValueError(
            f"{name} has shape {dense.shape}, which fits only {other_layout}. Pass action_first={not action_first}."
        )
    swapped = dense.transpose(1, 0, 2)
    if action_first is None and dense.shape == swapped.shape and not np.array_equal(dense, swapped, equal_nan=True):
        raise ValueError(
            f"{name} has shape {dense.shape}, with as many actions as states, so its layout cannot be told. Pass "
            "action_first=False if it is (S, A, S), or action_first=True if it is (A, S, S)."
        )
    if action_first:
        return swapped.reshape(-1, n_states)
    return dense.reshape(-1, n_states)


def _by_pair(name: str, value: MatrixLike, action_first: bool | None) -> Matrix:
    """``[S * A, S]`` with the rows ``s * A + a``, sparse or dense as it was given."""
    if sparse.issparse(value):
        return _from_sparse(name, value, action_first)
    if _is_sparse_list(value):
        return _from_sparse_list(name, cast(Sequence[sparse.sparray], value))
    return _from_dense(name, value, action_first)


def _at(matrix: Matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(rows) == 0:
        return np.zeros(0)
    return np.asarray(matrix[rows, columns], dtype=np.float64).ravel()


def _rewards_by_pair(
    rewards: MatrixLike, transitions: MatrixLike, n_states: int, n_actions: int, action_first: bool | None
) -> Matrix:
    """``[S * A, S]``, or ``[S * A, 1]`` if they do not depend on the next state."""
    if isinstance(rewards, sparse.sparray | sparse.spmatrix) and rewards.shape in ((n_states, n_actions), (n_states,)):
        rewards = rewards.toarray()
    if not (sparse.issparse(rewards) or _is_sparse_list(rewards)):
        rewards = validation.float_array("rewards", rewards)
        if rewards.shape in ((n_states,), (n_states, n_actions)):
            return np.broadcast_to(rewards.reshape(n_states, -1), (n_states, n_actions)).reshape(-1, 1)
        if rewards.ndim != 3:
            raise ValueError(
                f"For {n_states} states and {n_actions} actions, rewards must have shape ({n_states},), "
                f"({n_states}, {n_actions}) or that of the transitions, not {rewards.shape}. Whatever action_first "
                "is, rewards by state and action are (S, A)."
            )
        if _is_sparse_list(transitions) and rewards.shape == (n_actions, n_states, n_states):
            action_first = True
    matrix = _by_pair("rewards", rewards, action_first)
    if matrix.shape != (n_states * n_actions, n_states):
        raise ValueError(f"rewards by next state must have the shape of the transitions, for {n_states} states.")
    return matrix


def _flags(name: str, value: ArrayLike | None, shape: tuple[int, ...], default: bool, wanted: str) -> np.ndarray:
    if value is None:
        return np.full(shape, default)
    flags = np.asarray(value)
    if flags.shape != shape or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name} must hold one boolean for each {wanted}: the shape {shape}, not {flags.shape}.")
    return flags.astype(bool)


def table_from_arrays(
    given: dict[str, MatrixLike],
    rewards: MatrixLike,
    start: ArrayLike | None,
    terminal: ArrayLike | None,
    action_mask: ArrayLike | None,
    action_first: bool | None,
) -> tuple[TransitionTable, Bounds | None]:
    """
    :param given: The transitions, or else the lower and the upper bounds, by the names of their arguments.
    """
    matrices = [_by_pair(name, value, action_first) for name, value in given.items()]
    if matrices[0].shape != matrices[-1].shape:
        raise ValueError("lower and upper must have the same shape.")
    n_states = matrices[0].shape[1]
    n_actions = matrices[0].shape[0] // n_states
    terminal = _flags("terminal", terminal, (n_states,), False, f"of the {n_states} states")
    legal = _flags("action_mask", action_mask, (n_states, n_actions), True, "state and action").ravel()
    legal &= ~np.repeat(terminal, n_actions)
    reward_matrix = _rewards_by_pair(rewards, next(iter(given.values())), n_states, n_actions, action_first)
    if not sparse.issparse(reward_matrix):
        legal &= ~(reward_matrix == -np.inf).all(axis=1)

    support = sparse.csr_array(matrices[0], copy=True)
    if len(matrices) == 2:
        support = abs(support) + abs(sparse.csr_array(matrices[1]))
    support.sum_duplicates()
    support.eliminate_zeros()
    empty = legal & (np.diff(support.indptr) == 0)
    if empty.any():
        raise ValueError(
            f"The transition probabilities of {Labels().pair(int(empty.argmax()), n_actions)} sum to 0, not to 1. "
            "If the action is illegal there, say so with action_mask. If the state ends the episode, mark it terminal."
        )
    outcomes = support.tocoo()
    is_read = legal[outcomes.row]
    pairs = outcomes.row[is_read].astype(np.int64)
    next_states = outcomes.col[is_read]
    if reward_matrix.shape[1] == n_states:
        outcome_rewards = _at(reward_matrix, pairs, next_states)
    else:
        outcome_rewards = _at(reward_matrix, pairs, np.zeros_like(next_states))
    if len(matrices) == 2:
        lower, upper = matrices
        bounds = Bounds(_at(lower, pairs, next_states), _at(upper, pairs, next_states))
        probabilities = None
    else:
        bounds = None
        probabilities = outcomes.data[is_read]
    entries = Entries(pairs, probabilities, next_states, outcome_rewards, terminal[next_states])
    if start is None:
        start = ~terminal / max(np.count_nonzero(~terminal), 1)
    return build_table(entries, bounds, terminal, n_actions, checked_start(start, n_states), Labels())
