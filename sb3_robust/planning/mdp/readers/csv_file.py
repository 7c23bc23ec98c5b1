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

_HeaderCounter = Callable[[Sequence[str]], int]
_TITLE_ROWS = 30
# Room for cells past the header's, so that they are seen and not dropped.
_SPARE_COLUMNS = 2
_TOO_MANY_CELLS = "Write decimal commas as points, and put quotes around a label with a separator in it."
_STRAY_QUOTE = "Remove the stray quote, or write it twice inside a quoted cell."


def is_blank(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    codes, values = pd.factorize(column)
    is_blank_value = [isinstance(value, str) and not value.strip() for value in values.tolist()]
    is_blank_value.append(True)  # A missing cell has the code -1.
    return np.array(is_blank_value)[codes]


def _text_of(content: bytes) -> io.TextIOWrapper:
    """With every kind of line end as a newline."""
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig")


def _first_rows(content: bytes, separator: str) -> list[list[str]]:
    reader = csv.reader(_text_of(content), delimiter=separator, skipinitialspace=True)
    rows = []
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


def _likeness_to_a_header(rows: list[list[str]], count_known: _HeaderCounter) -> tuple[int, int]:
    """Of the best of these rows: how many of its cells name columns and, to break a tie, how many it has."""
    return max(((count_known(row), len(row)) for row in rows), default=(0, 0))


def _parse(path: str, content: bytes, count_known: _HeaderCounter, example: str) -> tuple[pd.DataFrame, str]:
    readings = {separator: _first_rows(content, separator) for separator in ",;\t|"}
    separator = max(readings, key=lambda each: _likeness_to_a_header(readings[each], count_known))
    headers = max(readings[separator], key=count_known, default=[])
    if not count_known(headers):
        raise ValueError(f"{path} has no header in its first {_TITLE_ROWS} rows. It needs one such as {example}.")
    # One parser reads every row, the title and the header too, so that none is skipped by a count of lines.
    width = max(map(len, readings[separator])) + _SPARE_COLUMNS
    cells = pd.read_csv(
        _text_of(content),
        sep=separator,
        header=None,
        names=range(width),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += 1
    n_known = [count_known(row) for row in cells.head(_TITLE_ROWS).to_numpy()]
    header_row = int(np.argmax(n_known))
    cells = cells.iloc[header_row:].astype("category")
    if b'"' in content:
        _check_quotes(path, cells, separator, count_known(headers))
    cells = cells.iloc[1:]
    for spare in cells.columns[len(headers) :]:
        blank = is_blank(cells[spare])
        if not blank.all():
            row = cells.index[blank.argmin()]
            raise ValueError(f"{path}, row {row}: there are more cells than the header has. {_TOO_MANY_CELLS}")
    return cells.iloc[:, : len(headers)].set_axis(headers, axis=1), separator


def read_csv(path: str, count_known: _HeaderCounter, example: str) -> tuple[pd.DataFrame, str]:
    """
    The cells as text, under their headers and their rows' numbers in a spreadsheet. Also the separator.

    :param count_known: How many of a row's cells are names of columns. The row with the most is the header.
    :param example: A header, for the message if there is none.
    """
    content = Path(path).read_bytes()
    try:
        if path.lower().endswith(".gz"):
            content = gzip.decompress(content)
        return _parse(path, content, count_known, example)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or no gzip file: {error}") from None
    except pd.errors.ParserError as error:
        if "EOF inside string" in str(error):
            advice = _STRAY_QUOTE
        else:
            advice = _TOO_MANY_CELLS
        raise ValueError(f"{path} cannot be read as CSV: {str(error).strip()}. {advice}") from None
    except UnicodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'. For a workbook or a Parquet file, you can also pass "
            "what pandas.read_excel or pandas.read_parquet gives."
        ) from None
