"""The transition table of a finite environment, as flat arrays."""

from typing import Any, NamedTuple

import numpy as np

from sb3_robust.common.validation import PROBABILITY_SLACK
from sb3_robust.kernels.jit import inline, kernel


class Table(NamedTuple):
    """The outcomes of the pair ``(s, a)`` are the entries ``offsets[s * n_actions + a]`` up to the next offset."""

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

    def pairs(self) -> np.ndarray:
        """``s * n_actions + a`` for each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def sum_by_pair(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.pairs(), weights, minlength=len(self.offsets) - 1)


def check_table(table: Table) -> Table:
    """Make sure that the table is a Markov decision process, and that kernels can index with it."""
    if table.n_states < 1 or table.n_actions < 1:
        raise ValueError("An MDP needs at least one state and one action.")
    if not ((table.next_states >= 0) & (table.next_states < table.n_states)).all():
        raise ValueError(f"The table leads to a state outside 0 to {table.n_states - 1}.")
    if not (np.abs(table.rewards) <= np.finfo(np.float32).max).all():
        raise ValueError("The table's rewards must be finite, also as float32, but hold NaN or infinity.")
    if not (table.probabilities >= 0).all():
        raise ValueError("The table's transition probabilities must not be negative or NaN.")
    totals = table.sum_by_pair(table.probabilities)
    if (wrong := np.flatnonzero(np.abs(totals - 1) > PROBABILITY_SLACK)).size:
        state, action = divmod(int(wrong[0]), table.n_actions)
        raise ValueError(
            f"The transition probabilities of state {state} and action {action} sum to {totals[wrong[0]]:g}, not to 1."
        )
    start = table.start_distribution
    if start.ndim != 1 or not (start >= 0).all() or abs(start.sum() - 1) > PROBABILITY_SLACK:
        raise ValueError("The start distribution must hold one probability for each state, summing to 1.")
    return table


def parse_toy_text(transitions: Any, start_distribution: Any) -> Table:
    """Read Gymnasium's ``P[s][a] = [(probability, next_state, reward, terminated), ...]``, keeping its order."""
    start = np.array(start_distribution, dtype=np.float64)
    try:
        n_actions = len(transitions[0])
        rows = [transitions[state][action] for state in range(len(transitions)) for action in range(n_actions)]
        columns = np.array([outcome for row in rows for outcome in row], dtype=np.float64).T
        probabilities, next_states, rewards, terminated = np.ascontiguousarray(columns)
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            "The table must be P[state][action] = [(probability, next_state, reward, terminated), ...], "
            "with states and actions numbered from 0."
        ) from None
    if start.shape != (len(transitions),):
        raise ValueError(f"The start distribution must have shape ({len(transitions)},), not {start.shape}.")
    offsets = np.cumsum([0, *map(len, rows)])
    return check_table(
        Table(n_actions, offsets, probabilities, next_states.astype(np.int64), rewards, terminated != 0, start)
    )


@kernel
def _accumulate(offsets: np.ndarray, values: np.ndarray) -> None:
    for pair in range(len(offsets) - 1):
        for entry in range(offsets[pair] + 1, offsets[pair + 1]):
            values[entry] += values[entry - 1]


def cumulative_probabilities(table: Table) -> np.ndarray:
    """Each pair's running sums, rounded as ``np.cumsum`` rounds them."""
    cumulative = table.probabilities.copy()
    _accumulate(table.offsets, cumulative)
    return cumulative


@inline
def pick(cumulative: np.ndarray, first: int, end: int, draw: float) -> int:
    """Gymnasium's ``categorical_sample``: the first entry whose running sum exceeds ``draw``, or else ``first``."""
    entry, stride = first, 1
    while 4 * stride <= end - first:
        stride *= 4
    # A search in base 4. Counting has no branch to mispredict, and three probes cover a slippery move at once.
    while stride > 0:
        n_passed = 0
        for probe in range(1, 4):
            n_passed += cumulative[np.uint64(min(entry + probe * stride, end) - 1)] <= draw
        entry, stride = entry + n_passed * stride, stride >> 2
    return entry if entry < end else first
