"""Finds the named columns of a CSV file, a DataFrame or a dict of arrays."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.mdp.readers.csv_file import CsvFile, is_blank, read_csv
from sb3_robust.mdp.readers.headers import count_known, find_columns, plain_name, state_names, usual_name

_COSTS = ("cost", "costs")


class Sheet(NamedTuple):
    """The columns of a table or a log."""

    name: str
    columns: dict[str, Any]
    """By their usual names. Each is a Series, or a DataFrame for a label of several parts."""
    row_names: Sequence[Any]
    """As the user sees them: the rows of a file, or the index of a DataFrame."""
    others: dict[str, Any]
    """The columns that are not read, by their headers."""
    separator: str | None = None
    """Of a file."""
    state_columns: tuple[str, ...] | None = None
    """Their headers, if the user named them."""
    has_costs: bool = False
    """Whether the column "reward" holds costs."""
    check_spelling: bool = True

    def fault(self, row: Any, problem: str) -> ValueError:
        return ValueError(f"{self.name}, row {self.row_names[int(row)]}: {problem}")

    def word_for(self, name: str) -> str:
        return "cost" if name == "reward" and self.has_costs else name

    def require(self, *names: str) -> None:
        missing = [name for name in names if name not in self.columns]
        if missing:
            hint = " A column cost can stand for reward." if missing[0] == "reward" else ""
            plain = {plain_name(header) for header in self.others}
            parts = [header for header in self.others if f"next{plain_name(header)}" in plain]
            if parts and missing[0] == "state":
                hint = f" If the state is in other columns, pass state={parts}, or --state {','.join(parts)}."
            raise ValueError(f"{self.name} has no column {missing[0]!r}. It needs {', '.join(names)}.{hint}")

    def take(self, *spellings: str) -> "Sheet":
        """With one of the other columns read under the first of its ``spellings``, if it is there."""
        found = [header for header in self.others if plain_name(header) in spellings]
        if len(found) > 1:
            raise ValueError(
                f"{self.name} has two columns for {spellings[0]}: {found[0]!r} and {found[1]!r}. Drop one."
            )
        return self.with_column(spellings[0], found[0]) if found else self

    def with_column(self, name: str, header: str) -> "Sheet":
        """With one of the other columns read under this name."""
        others = dict(self.others)
        return self._replace(columns=self.columns | {name: _as_column(header, others.pop(header))}, others=others)


def _check_reward_is_not_split(path: str, file: CsvFile) -> None:
    """An unquoted 1,200 spills into the next column. If that one is for notes, no row has too many cells."""
    frame = file.cells
    for position, (header, following) in enumerate(itertools.pairwise(file.headers)):
        if (usual_name(header) == "reward" or plain_name(header) in _COSTS) and not usual_name(following):
            notes = frame[position + 1]
            is_split = notes.str.fullmatch(r"\d{3}(\.\d+)?") & frame[position].str.fullmatch(r"[-+]?[1-9]\d{0,2}")
            if is_split.any() and not is_split.all() and not notes[~is_split].str.contains(r"^[-+]?\d").any():
                row = is_split.idxmax()
                raise ValueError(
                    f"{path}, row {row}: the reward may be {frame[position][row]},{notes[row]}, split at a thousands "
                    f"separator. Write it with no separator, or drop the column {following!r}."
                )


def flattened(observations: Any, n_rows: int = 1) -> np.ndarray:
    """The numbers of an observation, or of a batch of ``n_rows``, in a row each. A dict's go by its sorted keys."""
    if isinstance(observations, Mapping):
        observations = tuple(observations[key] for key in sorted(observations))
    if isinstance(observations, tuple):
        parts = [flattened(part, n_rows) for part in observations]
        # A common type for whole numbers and floats would round large ids.
        return np.hstack(parts, dtype=None if len({part.dtype for part in parts}) == 1 else object)
    return np.reshape(observations, (n_rows, -1))


def _as_column(name: str, values: Any) -> pd.Series | pd.DataFrame:
    """A Series of single values, or a DataFrame with a column for each component."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        parts = pd.DataFrame(values.reshape(len(values), int(np.prod(values.shape[1:]))))
        return parts[0] if parts.shape[1] == 1 else parts
    # With a blank among whole numbers, pandas would make floats of them.
    column = pd.Series(
        values, dtype=object if isinstance(values, list) and any(each is None for each in values) else None
    )
    if column.dtype != object or not any(isinstance(cell, np.ndarray | list | dict) for cell in column):
        return column
    is_given = column.notna().to_numpy()
    rows = [flattened(cell)[0].tolist() for cell in column[is_given]]
    widths = np.array([*map(len, rows)])
    if widths.min() != widths.max():
        row = column.index[is_given][(widths != widths[0]).argmax()]
        raise ValueError(f"The {name} in row {row} differs in size from the first.")
    parts = pd.DataFrame(rows, np.flatnonzero(is_given), dtype=object).reindex(range(len(column)))
    return parts[0] if widths[0] == 1 else parts


def _side_by_side(parts: list[pd.Series | pd.DataFrame]) -> pd.Series | pd.DataFrame:
    if len(parts) == 1:
        return parts[0]
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1, ignore_index=True)


def blank_rows(column: pd.Series | pd.DataFrame) -> np.ndarray:
    parts = [column] if isinstance(column, pd.Series) else [part for _, part in column.items()]
    return np.all([*map(is_blank, parts)], axis=0)


def _open(source: object) -> tuple[str, list[Any], list[Any], Any, str | None]:
    """Its name, headers, columns, the names of its rows, and its separator."""
    if isinstance(source, Mapping):
        return "The dict of arrays", list(source), list(source.values()), None, None
    if isinstance(source, pd.DataFrame):
        return "The DataFrame", list(source.columns), [column for _, column in source.items()], source.index, None
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Pass the path of a CSV file, a DataFrame or a dict of arrays, not {source!r:.60}.")
    name = os.fspath(source)
    file = read_csv(name, count_known, "state,action,next_state,probability,reward")
    if file.separator == ",":
        _check_reward_is_not_split(name, file)
    return name, file.headers, [column for _, column in file.cells.items()], file.cells.index, file.separator


def _with_costs(sheet: Sheet) -> Sheet:
    sheet = sheet.take(*_COSTS)
    if "cost" not in sheet.columns:
        return sheet
    return sheet._replace(columns=sheet.columns | {"reward": sheet.columns["cost"]}, has_costs=True)


def _without_blank_rows(sheet: Sheet) -> Sheet:
    kept = ~np.all([*map(blank_rows, sheet.columns.values())], axis=0)
    if not kept.any():
        raise ValueError(f"{sheet.name} has no rows.")
    if kept.all():
        return sheet
    columns = {usual: column[kept] for usual, column in sheet.columns.items()}
    others = {header: pd.Series(each)[kept] for header, each in sheet.others.items() if np.shape(each) == kept.shape}
    return sheet._replace(columns=columns, row_names=pd.Index(sheet.row_names)[kept], others=others)


def read_sheet(source: object, state: str | Sequence[str] | None = None, check_spelling: bool = True) -> Sheet:
    """
    The known columns, without the rows that are blank in all of them.

    :param state: The columns that make up the state. Those of the next state have ``next_`` before them.
    """
    if isinstance(source, Sheet):
        return source
    name, headers, values, row_names, separator = _open(source)
    names = state_names(getattr(source, "attrs", {}).get("state_columns") if state is None else state)
    groups = find_columns(name, headers, names)
    parts = {usual: [_as_column(usual, values[position]) for position in each] for usual, each in groups.items()}
    lengths = {len(part) for part in itertools.chain(*parts.values())}
    if len(lengths) > 1:
        raise ValueError(f"The arrays differ in length: { {usual: len(each[0]) for usual, each in parts.items()} }.")
    columns = {usual: _side_by_side(each) for usual, each in parts.items()}
    read = {*itertools.chain(*groups.values())}
    others = {str(each): values[place] for place, each in enumerate(headers) if place not in read and str(each).strip()}
    row_names = pd.RangeIndex(max(lengths, default=0)) if row_names is None else row_names
    sheet = Sheet(name, columns, row_names, others, separator, names, check_spelling=bool(check_spelling))
    sheet = _without_blank_rows(sheet) if columns else sheet
    return sheet if "reward" in columns else _with_costs(sheet)
