"""Turns the cells of a sheet into numbers, flags and labels, or names the row at fault."""

import re
import unicodedata
from numbers import Real

import numpy as np
import pandas as pd

from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.mdp.readers.csv_file import is_blank
from sb3_robust.planning.mdp.readers.sheet import Sheet

FLAGS = {
    **dict.fromkeys(("true", "yes", "t", "y"), True),
    **dict.fromkeys(("false", "no", "f", "n"), False),
}
# With a leading zero it is a code, such as a postcode, and stays text.
_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*)(\.0+)?")
_DECIMAL = re.compile(r"-?\d+\.\d+")
_SAVED_BY_NUMPY = re.compile(r"-?\d\.\d{18}e[-+]\d+")
# From here on a float cannot tell one whole number from the next.
_LARGEST_EXACT = 2.0**53
# Spreadsheets write 12 digits and more as 1.23457E+11.
_ROUNDED_TEXT = re.compile(r"-?\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)")
_DECIMAL_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?%?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_SPACE_IN_A_NUMBER = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
_NO_NUMBER = "is not a number like 0.25."
_UNCLEAR = "is unclear, as the file may have decimal commas or thousands separators. Write numbers like 1234.5."


def _column(sheet: Sheet, name: str) -> pd.Series:
    """The column ``name``, with nothing missing."""
    column = sheet.columns[name]
    blank = is_blank(column)
    if blank.any():
        raise sheet.fault(blank.argmax(), f"the {sheet.word_for(name)} is missing. Fill it in, or remove the row.")
    return column


def _distinct_texts(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, values = pd.factorize(column)
    return codes, pd.Series(np.asarray(values, dtype=object)).astype(str).str.strip()


def _as_plain_numbers(cells: pd.Series) -> pd.Series:
    """Without what cannot be misread: an accountant's brackets for a minus, and thousands that are clearly marked."""
    if not cells.str.contains("[(, \xa0\u202f]").any():
        return cells
    cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    cells = cells.str.replace(_SPACE_IN_A_NUMBER, "", regex=True)
    for mark, decimal in ((",", "."), (".", ",")):
        grouped = rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"
        if cells.str.fullmatch(rf"{grouped}[{decimal}]\d+").any():
            cells = cells.mask(cells.str.fullmatch(rf"{grouped}([{decimal}]\d+)?"), cells.str.replace(mark, ""))
    return cells


def _unclear_mark(cells: pd.Series, separator: str | None) -> str:
    """Which of the point and the comma is not the decimal mark of these cells."""
    commas = cells[cells.str.contains(",")]
    if len(commas) or separator in (None, ","):
        is_decimal_comma = commas.str.fullmatch(_DECIMAL_COMMA) & ~commas.str.fullmatch(_THOUSANDS)
        if is_decimal_comma.any():
            return "."
        return ","
    # Such a file may well come from where 1.200 is twelve hundred, unless one of its points cannot mean that.
    points = cells[cells.str.contains(".", regex=False)]
    if points.str.fullmatch(_THOUSANDS).all():
        return "."
    return ","


def read_numbers(sheet: Sheet, *names: str) -> list[np.ndarray]:
    """Columns of numbers. They are read together, since one may show what a comma means in the others."""
    results = {}
    codes = {}
    texts = {}
    for name in names:
        column = _column(sheet, name)
        if isinstance(column.iloc[0], tuple):
            raise ValueError(f"{sheet.name} must have one {name} a row, not {len(column.iloc[0])}.")
        if pd.api.types.is_numeric_dtype(column):
            results[name] = column.to_numpy(np.float64)
        else:
            codes[name], texts[name] = _distinct_texts(column)
    if texts:
        plain = _as_plain_numbers(pd.concat(texts))
        is_unclear = plain.str.contains(_unclear_mark(plain, sheet.separator), regex=False)
    for name, cells in texts.items():
        numbers = np.array([_parse_number(text) for text in plain[name].tolist()])
        results[name] = numbers[codes[name]]
        faults = {_UNCLEAR: is_unclear[name].to_numpy(), _NO_NUMBER: np.isnan(numbers)}
        for problem, is_wrong_text in faults.items():
            if is_wrong_text.any():
                row = is_wrong_text[codes[name]].argmax()
                raise sheet.fault(row, f"the {sheet.word_for(name)} {cells[codes[name][row]]!r} {problem}")
    if sheet.has_costs and "reward" in results:
        results["reward"] = 0.0 - results["reward"]
    return [results[name] for name in names]


def read_optional_numbers(sheet: Sheet, name: str) -> np.ndarray:
    """NaN for a blank cell, and for all if the column is absent."""
    numbers = np.full(len(sheet.columns), np.nan)
    if name in sheet.columns and not is_blank(sheet.columns[name]).all():
        given = ~is_blank(sheet.columns[name])
        [numbers[given]] = read_numbers(sheet._replace(columns=sheet.columns[given]), name)
    return numbers


def _parse_number(text: str) -> float:
    text = text.replace("\N{MINUS SIGN}", "-").replace(",", ".")
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return float(text)
    except ValueError:
        return np.nan


def _parse_flag(text: str) -> bool | float:
    """NaN for a cell that is no flag."""
    if text.lower() in FLAGS:
        return FLAGS[text.lower()]
    number = _parse_number(text)
    if number in (0, 1):
        return number == 1
    return np.nan


def read_flags(sheet: Sheet, name: str) -> np.ndarray:
    """All False if the column is absent."""
    if name not in sheet.columns:
        return np.zeros(len(sheet.columns), dtype=bool)
    column = sheet.columns[name]
    blank = is_blank(column)
    # People often mark only the rows where it is true.
    if blank.any():
        _, marks = _distinct_texts(column[~blank])
        if marks.map(_parse_flag).eq(True).all():
            return ~blank
    codes, cells = _distinct_texts(_column(sheet, name))
    flags = cells.map(_parse_flag)
    wrong = flags.isna().to_numpy()[codes]
    if wrong.any():
        raise sheet.fault(wrong.argmax(), f"{name} must be true, false, 1 or 0, not {cells[codes[wrong.argmax()]]!r}.")
    return flags.to_numpy(bool)[codes]


def _label_from_text(text: str) -> Label:
    text = unicodedata.normalize("NFC", text.strip())
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text.partition(".")[0])
    if _SAVED_BY_NUMPY.fullmatch(text):
        return as_label(float(text))
    # Only if it would be written back the same: 1.10 may be another section than 1.1.
    if _DECIMAL.fullmatch(text) and repr(float(text)) == text:
        return float(text)
    return text


def as_label(value: object) -> Label:
    """One form for a label, whether it came as 3, 3.0 or " 3"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        if len(value) == 1:
            return as_label(value[0])
        return tuple(map(as_label, value))
    if isinstance(value, str):
        return _label_from_text(value)
    if isinstance(value, Real) and float(value).is_integer():
        return int(value)  # type: ignore[call-overload]
    return value


def _is_rounded(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_rounded, value))
    if isinstance(value, str) and _SAVED_BY_NUMPY.fullmatch(value):
        value = float(value)
    if isinstance(value, float):
        return _LARGEST_EXACT <= abs(value) < np.inf
    return isinstance(value, str) and bool(_ROUNDED_TEXT.fullmatch(value))


def _distinct(sheet: Sheet, name: str) -> tuple[np.ndarray, list[Label]]:
    codes, uniques = pd.factorize(_column(sheet, name))
    values = uniques.tolist()
    rounded = next(filter(_is_rounded, values), None)
    if rounded is not None:
        raise sheet.fault(
            (codes == values.index(rounded)).argmax(),
            f"the {name} {rounded} is a large id that went through a float, and may have lost digits. Keep such ids "
            "as text or whole numbers. In pandas, call convert_dtypes() before anything makes a cell blank.",
        )
    return codes, values


def read_labels(sheet: Sheet, *names: str) -> tuple[list[Label], list[np.ndarray]]:
    """The labels that some columns share, and each column as indices. Whole numbers are sorted, text is as met."""
    indices: dict[Label, int] = {}
    columns = []
    for name in names:
        codes, values = _distinct(sheet, name)
        value_indices = [indices.setdefault(as_label(value), len(indices)) for value in values]
        columns.append(np.array(value_indices)[codes])
    labels = list(indices)
    if all(isinstance(label, int) for label in labels):
        order = np.array(sorted(range(len(labels)), key=labels.__getitem__))
    else:
        order = pd.unique(np.column_stack(columns).ravel())
    places = np.argsort(order)
    return [labels[index] for index in order], [places[column] for column in columns]
