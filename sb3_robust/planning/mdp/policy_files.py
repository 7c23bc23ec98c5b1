"""Writes a policy as CSV, and reads one back: an optional step, the state's columns, the action's, and any others."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import pandas as pd

from sb3_robust.common import validation
from sb3_robust.common.files import unescaped, write_csv
from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.mdp.readers.cells import as_label
from sb3_robust.planning.mdp.readers.csv_file import is_blank, read_csv
from sb3_robust.planning.mdp.readers.headers import plain_name, usual_name

PolicyColumns: TypeAlias = dict[str, list[Label]]
"""The columns of a policy's file, by their headers."""
KEYWORDS = ("uniform", "logged")
"""Any other text is a path."""
_ACTION_COLUMN = "action"
# Figures, and the index that pandas writes with no header.
_NOT_A_STATE = re.compile(r"|unnamed\d+|step|value|estimate|lowerbound|nrows|probability|keepstolog")


class PolicyByStep(list[dict[Label, Label]]):
    """For each step, ``{state: action}``."""


def split_labels(name: str, labels: Sequence[Label], headers: Sequence[str] | None) -> dict[str, Sequence[Label]]:
    """A column for each part of the labels. Without ``headers``, those are ``name_0``, ``name_1`` and so on."""
    has_parts = all(isinstance(label, tuple) for label in labels) and len({len(label) for label in labels}) == 1
    if not has_parts:
        header = headers[0] if headers else name
        return {header: labels}
    parts = list(zip(*labels, strict=True))
    if not headers or len(headers) != len(parts):
        headers = [f"{name}_{index}" for index in range(len(parts))]
    return dict(zip(headers, parts, strict=True))


def write_policy(
    path: str | os.PathLike[str], columns: Mapping[str, Sequence[Label]], state_columns: Sequence[str] | None
) -> None:
    headers: list[str] = []
    cells: list[Sequence[Label]] = []
    for name, column in columns.items():
        part_names = state_columns if name == "state" else None
        parts = split_labels(name, column, part_names)
        headers += parts.keys()
        cells += parts.values()
    write_csv(path, headers, zip(*cells, strict=True))


def _is_action(header: object) -> bool:
    return usual_name(header) == _ACTION_COLUMN or bool(re.fullmatch(r"action_\d+", str(header)))


def _count_known(row: Sequence[str]) -> int:
    """The states' columns may have any names, so each one before the action counts."""
    for position, cell in enumerate(row):
        if _is_action(cell) or cell.startswith("action at "):
            return max(position + 1, min(len(row), 2))
    return 0


def _labels_in(name: str, frame: pd.DataFrame, positions: list[int]) -> list[Label]:
    for position in positions:
        blank = is_blank(frame.iloc[:, position])
        if blank.any():
            raise ValueError(f"{name}, row {frame.index[blank.argmax()]}: the {frame.columns[position]} is missing.")
    parts = [frame.iloc[:, position].tolist() for position in positions]
    return [as_label(label) for label in zip(*parts, strict=True)]


def _state_positions(headers: list[str], first_action: int, state_columns: Sequence[str] | None) -> list[int]:
    """The columns with the state's own names, or else those before the action."""
    plain = [plain_name(each) for each in headers]
    if state_columns and all(plain_name(each) in plain for each in state_columns):
        return [plain.index(plain_name(each)) for each in state_columns]
    before = [position for position in range(first_action) if not _NOT_A_STATE.fullmatch(plain[position])]
    return before or [position for position, header in enumerate(headers) if usual_name(header) == "state"]


def _read_rows(
    name: str, frame: pd.DataFrame, state_columns: Sequence[str] | None
) -> dict[Label, Label] | PolicyByStep:
    headers = [str(header) for header in frame.columns]
    action_positions = [position for position, header in enumerate(headers) if _is_action(header)]
    if not action_positions:
        raise ValueError(f"{name} holds several policies. Name the column of the one that you mean 'action'.")
    state_positions = _state_positions(headers, action_positions[0], state_columns)
    is_over_bins = any(each.endswith("_from") and f"{each[:-5]}_to" in headers for each in headers)
    if not state_positions or is_over_bins:
        raise ValueError(
            f"{name} must have a state's label before each action. For a policy over bins, pass the model."
        )

    step_positions = [position for position in _positions_of("step", headers) if position not in state_positions]
    steps = [0] * len(frame)
    if step_positions:
        steps = _labels_in(name, frame, step_positions)
    n_steps = len(set(steps))
    if set(steps) != set(range(n_steps)):
        raise ValueError(f"The steps of {name} must be numbered from 0, with none left out.")
    states = _labels_in(name, frame, state_positions)
    actions = _labels_in(name, frame, action_positions)

    probability_positions = _positions_of("probability", headers)
    if probability_positions and not step_positions:
        return _stochastic_policy(name, states, actions, frame.iloc[:, probability_positions[0]])
    policy = PolicyByStep({} for _ in range(max(n_steps, 1)))
    for row, step, state, action in zip(frame.index, steps, states, actions, strict=True):
        if policy[step].setdefault(state, action) != action:
            raise ValueError(f"{name}, row {row}: the state {state!r} has a second action. Keep one.")
    if step_positions:
        return policy
    return policy[0]


def _positions_of(name: str, headers: list[str]) -> list[int]:
    return [position for position, header in enumerate(headers) if plain_name(header) == name]


def _stochastic_policy(
    name: str, states: list[Label], actions: list[Label], probabilities: pd.Series
) -> dict[Label, dict[Label, float]]:
    policy: dict[Label, dict[Label, float]] = {}
    for state, action, (row, cell) in zip(states, actions, probabilities.items(), strict=True):
        policy.setdefault(state, {})[action] = validation.fraction(f"{name}, row {row}: the probability", cell)
    return policy


def loaded(policy: object, state_columns: Sequence[str] | None = None) -> object:
    """
    A file, or a DataFrame with a column of actions, as ``{state: action}`` or by step. Any other policy as it is.

    :param state_columns: The names of the state's parts, if it has them.
    """
    if isinstance(policy, pd.Series | pd.DataFrame):
        is_indexed_by_state = set(policy.index.names) == set(state_columns or ())
        if is_indexed_by_state and policy.index.nlevels > 1:
            policy = policy.reorder_levels(state_columns)
    if isinstance(policy, pd.DataFrame) and _holds_actions(policy):
        has_states = not _is_action(policy.columns[0]) or any(usual_name(each) == "state" for each in policy)
        is_named = any(each is not None for each in policy.index.names)
        frame = policy
        if is_named or not has_states:  # The index holds the states.
            frame = policy.reset_index()
        return _read_rows("policy", frame, state_columns)
    if not isinstance(policy, str | os.PathLike) or policy in KEYWORDS:
        return policy
    name = os.fspath(policy)
    if not os.path.exists(name):
        raise ValueError(
            f"As text, a policy must be 'uniform' or the path of a CSV file, and there is no file {name!r}."
        )
    cells, _ = read_csv(name, _count_known, "state,action")
    cells = cells.astype(str).map(unescaped)
    is_filled = cells.map(str.strip).ne("").any(axis=1)
    return _read_rows(name, cells[is_filled], state_columns)


def _holds_actions(frame: pd.DataFrame) -> bool:
    """If all columns are named like ``action_0``, those are the labels of actions, and it holds probabilities."""
    is_action = [_is_action(each) for each in frame.columns]
    return any(is_action) and (len(is_action) == 1 or not all(is_action))
