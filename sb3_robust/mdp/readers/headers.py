"""Knows the columns of tables and logs by their headers, in the spellings that people and other tools use."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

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
_NAMES = {each.replace("_", ""): name for name, others in _SPELLINGS.items() for each in (name, *others)}
_NAMES |= {f"is{spelling}": name for spelling, name in _NAMES.items() if name in _ENDINGS}


def plain_name(header: object) -> str:
    """Case, spaces and punctuation do not matter in a header."""
    return re.sub(r"[\W_]", "", str(header).lower())


def usual_name(header: object) -> str | None:
    return _NAMES.get(plain_name(header))


def _positions(name: str, headers: Sequence[Any]) -> dict[str, int]:
    found: dict[str, int] = {}
    plain = [*map(plain_name, headers)]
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
    plain = [*map(plain_name, headers)]
    wanted = {"state": list(state), "next_state": [f"next_{each}" for each in state]}
    for header in itertools.chain(*wanted.values()):
        count = plain.count(plain_name(header))
        if count != 1:
            raise ValueError(f"With state={list(state)}, {name} must have one column {header!r}, but has {count}.")
    return {usual: [plain.index(plain_name(header)) for header in each] for usual, each in wanted.items()}


def count_known(row: Sequence[str]) -> int:
    return len({*map(usual_name, row)} - {None})


def state_names(state: str | Sequence[str] | None) -> tuple[str, ...] | None:
    names = None if state is None else (state,) if isinstance(state, str) else tuple(state)
    if names is not None and not 0 < len({*map(plain_name, names)}) == len(names):
        raise ValueError(f"state must name one or more different columns, not {state!r}.")
    return names


def find_columns(name: str, headers: Sequence[object], state: Sequence[str] | None) -> dict[str, list[int]]:
    """For each usual name, the positions of its columns. Only a state that the user has named can have several."""
    parts = {} if state is None else _state_positions(name, headers, state)
    taken = {*itertools.chain(*parts.values())}
    known = _positions(name, ["" if position in taken else header for position, header in enumerate(headers)])
    return {usual: [position] for usual, position in known.items()} | parts
