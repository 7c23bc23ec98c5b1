"""
The transition table of a finite environment, as flat arrays. The planner and the compiled rollout share it.

A *pair* is a state and an action, with the number ``s * n_actions + a``. An *entry* is one outcome of a pair.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel

Label = Any
"""A user's name for a state or an action: a number, text, a tuple of those, or whatever else a DataFrame held."""


class TransitionTable(NamedTuple):
    """
    The outcomes of the pair ``(s, a)`` are the entries ``offsets[s * n_actions + a]`` up to the next offset.

    An action with no outcomes is illegal.
    """

    n_actions: int
    offsets: np.ndarray
    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    start_distribution: np.ndarray

    @property
    def n_states(self) -> int:
        return len(self.start_distribution)

    def legal(self) -> np.ndarray:
        return (np.diff(self.offsets) > 0).reshape(-1, self.n_actions)

    def pairs(self) -> np.ndarray:
        """``s * n_actions + a`` for each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def sum_by_pair(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.pairs(), weights, minlength=len(self.offsets) - 1)

    def has_rows(self) -> np.ndarray:
        """``[S]`` booleans. False for a terminal state, where every action ends the episode and earns nothing."""
        states = self.pairs() // self.n_actions
        is_real_move = ~self.terminated | (self.next_states != states) | (self.rewards != 0)
        return np.bincount(states, is_real_move) > 0

    def entries(self) -> "Entries":
        return Entries(self.pairs(), self.probabilities, self.next_states, self.rewards, self.terminated)

    def with_entries(self, entries: "Entries") -> "TransitionTable":
        return entries.to_table(self.n_actions, self.start_distribution)


class Entries(NamedTuple):
    """A table's outcomes in any order, each with its pair. A column is an array, a value to broadcast, or None."""

    pairs: Any
    probabilities: Any
    next_states: Any
    rewards: Any
    terminated: Any

    def where(self, chosen: np.ndarray) -> "Entries":
        columns = []
        for column in self:
            if column is not None:
                column = column[chosen]
            columns.append(column)
        return Entries._make(columns)

    @staticmethod
    def joined(*groups: "Entries") -> "Entries":
        """Within each group, the columns are broadcast."""
        flat_groups = []
        for group in groups:
            flat_groups.append([column.ravel() for column in np.broadcast_arrays(*group)])
        columns = [np.concatenate(parts) for parts in zip(*flat_groups, strict=True)]
        return Entries._make(columns)

    def to_table(self, n_actions: int, start_distribution: np.ndarray) -> TransitionTable:
        """The outcomes of a pair keep their order."""
        ordered = self
        if not (np.diff(self.pairs) >= 0).all():
            ordered = self.where(np.argsort(self.pairs, kind="stable"))
        n_pairs = len(start_distribution) * n_actions
        return TransitionTable(
            n_actions=n_actions,
            offsets=np.searchsorted(ordered.pairs, np.arange(n_pairs + 1)),
            probabilities=np.array(ordered.probabilities, np.float64),
            next_states=np.array(ordered.next_states, np.int64),
            rewards=np.array(ordered.rewards, np.float64),
            terminated=np.array(ordered.terminated, bool),
            start_distribution=start_distribution,
        )


class Labels(NamedTuple):
    """The user's names for the states and the actions. None stands for the numbers from 0."""

    states: Sequence[Label] | None = None
    actions: Sequence[Label] | None = None

    def state(self, index: int | np.integer) -> Label:
        if self.states is None:
            return int(index)
        return self.states[int(index)]

    def action(self, index: int | np.integer) -> Label:
        if self.actions is None:
            return int(index)
        return self.actions[int(index)]

    def pair(self, pair: int | np.integer, n_actions: int) -> str:
        return f"state {self.state(pair // n_actions)!r} and action {self.action(pair % n_actions)!r}"

    def positions(self, n_states: int) -> np.ndarray | None:
        """The states as places on a line, or None if their labels are not whole numbers."""
        if self.states is None:
            return np.arange(n_states, dtype=np.float64)
        if all(isinstance(each, int) for each in self.states):
            return np.array(self.states, np.float64)
        return None


NO_LABELS = Labels()


def merged(table: TransitionTable, keep_rewards_apart: bool) -> TransitionTable:
    """With each outcome listed once, and none of probability 0. Rewards that are not kept apart give their mean."""
    entries = table.entries()
    if not table.probabilities.all():
        entries = entries.where(table.probabilities > 0)
    elif ((np.diff(entries.pairs) > 0) | (np.diff(entries.next_states) > 0)).all():
        return table
    keys = [entries.terminated, entries.next_states, entries.pairs]  # lexsort takes the last as the primary one.
    if keep_rewards_apart:
        keys.insert(0, entries.rewards)
    order = np.lexsort(keys)
    is_first = np.zeros(len(order), dtype=bool)
    is_first[:1] = True
    for key in keys:
        sorted_key = key[order]
        is_first[1:] |= sorted_key[1:] != sorted_key[:-1]
    entries = entries.where(order)
    firsts = np.flatnonzero(is_first)
    distinct = entries.where(firsts)._replace(probabilities=np.add.reduceat(entries.probabilities, firsts))
    if not keep_rewards_apart:
        excess = entries.probabilities * (entries.rewards - distinct.rewards[np.cumsum(is_first) - 1])
        distinct.rewards[:] += np.add.reduceat(excess, firsts) / distinct.probabilities
    return table.with_entries(distinct)


@kernel
def _accumulate(offsets: np.ndarray, values: np.ndarray) -> None:
    for pair in range(len(offsets) - 1):
        for entry in range(offsets[pair] + 1, offsets[pair + 1]):
            values[entry] += values[entry - 1]


def cumulative_probabilities(table: TransitionTable) -> np.ndarray:
    """Each pair's running sums, rounded as ``np.cumsum`` rounds them."""
    cumulative = table.probabilities.copy()
    _accumulate(table.offsets, cumulative)
    return cumulative


@inline
def pick(cumulative: np.ndarray, first: int, end: int, draw: float) -> int:
    """Gymnasium's ``categorical_sample``: the first entry whose running sum exceeds ``draw``, or else ``first``."""
    entry = first
    stride = 1
    while 4 * stride <= end - first:
        stride *= 4
    # A search in base 4. Counting has no branch to mispredict, and three probes cover a slippery move at once.
    while stride > 0:
        n_passed = 0
        for probe in range(1, 4):
            n_passed += cumulative[np.uint64(min(entry + probe * stride, end) - 1)] <= draw
        entry += n_passed * stride
        stride = stride >> 2
    if entry < end:
        return entry
    return first
