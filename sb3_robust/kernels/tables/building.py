"""Builds a checked table from outcomes whose probabilities are known, or known only between bounds."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.tables.checks import check_table, normalised, terminal_rows
from sb3_robust.kernels.tables.layout import Entries, Labels, TransitionTable

# Enough for bounds that went through float32.
_SLACK = 1e-6


class Bounds(NamedTuple):
    """For each entry of a table."""

    lower: np.ndarray
    upper: np.ndarray


def _between(bounds: Bounds, pairs: np.ndarray, n_actions: int, labels: Labels) -> np.ndarray:
    """``lower + t * (upper - lower)``, with the t at which each pair's probabilities sum to 1."""
    lower, upper = bounds
    least = np.bincount(pairs, lower)[pairs]
    most = np.bincount(pairs, upper)[pairs]
    is_valid = (lower >= 0) & (lower <= upper) & np.isfinite(upper) & (least <= 1 + _SLACK) & (most >= 1 - _SLACK)
    if not is_valid.all():
        entry = is_valid.argmin()
        raise ValueError(
            f"The bounds of {labels.pair(pairs[entry], n_actions)} hold no distribution. Each needs 0 <= lower <= "
            f"upper, and 1 must lie between their sums. One is from {lower[entry]:g} to {upper[entry]:g}, the lower "
            f"ones sum to {least[entry]:.7g} and the upper ones to {most[entry]:.7g}."
        )
    share = np.divide(1 - least, most - least, out=np.zeros(len(least)), where=most > least)
    return lower + np.clip(share, 0, 1) * (upper - lower)


def build_table(
    entries: Entries, bounds: Bounds | None, terminal: np.ndarray, n_actions: int, start: np.ndarray, labels: Labels
) -> tuple[TransitionTable, Bounds | None]:
    """
    The table, and the bounds in its order.

    :param entries: A reward of -inf makes its action illegal. Beside bounds, the probabilities may be None.
    :param terminal: ``[S]``: the states that have no entries, and end the episode.
    """
    is_ruled_out = entries.rewards == -np.inf
    highest_probabilities = bounds.upper if bounds else entries.probabilities
    is_possible = highest_probabilities > 0
    kept = ~np.isin(entries.pairs, entries.pairs[is_ruled_out & is_possible])
    ends = entries.terminated | terminal[entries.next_states]
    rewards = np.where(is_ruled_out, 0.0, entries.rewards)
    entries = entries._replace(rewards=rewards, terminated=ends).where(kept)
    endings = terminal_rows(terminal, n_actions)
    if bounds is None:
        table = Entries.joined(entries, endings).to_table(n_actions, start)
        return normalised(check_table(table, labels)), None

    bounds = Bounds(bounds.lower[kept], bounds.upper[kept])
    between = _between(bounds, entries.pairs, n_actions, labels)
    if entries.probabilities is None:
        entries = entries._replace(probabilities=between)
    can_occur = bounds.upper > 0
    entries = Entries.joined(entries.where(can_occur), endings)
    table = normalised(check_table(entries.to_table(n_actions, start), labels))
    order = np.argsort(entries.pairs, kind="stable")
    certain = np.ones(len(endings.pairs))
    lower = np.append(bounds.lower[can_occur], certain)[order]
    upper = np.append(bounds.upper[can_occur], certain)[order]
    return table, Bounds(np.minimum(lower, table.probabilities), np.maximum(upper, table.probabilities))
