"""Means and gains, with their 95% intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.low) or f"{self.low:.4g}" == f"{self.high:.4g}":
            return f"{self.mean:.4g}"
        return f"{self.mean:.4g} ({self.low:.4g} to {self.high:.4g})"


def half_width(samples: ArrayLike, confidence: float = 0.95) -> float:
    """Of Student's interval for the mean. One sample gives NaN."""
    n = np.size(samples)
    if n < 2:
        return np.nan
    return float(stats.t.ppf((1 + confidence) / 2, n - 1) * np.std(np.asarray(samples), ddof=1) / np.sqrt(n))


def mean_of(samples: np.ndarray) -> Estimate:
    mean = float(samples.mean())
    margin = half_width(samples)
    return Estimate(mean, mean - margin, mean + margin)


def welch_half_width(one: np.ndarray, other: np.ndarray, tail: float = 0.025) -> float:
    """For the difference of two means. A single sample counts as exact."""
    variances = np.array([each.var(ddof=1) / len(each) for each in (one, other) if len(each) > 1])
    freedoms = np.array([len(each) - 1 for each in (one, other) if len(each) > 1])
    if not variances.sum() > 1e-100:
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    return float(stats.t.ppf(1 - tail, freedom) * np.sqrt(variances.sum()))


def paired_gain(own: np.ndarray, other: np.ndarray) -> Estimate:
    """
    The luck that both have met cancels. With several models, the interval also allows for their seeds.

    :param own: A row for each model of one method, and a column for each sample.
    :param other: Likewise, on the same samples.
    """
    differences = own.mean(axis=0) - other.mean(axis=0)
    of_episodes = half_width(differences) if len(differences) > 1 else 0.0
    of_seeds = welch_half_width(own.mean(axis=1), other.mean(axis=1))
    gain = float(differences.mean())
    margin = float(np.hypot(of_episodes, of_seeds))
    return Estimate(gain, gain - margin, gain + margin)
