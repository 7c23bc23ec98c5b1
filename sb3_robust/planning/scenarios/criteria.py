"""What makes one policy better than another, given each one's start value in every scenario."""

from typing import NamedTuple

import numpy as np

CRITERIA = ("worst", "regret", "mean")


class Criterion(NamedTuple):
    """Its score is always to be maximised, so for regret it is the objective with the other sign."""

    name: str
    weights: np.ndarray
    best_values: np.ndarray

    def _margins(self, values: np.ndarray) -> np.ndarray:
        if self.name == "regret":
            return values - self.best_values
        return values

    def score(self, values: np.ndarray, softness: float = 0.0) -> np.ndarray:
        """
        :param values: With the scenarios on the last axis.
        :param softness: Above 0, scenarios within about this of the worst count too.
        """
        if self.name == "mean":
            return values @ self.weights
        margins = self._margins(values)
        lowest = margins.min(axis=-1)
        if not softness:
            return lowest
        weights = np.exp((lowest[..., np.newaxis] - margins) / softness)
        return lowest - softness * np.log(weights.sum(axis=-1))

    def shares(self, values: np.ndarray, softness: float) -> np.ndarray:
        """How much each scenario counts at these values: the gradient of the score."""
        if self.name == "mean":
            return self.weights
        margins = self._margins(values)
        shares = 1.0 * (margins == margins.min())
        if softness:
            shares = np.exp((margins.min() - margins) / softness)
        return shares / shares.sum()

    def objective(self, score: float) -> float:
        if self.name == "regret":
            return max(0.0 - score, 0.0)
        return score
