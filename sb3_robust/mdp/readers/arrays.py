"""Reads a table from arrays, in the layouts that people have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sb3_robust.common import validation
from sb3_robust.tables.checks import check_table, checked_start, normalised, terminal_rows
from sb3_robust.tables.intervals import Bounds, interval_table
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


def _reward_reader(
    rewards: Any, n_states: int, n_actions: int, action_first: bool | None
) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], np.ndarray]:
    """A function from pairs and next states to rewards, and the pairs whose every reward is -inf."""
    if sparse.issparse(rewards) and rewards.shape in ((n_states, n_actions), (n_states,)):
        rewards = rewards.toarray()
    if not (sparse.issparse(rewards) or _is_sparse_list(rewards)):
        rewards = validation.float_array("rewards", rewards)
        if rewards.shape in ((n_states,), (n_states, n_actions)):
            by_pair = np.broadcast_to(rewards.reshape(n_states, -1), (n_states, n_actions)).ravel()
            return lambda pairs, _: by_pair[pairs], by_pair == -np.inf
        if rewards.ndim != 3:
            raise ValueError(
                f"For {n_states} states and {n_actions} actions, rewards must have shape ({n_states},), "
                f"({n_states}, {n_actions}) or that of the transitions, not {rewards.shape}. Whatever action_first "
                "is, rewards by state and action are (S, A)."
            )
    matrix = _by_pair("rewards", rewards, action_first)
    if matrix.shape != (n_states * n_actions, n_states):
        raise ValueError(f"rewards by next state must have the shape of the transitions, for {n_states} states.")
    all_illegal = np.zeros(matrix.shape[0], dtype=bool) if sparse.issparse(matrix) else (matrix == -np.inf).all(axis=1)
    return lambda pairs, next_states: _at(matrix, pairs, next_states), all_illegal


def _flags(name: str, value: Any, shape: tuple[int, ...], default: bool, wanted: str) -> np.ndarray:
    flags = np.full(shape, default) if value is None else np.asarray(value)
    if flags.shape != shape or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name} must hold one boolean for each {wanted}: the shape {shape}, not {flags.shape}.")
    return flags.astype(bool)


class Layout(NamedTuple):
    """The arguments that ``from_arrays`` and ``from_intervals`` share."""

    rewards: Any
    start_distribution: Any
    terminal: Any
    action_mask: Any
    action_first: bool | None


def _for_list(given: Any, layout: Layout) -> Layout:
    """Beside a list of one matrix an action, dense rewards by next state go by action too, if their shape allows."""
    if _is_sparse_list(given) and not (sparse.issparse(layout.rewards) or _is_sparse_list(layout.rewards)):
        shape = validation.float_array("rewards", layout.rewards).shape
        return layout._replace(action_first=layout.action_first or shape == (len(given), *np.shape(given[0])))
    return layout


def _read(support: Any, layout: Layout) -> tuple[Entries, np.ndarray, np.ndarray]:
    """The legal pairs' entries of a matrix by pair, the terminal states, and the start distribution."""
    n_states, n_actions = support.shape[1], support.shape[0] // support.shape[1]
    terminal = _flags("terminal", layout.terminal, (n_states,), False, f"of the {n_states} states")
    legal = _flags("action_mask", layout.action_mask, (n_states, n_actions), True, "state and action").ravel()
    rewards_at, never_pays = _reward_reader(layout.rewards, n_states, n_actions, layout.action_first)
    legal &= ~never_pays & ~np.repeat(terminal, n_actions)

    matrix = sparse.csr_array(support, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    pairs, reached = np.repeat(np.arange(len(legal)), np.diff(matrix.indptr)), matrix.indices.astype(np.int64)
    entries = Entries(pairs, matrix.data, reached, rewards_at(pairs, reached), terminal[reached])
    legal[pairs[entries.rewards == -np.inf]] = False
    empty = legal & (np.diff(matrix.indptr) == 0)
    if empty.any():
        raise ValueError(
            f"The transition probabilities of {Labels().pair(int(empty.argmax()), n_actions)} sum to 0, not to 1. "
            "If the action is illegal there, say so with action_mask. If the state ends the episode, mark it terminal."
        )
    start = layout.start_distribution
    start = ~terminal / max(np.count_nonzero(~terminal), 1) if start is None else start
    return entries if legal.all() else entries.where(legal[pairs]), terminal, checked_start(start, n_states)


def table_from_arrays(transitions: Any, layout: Layout) -> TransitionTable:
    matrix = _by_pair("transitions", transitions, layout.action_first)
    entries, terminal, start = _read(matrix, _for_list(transitions, layout))
    n_actions = matrix.shape[0] // len(start)
    if terminal.any():
        entries = Entries.joined(entries, terminal_rows(terminal, n_actions))
    return normalised(check_table(entries.to_table(n_actions, start), Labels()))


def table_from_intervals(lower: Any, upper: Any, layout: Layout) -> tuple[TransitionTable, Bounds]:
    lows, highs = _by_pair("lower", lower, layout.action_first), _by_pair("upper", upper, layout.action_first)
    if lows.shape != highs.shape:
        raise ValueError("lower and upper must have the same shape.")
    support, n_actions = abs(sparse.csr_array(lows)) + abs(sparse.csr_array(highs)), lows.shape[0] // lows.shape[1]
    entries, terminal, start = _read(support, _for_list(lower, layout))
    bounds = Bounds(*(_at(each, entries.pairs, entries.next_states) for each in (lows, highs)))
    return interval_table(entries._replace(probabilities=None), bounds, terminal, n_actions, start, Labels())
