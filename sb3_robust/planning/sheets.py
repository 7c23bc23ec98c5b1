"""Finds the named columns of a CSV file, a DataFrame or a dict of arrays."""

import csv
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_SPELLINGS = {
    "state": ("idstatefrom", "states", "observation", "observations", "obs"),
    "action": ("idaction", "actions"),
    "next_state": ("idstateto", "next_states", "next_observation", "next_observations", "next_obs"),
    "probability": ("probabilities", "prob"),
    "reward": ("rewards",),
    "terminated": ("terminations", "terminal", "terminals"),
    "truncated": ("truncations", "timeouts"),
    "lower": (),
    "upper": (),
    "done": ("dones",),
}
_NAMES = {each.replace("_", ""): name for name, others in _SPELLINGS.items() for each in (name, *others)}
_TITLE_LINES = 30
# Room for cells past the header's, so that they are seen and not dropped.
_SPARE_COLUMNS = 8


class Sheet(NamedTuple):
    name: str
    columns: dict[str, Any]
    """By their usual names. Each is a Series, or an array with a row for each observation of several components."""
    row_names: Sequence[Any]
    """As the user sees them: the lines of a file, or the index of a DataFrame."""

    def fault(self, row: Any, problem: str) -> ValueError:
        return ValueError(f"{self.name}, row {self.row_names[int(row)]}: {problem}")

    def require(self, *names: str) -> None:
        if missing := [name for name in names if name not in self.columns]:
            raise ValueError(f"{self.name} has no column {missing[0]!r}. It needs the columns {', '.join(names)}.")


def _usual_name(header: Any) -> str | None:
    return _NAMES.get(re.sub(r"[\W_]", "", str(header).lower()))


def _positions(name: str, headers: Sequence[Any]) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, header in enumerate(headers):
        if (usual := _usual_name(header)) in found:
            raise ValueError(f"{name} has two columns for {usual}: {headers[found[usual]]!r} and {header!r}. Drop one.")
        if usual:
            found[usual] = position
    if found.pop("done", None) is not None and "terminated" not in found:
        raise ValueError(
            f"{name} has a column 'done', which may mean a real end or a time limit. Name it 'terminated' if nothing "
            "follows, or 'truncated' if the episode was only cut off."
        )
    return found


def _find_header(path: str) -> tuple[int, str, list[str]]:
    """Its line, its separator and its cells: the way of reading the first lines that finds the most known names."""
    with open(path, encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _TITLE_LINES))
    readings = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for separator in ",;\t|"
    ]
    best = max(readings, key=lambda reading: len({*map(_usual_name, reading[2])} - {None}), default=(0, ",", []))
    if not any(map(_usual_name, best[2])):
        raise ValueError(
            f"{path} has no header in its first {_TITLE_LINES} lines. It needs one that names the columns, such as "
            "state,action,next_state,probability,reward."
        )
    return best


def is_blank(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    codes, values = pd.factorize(column)
    return np.array([*(isinstance(value, str) and not value.strip() for value in values.tolist()), True])[codes]


def _read_file(path: str) -> tuple[list[str], pd.DataFrame]:
    try:
        line, separator, headers = _find_header(path)
        frame = pd.read_csv(
            path,
            sep=separator,
            names=range(len(headers) + _SPARE_COLUMNS),
            skiprows=line + 1,
            dtype="category",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
        )
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as CSV: {error}") from None
    frame.index = pd.RangeIndex(line + 2, line + 2 + len(frame))
    for spare in frame.columns[len(headers) :]:
        if not (blank := is_blank(frame[spare])).all():
            raise ValueError(
                f"{path}, row {frame.index[blank.argmin()]}: there are more cells than the header has. Write decimal "
                f"commas as points, and put quotes around a label with {separator!r} in it."
            )
    return headers, frame


def read_sheet(source: Any) -> Sheet:
    """The known columns, without the rows that are blank in all of them."""
    if isinstance(source, Sheet):
        return source
    columns: dict[str, Any]
    if isinstance(source, Mapping):
        name, values = "The dict of arrays", list(source.values())
        columns = {usual: values[position] for usual, position in _positions(name, list(source)).items()}
        columns = {key: np.asarray(each) if np.ndim(each) > 1 else pd.Series(each) for key, each in columns.items()}
        if len(lengths := {len(column) for column in columns.values()}) > 1:
            raise ValueError(f"The arrays differ in length: { {key: len(each) for key, each in columns.items()} }.")
        row_names: Any = pd.RangeIndex(max(lengths, default=0))
    else:
        if isinstance(source, pd.DataFrame):
            name, headers, frame = "The DataFrame", list(source.columns), source
        elif isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            headers, frame = _read_file(name)
        else:
            raise TypeError(f"Pass the path of a CSV file, a DataFrame or a dict of arrays, not {source!r:.60}.")
        columns = {usual: frame.iloc[:, position] for usual, position in _positions(name, headers).items()}
        kept = ~np.all([np.ones(len(frame), dtype=bool), *map(is_blank, columns.values())], axis=0)
        row_names = frame.index
        if columns and not kept.all():
            columns, row_names = {usual: column[kept] for usual, column in columns.items()}, row_names[kept]
    if columns and not len(row_names):
        raise ValueError(f"{name} has no rows.")
    return Sheet(name, columns, row_names)
