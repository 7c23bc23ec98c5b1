"""Knows the columns of tables and logs by their headers, in the spellings that people and other tools use."""

import itertools
import re
from collections.abc import Sequence

_SPELLINGS = {
    "state": ("idstatefrom", "states", "observation", "observations", "obs"),
    "action": ("idaction", "actions"),
    "next_state": ("idstateto", "next_states", "next_observation", "next_observations", "next_obs", "new_obs"),
    "probability": ("probabilities", "prob", "transition_probability"),
    "reward": ("rewards",),
    "terminated": ("terminateds", "termination", "terminations", "terminates", "terminal", "terminals", "absorbing"),
    "truncated": ("truncateds", "truncation", "truncations", "timeout", "timeouts", "timed_out", "timelimit_truncated"),
    "done": ("dones", "episode_done", "episode_end", "end_of_episode", "is_last"),
    "episode": ("episodes", "episode_id", "eps_id"),
    "lower": (),
    "upper": (),
    "start_probability": (),
    "max_episode_steps": (),
}
_ENDINGS = ("terminated", "truncated", "done")


def _usual_names() -> dict[str, str]:
    """The usual name for each spelling, which is in the form of :func:`plain_name`."""
    names = {}
    for name, others in _SPELLINGS.items():
        for spelling in (name, *others):
            plain = spelling.replace("_", "")
            names[plain] = name
            if name in _ENDINGS:
                names[f"is{plain}"] = name
    return names


_NAMES = _usual_names()


def plain_name(header: object) -> str:
    """Case, spaces and punctuation do not matter in a header."""
    return re.sub(r"[\W_]", "", str(header).lower())


def usual_name(header: object) -> str | None:
    return _NAMES.get(plain_name(header))


def _positions(name: str, headers: Sequence[object]) -> dict[str, int]:
    found: dict[str, int] = {}
    plain = [plain_name(each) for each in headers]
    for position, header in enumerate(headers):
        usual = usual_name(header)
        if usual in (*_ENDINGS, "episode") and usual in plain and plain[position] != usual:
            continue  # Beside a column of exactly that name, it is a note.
        if usual in found:
            raise ValueError(f"{name} has two columns for {usual}: {headers[found[usual]]!r} and {header!r}. Drop one.")
        if usual:
            found[usual] = position
    return found


def _state_positions(name: str, headers: Sequence[object], state: Sequence[str]) -> dict[str, list[int]]:
    plain = [plain_name(each) for each in headers]
    wanted = {"state": list(state), "next_state": [f"next_{each}" for each in state]}
    for header in itertools.chain(*wanted.values()):
        count = plain.count(plain_name(header))
        if count != 1:
            raise ValueError(f"With state={list(state)}, {name} must have one column {header!r}, but has {count}.")
    return {usual: [plain.index(plain_name(header)) for header in each] for usual, each in wanted.items()}


def count_known(row: Sequence[str]) -> int:
    """How many different known columns the cells name."""
    names = {usual_name(cell) for cell in row}
    return len(names - {None})


def state_names(state: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if state is None:
        return None
    names = (state,) if isinstance(state, str) else tuple(state)
    distinct = {plain_name(name) for name in names}
    if not names or len(distinct) < len(names):
        raise ValueError(f"state must name one or more different columns, not {state!r}.")
    return names


def find_columns(name: str, headers: Sequence[object], state: Sequence[str] | None) -> dict[str, list[int]]:
    """For each usual name, the positions of its columns. Only a state that the user has named can have several."""
    state_positions = {}
    if state is not None:
        state_positions = _state_positions(name, headers, state)
    other_headers = list(headers)
    for position in itertools.chain.from_iterable(state_positions.values()):
        other_headers[position] = ""
    positions = {usual: [position] for usual, position in _positions(name, other_headers).items()}
    return positions | state_positions
