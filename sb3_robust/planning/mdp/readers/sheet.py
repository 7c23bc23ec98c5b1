"""Finds the named columns of a CSV file, a DataFrame or a dict of arrays."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.mdp.readers.csv_file import is_blank, read_csv
from sb3_robust.planning.mdp.readers.headers import count_known, find_columns, plain_name, state_names, usual_name

_COSTS = ("cost", "costs")
Column: TypeAlias = pd.Series | np.ndarray | Sequence[Label]
Source: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Mapping[str, Column] | Sheet"
"""The path of a CSV file, a DataFrame, a dict of arrays, or what was already read from one."""


class Sheet(NamedTuple):
    """The columns of a table or a log."""

    name: str
    columns: pd.DataFrame
    """By their usual names. The index names the rows as the user sees them, and a label of several parts is a tuple."""
    others: dict[str, Column]
    """The columns that are not read, by their headers."""
    separator: str | None = None
    """Of a file."""
    state_columns: tuple[str, ...] | None = None
    """Their headers, if the user named them."""
    has_costs: bool = False
    """Whether the column "reward" holds costs."""
    check_spelling: bool = True

    def fault(self, row: int | np.integer, problem: str) -> ValueError:
        return ValueError(f"{self.name}, row {self.columns.index[int(row)]}: {problem}")

    def word_for(self, name: str) -> str:
        """What the user calls this column."""
        if name == "reward" and self.has_costs:
            return "cost"
        return name

    def require(self, *names: str) -> None:
        missing = [name for name in names if name not in self.columns]
        if not missing:
            return
        hint = ""
        if missing[0] == "reward":
            hint = " A column cost can stand for reward."
        elif missing[0] == "state":
            plain = {plain_name(header) for header in self.others}
            parts = [header for header in self.others if f"next{plain_name(header)}" in plain]
            if parts:
                hint = f" If the state is in other columns, pass state={parts}, or --state {','.join(parts)}."
        raise ValueError(f"{self.name} has no column {missing[0]!r}. It needs {', '.join(names)}.{hint}")

    def take(self, *spellings: str) -> "Sheet":
        """With one of the other columns read under the first of its ``spellings``, if it is there."""
        found = [header for header in self.others if plain_name(header) in spellings]
        if len(found) > 1:
            raise ValueError(
                f"{self.name} has two columns for {spellings[0]}: {found[0]!r} and {found[1]!r}. Drop one."
            )
        if not found:
            return self
        return self.with_column(spellings[0], found[0])

    def with_column(self, name: str, header: str) -> "Sheet":
        """With one of the other columns read under this name."""
        others = dict(self.others)
        column = _as_column(header, others.pop(header))
        return self._replace(columns=self.columns.assign(**{name: column.array}), others=others)


def _check_reward_is_not_split(path: str, cells: pd.DataFrame) -> None:
    """An unquoted 1,200 spills into the next column. If that one is for notes, no row has too many cells."""
    for (header, rewards), (following, notes) in itertools.pairwise(cells.items()):
        if (usual_name(header) == "reward" or plain_name(header) in _COSTS) and not usual_name(following):
            is_split = notes.str.fullmatch(r"\d{3}(\.\d+)?") & rewards.str.fullmatch(r"[-+]?[1-9]\d{0,2}")
            if is_split.any() and not is_split.all() and not notes[~is_split].str.contains(r"^[-+]?\d").any():
                row = is_split.idxmax()
                raise ValueError(
                    f"{path}, row {row}: the reward may be {rewards[row]},{notes[row]}, split at a thousands "
                    f"separator. Write it with no separator, or drop the column {following!r}."
                )


def flattened(observations: ArrayLike | Mapping[str, ArrayLike] | tuple[ArrayLike, ...], n_rows: int = 1) -> np.ndarray:
    """The numbers of an observation, or of a batch of ``n_rows``, in a row each. A dict's go by its sorted keys."""
    if isinstance(observations, Mapping):
        observations = tuple(observations[key] for key in sorted(observations))
    if isinstance(observations, tuple):
        parts = [flattened(part, n_rows) for part in observations]
        # A common type for whole numbers and floats would round large ids.
        if len({part.dtype for part in parts}) > 1:
            return np.hstack(parts, dtype=object)
        return np.hstack(parts)
    return np.reshape(observations, (n_rows, -1))


def joined(parts: Sequence[pd.Series]) -> pd.Series:
    """The parts of a label as one column of tuples. A label is missing where any of its parts is."""
    if len(parts) == 1:
        return parts[0]
    # A long log repeats its labels, so only the distinct ones are made into tuples.
    codes = np.zeros(len(parts[0]), dtype=np.int64)
    for part in parts:
        own, values = pd.factorize(part, use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + own)[0]
    is_first = ~pd.Index(codes).duplicated()
    distinct_parts = [part[is_first].tolist() for part in parts]
    labels = pd.Index(zip(*distinct_parts, strict=True), tupleize_cols=False)
    codes[np.any([is_blank(part) for part in parts], axis=0)] = -1
    return pd.Series(pd.Categorical.from_codes(codes, labels)).cat.remove_unused_categories()


def _as_column(name: str, values: Column) -> pd.Series:
    """With a tuple in place of each array, list or dict."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        return joined([pd.Series(part) for part in flat.T])
    # With a blank among whole numbers, pandas would make floats of them.
    if isinstance(values, list) and any(each is None for each in values):
        column = pd.Series(values, dtype=object)
    else:
        column = pd.Series(values)
    if column.dtype != object or not any(isinstance(cell, np.ndarray | list | dict) for cell in column):
        return column
    is_given = column.notna().to_numpy()
    rows = [flattened(cell)[0].tolist() for cell in column[is_given]]
    widths = np.array([len(each) for each in rows])
    if widths.min() != widths.max():
        row = column.index[is_given][(widths != widths[0]).argmax()]
        raise ValueError(f"The {name} in row {row} differs in size from the first.")
    parts = pd.DataFrame(rows, np.flatnonzero(is_given), dtype=object).reindex(range(len(column)))
    return joined([part for _, part in parts.items()])


def _without_blank_rows(sheet: Sheet) -> Sheet:
    kept = ~np.all([is_blank(column) for _, column in sheet.columns.items()], axis=0)
    if not kept.any():
        raise ValueError(f"{sheet.name} has no rows.")
    if kept.all():
        return sheet
    others = {header: pd.Series(each)[kept] for header, each in sheet.others.items() if np.shape(each) == kept.shape}
    return sheet._replace(columns=sheet.columns[kept], others=others)


def _open(source: Source) -> tuple[str, pd.DataFrame | Mapping[str, Column], str | None]:
    """Its name, its columns as a DataFrame or a dict, and its separator."""
    if isinstance(source, Mapping):
        return "The dict of arrays", source, None
    if isinstance(source, pd.DataFrame):
        return "The DataFrame", source, None
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Pass the path of a CSV file, a DataFrame or a dict of arrays, not {source!r:.60}.")
    name = os.fspath(source)
    cells, separator = read_csv(name, count_known, "state,action,next_state,probability,reward")
    if separator == ",":
        _check_reward_is_not_split(name, cells)
    return name, cells, separator


def read_sheet(source: Source, state: str | Sequence[str] | None = None, check_spelling: bool = True) -> Sheet:
    """
    The known columns, without the rows that are blank in all of them.

    :param state: The columns that make up the state. Those of the next state have ``next_`` before them.
    """
    if isinstance(source, Sheet):
        return source
    name, given, separator = _open(source)
    if state is None:  # What FiniteMDP.to_rows writes names its own.
        state = getattr(source, "attrs", {}).get("state_columns")
    state_columns = state_names(state)
    headers = list(given)
    values = [column for _, column in given.items()]
    positions = find_columns(name, headers, state_columns)

    read = {}
    for usual, places in positions.items():
        for place in places:
            read[place] = _as_column(usual, values[place])
    lengths = {headers[place]: len(column) for place, column in read.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays differ in length: {lengths}.")
    columns = {}
    for usual, places in positions.items():
        columns[usual] = joined([read[place] for place in places]).reset_index(drop=True)
    others = {}
    for place, header in enumerate(headers):
        if place not in read and str(header).strip():
            others[str(header)] = values[place]

    frame = pd.DataFrame(columns, copy=False)
    sheet = Sheet(name, frame, others, separator, state_columns, check_spelling=bool(check_spelling))
    if columns:
        frame.index = getattr(given, "index", frame.index)
        sheet = _without_blank_rows(sheet)
    if "reward" in columns:
        return sheet
    sheet = sheet.take(*_COSTS)
    has_costs = "cost" in sheet.columns
    return sheet._replace(columns=sheet.columns.rename(columns={"cost": "reward"}), has_costs=has_costs)
