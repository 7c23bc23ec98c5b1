"""Reads Gymnasium's ``P[state][action] = [(probability, next_state, reward, terminated), ...]``."""

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_robust.common.validation import check_size, float_array
from sb3_robust.kernels.tables.checks import check_table, checked_start, faulty_states, terminal_rows
from sb3_robust.kernels.tables.layout import Entries, Labels, TransitionTable

_FORM = (
    "The table must be P[state][action] = [(probability, next_state, reward, terminated), ...], with states and "
    "actions numbered from 0. For other labels, use FiniteMDP.from_rows."
)


def _numbered(items: Any) -> Iterable[tuple[int, Any]]:
    if isinstance(items, Mapping):
        return ((index(key), item) for key, item in items.items())
    if items is None:
        return ()
    return enumerate(items)


def _flat_rows(transitions: Any) -> np.ndarray:
    """A row for each outcome: its state and its action, and then its own four numbers."""
    rows = []
    for state, actions in _numbered(transitions):
        for action, outcomes in _numbered(actions):
            if outcomes is None:
                continue
            for outcome in outcomes:
                rows.append((state, action, *outcome))
    return np.array(rows, dtype=np.float64)


def parse_toy_text(transitions: Any, start_distribution: ArrayLike) -> TransitionTable:
    """
    The checked table, with the outcomes in their order and the probabilities as they stand.

    An action is illegal in a state that does not list it, or where its reward is -inf.
    """
    try:
        states, actions, probabilities, next_states, rewards, terminated = _flat_rows(transitions).T
    except (LookupError, TypeError, ValueError):
        raise ValueError(_FORM) from None
    if min(states.min(), actions.min()) < 0:
        raise ValueError(_FORM)
    # Terminal states at the end may be left out.
    n_states = max(float_array("start_distribution", start_distribution).size, len(transitions), int(states.max()) + 1)
    start = checked_start(start_distribution, n_states)
    n_actions = int(actions.max()) + 1
    check_size("The table of states and actions", n_states * n_actions, "Number the actions from 0.")
    is_state = (next_states >= 0) & (next_states < n_states) & (next_states == np.floor(next_states))
    pairs = (states * n_actions + actions).astype(np.int64)
    entries = Entries(pairs, probabilities, np.where(is_state, next_states, -1), rewards, terminated != 0)
    illegal_pairs = pairs[(rewards == -np.inf) & (probabilities > 0)]
    table = entries.where(~np.isin(pairs, illegal_pairs)).to_table(n_actions, start)
    return check_table(_without_unread_faults(table), Labels())


def _without_unread_faults(table: TransitionTable) -> TransitionTable:
    """A state that is entered only as an episode ends is terminal, so its rows may be empty or hold anything."""
    faulty = faulty_states(table)
    if not faulty.any():
        return table
    entries = table.entries()
    goes_on = ~faulty[entries.pairs // table.n_actions] & ~table.terminated & (table.probabilities > 0)
    faulty[table.next_states[goes_on]] = False
    faulty[table.start_distribution > 0] = False
    kept = entries.where(~faulty[entries.pairs // table.n_actions])
    return table.with_entries(Entries.joined(kept, terminal_rows(faulty, table.n_actions)))
