"""
Sparse arithmetic on theta and omega.

Each is stored as an array times a scale, with its squared norm kept up to date. So the projection changes one number,
and a step never passes over all the weights. Indices are made unsigned, which skips numba's test for negative ones.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.encoders import dot
from sb3_robust.kernels.jit import inline, kernel

THETA, OMEGA = range(2)
# Below this, the scale is multiplied into the array, long before the array's squares could overflow.
SMALLEST_SCALE = 1e-50


class Weights(NamedTuple):
    theta: np.ndarray
    omega: np.ndarray
    scales: np.ndarray
    squared_norms: np.ndarray
    """Of the stored arrays. Only the projection needs them."""
    radius: float
    """Infinite for no projection."""


@inline
def two_dots(
    first: np.ndarray,
    first_action: int,
    second: np.ndarray,
    second_action: int,
    indices: np.ndarray,
    features: np.ndarray,
    row: int,
) -> tuple[float, float]:
    """
    A row of ``first`` and a row of ``second``, each times the same row of features.

    A sum waits for each of its additions, so two in one pass take no longer than one.
    """
    first_sum = 0.0
    second_sum = 0.0
    for entry in range(indices.shape[1]):
        index = np.uint64(indices[np.uint64(row), entry])
        feature = features[np.uint64(row), entry]
        first_sum += first[np.uint64(first_action), index] * feature
        second_sum += second[np.uint64(second_action), index] * feature
    return first_sum, second_sum


@inline
def fill_scores(theta: np.ndarray, indices: np.ndarray, features: np.ndarray, row: int, scores: np.ndarray) -> None:
    """Each action's stored value, into the one row of ``scores``."""
    for action in range(0, len(theta), 2):
        second = min(action + 1, len(theta) - 1)
        scores[0, action], scores[0, second] = two_dots(theta, action, theta, second, indices, features, row)


@inline
def add(stored: np.ndarray, action: int, indices: np.ndarray, features: np.ndarray, row: int, amount: float) -> None:
    """Add ``amount * phi``."""
    for entry in range(indices.shape[1]):
        index = np.uint64(indices[np.uint64(row), entry])
        stored[np.uint64(action), index] += amount * features[np.uint64(row), entry]


@inline
def add_measured(
    stored: np.ndarray, action: int, indices: np.ndarray, features: np.ndarray, row: int, amount: float, decay: float
) -> float:
    """Add ``amount * phi``, and shrink the active weights by ``decay``. Return the growth of the squared norm."""
    growth = 0.0
    for entry in range(indices.shape[1]):
        index = np.uint64(indices[np.uint64(row), entry])
        value = features[np.uint64(row), entry]
        old = stored[np.uint64(action), index]
        shrinkage = decay * old if value != 0 else 0.0
        new = old + amount * value - shrinkage
        stored[np.uint64(action), index] = new
        growth += new * new - old * old
    return growth


@kernel
def absorb_scale(stored: np.ndarray, scales: np.ndarray, squared_norms: np.ndarray, which: int) -> None:
    """Multiply the scale into the stored array, and measure its norm afresh."""
    squared_norm = 0.0
    for action in range(stored.shape[0]):
        for index in range(stored.shape[1]):
            stored[action, index] *= scales[which]
            squared_norm += stored[action, index] ** 2
    scales[which] = 1.0
    squared_norms[which] = squared_norm


@inline
def project(weights: Weights, which: int) -> bool:
    """Scale back to a norm of at most the radius. Return whether the stored array has changed."""
    if weights.squared_norms[which] * weights.scales[which] ** 2 > weights.radius**2:
        weights.scales[which] = weights.radius / math.sqrt(weights.squared_norms[which])
        if weights.scales[which] < SMALLEST_SCALE:
            stored = weights.theta if which == THETA else weights.omega
            absorb_scale(stored, weights.scales, weights.squared_norms, int(which))
            return True
    return False


@kernel
def fill_products(stored: np.ndarray, scale: float, indices: np.ndarray, features: np.ndarray, out: np.ndarray) -> None:
    """Each action's value, for each row of features."""
    for row in range(len(out)):
        for action in range(len(stored)):
            out[row, action] = scale * dot(stored, action, indices, features, row)
