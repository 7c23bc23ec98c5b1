"""Reads a table that has a row for each outcome."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from sb3_robust.common import validation
from sb3_robust.kernels.tables.building import Bounds
from sb3_robust.kernels.tables.checks import checked_start
from sb3_robust.kernels.tables.layout import Entries, Label, Labels, TransitionTable, merged
from sb3_robust.planning.mdp.policy_files import split_labels
from sb3_robust.planning.mdp.readers.cells import as_label, read_labels, read_numbers, read_optional_numbers
from sb3_robust.planning.mdp.readers.endings import table_endings
from sb3_robust.planning.mdp.readers.headers import plain_name
from sb3_robust.planning.mdp.readers.sheet import Sheet
from sb3_robust.planning.mdp.readers.spelling import (
    Outcomes,
    check_labels,
    check_marked_endings,
    check_unreached_states,
)

SCENARIO_COLUMNS = ("scenario", "scenarios", "idoutcome")
Start: TypeAlias = Label | Mapping[Label, float]
"""A state, or ``{state: probability}``."""


def start_by_label(start: Start, states: Sequence[Label]) -> np.ndarray:
    """``[S]`` probabilities."""
    if isinstance(start, Mapping):
        named = list(start.items())
    else:
        named = [(start, 1.0)]
    indices = {label: index for index, label in enumerate(states)}
    probabilities = np.zeros(len(states))
    for given, probability in named:
        label = as_label(given)
        index = indices.get(label, indices.get(str(label)))
        if index is None:
            more = " ..." if len(states) > 5 else ""
            raise ValueError(
                f"start names the state {given!r:.60}, which is not among the states {list(states[:5])}{more}. "
                "Pass a state, or a dict from states to probabilities."
            )
        probabilities[index] += validation.fraction("A probability in start", probability)
    return checked_start(probabilities, len(states)) / probabilities.sum()


def check_rewards(sheet: Sheet, rewards: np.ndarray) -> None:
    wrong = ~(np.abs(rewards) <= np.finfo(np.float32).max)
    if wrong.any():
        row = wrong.argmax()
        as_written = -rewards[row] if sheet.has_costs else rewards[row]
        raise sheet.fault(row, f"the {sheet.word_for('reward')} {as_written} is not finite, also as a float32.")


class Rows(NamedTuple):
    """A sheet's checked outcomes, in its order."""

    labels: Labels
    entries: Entries
    """With no probabilities if there are only bounds. A reward of -inf marks an illegal action."""
    bounds: Bounds | None
    start_probabilities: np.ndarray
    """The column start_probability. This and the next are NaN where they say nothing."""
    time_limits: np.ndarray

    def where(self, chosen: np.ndarray) -> "Rows":
        bounds = None
        if self.bounds is not None:
            bounds = Bounds(self.bounds.lower[chosen], self.bounds.upper[chosen])
        entries = self.entries.where(chosen)
        return Rows(self.labels, entries, bounds, self.start_probabilities[chosen], self.time_limits[chosen])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.labels.states or ()), len(self.labels.actions or ())

    def is_terminal(self) -> np.ndarray:
        """``[S]``: the states with no rows."""
        return np.bincount(self.entries.pairs // self.shape[1], minlength=self.shape[0]) == 0

    def is_entered(self) -> np.ndarray:
        """``[S]``: the states to which a row leads that is not marked as terminated."""
        return np.bincount(self.entries.next_states[~self.entries.terminated], minlength=self.shape[0]) > 0

    def named_start(self, start: Start | None) -> np.ndarray | None:
        """``[S]``: the caller's start, or else that of the column start_probability, if there is one."""
        if start is not None:
            return start_by_label(start, self.labels.states or ())
        is_given = ~np.isnan(self.start_probabilities)
        if not is_given.any():
            return None
        states = self.entries.pairs[is_given] // self.shape[1]
        probabilities = np.zeros(self.shape[0])
        probabilities[states] = self.start_probabilities[is_given]
        if (probabilities[states] != self.start_probabilities[is_given]).any():
            raise ValueError("The rows of one state differ in their start_probability. Give each state one.")
        checked = checked_start(probabilities, len(probabilities), "Over the states, start_probability")
        return checked / probabilities.sum()

    def time_limit(self) -> int | None:
        limits = np.unique(self.time_limits[~np.isnan(self.time_limits)])
        if len(limits) > 1:
            raise ValueError(f"The rows differ in their max_episode_steps: {limits[0]:g} and {limits[1]:g}. Give one.")
        if len(limits) == 0:
            return None
        return limits.item()

    def check_spelling(self, sheet: Sheet, named_start: np.ndarray | None, scenarios: np.ndarray | int = 0) -> None:
        """:param scenarios: The number of each row's scenario."""
        if not sheet.check_spelling:
            return
        n_states, n_actions = self.shape
        states = self.labels.states or ()
        pairs = self.entries.pairs
        next_states = self.entries.next_states
        outcomes = Outcomes(next_states, scenarios * n_states * n_actions + pairs)
        has_rows = ~self.is_terminal()
        is_entered = self.is_entered()
        check_labels(sheet, self.labels, has_rows, is_entered, outcomes)
        check_marked_endings(sheet, states, is_entered & ~has_rows)

        is_reached = np.zeros(n_states, dtype=bool)
        is_reached[next_states[next_states != pairs // n_actions]] = True
        if named_start is None:  # The first state is often unreached, and its name may well be near an ending's.
            is_reached &= has_rows
        else:
            is_reached |= named_start > 0
        legal = np.zeros(self.shape, dtype=bool)
        legal.flat[pairs] = True
        check_unreached_states(sheet, states, legal, is_reached, outcomes)


def _read_rewards_and_probabilities(sheet: Sheet, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rewards, and the columns of probabilities or bounds by their ``names``."""
    rewards, *columns = read_numbers(sheet, "reward", *names)
    probabilities = dict(zip(names, columns, strict=True))
    for name, column in probabilities.items():
        wrong = ~((column >= 0) & (column <= 1 + 1e-6))
        if wrong.any():
            raise sheet.fault(wrong.argmax(), f"the {name} {column[wrong.argmax()]:g} does not lie between 0 and 1.")
    check_rewards(sheet, np.where(rewards == -np.inf, 0.0, rewards))
    return rewards, probabilities


def read_rows(sheet: Sheet) -> Rows:
    has_bounds = "lower" in sheet.columns or "upper" in sheet.columns
    probability_columns = ["lower", "upper"] if has_bounds else ["probability"]
    sheet.require("state", "action", "next_state", *probability_columns, "reward")
    if has_bounds and "probability" in sheet.columns:
        probability_columns.insert(0, "probability")

    states, (origins, next_states) = read_labels(sheet, "state", "next_state")
    actions, [taken] = read_labels(sheet, "action")
    n_actions = len(actions)
    validation.check_size("The table of states and actions", len(states) * n_actions, "Share labels between actions.")
    rewards, probabilities = _read_rewards_and_probabilities(sheet, probability_columns)
    is_terminal = np.bincount(origins, minlength=len(states)) == 0
    terminated = table_endings(sheet, is_terminal[next_states])

    nominal = probabilities.get("probability")
    bounds = None
    if has_bounds:
        bounds = Bounds(probabilities["lower"], probabilities["upper"])
    if nominal is not None and bounds is not None:
        wrong = (nominal < bounds.lower) | (nominal > bounds.upper)
        if wrong.any():
            raise sheet.fault(wrong.argmax(), "the probability does not lie between lower and upper.")
    return Rows(
        labels=Labels(states, actions),
        entries=Entries(origins * n_actions + taken, nominal, next_states, rewards, terminated),
        bounds=bounds,
        start_probabilities=read_optional_numbers(sheet, "start_probability"),
        time_limits=read_optional_numbers(sheet, "max_episode_steps"),
    )


def has_scenarios(sheet: Sheet) -> bool:
    """Whether a column names scenarios, more than one of which give a whole distribution for some state and action."""
    headers = [header for header in sheet.others if plain_name(header) in SCENARIO_COLUMNS]
    if not headers:
        return False
    rows = read_rows(sheet)
    scenarios, _ = pd.factorize(np.asarray(sheet.others[headers[0]]))
    probabilities = rows.entries.probabilities
    if probabilities is None and rows.bounds is not None:
        probabilities = rows.bounds.upper
    # Where the column only names the outcomes of one distribution, all of them together sum to 1.
    is_whole = pd.Series(probabilities).groupby([rows.entries.pairs, scenarios]).sum() > 0.9
    return bool((is_whole.groupby(level=0).sum() > 1).any())


def _state_columns(
    states: np.ndarray, labels: Labels, headers: Sequence[str] | None, prefix: str
) -> dict[str, Sequence[Label]]:
    named = [labels.state(state) for state in states]
    if not headers:
        return {f"{prefix}state": named}
    return {prefix + header: part for header, part in split_labels("state", named, headers).items()}


def frame_of(
    table: TransitionTable,
    labels: Labels,
    bounds: Bounds | None,
    state_columns: Sequence[str] | None,
    time_limit: int | None,
) -> pd.DataFrame:
    """What :func:`read_rows` reads back."""
    if bounds is None:
        table = merged(table, keep_rewards_apart=True)
    entries = table.entries()
    has_rows = table.has_rows()
    origins = entries.pairs // table.n_actions
    # A terminal state needs no rows, as long as others name it and end there.
    is_implied = np.zeros(table.n_states, dtype=bool)
    is_implied[entries.next_states[has_rows[origins]]] = True
    is_implied[entries.next_states[~entries.terminated]] = False
    is_written = has_rows | ~is_implied | (table.start_distribution > 0)
    kept = is_written[origins]
    entries = entries.where(kept)

    columns: dict[str, Sequence[Label] | np.ndarray] = {}
    columns.update(_state_columns(origins[kept], labels, state_columns, prefix=""))
    columns.setdefault("action", [labels.action(action) for action in entries.pairs % table.n_actions])
    columns.update(_state_columns(entries.next_states, labels, state_columns, prefix="next_"))
    columns["probability"] = entries.probabilities
    if bounds is not None:
        columns["lower"] = bounds.lower[kept]
        columns["upper"] = bounds.upper[kept]
    columns["reward"] = entries.rewards
    columns["terminated"] = entries.terminated
    frame = pd.DataFrame(columns)
    if not np.allclose(table.start_distribution, is_written / is_written.sum(), rtol=1e-12, atol=0):
        frame["start_probability"] = table.start_distribution[origins[kept]]
    if time_limit is not None:
        frame["max_episode_steps"] = time_limit
    if state_columns:
        frame.attrs["state_columns"] = list(state_columns)
    return frame
