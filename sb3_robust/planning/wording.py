"""Puts results into words. Figures are rewards, or the costs that a file had in their place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.tables.layout import Label, Labels

N_SHOWN = 20


class Terms(NamedTuple):
    """The words for the figures of a result, and the sign with which they are shown."""

    sign: int
    value: str
    reward: str
    bound: str
    gain: str

    def number(self, value: float) -> str:
        return f"{self.sign * value + 0.0:.6g}"


REWARDS = Terms(1, "value", "reward", "lower bound", "gain")
COSTS = Terms(-1, "cost", "cost", "upper bound", "saving")


def listed(labels: Sequence[Label]) -> str:
    text = ", ".join(map(str, labels[:N_SHOWN]))
    if len(labels) > N_SHOWN:
        text += " ..."
    return text


def starting_from(labels: Labels, start: np.ndarray) -> str:
    """The likeliest of the start states."""
    states = np.argsort(-start, kind="stable")[: np.count_nonzero(start)]
    shown = ", ".join(f"{labels.state(state)} ({100 * start[state]:.3g}%)" for state in states[:5])
    if len(states) > 5:
        shown += f" and {len(states) - 5:,} more"
    return f"Starting from: {shown}"
