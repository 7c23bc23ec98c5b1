"""Counts the outcomes of each state and action in a log."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.common import validation
from sb3_robust.kernels.tables.layout import Entries, Labels
from sb3_robust.planning.mdp.readers.rows import Start, start_by_label
from sb3_robust.planning.mdp.readers.sheet import Sheet
from sb3_robust.planning.offline.episodes import check_endings_are_marked, find_episodes
from sb3_robust.planning.offline.reset_rows import without_reset_rows
from sb3_robust.planning.offline.steps import read_steps


class Counts(NamedTuple):
    labels: Labels
    outcomes: Entries
    """The distinct ones, with counts in place of probabilities."""
    by_pair: np.ndarray
    """``[S, A]``."""
    start: np.ndarray
    n_starts: float
    """How many episodes the start was estimated from. Infinite if it was given."""
    row_outcomes: np.ndarray
    """For each row, the index of its outcome."""
    row_episodes: np.ndarray
    state_columns: tuple[str, ...] | None
    may_end: bool
    """Whether the log has a column for endings, even one that marks none."""

    def logged_policy(self) -> np.ndarray:
        """``[S, A]``: the mix of actions in each state, which is all 0 where the log never acts."""
        return self.by_pair / np.maximum(self.by_pair.sum(axis=1, keepdims=True), 1)

    def of_rows(self, chosen: np.ndarray) -> "Counts":
        """Those of a part of the log. An outcome keeps its index, even with a count of 0."""
        outcomes = self.row_outcomes[chosen]
        counted = self.outcomes._replace(probabilities=np.bincount(outcomes, minlength=len(self.outcomes.pairs)))
        by_pair = np.bincount(counted.pairs, counted.probabilities, self.by_pair.size).astype(np.int64)
        return self._replace(
            outcomes=counted,
            by_pair=by_pair.reshape(self.by_pair.shape),
            row_outcomes=outcomes,
            row_episodes=self.row_episodes[chosen],
        )


def _check_is_no_summary(sheet: Sheet, n_moves: int, n_outcomes: int, n_rewards: int) -> None:
    """A table whose probabilities have another name, or a log's counts, would pass for a log of one row an outcome."""
    n_rows = len(sheet.columns)
    if sheet.others and n_outcomes == n_rows > 1 and (n_moves == n_rows or 2 * n_rewards <= n_rows):
        raise ValueError(
            f"No transition occurs twice in {sheet.name}, so it looks like a table, and these columns were not read: "
            f"{', '.join(sheet.others)}. For a table, name one probability, or two lower and upper. For a log, which "
            "has a row for each step, drop them."
        )


def count_log(sheet: Sheet, start: Start | None, drop_reset_rows: bool | None) -> Counts:
    drop_reset_rows = validation.flag_or_none("drop_reset_rows", drop_reset_rows)
    steps, labels = read_steps(sheet)
    steps = without_reset_rows(steps, drop_reset_rows)
    states = labels.states or ()
    n_actions = len(labels.actions or ())

    # Hashing, in two stages so that the keys fit, keeps the time in proportion to the rows.
    pairs = steps.states * n_actions + steps.actions
    moves, distinct_moves = pd.factorize((pairs * len(states) + steps.next_states) * 2 + steps.terminated)
    reward_codes, distinct_rewards = pd.factorize(steps.rewards)
    outcomes, distinct = pd.factorize(moves * len(distinct_rewards) + reward_codes)
    _check_is_no_summary(sheet, len(distinct_moves), len(distinct), len(distinct_rewards))
    examples = np.empty(len(distinct), dtype=np.int64)  # A row for each outcome.
    examples[outcomes] = np.arange(len(outcomes))
    counted = Entries(
        pairs=pairs[examples],
        probabilities=np.bincount(outcomes),
        next_states=steps.next_states[examples],
        rewards=steps.rewards[examples],
        terminated=steps.terminated[examples],
    )
    by_pair = np.bincount(pairs, minlength=len(states) * n_actions).reshape(len(states), n_actions)
    episodes, first_states = find_episodes(
        steps, needs_starts=start is None, has_episode_column="episode" in sheet.columns
    )
    check_endings_are_marked(sheet, steps, labels, len(first_states))
    if start is None:
        start_distribution = np.bincount(first_states, minlength=len(states)) / len(first_states)
        n_starts = float(len(first_states))
    else:
        start_distribution = start_by_label(start, states)
        n_starts = math.inf
    return Counts(
        labels=labels,
        outcomes=counted,
        by_pair=by_pair,
        start=start_distribution,
        n_starts=n_starts,
        row_outcomes=outcomes,
        row_episodes=episodes,
        state_columns=sheet.state_columns,
        may_end="terminated" in sheet.columns or "done" in sheet.columns,
    )
