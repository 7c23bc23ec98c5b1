"""Reads the cells of a CSV file, as people and spreadsheets save one."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

_Counter = Callable[[Sequence[str]], int]
_TITLE_ROWS = 30
# Room for cells past the header's, so that they are seen and not dropped.
_SPARE_COLUMNS = 2
_TOO_MANY_CELLS = "Write decimal commas as points, and put quotes around a label with a separator in it."
_STRAY_QUOTE = "Remove the stray quote, or write it twice inside a quoted cell."


def is_blank(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    codes, values = pd.factorize(column)
    return np.array([*(isinstance(value, str) and not value.strip() for value in values.tolist()), True])[codes]


def _text_of(content: bytes) -> io.TextIOWrapper:
    """With every kind of line end as a newline."""
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig")


def _first_rows(content: bytes, separator: str) -> list[list[str]]:
    reader, rows = csv.reader(_text_of(content), delimiter=separator, skipinitialspace=True), []
    try:
        for row in itertools.islice(reader, _TITLE_ROWS):
            rows.append(row)
    except csv.Error:  # A quote that never closes, which the reading of the whole file reports.
        pass
    return rows


def _check_quotes(path: str, cells: pd.DataFrame, separator: str, n_known: int) -> None:
    """A quote that opens a cell by mistake swallows the rows up to the next one."""
    a_number = re.compile(rf"[{re.escape(separator)}\n]\s*[-+]?[\d.]")
    for _, column in cells.items():
        texts = column.cat.categories
        for text in texts[texts.str.contains("\n", regex=False)]:
            if text.count(separator) >= n_known - 1 and (n_known < 4 or a_number.search(text)):
                raise ValueError(
                    f"{path}, row {(column == text).idxmax()}: a quote opens a cell that takes in the rows below it, "
                    f"{text!r:.80}. {_STRAY_QUOTE}"
                )


def _parse(path: str, content: bytes, count_known: _Counter, example: str) -> tuple[pd.DataFrame, str]:
    readings = {separator: _first_rows(content, separator) for separator in ",;\t|"}
    separator = max(
        readings, key=lambda each: max(((count_known(row), len(row)) for row in readings[each]), default=(0, 0))
    )
    headers = max(readings[separator], key=count_known, default=[])
    if not count_known(headers):
        raise ValueError(f"{path} has no header in its first {_TITLE_ROWS} rows. It needs one such as {example}.")
    # One parser reads every row, the title and the header too, so that none is skipped by a count of lines.
    width = max(map(len, readings[separator])) + _SPARE_COLUMNS
    options = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    cells = pd.read_csv(_text_of(content), sep=separator, header=None, names=range(width), **options)
    cells.index += 1
    cells = cells.iloc[int(np.argmax([*map(count_known, cells.head(_TITLE_ROWS).to_numpy())])) :].astype("category")
    if b'"' in content:
        _check_quotes(path, cells, separator, count_known(headers))
    cells = cells.iloc[1:]
    for spare in cells.columns[len(headers) :]:
        blank = is_blank(cells[spare])
        if not blank.all():
            row = cells.index[blank.argmin()]
            raise ValueError(f"{path}, row {row}: there are more cells than the header has. {_TOO_MANY_CELLS}")
    return cells.iloc[:, : len(headers)].set_axis(headers, axis=1), separator


def read_csv(path: str, count_known: _Counter, example: str) -> tuple[pd.DataFrame, str]:
    """
    The cells as text, under their headers and their rows' numbers in a spreadsheet. Also the separator.

    :param count_known: How many of a row's cells are names of columns. The row with the most is the header.
    :param example: A header, for the message if there is none.
    """
    content = Path(path).read_bytes()
    try:
        return _parse(path, gzip.decompress(content) if path.lower().endswith(".gz") else content, count_known, example)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or no gzip file: {error}") from None
    except pd.errors.ParserError as error:
        advice = _STRAY_QUOTE if "EOF inside string" in str(error) else _TOO_MANY_CELLS
        raise ValueError(f"{path} cannot be read as CSV: {str(error).strip()}. {advice}") from None
    except UnicodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'. For a workbook or a Parquet file, you can also pass "
            "what pandas.read_excel or pandas.read_parquet gives."
        ) from None
