"""Reads several scenarios from one table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_robust.mdp.finite_mdp import FiniteMDP
from sb3_robust.mdp.readers.cells import read_labels, read_optional_numbers
from sb3_robust.mdp.readers.csv_file import is_blank
from sb3_robust.mdp.readers.rows import SCENARIO_COLUMNS, Rows, read_rows
from sb3_robust.mdp.readers.sheet import Sheet, read_sheet
from sb3_robust.mdp.readers.spelling import IF_MEANT, check_look_alikes, find_slips
from sb3_robust.planning.scenarios.matching import check_no_state_is_left_out
from sb3_robust.tables.layout import Label

_WEIGHT_COLUMNS = ("weight", "weights", "scenarioweight", "scenarioprobability", "prior")


def with_scenario_columns(sheet: Sheet) -> Sheet:
    """With the column scenario read, and the column weight unless it differs from row to row, as a load would."""
    sheet = sheet.take(*SCENARIO_COLUMNS)
    sheet.require("scenario")
    weighted = sheet.take(*_WEIGHT_COLUMNS)
    if "weight" not in weighted.columns:
        return sheet
    given = weighted.columns[~is_blank(weighted.columns["weight"])]
    n_agreeing = given.groupby(["scenario", "weight"], observed=True).size().groupby(level=0, observed=True).max().sum()
    return weighted if 2 * n_agreeing > len(given) else sheet


def _weight(weights: np.ndarray) -> float:
    distinct = np.unique(weights[~np.isnan(weights)])
    if len(distinct) != 1:
        raise ValueError(f"It needs one weight, but has {distinct.tolist()}. Give it one, or drop the column weight.")
    return float(distinct[0])


def _check_spelling(sheet: Sheet, names: list[Label], parts: list[Rows]) -> None:
    """A label that one scenario misspells throughout would pass for a state or an action of its own."""
    check_look_alikes(sheet, "scenarios", names)
    labels, n_actions = parts[0].labels, parts[0].shape[1]
    for axis, label_of in enumerate((labels.state, labels.action)):
        used = [np.unique(np.divmod(part.entries.pairs, n_actions)[axis]) for part in parts]
        counts = np.bincount(np.concatenate(used))
        partial = np.flatnonzero((counts > 0) & (counts < len(parts)))
        for own in used if len(partial) else ():
            lacking = np.setdiff1d(partial, own)
            for slip, meant in find_slips(map(label_of, np.intersect1d(partial, own)), map(label_of, lacking)):
                raise ValueError(
                    f"One scenario of {sheet.name} has {slip!r} where another has {meant!r}. If they are one, spell "
                    f"them alike. {IF_MEANT}"
                )


def read_scenarios(
    path_or_frame: Any, start: Any = None, *, state: str | Sequence[str] | None = None, check_spelling: bool = True
) -> dict[Label, FiniteMDP]:
    """
    Read a table that holds several MDPs.

    :param path_or_frame: A CSV file or a DataFrame as for :meth:`FiniteMDP.from_rows`, with one more column, scenario
        (or idoutcome). The rows may come in any order. A column weight gives :func:`solve_scenarios` its weights.
    :param start: A state, or ``{state: probability}``. By default, that of the column start_probability, or else
        uniform over the states that have rows in every scenario.
    :param state: The columns that make up the state, if it has several.
    :param check_spelling: Whether to refuse a label that seems to be a misspelling of another.
    :return: ``{name: FiniteMDP}``. All have the same labels in the same order.
    """
    sheet = with_scenario_columns(read_sheet(path_or_frame, state, check_spelling))
    rows, (names, [owners]) = read_rows(sheet), read_labels(sheet, "scenario")
    groups = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    parts = [rows.where(group) for group in groups]
    shared = ~np.any([part.is_terminal() for part in parts], axis=0)
    if not shared.any():
        raise ValueError(f"No state has rows in every scenario of {sheet.name}. Each scenario must be a whole table.")
    weights, scenarios = read_optional_numbers(sheet, "weight"), {}
    is_named_start = np.zeros(len(shared), dtype=bool)
    for name, part, group in zip(names, parts, groups, strict=True):
        try:
            first = part.named_start(start)
            scenarios[name] = FiniteMDP._of_rows(sheet, part, shared / shared.sum() if first is None else first)
            scenarios[name]._weight = _weight(weights[group]) if "weight" in sheet.columns else None
        except ValueError as error:
            raise ValueError(f"In the scenario {name!r} of {sheet.name}: {error}") from None
        if first is not None:
            is_named_start |= first > 0
    if sheet.check_spelling:
        rows.check_spelling(sheet, is_named_start, owners)
        _check_spelling(sheet, names, parts)
    check_no_state_is_left_out(scenarios)
    return scenarios
