"""Feature maps. Each gives, for a point, a fixed number of weight indices and the features' values there."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from sb3_robust.common import validation
from sb3_robust.common.scaling import Grid, Scaling, per_dimension
from sb3_robust.common.spaces import Observations
from sb3_robust.kernels.jit import kernel

MAX_DENSE_FEATURES = 100_000


class Features(ABC):
    size: int
    """The number of weights, for each action."""
    width: int
    """How many of them a point touches. No index occurs twice in a row."""

    @abstractmethod
    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Check ``points``, and write their features into rows that :meth:`blank` made."""

    def blank(self, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        return np.tile(np.arange(self.width), (n_rows, 1)), np.zeros((n_rows, self.width))

    def of(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices, values = self.blank(len(points))
        self.fill(points, indices, values)
        return indices, values


@kernel
def _find_tiles(
    units: np.ndarray, n_tiles: np.ndarray, per_tiling: int, hashed: bool, indices: np.ndarray, values: np.ndarray
) -> None:
    n_tilings = indices.shape[1]
    for row in range(len(units)):
        for tiling in range(n_tilings):
            tile = np.uint64(0)
            for dimension in range(len(n_tiles)):
                # Odd multiples keep the tilings off the diagonal, along which equal shifts would generalise.
                shift = (tiling * (2 * dimension + 1) % n_tilings) / n_tilings
                place = np.uint64(min(int(units[row, dimension] * n_tiles[dimension] + shift), n_tiles[dimension]))
                if hashed:
                    tile = (tile + place + np.uint64(tiling + 1)) * np.uint64(0x9E3779B97F4A7C15)
                    tile ^= tile >> np.uint64(29)
                else:
                    tile = tile * np.uint64(n_tiles[dimension] + 1) + place
            indices[row, tiling] = tiling * per_tiling + np.int64(tile % np.uint64(per_tiling) if hashed else tile)
            values[row, tiling] = 1 / math.sqrt(n_tilings)


class Tiles(Features):
    """Shifted grids, with one active tile in each. Past ``max_size`` tiles in all, they are hashed into that many."""

    def __init__(
        self,
        observations: Observations,
        n_tilings: int = 16,
        n_tiles: Any = 8,
        max_size: int = 1 << 20,
        low: Any = None,
        high: Any = None,
    ) -> None:
        self._scaling = Scaling(observations, low, high)
        self.width = validation.whole_number("n_tilings", n_tilings)
        counts = _counts("n_tiles", n_tiles, observations)
        self._n_tiles = np.array(counts, dtype=np.int64)
        needed = math.prod(count + 1 for count in counts)
        self._per_tiling = min(needed, validation.whole_number("max_size", max_size, self.width) // self.width)
        self._hashed = needed > self._per_tiling
        self.size = self.width * self._per_tiling

    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        _find_tiles(self._scaling.to_units(points), self._n_tiles, self._per_tiling, self._hashed, indices, values)


def _counts(name: str, value: Any, observations: Observations, low: int = 1) -> list[int]:
    return [validation.whole_number(name, each, low) for each in per_dimension(name, value, observations.n_dimensions)]


def _lattice(counts: list[int], cure: str) -> np.ndarray:
    if math.prod(counts) > MAX_DENSE_FEATURES:
        raise ValueError(f"That makes more than the limit of {MAX_DENSE_FEATURES:,} features. {cure}, or use tiles.")
    return np.array(list(itertools.product(*map(range, counts))), dtype=np.float64)


class Fourier(Features):
    """
    ``cos(pi * c . x)`` for every integer vector ``c`` up to ``order``.

    Each is divided by ``|c| ** decay``, so that fine detail is learned more slowly than the broad shape.
    """

    def __init__(
        self, observations: Observations, order: Any = 3, decay: float = 0.5, low: Any = None, high: Any = None
    ) -> None:
        self._scaling = Scaling(observations, low, high)
        waves = _lattice([count + 1 for count in _counts("order", order, observations, 0)], "Lower the order")
        self._frequencies = np.pi * waves.T
        amplitudes = np.maximum(np.linalg.norm(waves, axis=1), 1) ** -validation.number("decay", decay, 0)
        self._amplitudes = amplitudes / np.linalg.norm(amplitudes)
        self.size = self.width = len(waves)

    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        _find_waves(self._scaling.to_units(points), self._frequencies, self._amplitudes, values)


@kernel
def _find_waves(units: np.ndarray, frequencies: np.ndarray, amplitudes: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(units)):
        for wave in range(len(amplitudes)):
            phase = 0.0
            for dimension in range(len(frequencies)):
                phase += frequencies[dimension, wave] * units[row, dimension]
            values[row, wave] = amplitudes[wave] * math.cos(phase)


class RadialBasis(Features):
    """Gaussians on a grid, with a standard deviation of ``width`` times their spacing, scaled to norm 1."""

    def __init__(
        self, observations: Observations, n_centers: Any = 5, width: float = 0.7, low: Any = None, high: Any = None
    ) -> None:
        self._scaling = Scaling(observations, low, high)
        counts = _counts("n_centers", n_centers, observations, 2)
        self._centers = _lattice(counts, "Lower n_centers")
        self._n_gaps = np.array(counts) - 1
        self._spread = validation.number("width", width, 1e-3)
        self.size = self.width = len(self._centers)

    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        places = self._scaling.to_units(points) * self._n_gaps
        distances = cdist(places, self._centers, "sqeuclidean")
        bumps = np.exp((distances.min(axis=1, keepdims=True) - distances) / (2 * self._spread**2))
        values[:] = bumps / np.linalg.norm(bumps, axis=1, keepdims=True)


class OneHot(Features):
    """One feature for each state, or for each cell of a Box."""

    def __init__(self, observations: Observations, bins: Any = None, low: Any = None, high: Any = None) -> None:
        self._grid = Grid(observations, bins, low, high)
        self.size, self.width = self._grid.n_states, 1

    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        indices[:, 0], values[:] = self._grid.locate(points), 1.0


class Matrix(Features):
    """A user's row for each state."""

    def __init__(self, observations: Observations, matrix: Any) -> None:
        if not observations.finite:
            raise ValueError(f"A features matrix needs finite observations, not {observations.space}. Pass a function.")
        self._grid = Grid(observations)
        self._matrix = validation.feature_matrix(matrix, self._grid.n_states)
        self.size = self.width = self._matrix.shape[1]

    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        values[:] = self._matrix[self._grid.locate(points)]


class Function(Features):
    """A user's function, from one observation to a vector."""

    def __init__(self, observations: Observations, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        self._scaling = Scaling(observations)
        self._function = lambda point: function(observations.restore_one(point), **keywords)
        sample = np.asarray(self._function(np.clip(0.0, observations.low, observations.high)))
        if sample.ndim != 1 or sample.size == 0:
            raise ValueError(f"The features function must return a vector, not an array of shape {sample.shape}.")
        self.size = self.width = len(sample)

    def fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        self._scaling.to_units(points)
        for point, row in zip(points, values, strict=True):
            row[:] = validation.finite_array("The features function's result", self._function(point), (self.size,))


_BUILT_IN: dict[str, Any] = {"tiles": Tiles, "fourier": Fourier, "rbf": RadialBasis, "one_hot": OneHot}


def make_features(observations: Observations, features: Any, keywords: Any) -> Features:
    keywords = {} if keywords is None else keywords
    if not isinstance(keywords, Mapping):
        raise TypeError(f"features_kwargs must be a dict, not {keywords!r}.")
    if features is None:
        features = "one_hot" if observations.finite else "tiles"
    if isinstance(features, str):
        built_in = _BUILT_IN[validation.one_of("features", features, _BUILT_IN)]
        validation.reject_unknown(f"features_kwargs for {features!r}", keywords, validation.keywords_of(built_in))
        return built_in(observations, **keywords)
    if callable(features):
        return Function(observations, features, keywords)
    validation.reject_unknown("features_kwargs for a matrix", keywords, ())
    return Matrix(observations, features)
