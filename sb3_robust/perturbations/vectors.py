"""Levels that have a number for each dimension of a Box."""

import math

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.kernels.scaling import per_dimension


def is_float_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def level_by_dimension(name: str, level: ArrayLike, space: spaces.Box, lowest: float = -math.inf) -> np.ndarray:
    """An array of the space's shape, from one number for all dimensions or from one for each."""
    if np.isscalar(level):
        return np.full(space.shape, validation.number(name, level, lowest))
    numbers = [validation.number(name, each, lowest) for each in per_dimension(name, level, space.low.size)]
    return np.reshape(numbers, space.shape)
