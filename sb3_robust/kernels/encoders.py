"""How compiled code turns an observation into what a learner knows it by: a cell of a grid, or a row of features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import typeof, types

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.pointers import INTEGERS, VECTOR, address_of, caller

_NO_TABLE = np.zeros((0, 0))


class Encoder(NamedTuple):
    """
    A kernel ``(encoder, point, indices, values)`` with its constants.

    It writes the point's features, and returns its cell if it has one. A result below 0 refuses the point.
    """

    function: int
    bounds: np.ndarray
    counts: np.ndarray
    table: np.ndarray
    scalar: float
    units: np.ndarray
    """Scratch: the point in the unit cube."""

    @staticmethod
    def of(
        function: Callable[..., int],
        bounds: np.ndarray,
        counts: np.ndarray,
        table: np.ndarray = _NO_TABLE,
        scalar: float = 0,
    ) -> "Encoder":
        return Encoder(
            function=address_of(function, _SIGNATURE),
            bounds=bounds,
            counts=counts,
            table=table,
            scalar=float(scalar),
            units=np.zeros(bounds.shape[1]),
        )


EXAMPLE = Encoder(0, _NO_TABLE, np.zeros(0, dtype=np.int64), _NO_TABLE, 0.0, np.zeros(0))
_SIGNATURE = types.int64(typeof(EXAMPLE), VECTOR, INTEGERS, VECTOR)
_encode = caller(_SIGNATURE)


class Locator(NamedTuple):
    """Gives cells if the rows have no width. Otherwise it fills the rows from ``first_row`` on, in turn."""

    encoder: Encoder
    indices: np.ndarray
    values: np.ndarray
    first_row: int
    stride: int

    @staticmethod
    def of_cells(encoder: Encoder) -> "Locator":
        return Locator(encoder, np.zeros((1, 0), dtype=np.int64), np.zeros((1, 0)), 0, 0)


class OutsideSpaceError(ValueError):
    """Raised in a kernel, which cannot say more. Its caller finds the observation, and explains."""


@inline
def locate(locator: Locator, point: np.ndarray, previous: int) -> int:
    """The cell or the row of the observation that follows the one at ``previous``."""
    has_rows = locator.indices.shape[1] > 0
    row = 0
    if has_rows:
        row = previous + locator.stride
    if row >= len(locator.indices):
        row -= len(locator.indices) - locator.first_row
    found = _encode(locator.encoder.function, (locator.encoder, point, locator.indices[row], locator.values[row]))
    if found < 0:
        raise OutsideSpaceError
    if has_rows:
        return row
    return found


@inline
def dot(stored: np.ndarray, action: int, indices: np.ndarray, features: np.ndarray, row: int) -> float:
    """An action's weights times a sparse row of features."""
    total = 0.0
    for entry in range(indices.shape[1]):
        index = np.uint64(indices[np.uint64(row), entry])
        total += stored[np.uint64(action), index] * features[np.uint64(row), entry]
    return total


@kernel
def encode_all(encoder: Encoder, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """Return the first row that is refused, or -1."""
    for row in range(len(points)):
        if _encode(encoder.function, (encoder, points[row], indices[row], values[row])) < 0:
            return row
    return -1
