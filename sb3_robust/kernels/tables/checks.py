"""Makes sure that a table is a Markov decision process, and that kernels can index with it."""

import numpy as np
from numpy.typing import ArrayLike

from sb3_robust.common.validation import finite_array
from sb3_robust.kernels.tables.layout import Entries, Labels, TransitionTable

# Half a unit of the third digit.
_ROUNDING = 0.0005


def _slack(n_entries: np.ndarray | np.integer | int, has_three_decimals: ArrayLike) -> np.ndarray:
    """How far rounding to three digits can move a sum from 1. More would let a forgotten outcome pass."""
    return np.minimum(_ROUNDING * n_entries, np.where(has_three_decimals, 0.05, 0.005)) + 1e-9


def _has_more_decimals(probabilities: np.ndarray) -> np.ndarray:
    return np.abs(probabilities - probabilities.round(3)) > 1e-7


def checked_start(start_distribution: ArrayLike, n_states: int, name: str = "start_distribution") -> np.ndarray:
    start = finite_array(name, start_distribution, (n_states,))
    slack = _slack(np.count_nonzero(start), not _has_more_decimals(start).any())
    fault = f"{name} must hold probabilities that sum to 1, but sums to {start.sum():.10g}"
    if (start < 0).any():
        raise ValueError(f"{fault} with some negative.")
    if abs(start.sum() - 1) > slack:
        raise ValueError(f"{fault}.")
    return start


def _wrong_sums(table: TransitionTable) -> np.ndarray:
    errors = np.abs(table.sum_by_pair(table.probabilities) - 1) * table.legal().ravel()
    if (errors < 1e-6).all():
        return np.zeros(len(errors), dtype=bool)
    is_rounded = table.sum_by_pair(_has_more_decimals(table.probabilities)) == 0
    return ~(errors <= _slack(table.sum_by_pair(table.probabilities > 0), is_rounded))


def _wrong_entries(table: TransitionTable) -> dict[str, np.ndarray]:
    """For each fault, in the words of its message, the entries that have it."""
    wrong_states = (table.next_states < 0) | (table.next_states >= table.n_states)
    wrong_rewards = ~(np.abs(table.rewards) <= np.finfo(np.float32).max)
    wrong_probabilities = ~(table.probabilities >= 0) | np.isinf(table.probabilities)
    return {
        f"lead to a state outside 0 to {table.n_states - 1}": wrong_states,
        "have a reward that is not finite, also as a float32": wrong_rewards,
        "have a probability that is negative or not finite": wrong_probabilities,
    }


def faulty_states(table: TransitionTable) -> np.ndarray:
    """``[S]``: whether anything that :func:`check_table` refuses stands in a state's rows."""
    with np.errstate(invalid="ignore"):
        wrong_entries = np.any(list(_wrong_entries(table).values()), axis=0)
        wrong_pairs = (table.sum_by_pair(wrong_entries) > 0) | _wrong_sums(table)
    return wrong_pairs.reshape(-1, table.n_actions).any(axis=1) | ~table.legal().any(axis=1)


def check_table(table: TransitionTable, labels: Labels) -> TransitionTable:
    for fault, wrong in _wrong_entries(table).items():
        if wrong.any():
            pair = table.pairs()[wrong.argmax()]
            raise ValueError(f"The {labels.pair(pair, table.n_actions)} {fault}.")
    wrong = _wrong_sums(table)
    if wrong.any():
        pair = int(wrong.argmax())
        raise ValueError(
            f"The transition probabilities of {labels.pair(pair, table.n_actions)} sum to "
            f"{table.sum_by_pair(table.probabilities)[pair]:.10g}, not to 1. Is an outcome missing, or listed twice?"
        )
    stuck = ~table.legal().any(axis=1)
    if stuck.any():
        raise ValueError(
            f"State {labels.state(int(stuck.argmax()))!r} has no legal action. Give it one, or mark it as terminal."
        )
    return table


def normalised(table: TransitionTable) -> TransitionTable:
    """Remove the slack that the checks allow."""
    return table._replace(
        probabilities=table.probabilities / table.sum_by_pair(table.probabilities)[table.pairs()],
        start_distribution=table.start_distribution / table.start_distribution.sum(),
    )


def terminal_rows(terminal: np.ndarray, n_actions: int) -> Entries:
    """What stands in for the rows of terminal states, which are never read: any action ends, and earns nothing."""
    pairs = np.flatnonzero(np.repeat(terminal, n_actions))
    return Entries(pairs, 1.0, pairs // n_actions, 0.0, True)
