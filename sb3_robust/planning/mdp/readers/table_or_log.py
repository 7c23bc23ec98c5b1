"""
Tells a table from a log.

A table has probabilities. But a log may note some too, such as that of each action taken. So the rows decide: those of
a table sum to 1 for each state and action, and those of a log repeat or follow each other in time. In doubt the sheet
is a table, whose reader then says which sum is wrong.
"""

import numpy as np
import pandas as pd

from sb3_robust.planning.mdp.readers.cells import read_optional_numbers
from sb3_robust.planning.mdp.readers.headers import plain_name
from sb3_robust.planning.mdp.readers.rows import SCENARIO_COLUMNS
from sb3_robust.planning.mdp.readers.sheet import Sheet

_COLUMNS_OF_A_STEP = ("state", "action", "next_state", "reward")
_PROBABILITY_COLUMNS = ("probability", "lower", "upper")
# More than rounding can move a sum.
_SLACK = 0.06
# In fewer rows, repeats may be a mistake and an order may be chance.
_FEWEST_ROWS = 10
# How often a table may have been pasted below itself by mistake.
_MOST_COPIES = 3


def has_probabilities(sheet: Sheet) -> bool:
    return any(name in sheet.columns for name in _PROBABILITY_COLUMNS)


def is_table(sheet: Sheet) -> bool:
    if not has_probabilities(sheet):
        return False
    if not all(name in sheet.columns for name in _COLUMNS_OF_A_STEP):
        return True
    has_episodes = "episode" in sheet.columns
    pairs = _pairs(sheet)
    try:
        sums = _sums_by_pair(sheet, pairs)
    except ValueError:  # The cells are no numbers.
        return not has_episodes
    sums_to_one = np.abs(sums - 1) <= _SLACK
    if has_episodes:
        return bool(sums_to_one.all())
    if sums_to_one.mean() >= 0.5 or len(sums) < _FEWEST_ROWS or _is_stack_of_tables(sheet, sums):
        return True
    return not (_rows_repeat(sheet, pairs, sums) or _rows_follow_each_other(sheet))


def _groups(*columns: pd.Series | np.ndarray) -> np.ndarray:
    """For each row, a number from 0 that it shares with the rows that agree in all these columns."""
    groups = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        groups, _ = pd.factorize(groups * len(values) + codes)
    return groups


def _pairs(sheet: Sheet) -> np.ndarray:
    """For each row, a number for its state and action in its scenario."""
    scenarios = [pd.Series(column) for header, column in sheet.others.items() if plain_name(header) in SCENARIO_COLUMNS]
    return _groups(sheet.columns["state"], sheet.columns["action"], *scenarios)


def _sums_by_pair(sheet: Sheet, pairs: np.ndarray) -> np.ndarray:
    """For each row, the sum of its pair's probabilities. Between bounds, it is the sum that is nearest to 1."""
    sums = {}
    for name in _PROBABILITY_COLUMNS:
        if name in sheet.columns:
            probabilities = np.nan_to_num(read_optional_numbers(sheet, name))
            if probabilities.max() > 1 + _SLACK:  # Percentages.
                probabilities = probabilities / 100
            sums[name] = np.bincount(pairs, probabilities)[pairs]
    if "probability" in sums:
        return sums["probability"]
    return np.clip(1.0, sums.get("lower", 0.0), sums.get("upper", np.inf))


def _is_stack_of_tables(sheet: Sheet, sums: np.ndarray) -> bool:
    """Whether the sums are those of a few copies of a table, or of scenarios in a column with an unknown name."""
    n_tables = np.round(np.median(sums))
    if n_tables < 2 or np.mean(np.abs(sums - n_tables) <= _SLACK) < 0.9:
        return False
    if n_tables <= _MOST_COPIES:
        return True
    # The runs of a log whose actions are all certain have such sums too.
    if (read_optional_numbers(sheet, "probability") == 1).all():
        return False
    columns = [np.asarray(column) for column in sheet.others.values() if isinstance(column, pd.Series | list)]
    return any(len(np.unique(column.astype(str))) == n_tables for column in columns)


def _rows_repeat(sheet: Sheet, pairs: np.ndarray, sums: np.ndarray) -> bool:
    """Whether each outcome has two rows or more, on average."""
    outcomes = _groups(pairs, sheet.columns["next_state"])
    # A table may list a move once for each of its rewards, but its sums then stay near 1.
    if np.median(sums) < 2:
        outcomes = _groups(outcomes, sheet.columns["reward"])
    return bool(2 * (outcomes.max() + 1) <= len(outcomes))


def _rows_follow_each_other(sheet: Sheet) -> bool:
    """Whether most moves to another state are followed by a row from that state."""
    states = sheet.columns["state"].to_numpy(dtype=object, na_value=None)
    next_states = sheet.columns["next_state"].to_numpy(dtype=object, na_value=None)
    moves_on = (next_states != states)[:-1]
    is_followed = next_states[:-1] == states[1:]
    return bool(moves_on.sum() >= _FEWEST_ROWS and is_followed[moves_on].mean() >= 0.75)
