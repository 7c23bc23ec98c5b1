"""Means and gains, with their 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

# An event that was never seen in n episodes may still, at 97.5%, be expected so often in n.
UNSEEN_EVENTS = -math.log(0.025)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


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


def rate_of(samples: np.ndarray) -> Estimate:
    """Clopper and Pearson's interval. Samples that are shares vary less than 0 and 1, so it holds for those too."""
    n_successes = float(samples.sum())
    n_failures = len(samples) - n_successes
    low = 0.0
    if n_successes > 0:
        low = stats.beta.ppf(0.025, n_successes, n_failures + 1)
    high = 1.0
    if n_failures > 0:
        high = stats.beta.ppf(0.975, n_successes + 1, n_failures)
    return Estimate(n_successes / len(samples), float(low), float(high))


def cost_of(samples: np.ndarray, highest: float) -> Estimate:
    """:param highest: The cost of the dearest episode anywhere. One like it may have been missed here."""
    mean, low, high = mean_of(samples)
    if (samples >= 0).all() and low < 0:
        low = 0.0
    return Estimate(mean, low, mean + math.hypot(high - mean, UNSEEN_EVENTS * max(highest - mean, 0.0) / len(samples)))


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
