"""Tells the episodes of a log apart."""

import numpy as np
import pandas as pd

from sb3_robust.kernels.tables.layout import Labels
from sb3_robust.planning.mdp.readers.sheet import Sheet
from sb3_robust.planning.offline.steps import Steps

_OFTEN = 3
# Rows with gaps between them break at most this share as often as shuffled rows would.
_SHARE_OF_CHANCE = 1 / 3


class _Timeline:
    """
    The rows of a log in one order of time.

    A *break* is a row that does not go on from the row before, though nothing marks a new episode there. Either an
    episode starts there, or rows are missing before it, or the rows are out of order.
    """

    def __init__(self, steps: Steps, order: np.ndarray) -> None:
        self._order = order
        self.states = steps.states[order]
        self.next_states = steps.next_states[order]
        self.histories = steps.histories[order]
        follows_end = np.append(False, steps.ends[order[:-1]])
        self.opens_history = np.append(True, self.histories[1:] != self.histories[:-1])
        self.is_marked_start = self.opens_history | follows_end
        goes_on = np.append(False, self.states[1:] == self.next_states[:-1])
        self.is_break = ~self.is_marked_start & ~goes_on

        # If no history has two endings, each is one episode, and nothing should follow its ending.
        self.is_after_the_end = np.zeros(len(order), dtype=bool)
        if self.opens_history[1:].any() and np.bincount(steps.histories, steps.ends).max() <= 1:
            self.is_after_the_end = follows_end & ~self.opens_history
        self.n_breaks = np.count_nonzero(self.is_break | self.is_after_the_end)

    def episodes(self, split_at_breaks: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each row's episode, in the log's own order, and each episode's first state."""
        is_first = self.is_marked_start
        if split_at_breaks:
            is_first = is_first | self.is_break
        episodes = np.empty_like(self._order)
        episodes[self._order] = np.cumsum(is_first) - 1
        return episodes, self.states[is_first]


def _count_visits(groups: np.ndarray, timeline: _Timeline) -> pd.DataFrame:
    """By group of rows and by state: how many rows leave that state, and how many enter it."""
    counts = {
        "leaving": pd.DataFrame({"group": groups, "state": timeline.states}).value_counts(),
        "entering": pd.DataFrame({"group": groups, "state": timeline.next_states}).value_counts(),
    }
    return pd.DataFrame(counts).fillna(0)


def _breaks_by_chance(timeline: _Timeline) -> float:
    """About how many breaks there would be if the rows of each history were shuffled."""
    histories = np.cumsum(timeline.opens_history) - 1
    visits = _count_visits(histories, timeline)
    n_matches = (visits.leaving * visits.entering).groupby("group").sum().to_numpy()
    chance_of_going_on = n_matches / np.bincount(histories) ** 2
    return float(np.sum(1 - chance_of_going_on[histories[~timeline.is_marked_start]]))


def _seem_reordered(
    first_states: np.ndarray, is_broken: np.ndarray, start_is_confirmed: np.ndarray, surplus: pd.Series
) -> bool:
    """
    Whether the episodes with breaks seem to be whole, and to start in another state than their first row's.

    :param surplus: By episode and by state: how many more rows leave that state than enter it.
    """
    n_broken = is_broken.sum()
    lacks_rows = surplus.groupby("group").sum().to_numpy() > 1
    if lacks_rows.sum() >= max(2, n_broken / 10):
        return False
    is_doubtful = is_broken & ~lacks_rows & ~start_is_confirmed
    if is_doubtful.sum() <= n_broken / 2:
        return False
    if is_broken.all() or is_doubtful.sum() > max(1, len(first_states) / 10):
        return True
    # A gap that leaves the first state looks the same. So a few count only if the other state is the more usual start.
    usual_starts = first_states[~is_broken]
    for episode in np.flatnonzero(is_doubtful):
        other_starts = surplus[episode].index[surplus[episode] > 0]
        if first_states[episode] not in usual_starts and np.isin(other_starts, usual_starts).any():
            return True
    return False


def _breaks_are_gaps(timeline: _Timeline, has_episode_column: bool) -> bool:
    """Whether the rows are in order and some are missing, so that the marks still tell where episodes start."""
    first_states = timeline.states[timeline.is_marked_start]
    if not has_episode_column and timeline.n_breaks >= len(first_states):
        return False  # Most episodes may be cut off with no mark.
    if not np.isin(timeline.states[timeline.is_after_the_end], timeline.states[timeline.opens_history]).all():
        return False

    # In whatever order its rows are, a whole episode leaves only its first state more often than it enters it.
    episodes = np.cumsum(timeline.is_marked_start) - 1
    visits = _count_visits(episodes, timeline)
    surplus = (visits.leaving - visits.entering).clip(lower=0)
    first_visits = pd.MultiIndex.from_arrays([np.arange(len(first_states)), first_states])
    start_is_confirmed = surplus.reindex(first_visits).to_numpy() > 0
    is_broken = np.bincount(episodes, timeline.is_break) > 0
    if len(first_states) > 1 and np.ptp(first_states) == 0 and start_is_confirmed[is_broken].all():
        return True
    if _seem_reordered(first_states, is_broken, start_is_confirmed, surplus):
        return False
    return bool(timeline.n_breaks <= _SHARE_OF_CHANCE * _breaks_by_chance(timeline))


def find_episodes(steps: Steps, needs_starts: bool, has_episode_column: bool) -> tuple[np.ndarray, np.ndarray]:
    """
    Each row's episode, and each episode's first state.

    Histories may be mixed, the newest row may come first, and rows may be missing.
    """
    order = np.argsort(steps.histories, kind="stable")
    forward = _Timeline(steps, order)
    if forward.n_breaks == 0:
        return forward.episodes(split_at_breaks=False)
    backward = _Timeline(steps, order[::-1])
    if backward.n_breaks == 0:
        return backward.episodes(split_at_breaks=False)

    episodes, first_states = forward.episodes(split_at_breaks=True)
    if np.ptp(first_states) == 0:  # Every break leads back to the one start.
        return episodes, first_states
    if backward.n_breaks < forward.n_breaks:
        likelier = backward
    else:
        likelier = forward
    if _breaks_are_gaps(likelier, has_episode_column):
        return likelier.episodes(split_at_breaks=False)
    if needs_starts:
        raise ValueError(
            f"Where the log's episodes start cannot be told: {forward.n_breaks:,} of its rows do not go on from the "
            "row before, so they may be out of order or have gaps. Pass start (--start), or sort the rows by time and "
            "tell the episodes apart in a column episode or truncated."
        )
    return episodes, first_states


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
