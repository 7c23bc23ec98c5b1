"""Writes a policy as CSV, and reads one back: an optional step, the state's columns, the action's, and any others."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sb3_robust.common import validation
from sb3_robust.common.files import unescaped, write_csv
from sb3_robust.mdp.readers.cells import as_label
from sb3_robust.mdp.readers.csv_file import is_blank, read_csv
from sb3_robust.mdp.readers.headers import plain_name, usual_name
from sb3_robust.tables.layout import Label

KEYWORDS = ("uniform", "logged")
"""Any other text is a path."""
_ACTION_COLUMN = "action"
# Figures, and the index that pandas writes with no header.
_NOT_A_STATE = re.compile(r"|unnamed\d+|step|value|estimate|lowerbound|nrows|probability|keepstolog")


class PolicyByStep(list[dict[Label, Label]]):
    """For each step, ``{state: action}``."""


def split_labels(name: str, labels: Sequence[Label], headers: Sequence[str] | None) -> dict[str, Sequence[Label]]:
    """A column for each part of the labels. Without ``headers``, those are ``name_0``, ``name_1`` and so on."""
    if not all(isinstance(label, tuple) for label in labels) or len({*map(len, labels)}) != 1:
        return {headers[0] if headers else name: labels}
    parts = list(zip(*labels, strict=True))
    names = headers if headers and len(headers) == len(parts) else [f"{name}_{index}" for index in range(len(parts))]
    return dict(zip(names, parts, strict=True))


def write_policy(
    path: str | os.PathLike[str], columns: Mapping[str, Sequence[Any]], state_columns: Sequence[str] | None
) -> None:
    written: list[tuple[str, Sequence[Any]]] = []
    for name, column in columns.items():
        written += split_labels(name, column, state_columns if name == "state" else None).items()
    write_csv(path, [name for name, _ in written], zip(*(column for _, column in written), strict=True))


def _is_action(header: object) -> bool:
    return usual_name(header) == _ACTION_COLUMN or bool(re.fullmatch(r"action_\d+", str(header)))


def _count_known(row: Sequence[str]) -> int:
    """The states' columns may have any names, so each one before the action counts."""
    actions = [position for position, cell in enumerate(row) if _is_action(cell) or cell.startswith("action at ")]
    return max(actions[0] + 1, min(len(row), 2)) if actions else 0


def _labels_in(name: str, frame: pd.DataFrame, positions: list[int]) -> list[Label]:
    for position in positions:
        blank = is_blank(frame.iloc[:, position])
        if blank.any():
            raise ValueError(f"{name}, row {frame.index[blank.argmax()]}: the {frame.columns[position]} is missing.")
    return [*map(as_label, zip(*(frame.iloc[:, position].tolist() for position in positions), strict=True))]


def _state_positions(headers: list[str], first_action: int, state_columns: Sequence[str] | None) -> list[int]:
    """The columns with the state's own names, or else those before the action."""
    plain = [*map(plain_name, headers)]
    if state_columns and {*map(plain_name, state_columns)} <= set(plain):
        return [plain.index(plain_name(each)) for each in state_columns]
    before = [position for position in range(first_action) if not _NOT_A_STATE.fullmatch(plain[position])]
    return before or [position for position, header in enumerate(headers) if usual_name(header) == "state"]


def _read_rows(
    name: str, frame: pd.DataFrame, state_columns: Sequence[str] | None
) -> dict[Label, Label] | PolicyByStep:
    headers = [*map(str, frame.columns)]
    actions = [position for position, header in enumerate(headers) if _is_action(header)]
    if not actions:
        raise ValueError(f"{name} holds several policies. Name the column of the one that you mean 'action'.")
    states = _state_positions(headers, actions[0], state_columns)
    steps = [place for place, each in enumerate(headers) if plain_name(each) == "step" and place not in states]
    if not states or any(each.endswith("_from") and f"{each[:-5]}_to" in headers for each in headers):
        raise ValueError(
            f"{name} must have a state's label before each action. For a policy over bins, pass the model."
        )
    numbers = _labels_in(name, frame, steps) if steps else [0] * len(frame)
    if set(numbers) != set(range(len(set(numbers)))):
        raise ValueError(f"The steps of {name} must be numbered from 0, with none left out.")
    policy = PolicyByStep({} for _ in set(numbers) or [0])
    rows = zip(frame.index, numbers, _labels_in(name, frame, states), _labels_in(name, frame, actions), strict=True)
    shares = [place for place, header in enumerate(headers) if plain_name(header) == "probability"]
    if shares and not steps:
        mixes: dict[Label, Any] = {}
        for (row, _, state, action), share in zip(rows, frame.iloc[:, shares[0]], strict=True):
            mixes.setdefault(state, {})[action] = validation.fraction(f"{name}, row {row}: the probability", share)
        return mixes
    for row, step, state, action in rows:
        if policy[step].setdefault(state, action) != action:
            raise ValueError(f"{name}, row {row}: the state {state!r} has a second action. Keep one.")
    return policy if steps else policy[0]


def loaded(policy: Any, state_columns: Sequence[str] | None = None) -> Any:
    """
    A file, or a DataFrame with a column of actions, as ``{state: action}`` or by step. Any other policy as it is.

    :param state_columns: The names of the state's parts, if it has them.
    """
    if isinstance(policy, pd.Series | pd.DataFrame) and {*policy.index.names} == {*(state_columns or ())}:
        policy = policy.reorder_levels(state_columns) if policy.index.nlevels > 1 else policy
    if isinstance(policy, pd.DataFrame) and _holds_actions(policy):
        has_states = not _is_action(policy.columns[0]) or any(usual_name(each) == "state" for each in policy)
        is_named = any(each is not None for each in policy.index.names)
        return _read_rows("policy", policy.reset_index() if is_named or not has_states else policy, state_columns)
    if not isinstance(policy, str | os.PathLike) or policy in KEYWORDS:
        return policy
    name = os.fspath(policy)
    if not os.path.exists(name):
        raise ValueError(
            f"As text, a policy must be 'uniform' or the path of a CSV file, and there is no file {name!r}."
        )
    cells = read_csv(name, _count_known, "state,action")[0].astype(str).map(unescaped)
    return _read_rows(name, cells[cells.map(str.strip).ne("").any(axis=1)], state_columns)


def _holds_actions(frame: pd.DataFrame) -> bool:
    """If all columns are named like ``action_0``, those are the labels of actions, and it holds probabilities."""
    is_action = [*map(_is_action, frame.columns)]
    return any(is_action) and (len(is_action) == 1 or not all(is_action))
