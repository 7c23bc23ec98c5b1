"""Reads a table that has a row for each outcome."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.common import validation
from sb3_robust.mdp.policy_files import split_labels
from sb3_robust.mdp.readers.cells import as_label, read_labels, read_numbers, read_optional_numbers
from sb3_robust.mdp.readers.endings import table_endings
from sb3_robust.mdp.readers.headers import plain_name
from sb3_robust.mdp.readers.sheet import Sheet
from sb3_robust.mdp.readers.spelling import Outcomes, check_labels, check_marked_endings, check_unreached_states
from sb3_robust.tables.building import Bounds
from sb3_robust.tables.checks import checked_start
from sb3_robust.tables.layout import Entries, Label, Labels, TransitionTable, merged

SCENARIO_COLUMNS = ("scenario", "scenarios", "idoutcome")


def start_by_label(start: Any, states: Sequence[Label]) -> np.ndarray:
    """From a state, or from ``{state: probability}``."""
    indices, shares = {label: index for index, label in enumerate(states)}, np.zeros(len(states))
    for given, share in start.items() if isinstance(start, Mapping) else [(start, 1.0)]:
        label = as_label(given)
        index = indices.get(label, indices.get(str(label)))
        if index is None:
            raise ValueError(
                f"start names the state {given!r:.60}, which is not among the states {list(states[:5])}"
                f"{' ...' if len(states) > 5 else ''}. Pass a state, or a dict from states to probabilities."
            )
        shares[index] += validation.fraction("A probability in start", share)
    return checked_start(shares, len(states)) / shares.sum()


def check_rewards(sheet: Sheet, rewards: np.ndarray) -> None:
    wrong = ~(np.abs(rewards) <= np.finfo(np.float32).max)
    if wrong.any():
        value = rewards[wrong.argmax()] * (-1 if sheet.has_costs else 1)
        raise sheet.fault(wrong.argmax(), f"the {sheet.word_for('reward')} {value} is not finite, also as a float32.")


class Rows(NamedTuple):
    """A sheet's checked outcomes, in its order."""

    labels: Labels
    entries: Entries
    """With no probabilities if there are only bounds. A reward of -inf marks an illegal action."""
    bounds: Bounds | None
    start_shares: np.ndarray
    """The column start_probability. This and the next are NaN where they say nothing."""
    time_limits: np.ndarray

    def where(self, chosen: np.ndarray) -> "Rows":
        bounds = self.bounds and Bounds(*(each[chosen] for each in self.bounds))
        entries = self.entries.where(chosen)
        return Rows(self.labels, entries, bounds, self.start_shares[chosen], self.time_limits[chosen])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.labels.states or ()), len(self.labels.actions or ())

    def is_terminal(self) -> np.ndarray:
        """``[S]``: the states with no rows."""
        return np.bincount(self.entries.pairs // self.shape[1], minlength=self.shape[0]) == 0

    def is_entered(self) -> np.ndarray:
        """``[S]``: the states to which a row leads that is not marked as terminated."""
        return np.bincount(self.entries.next_states[~self.entries.terminated], minlength=self.shape[0]) > 0

    def named_start(self, start: Any) -> np.ndarray | None:
        """``[S]``: the caller's start, or else that of the column start_probability, if there is one."""
        if start is not None:
            return start_by_label(start, self.labels.states or ())
        is_given = ~np.isnan(self.start_shares)
        if not is_given.any():
            return None
        origins, shares = self.entries.pairs[is_given] // self.shape[1], np.zeros(self.shape[0])
        shares[origins] = self.start_shares[is_given]
        if (shares[origins] != self.start_shares[is_given]).any():
            raise ValueError("The rows of one state differ in their start_probability. Give each state one.")
        return checked_start(shares, len(shares), "Over the states, start_probability") / shares.sum()

    def time_limit(self) -> Any:
        limits = np.unique(self.time_limits[~np.isnan(self.time_limits)])
        if len(limits) > 1:
            raise ValueError(f"The rows differ in their max_episode_steps: {limits[0]:g} and {limits[1]:g}. Give one.")
        return limits.item() if len(limits) else None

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


def read_rows(sheet: Sheet) -> Rows:
    shares: tuple[str, ...] = ("lower", "upper") if {"lower", "upper"} & set(sheet.columns) else ("probability",)
    sheet.require("state", "action", "next_state", *shares, "reward")
    states, (origins, next_states) = read_labels(sheet, "state", "next_state")
    actions, [taken] = read_labels(sheet, "action")
    n_actions = len(actions)
    validation.check_size("The table of states and actions", len(states) * n_actions, "Share labels between actions.")
    shares = (*(name for name in ("probability",) if name in sheet.columns and name not in shares), *shares)
    rewards, *probabilities = read_numbers(sheet, "reward", *shares)
    for name, column in zip(shares, probabilities, strict=True):
        wrong = ~((column >= 0) & (column <= 1 + 1e-6))
        if wrong.any():
            raise sheet.fault(wrong.argmax(), f"the {name} {column[wrong.argmax()]:g} does not lie between 0 and 1.")
    check_rewards(sheet, np.where(rewards == -np.inf, 0.0, rewards))

    terminal = np.bincount(origins, minlength=len(states)) == 0
    marked = table_endings(sheet, terminal[next_states])
    given = dict(zip(shares, probabilities, strict=True))
    nominal, bounds = given.get("probability"), Bounds(given["lower"], given["upper"]) if "lower" in given else None
    if nominal is not None and bounds:
        wrong = (nominal < bounds.lower) | (nominal > bounds.upper)
        if wrong.any():
            raise sheet.fault(wrong.argmax(), "the probability does not lie between lower and upper.")
    entries = Entries(origins * n_actions + taken, nominal, next_states, rewards, marked)
    start_shares = read_optional_numbers(sheet, "start_probability")
    return Rows(
        Labels(states, actions), entries, bounds, start_shares, read_optional_numbers(sheet, "max_episode_steps")
    )


def has_scenarios(sheet: Sheet) -> bool:
    """Whether a column names scenarios, more than one of which give a whole distribution for some state and action."""
    headers = [header for header in sheet.others if plain_name(header) in SCENARIO_COLUMNS]
    if not headers:
        return False
    _, entries, bounds, *_ = read_rows(sheet)
    names = pd.factorize(np.asarray(sheet.others[headers[0]]))[0]
    # Where the column only names the outcomes of one distribution, all of them together sum to 1.
    shares = pd.Series(bounds.upper if bounds and entries.probabilities is None else entries.probabilities)
    is_whole = shares.groupby([entries.pairs, names]).sum() > 0.9
    return bool((is_whole.groupby(level=0).sum() > 1).any())


def frame_of(
    table: TransitionTable,
    labels: Labels,
    bounds: Bounds | None,
    state_columns: Sequence[str] | None,
    time_limit: int | None,
) -> pd.DataFrame:
    """What :func:`read_rows` reads back."""
    table = table if bounds else merged(table, keep_rewards_apart=True)
    entries, has_rows = table.entries(), table.has_rows()
    origins = entries.pairs // table.n_actions
    # A terminal state needs no rows, as long as others name it and end there.
    is_implied = np.zeros(table.n_states, dtype=bool)
    is_implied[entries.next_states[has_rows[origins]]] = True
    is_implied[entries.next_states[~entries.terminated]] = False
    is_written = has_rows | ~is_implied | (table.start_distribution > 0)
    kept = is_written[origins]
    entries = entries.where(kept)
    columns: dict[str, Any] = {}
    for prefix, states in (("", origins[kept]), ("next_", entries.next_states)):
        named = [*map(labels.state, states)]
        parts = split_labels("state", named, state_columns) if state_columns else {"state": named}
        columns |= {prefix + header: part for header, part in parts.items()}
        columns.setdefault("action", [*map(labels.action, entries.pairs % table.n_actions)])
    columns["probability"] = entries.probabilities
    if bounds:
        columns |= {"lower": bounds.lower[kept], "upper": bounds.upper[kept]}
    frame = pd.DataFrame(columns | {"reward": entries.rewards, "terminated": entries.terminated})
    if not np.allclose(table.start_distribution, is_written / is_written.sum(), rtol=1e-12, atol=0):
        frame["start_probability"] = table.start_distribution[origins[kept]]
    if time_limit is not None:
        frame["max_episode_steps"] = time_limit
    frame.attrs = {"state_columns": list(state_columns)} if state_columns else {}
    return frame
