"""Warns of a state that may be misspelt in a table, where it would count as another state without a word."""

import difflib
import re
import warnings
from collections.abc import Sequence

import numpy as np

from sb3_robust.mdp.readers.sheet import Sheet
from sb3_robust.tables.layout import Entries, Label

# Each may be compared with every state's label.
_MOST_SPELLINGS_CHECKED = 10


def _numbers_in(label: Label) -> str:
    """Labels with other numbers in them, as room 1 and room 10, are no slips."""
    return " ".join(re.findall(r"\d+", str(label)))


def _close_labels(states: Sequence[Label], suspects: np.ndarray, is_candidate: np.ndarray) -> dict[int, list[int]]:
    """For each of the first suspects, the candidates whose text is close to its own, the closest first."""
    suspects = suspects[:_MOST_SPELLINGS_CHECKED]
    if not len(suspects):
        return {}
    alike: dict[str, dict[str, int]] = {_numbers_in(states[state]): {} for state in suspects}
    for state, label in enumerate(states):
        if isinstance(label, str | tuple) and is_candidate[state] and (numbers := _numbers_in(label)) in alike:
            alike[numbers][str(label)] = state
    close = {}
    for state in suspects:
        candidates = alike[_numbers_in(states[state])]
        close[state] = [candidates[text] for text in difflib.get_close_matches(str(states[state]), candidates, 3, 0.75)]
    return close


def warn_of_unmeant_ending(sheet: Sheet, states: Sequence[Label], terminal: np.ndarray, unmarked: np.ndarray) -> None:
    """
    A misspelt next state has no rows, and would end the episode.

    :param unmarked: The next states of the rows that are not marked as terminated.
    """
    for ending, close in _close_labels(states, np.unique(unmarked[terminal[unmarked]]), ~terminal).items():
        # With several columns, a combination is easily left out.
        if close or "terminated" in sheet.columns or (sheet.state_columns and isinstance(states[ending], tuple)):
            warnings.warn(
                f"{sheet.name} has no rows for the state {states[ending]!r}, so entering it ends the episode. "
                f"{f'Is it {states[close[0]]!r}?' if close else 'Is it misspelt?'} If it is meant as an end, mark the "
                "rows that lead there in a column named terminated.",
                stacklevel=5,
            )
            return


def warn_of_unreached_state(
    sheet: Sheet, states: Sequence[Label], n_actions: int, entries: Entries, start: np.ndarray
) -> None:
    """A state that is misspelt in all rows of an action takes that action away from the state that was meant."""
    origins, actions = np.divmod(entries.pairs, n_actions)
    has_rows = np.bincount(origins, minlength=len(states)) > 0
    is_reached = np.bincount(entries.next_states[entries.next_states != origins], minlength=len(states)) > 0
    if not start[has_rows].all():  # The default start, which is every state, vouches for none.
        is_reached |= start > 0
    for state, close in _close_labels(states, np.flatnonzero(has_rows & ~is_reached), has_rows & is_reached).items():
        for meant in close:
            if not np.isin(actions[origins == state], actions[origins == meant]).any():
                warnings.warn(
                    f"No row of {sheet.name} leads to the state {states[state]!r} from another, and {states[meant]!r} "
                    "lacks its actions. Are they one state? If it is the first state, name it as the start.",
                    stacklevel=4,
                )
                return
