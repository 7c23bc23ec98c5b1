"""Reads where episodes end, from the columns that different libraries use for it."""

import difflib
import re

import numpy as np

from sb3_robust.planning.mdp.readers.cells import read_flags
from sb3_robust.planning.mdp.readers.sheet import Sheet

_WORDS_FOR_AN_END = re.compile(r"(^|_)((non)?termin|absorb|game_?over)|(^|_)(dead|died|death)($|_)")
_WORDS_FOR_A_CUT = re.compile(r"(^|_)(trunc|time_?out|time_?limit|cut_?off)")
# With other words, as in month_end or inspection_done, these mostly speak of something else.
_WHOLE_NAMES_FOR_AN_END = re.compile(
    r"((is|has|not|ep|episode|next|state)_)*(done|finished|final|end(s|ed|ing)?|last|stop(ped)?)(_(flag|state|step))?"
)


def _seems_to_mark(header: str, usual: str) -> bool:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", header.strip()).lower()
    if difflib.get_close_matches(words, [usual], 1, 0.85):
        return True
    if usual == "truncated":
        return bool(_WORDS_FOR_A_CUT.search(words))
    return bool(_WORDS_FOR_AN_END.search(words) or _WHOLE_NAMES_FOR_AN_END.fullmatch(words))


def _check_none_is_unread(sheet: Sheet, usual: str, is_harmless: np.ndarray | bool) -> None:
    """Refuse a column of flags with an unknown name that speaks of endings, unless it marks only harmless rows."""
    for header in sheet.others:
        if not _seems_to_mark(header, usual):
            continue
        try:
            marks = read_flags(sheet.with_column(usual, header), usual)
        except ValueError:  # It holds dates or notes.
            continue
        if (marks & ~np.asarray(is_harmless)).any():
            raise ValueError(
                f"The column {header!r} of {sheet.name} may mark where episodes end. If so, give a column terminated "
                "that is true where nothing follows, or truncated where an episode is only cut off. If not, drop it."
            )


def table_endings(sheet: Sheet, leads_to_no_rows: np.ndarray) -> np.ndarray:
    """The rows of a table that are marked as endings. No time limit can be meant, so ``done`` is a real end."""
    if "terminated" in sheet.columns:
        return read_flags(sheet, "terminated")
    marks = read_flags(sheet, "done") & ~read_flags(sheet, "truncated")
    _check_none_is_unread(sheet, "terminated", marks | leads_to_no_rows)
    return marks


def log_endings(sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a log that are terminated, and those that are the last of an episode for any reason."""
    terminated, truncated, done = (read_flags(sheet, name) for name in ("terminated", "truncated", "done"))
    if "terminated" not in sheet.columns:
        if done.any() and "truncated" not in sheet.columns:
            raise ValueError(
                f"{sheet.name} marks episodes as done, which may mean a real end or a time limit. Name that column "
                "'terminated' if nothing follows, or 'truncated' if the episode was only cut off."
            )
        terminated = done & ~truncated
        _check_none_is_unread(sheet, "terminated", done)
    ends = terminated | truncated | done
    if "truncated" not in sheet.columns:
        _check_none_is_unread(sheet, "truncated", ends & ~terminated)
    return terminated, ends
