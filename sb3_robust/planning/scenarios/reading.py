"""Reads several scenarios from one table."""

from collections.abc import Callable, Sequence

import numpy as np

from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, mdp_of_rows, set_weight
from sb3_robust.planning.mdp.readers.cells import read_labels, read_optional_numbers
from sb3_robust.planning.mdp.readers.csv_file import is_blank
from sb3_robust.planning.mdp.readers.rows import SCENARIO_COLUMNS, Rows, Start, read_rows
from sb3_robust.planning.mdp.readers.sheet import Sheet, Source, read_sheet
from sb3_robust.planning.mdp.readers.spelling import IF_MEANT, check_look_alikes, find_slips
from sb3_robust.planning.scenarios.matching import check_no_state_is_left_out

_WEIGHT_COLUMNS = ("weight", "weights", "scenarioweight", "scenarioprobability", "prior")


def with_scenario_columns(sheet: Sheet) -> Sheet:
    """With the column scenario read, and the column weight unless it differs from row to row, as a load would."""
    sheet = sheet.take(*SCENARIO_COLUMNS)
    sheet.require("scenario")
    weighted = sheet.take(*_WEIGHT_COLUMNS)
    if "weight" not in weighted.columns:
        return sheet
    given = weighted.columns[~is_blank(weighted.columns["weight"])]
    n_rows_by_weight = given.groupby(["scenario", "weight"], observed=True).size()
    n_agreeing = n_rows_by_weight.groupby(level=0, observed=True).max().sum()
    if 2 * n_agreeing > len(given):
        return weighted
    return sheet


def _weight(weights: np.ndarray) -> float:
    distinct = np.unique(weights[~np.isnan(weights)])
    if len(distinct) != 1:
        raise ValueError(f"It needs one weight, but has {distinct.tolist()}. Give it one, or drop the column weight.")
    return float(distinct[0])


def _check_spelt_alike(sheet: Sheet, used: list[np.ndarray], label_of: Callable[[int], Label]) -> None:
    """:param used: For each scenario, the states or the actions that it has rows for."""
    n_scenarios = np.bincount(np.concatenate(used))
    only_in_some = np.flatnonzero((n_scenarios > 0) & (n_scenarios < len(used)))
    if len(only_in_some) == 0:
        return
    for own in used:
        present = map(label_of, np.intersect1d(only_in_some, own))
        lacking = map(label_of, np.setdiff1d(only_in_some, own))
        for slip, meant in find_slips(present, lacking):
            raise ValueError(
                f"One scenario of {sheet.name} has {slip!r} where another has {meant!r}. If they are one, spell them "
                f"alike. {IF_MEANT}"
            )


def _check_spelling(sheet: Sheet, names: list[Label], parts: list[Rows]) -> None:
    """A label that one scenario misspells throughout would pass for a state or an action of its own."""
    check_look_alikes(sheet, "scenarios", names)
    labels = parts[0].labels
    n_actions = parts[0].shape[1]
    _check_spelt_alike(sheet, [np.unique(part.entries.pairs // n_actions) for part in parts], labels.state)
    _check_spelt_alike(sheet, [np.unique(part.entries.pairs % n_actions) for part in parts], labels.action)


def read_scenarios(
    path_or_frame: Source,
    start: Start | None = None,
    *,
    state: str | Sequence[str] | None = None,
    check_spelling: bool = True,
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
    rows = read_rows(sheet)
    names, [owners] = read_labels(sheet, "scenario")
    groups = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    parts = [rows.where(group) for group in groups]
    shared = ~np.any([part.is_terminal() for part in parts], axis=0)
    if not shared.any():
        raise ValueError(f"No state has rows in every scenario of {sheet.name}. Each scenario must be a whole table.")
    weights = read_optional_numbers(sheet, "weight")
    scenarios = {}
    is_named_start = np.zeros(len(shared), dtype=bool)
    for name, part, group in zip(names, parts, groups, strict=True):
        try:
            named_start = part.named_start(start)
            if named_start is None:
                start_distribution = shared / shared.sum()
            else:
                start_distribution = named_start
            scenarios[name] = mdp_of_rows(part, start_distribution, sheet.state_columns)
            if "weight" in sheet.columns:
                set_weight(scenarios[name], _weight(weights[group]))
        except ValueError as error:
            raise ValueError(f"In the scenario {name!r} of {sheet.name}: {error}") from None
        if named_start is not None:
            is_named_start |= named_start > 0
    if sheet.check_spelling:
        rows.check_spelling(sheet, is_named_start, owners)
        _check_spelling(sheet, names, parts)
    check_no_state_is_left_out(scenarios)
    return scenarios
