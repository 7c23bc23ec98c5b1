"""Tells the episodes of a log apart."""

import numpy as np

from sb3_robust.mdp.readers.sheet import Sheet
from sb3_robust.planning.offline.steps import Steps
from sb3_robust.tables.layout import Labels

_OFTEN = 3


def _in_order(steps: Steps, order: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """With the rows in this order of time: their episodes, the first states, and how many rows seem out of order."""
    states, histories, follows_end = steps.states[order], steps.histories[order], steps.ends[order[:-1]]
    is_new_history = histories[1:] != histories[:-1]
    breaks = ~follows_end & ~is_new_history & (states[1:] != steps.next_states[order[:-1]])
    is_first, numbers = np.append(True, follows_end | is_new_history | breaks), np.empty_like(order)
    numbers[order] = np.cumsum(is_first) - 1
    # If no history has two endings, each is one episode, and nothing should follow its ending.
    if is_new_history.any() and np.bincount(steps.histories, steps.ends).max() <= 1:
        breaks |= follows_end & ~is_new_history
    return numbers, states[is_first], int(np.count_nonzero(breaks))


def find_episodes(steps: Steps, needs_starts: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each row's episode, and each episode's first state. Histories may be mixed, and the newest row may come first."""
    order = np.argsort(steps.histories, kind="stable")
    numbers, first_states, n_breaks = _in_order(steps, order)
    if n_breaks:
        backward_numbers, backward_states, n_backward_breaks = _in_order(steps, order[::-1])
        if not n_backward_breaks:
            return backward_numbers, backward_states
    if n_breaks and needs_starts and np.ptp(first_states):
        raise ValueError(
            f"Where the log's episodes start cannot be told: {n_breaks:,} of its rows do not go on from the row "
            "before, so they may be out of order or have gaps. Pass start (--start), or sort the rows by time and "
            "tell the episodes apart in a column episode or truncated."
        )
    return numbers, first_states


def check_endings_are_marked(sheet: Sheet, steps: Steps, labels: Labels, n_episodes: int) -> None:
    """Refuse a log whose episodes keep stopping, unmarked, in states that it never acts from."""
    n_stops = np.bincount(steps.next_states[~steps.ends], minlength=len(labels.states or ()))
    n_stops[steps.states] = 0
    most_stop_so = not steps.terminated.any() and n_stops.sum() >= max(2, n_episodes / 2)
    if n_stops.max() >= _OFTEN or most_stop_so:
        raise ValueError(
            f"{sheet.name} reaches states that it never acts from, such as {labels.state(n_stops.argmax())!r}, in "
            f"{n_stops.sum():,} rows. If episodes end there, mark those rows in a column terminated. If they are only "
            "cut off, mark them in a column truncated. If each episode's last row was dropped, keep it: an ending "
            "needs no next_state."
        )
