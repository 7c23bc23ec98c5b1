"""Maps points to the unit cube, for the linear features, and to the cells of a grid, for tables."""

import math
from typing import Any

import numpy as np

from sb3_robust.common.spaces import Observations, with_infinities
from sb3_robust.common.validation import check_size, float_array, whole_number
from sb3_robust.kernels.encoders import Encoder
from sb3_robust.kernels.jit import inline, kernel

DEFAULT_BINS = 12
# The rows of a Scaling's bounds. A spread of 0 says that none has been fitted.
_LOW, _HIGH, _DISCRETE, _CENTER, _SPREAD = range(5)
# Readings so many spreads from the centre are past the last edge of the default bins.
_FAR = 5.0
# Readings that differ by less than this share differ only by float32's rounding.
_ROUNDING = 1e-6
# So many readings are needed to say that they lie far out, and so many to say that they lie close together.
_ENOUGH_IF_FAR = 16
_ENOUGH_IF_CLOSE = 64


@inline
def _to_unit(bounds: np.ndarray, dimension: int, value: float) -> float:
    """The place of ``value`` in [0, 1], or -1 if the space does not hold it."""
    low = bounds[_LOW, dimension]
    high = bounds[_HIGH, dimension]
    if not np.isfinite(value):
        return -1.0
    if bounds[_DISCRETE, dimension]:
        if low <= value <= high and value == np.floor(value):
            return (value - low + 0.5) / (high - low + 1)
        return -1.0
    value = min(max(value, low), high)
    if low > -np.inf and high < np.inf:
        return (value - low) / (high - low) if high > low else 0.5
    if bounds[_SPREAD, dimension] > 0:
        value = (value - bounds[_CENTER, dimension]) / bounds[_SPREAD, dimension]
    elif low > -np.inf:
        return (value - low) / (1 + (value - low))
    elif high < np.inf:
        return 1 / (1 + (high - value))
    return 0.5 + 0.5 * value / (1 + abs(value))


@inline
def scale_point(bounds: np.ndarray, point: np.ndarray, units: np.ndarray) -> bool:
    """Fill ``units``. Return whether the space holds the point."""
    for dimension in range(len(point)):
        units[dimension] = _to_unit(bounds, dimension, point[dimension])
        if not units[dimension] >= 0:
            return False
    return True


@kernel
def _scale(bounds: np.ndarray, points: np.ndarray, units: np.ndarray) -> int:
    """Return the first row that the space does not hold, or -1."""
    for row in range(len(points)):
        if not scale_point(bounds, points[row], units[row]):
            return row
    return -1


@inline
def _cell(bounds: np.ndarray, sizes: np.ndarray, point: np.ndarray) -> int:
    """-1 if the space does not hold the point."""
    cell = 0
    for dimension in range(len(sizes)):
        unit = _to_unit(bounds, dimension, point[dimension])
        if not unit >= 0:
            return -1
        cell = cell * sizes[dimension] + min(int(unit * sizes[dimension]), sizes[dimension] - 1)
    return cell


@kernel
def _encode_cell(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    cell = _cell(encoder.bounds, encoder.counts, point)
    if len(indices) and cell >= 0:
        indices[0] = cell
        values[0] = 1.0
    return cell


@kernel
def _locate(bounds: np.ndarray, sizes: np.ndarray, points: np.ndarray, cells: np.ndarray) -> int:
    """Fill ``cells``. Return the first row that the space does not hold, or -1."""
    for row in range(len(points)):
        cells[row] = _cell(bounds, sizes, points[row])
        if cells[row] < 0:
            return row
    return -1


def per_dimension(name: str, value: Any, n_dimensions: int) -> list[Any]:
    """One setting for each dimension, from one for all or from a list."""
    items = np.asarray(value, dtype=object)
    if items.ndim == 0:
        return [items.item()] * n_dimensions
    if items.size != n_dimensions:
        raise ValueError(f"{name} must be one number or {n_dimensions} of them, one a dimension, not {items.size}.")
    return items.ravel().tolist()


def _usual_distance(readings: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """That within which nine readings in ten lie, so that an outlier does not decide."""
    return np.sort(np.abs(readings - centers), axis=0)[len(readings) * 9 // 10]


class Scaling:
    """
    Bounded dimensions are scaled and clipped. Unbounded ones are squashed by ``x / (1 + |x|)``.

    Where that would not tell the readings apart, ``x`` is first measured from a centre, in units of a spread.

    :param low: Replaces the Box dimensions' lower bounds. An entry of None keeps the space's own.
    :param high: The same for the upper bounds.
    """

    def __init__(self, observations: Observations, low: Any = None, high: Any = None) -> None:
        self.observations = observations
        self.bounds = np.zeros((5, observations.n_dimensions))
        self.bounds[:_CENTER] = observations.low, observations.high, observations.discrete
        continuous = np.flatnonzero(~observations.discrete)
        for side, name, given in ((_LOW, "low", low), (_HIGH, "high", high)):
            if given is not None and observations.finite:
                raise ValueError(f"{name} applies to a Box, and {observations.space} has none. Remove it.")
            for dimension, bound in zip(continuous, per_dimension(name, given, len(continuous)), strict=True):
                if bound is not None:
                    self.bounds[side, dimension] = with_infinities(float_array(name, bound))
        overridden = (self.bounds[_LOW] != observations.low) | (self.bounds[_HIGH] != observations.high)
        if not (self.bounds[_LOW] < self.bounds[_HIGH])[overridden].all():
            raise ValueError(f"low must be below high, but they are {self.bounds[_LOW]} and {self.bounds[_HIGH]}.")

    @property
    def is_unbounded(self) -> np.ndarray:
        return np.isinf(self.bounds[_LOW]) | np.isinf(self.bounds[_HIGH])

    @property
    def fit(self) -> np.ndarray:
        """A view of each dimension's centre and spread."""
        return self.bounds[_CENTER:]

    def better_fit(self, readings: np.ndarray) -> np.ndarray | None:
        """A :attr:`fit` under which these points are told apart, or None if they already are."""
        if len(readings) < _ENOUGH_IF_FAR:
            return None
        centers, spreads = self.fit
        origins = np.where(spreads > 0, centers, np.nan_to_num(self.bounds[:2], posinf=0, neginf=0).sum(axis=0))
        is_unfit = _usual_distance(readings, origins) > _FAR * np.where(spreads > 0, spreads, 1.0)
        if len(readings) >= _ENOUGH_IF_CLOSE:
            share_a_bin = np.ptp(self.to_units(readings), axis=0) < 1 / DEFAULT_BINS
            is_unfit |= share_a_bin & (np.ptp(readings, axis=0) > _ROUNDING * np.abs(readings).max(axis=0))
        is_unfit &= self.is_unbounded
        if not is_unfit.any():
            return None
        centers = np.median(readings, axis=0)
        spreads = _usual_distance(readings, centers)
        for fallback in (np.ptp(readings, axis=0), np.abs(centers)):  # Nearly all readings may be one number.
            spreads = np.where(spreads > 0, spreads, fallback)
        return np.where(is_unfit, [centers, spreads / 2], self.fit)

    def to_units(self, points: np.ndarray) -> np.ndarray:
        units = np.empty(points.shape)
        bad_row = _scale(self.bounds, points, units)
        if bad_row >= 0:
            raise self.observations.refuse(points[bad_row])
        return units


class Grid(Scaling):
    """
    Numbers the states from 0, the last dimension changing fastest.

    :param bins: The number of equal bins, after scaling, for the Box dimensions. By default 12, or one for each
        value of a Box of integers.
    """

    def __init__(self, observations: Observations, bins: Any = None, low: Any = None, high: Any = None) -> None:
        super().__init__(observations, low, high)
        if bins is not None and observations.finite:
            raise ValueError(f"bins applies to a Box, and {observations.space} has none. Remove it.")
        spans = self.bounds[_HIGH] - self.bounds[_LOW]
        counted = observations.whole & np.isfinite(spans)
        sizes = [int(span) + 1 if each else DEFAULT_BINS for span, each in zip(spans, counted, strict=True)]
        boxed = np.flatnonzero(~observations.discrete)
        for dimension, count in zip(boxed, per_dimension("bins", bins, len(boxed)), strict=True):
            if count is not None:
                sizes[dimension] = whole_number("bins", count)
        self.n_states = math.prod(sizes)
        check_size("The number of states", self.n_states, "Use fewer bins, or RobustTDC with tiles on a Box.")
        self._sizes = np.array(sizes, dtype=np.int64)

    def locate(self, points: np.ndarray) -> np.ndarray:
        cells = np.empty(len(points), dtype=np.int64)
        bad_row = _locate(self.bounds, self._sizes, points, cells)
        if bad_row >= 0:
            raise self.observations.refuse(points[bad_row])
        return cells

    def encoder(self) -> Encoder:
        return Encoder.of(_encode_cell, self.bounds, self._sizes)

    def edges_of(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``[n, n_dimensions]`` lower and upper edges of some cells. The outermost reach to infinity."""
        places = np.stack(np.unravel_index(states, self._sizes), axis=-1)
        (low, high, _, center, spread) = self.bounds
        edges = []
        for unit in (places / self._sizes, (places + 1) / self._sizes):
            with np.errstate(all="ignore"):  # The inverse of _to_unit.
                by_bounds = [low + unit * (high - low), low + unit / (1 - unit), high + 1 - 1 / unit]
                squashed = (2 * unit - 1) / (1 - np.abs(2 * unit - 1))
            edge = np.select([np.isfinite(high - low), np.isfinite(low), np.isfinite(high)], by_bounds, squashed)
            edge = np.where(spread > 0, center + spread * np.nan_to_num(squashed, posinf=0, neginf=0), edge)
            edges.append(np.where(unit == 0, -np.inf, np.where(unit == 1, np.inf, edge)))
        return edges[0], edges[1]

    def points_of(self, states: np.ndarray) -> np.ndarray:
        """The points of states of a finite space."""
        return np.stack(np.unravel_index(states, self._sizes), axis=-1) + self.observations.low

    def all_points(self) -> np.ndarray:
        return self.points_of(np.arange(self.n_states))
