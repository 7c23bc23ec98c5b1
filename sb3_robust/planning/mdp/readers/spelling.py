"""
Refuses a label that is probably misspelt, since it would count as another state or action without a word.

Close names alone prove nothing: "low" and "slow" may both be meant. So a label is suspected only if the rows are odd
about it too, as when it has none of its own, or if it differs from another in nothing but case and spaces.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.tables.layout import Label, Labels
from sb3_robust.planning.mdp.readers.sheet import Sheet

IF_MEANT = "If both are meant, pass check_spelling=False (--no-check-spelling)."
_WORD = re.compile(r"[^\W\d_]+")
_GAP_AFTER_A_WORD = re.compile(r"(?<=[^\W\d_])(?:[ _]+(?=\w)|-(?=[^\W\d_]))")
# "won" is no slip for "worn", nor "fail" for "fair".
_ENDINGS = re.compile(
    r"ends?|ended|done|finish(ed)?|final|terminal|exit|goal|home|hole|stop|quit|over|out|absorbed|win|won|lose|lost|loss"
    r"|draw|success|fail(ed|ure)?|dead|death|died|sold|gone|scrap(ped)?|ruin(ed)?|bust(ed)?"
    r"|crash(ed)?|wreck(ed)?|collision|sunk|fell|fallen|killed|destroyed|caught|escaped|bankrupt|churn(ed)?|cured"
    r"|retired|stopped|exited|terminated|completed?|abort(ed)?|cancell?ed|expired|tied?"
)


def _normalized(label: Label) -> str:
    """Without the case and the spaces, unless those may be all that a code such as Aa or X_O has to go by."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).rstrip(".").split())
    text = "".join(filter(str.isprintable, text))
    folded = text.casefold()
    n_letters = len(set(filter(str.isalpha, folded)))
    if n_letters > 2 or any(map(str.isdigit, text)):
        return _GAP_AFTER_A_WORD.sub("", folded)
    if n_letters == 2:
        return folded
    return text


def _split_camel_case(label: Label) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(label))


def _corrections(word: str, letters: set[str]) -> set[str]:
    """The words that one slip of the finger turns into this one."""
    is_abbreviation = word.isupper() and len(word) <= 3
    word = word.casefold()
    if is_abbreviation or len(word) < 2 or _ENDINGS.fullmatch(word):
        return set()
    found = set()
    for place in range(len(word) + 1):
        head = word[:place]
        tail = word[place:]
        found.add(head + tail[1:2] + tail[:1] + tail[2:])  # Two letters are swapped.
        # Short words that differ at their start, as sold and cold, or in one letter of three, are mostly both meant.
        if head or len(word) >= 7:
            found.add(head + tail[1:])  # One is too many.
            found.update(head + letter + tail for letter in letters)  # One is missing.
            if len(word) >= 4:
                found.update(head + letter + tail[1:] for letter in letters)  # One is wrong.
    if word.endswith("ed"):  # "stored" is no slip for "store".
        found.discard(word[:-1])
    return {meant for meant in found if len(set(meant + word)) >= 3}


def find_slips(suspects: Iterable[Label], trusted: Iterable[Label]) -> Iterator[tuple[Label, Label]]:
    """Each suspect that is one slip away from a trusted label, with that label."""
    suspects = [label for label in suspects if _WORD.search(str(label))]
    if not suspects:
        return
    by_text = {_normalized(label): label for label in trusted}
    words = {word.casefold() for label in by_text.values() for word in _WORD.findall(_split_camel_case(label))}
    letters = set("".join(words))

    @functools.cache
    def known_corrections(word: str) -> list[str]:
        if word.casefold() in words:
            return []
        return sorted(_corrections(word, letters) & words)

    for suspect in suspects:
        text = _split_camel_case(suspect)
        readings = [text]
        for word in _WORD.finditer(text):
            for meant in known_corrections(word[0]):
                readings.append(text[: word.start()] + meant + text[word.end() :])
        for reading in map(_normalized, readings):
            if reading in by_text:
                yield suspect, by_text[reading]


def check_look_alikes(sheet: Sheet, kind: str, labels: Sequence[Label]) -> None:
    """Refuse two labels, or parts of labels, that differ only in case or spaces."""
    if all(isinstance(each, tuple) for each in labels):
        for part in zip(*labels, strict=False):
            check_look_alikes(sheet, kind, list(dict.fromkeys(part)))
        return
    if not any(isinstance(each, str) for each in labels):
        return
    seen: dict[str, Label] = {}
    for label in labels:
        first = seen.setdefault(_normalized(label), label)
        if first != label:
            raise ValueError(
                f"{sheet.name} has both {first!r} and {label!r} in its {kind}. If they are one, spell them alike. "
                f"{IF_MEANT}"
            )


class Outcomes(NamedTuple):
    """For each row of a table: its next state, and a number for the distribution that it is part of."""

    next_states: np.ndarray
    distributions: np.ndarray

    def lists_both(self, state: int, other: int) -> bool:
        """Whether one distribution has both states as outcomes. Whoever wrote that meant two states."""
        with_state = self.distributions[self.next_states == state]
        with_other = self.distributions[self.next_states == other]
        return bool(np.isin(with_state, with_other).any())


def _slips_among_states(
    states: Sequence[Label], is_suspect: np.ndarray, is_trusted: np.ndarray, outcomes: Outcomes | None
) -> Iterator[tuple[Label, Label]]:
    for slip, meant in find_slips(_labels_where(states, is_suspect), _labels_where(states, is_trusted)):
        if outcomes is None or not outcomes.lists_both(states.index(slip), states.index(meant)):
            yield slip, meant


def _labels_where(states: Sequence[Label], flags: np.ndarray) -> Iterator[Label]:
    return (states[state] for state in np.flatnonzero(flags).tolist())


def check_labels(
    sheet: Sheet, labels: Labels, has_rows: np.ndarray, is_entered: np.ndarray, outcomes: Outcomes | None = None
) -> None:
    """
    Refuse states or actions that look alike, and a misspelt next state, which has no rows.

    :param is_entered: ``[S]``: whether a row that is not marked as terminated leads there.
    :param outcomes: Of a table. A log has none, since a slip in one of its rows stands beside the right name in others.
    """
    states = labels.states or ()
    check_look_alikes(sheet, "actions", labels.actions or ())
    check_look_alikes(sheet, "states", list(_labels_where(states, has_rows)))
    for slip, meant in _slips_among_states(states, is_entered & ~has_rows, has_rows, outcomes):
        raise ValueError(
            f"{sheet.name} leads to the state {slip!r}, which has no rows. If that is {meant!r}, spell them alike. If "
            f"episodes end there, mark the rows that lead there in a column terminated. {IF_MEANT}"
        )


def check_marked_endings(sheet: Sheet, states: Sequence[Label], is_unmarked_ending: np.ndarray) -> None:
    """In a table with a column terminated, a row that says that the episode goes on must lead to a state with rows."""
    if "terminated" not in sheet.columns:
        return
    for state in _labels_where(states, is_unmarked_ending):
        if not _ENDINGS.fullmatch(str(state).casefold()):
            raise ValueError(
                f"{sheet.name} has no rows for the state {state!r}, but a row that leads there is not marked "
                "terminated. Correct the name, add the state's rows, or mark the rows that lead there."
            )


def check_unreached_states(
    sheet: Sheet, states: Sequence[Label], legal: np.ndarray, is_reached: np.ndarray, outcomes: Outcomes
) -> None:
    """
    Refuse a state that is misspelt in all rows of an action, which takes that action from the state that was meant.

    :param legal: ``[S, A]``: the pairs that have rows.
    :param is_reached: ``[S]``: whether it is named as a start, or another state leads there.
    """
    for slip, meant in _slips_among_states(states, legal.any(axis=1) & ~is_reached, is_reached, outcomes):
        if (legal[states.index(slip)] & ~legal[states.index(meant)]).any():
            raise ValueError(
                f"Nothing in {sheet.name} leads to the state {slip!r}, and it has an action that {meant!r} lacks. If "
                f"they are one state, spell them alike. {IF_MEANT}"
            )
