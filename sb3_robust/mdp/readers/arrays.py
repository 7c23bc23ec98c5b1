"""Reads a table from arrays, in the layouts that people have."""

from typing import Any

import numpy as np
from scipy import sparse

from sb3_robust.common import validation
from sb3_robust.tables.building import Bounds, build_table
from sb3_robust.tables.checks import checked_start
from sb3_robust.tables.layout import Entries, Labels, TransitionTable


def _is_sparse_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)
    return is_list and any(map(sparse.issparse, value))


def _by_pair(name: str, value: Any, action_first: bool | None) -> Any:
    """``[S * A, S]`` with the rows ``s * A + a``, sparse or dense as it was given."""
    if sparse.issparse(value):
        if value.ndim != 2 or 0 in value.shape or value.shape[0] % value.shape[1]:
            raise ValueError(f"Sparse {name} must have shape (S * A, S), not {value.shape}.")
        validation.check_size("The table of states and actions", value.shape[0], "Use fewer states or actions.")
        matrix = sparse.csr_array(value, dtype=np.float64)
    elif _is_sparse_list(value):
        n_pairs = sum(each.shape[0] for each in value if sparse.issparse(each))
        validation.check_size("The table of states and actions", n_pairs, "Use fewer states or actions.")
        parts = [sparse.csr_array(each, dtype=np.float64) for each in value]
        if {part.shape for part in parts} != {(parts[0].shape[0],) * 2}:
            raise ValueError(f"As a list, {name} must hold one (S, S) matrix for each action, all of one shape.")
        matrix, action_first = sparse.csr_array(sparse.vstack(parts)), True
    else:
        dense = validation.float_array(name, value)
        if dense.ndim != 3 or dense.size == 0 or dense.shape[2] not in dense.shape[:2]:
            layout = "(A, S, S)" if action_first else "(S, A, S)"
            raise ValueError(f"{name} must have shape {layout}, not {dense.shape}.")
        if dense.shape[2] != dense.shape[1 if action_first else 0]:
            raise ValueError(
                f"{name} has shape {dense.shape}, which fits only {'(S, A, S)' if action_first else '(A, S, S)'}. "
                f"Pass action_first={not action_first}."
            )
        is_cube = dense.shape[0] == dense.shape[1]
        if action_first is None and is_cube and not np.array_equal(dense, dense.transpose(1, 0, 2), equal_nan=True):
            raise ValueError(
                f"{name} has shape {dense.shape}, with as many actions as states, so its layout cannot be told. Pass "
                "action_first=False if it is (S, A, S), or action_first=True if it is (A, S, S)."
            )
        return (dense.transpose(1, 0, 2) if action_first else dense).reshape(-1, dense.shape[2])
    if action_first:
        matrix = matrix[np.arange(matrix.shape[0]).reshape(-1, matrix.shape[1]).T.ravel()]
    return matrix


def _at(matrix: Any, pairs: np.ndarray, next_states: np.ndarray) -> np.ndarray:
    return np.asarray(matrix[pairs, next_states], dtype=np.float64).ravel() if len(pairs) else np.zeros(0)


def _rewards_by_pair(rewards: Any, transitions: Any, n_states: int, n_actions: int, action_first: bool | None) -> Any:
    """``[S * A, S]``, or ``[S * A, 1]`` if they do not depend on the next state."""
    if sparse.issparse(rewards) and rewards.shape in ((n_states, n_actions), (n_states,)):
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


def _flags(name: str, value: Any, shape: tuple[int, ...], default: bool, wanted: str) -> np.ndarray:
    flags = np.full(shape, default) if value is None else np.asarray(value)
    if flags.shape != shape or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name} must hold one boolean for each {wanted}: the shape {shape}, not {flags.shape}.")
    return flags.astype(bool)


def table_from_arrays(
    given: dict[str, Any], rewards: Any, start: Any, terminal: Any, action_mask: Any, action_first: bool | None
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
    rewards = _rewards_by_pair(rewards, next(iter(given.values())), n_states, n_actions, action_first)
    if not sparse.issparse(rewards):
        legal &= ~(rewards == -np.inf).all(axis=1)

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
    pairs, reached = outcomes.row[is_read].astype(np.int64), outcomes.col[is_read]
    paid = _at(rewards, pairs, reached if rewards.shape[1] == n_states else np.zeros_like(reached))
    bounds = Bounds(*(_at(each, pairs, reached) for each in matrices)) if len(matrices) == 2 else None
    entries = Entries(pairs, None if bounds else outcomes.data[is_read], reached, paid, terminal[reached])
    start = ~terminal / max(np.count_nonzero(~terminal), 1) if start is None else start
    return build_table(entries, bounds, terminal, n_actions, checked_start(start, n_states), Labels())
