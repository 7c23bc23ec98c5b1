"""
The compiled side of ``features.py``. Each ``encode_`` kernel is the function of an ``Encoder``.

It writes the features of one point into ``indices`` and ``values``, and returns -1 if it refuses the point.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from sb3_robust.kernels.encoders import EXAMPLE, Encoder, encode_all
from sb3_robust.kernels.jit import for_types_of, kernel
from sb3_robust.kernels.scaling import scale_point

HASH_FACTOR = 0x9E3779B97F4A7C15
HASH_SHIFT = 29


@functools.cache
def typed_encode_all() -> Callable[[Encoder, np.ndarray, np.ndarray, np.ndarray], int]:
    """``encode_all``, without the cost of working out its arguments' types on each call."""
    points = np.zeros((0, 0))
    indices = np.zeros((0, 0), dtype=np.int64)
    values = np.zeros((0, 0))
    return for_types_of(encode_all, EXAMPLE, points, indices, values)


@kernel
def encode_tiles(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """The table holds each dimension's shift in each tiling. The scalar is a tiling's size if hashed, and else 0."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    n_tiles = encoder.counts
    shifts = encoder.table
    hashed_size = np.uint64(encoder.scalar)
    height = 1 / math.sqrt(len(indices))
    for tiling in range(len(indices)):
        indices[tiling] = 0
        values[tiling] = height

    # Find the tile within each tiling, a dimension at a time.
    tiling_size = 1
    for dimension in range(len(n_tiles)):
        count = n_tiles[dimension]
        position = encoder.units[dimension] * count
        tiling_size *= count + 1
        if hashed_size:
            for tiling in range(len(indices)):
                place = np.uint64(min(int(position + shifts[dimension, tiling]), count))
                tile = (np.uint64(indices[tiling]) + place + np.uint64(tiling + 1)) * np.uint64(HASH_FACTOR)
                indices[tiling] = tile ^ (tile >> np.uint64(HASH_SHIFT))
        else:
            for tiling in range(len(indices)):
                place32 = np.int32(min(position + shifts[dimension, tiling], count))  # This width has vector forms.
                indices[tiling] = indices[tiling] * (count + 1) + place32

    # Give each tiling its own range of weights.
    low_bits = hashed_size - np.uint64(1)
    for tiling in range(len(indices)):
        if hashed_size:
            tile = np.uint64(indices[tiling])
            place = tile & low_bits
            if hashed_size & low_bits:  # Only a size that is no power of two needs the slow division.
                place = tile % hashed_size
            indices[tiling] = np.uint64(tiling) * hashed_size + place
        else:
            indices[tiling] += tiling * tiling_size
    return 0


@kernel
def encode_partial_tiles(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """A row of the table is a tiling's first index, and then the number, the shift and the stride of each dimension."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    table = encoder.table
    height = 1 / math.sqrt(len(indices))
    for tiling in range(len(indices)):
        index = int(table[tiling, 0])
        for column in range(1, table.shape[1], 3):
            dimension = np.uint64(int(table[tiling, column]))
            place = int(encoder.units[dimension] * encoder.counts[dimension] + table[tiling, column + 1])
            index += place * int(table[tiling, column + 2])
        indices[tiling] = index
        values[tiling] = height
    return 0


@kernel
def encode_waves(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """A row of the table is a wave's frequencies, and then its amplitude."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    for wave in range(len(values)):
        phase = 0.0
        for dimension in range(len(point)):
            phase += encoder.table[wave, dimension] * encoder.units[dimension]
        values[wave] = encoder.table[wave, len(point)] * math.cos(phase)
    return 0


@kernel
def encode_bumps(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """The table holds the centres, and the scalar is twice the variance."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    nearest = np.inf
    squares = 0.0
    for center in range(len(values)):
        distance = 0.0
        for dimension in range(len(point)):
            position = encoder.units[dimension] * encoder.counts[dimension]
            distance += (position - encoder.table[center, dimension]) ** 2
        values[center] = distance
        nearest = min(nearest, distance)
    for center in range(len(values)):
        values[center] = math.exp((nearest - values[center]) / encoder.scalar)
        squares += values[center] ** 2
    for center in range(len(values)):
        values[center] /= math.sqrt(squares)
    return 0
