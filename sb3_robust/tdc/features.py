"""Feature maps. Each gives, for a point, a fixed number of weight indices and the features' values there."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_robust.common import validation
from sb3_robust.common.scaling import Grid, Scaling, per_dimension, scale_point
from sb3_robust.common.spaces import Observations
from sb3_robust.kernels.encoders import EXAMPLE, Encoder, encode_all
from sb3_robust.kernels.jit import for_types_of, kernel

MAX_DENSE_FEATURES = 100_000
MAX_TILES = 1_000_000_000
HASH_FACTOR, HASH_SHIFT = 0x9E3779B97F4A7C15, 29
# Up to so many dimensions, the default is full grids.
_MOST_FOR_FULL_TILES = 4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
Filler = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class Features:
    size: int
    """The number of weights, for each action."""
    width: int
    """How many of them a point touches. No index occurs twice in a row."""

    _fill: Filler

    def filler(self) -> Filler:
        """A function that checks ``points``, and writes their features into rows that :meth:`blank` made."""
        return self._fill

    def blank(self, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        return np.tile(np.arange(self.width), (n_rows, 1)), np.zeros((n_rows, self.width))

    def of(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices, values = self.blank(len(points))
        self.filler()(np.require(points, np.float64, ["C", "W"]), indices, values)
        return indices, values


class CompiledFeatures(Features, ABC):
    """Those that the compiled rollout can work out too."""

    scaling: Scaling

    @abstractmethod
    def encoder(self) -> Encoder: ...

    def filler(self) -> Filler:
        """The encoder holds an address, so this must not be kept where it could be saved."""
        encoder, observations, encode = self.encoder(), self.scaling.observations, _encode_all()

        def fill(points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
            bad_row = encode(encoder, points, indices, values)
            if bad_row >= 0:
                raise observations.refuse(points[bad_row])

        return fill


@functools.cache
def _encode_all() -> Callable[..., int]:
    return for_types_of(encode_all, EXAMPLE, np.zeros((0, 0)), np.zeros((0, 0), dtype=np.int64), np.zeros((0, 0)))


@kernel
def _encode_tiles(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """The table holds each dimension's shift in each tiling. The scalar is a tiling's size if hashed, and else 0."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    n_tiles, shifts, hashed_size, size = encoder.counts, encoder.table, np.uint64(encoder.scalar), 1
    height = 1 / math.sqrt(len(indices))
    for tiling in range(len(indices)):
        indices[tiling], values[tiling] = 0, height
    for dimension in range(len(n_tiles)):
        count, position = n_tiles[dimension], encoder.units[dimension] * n_tiles[dimension]
        size *= count + 1
        if hashed_size:
            for tiling in range(len(indices)):
                place = np.uint64(min(int(position + shifts[dimension, tiling]), count))
                tile = (np.uint64(indices[tiling]) + place + np.uint64(tiling + 1)) * np.uint64(HASH_FACTOR)
                indices[tiling] = tile ^ (tile >> np.uint64(HASH_SHIFT))
        else:
            for tiling in range(len(indices)):
                place32 = np.int32(min(position + shifts[dimension, tiling], count))  # This width has vector forms.
                indices[tiling] = indices[tiling] * (count + 1) + place32
    last = hashed_size - np.uint64(1)
    for tiling in range(len(indices)):
        if hashed_size:
            tile = np.uint64(indices[tiling])
            place = tile % hashed_size if hashed_size & last else tile & last
            indices[tiling] = np.uint64(tiling) * hashed_size + place
        else:
            indices[tiling] += tiling * size
    return 0


class Tiles(CompiledFeatures):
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
        self.scaling = Scaling(observations, low, high)
        self.width = validation.whole_number("n_tilings", n_tilings, 1, MAX_DENSE_FEATURES)
        counts = _counts("n_tiles", n_tiles, observations)
        self._n_tiles = np.array(counts, dtype=np.int64)
        needed = math.prod(count + 1 for count in counts)
        self._per_tiling = min(needed, validation.whole_number("max_size", max_size, self.width) // self.width)
        self._hashed_size = self._per_tiling if needed > self._per_tiling else 0
        self.size = self.width * self._per_tiling
        # Odd multiples keep the tilings off the diagonal, along which equal shifts would generalise.
        self._shifts = np.outer(2 * np.arange(len(counts)) + 1, np.arange(self.width)) % self.width / self.width

    def encoder(self) -> Encoder:
        return Encoder.of(_encode_tiles, self.scaling.bounds, self._n_tiles, self._shifts, self._hashed_size)


@kernel
def _encode_partial_tiles(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """A row of the table is a tiling's first index, and then the number, the shift and the stride of each dimension."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    table, height = encoder.table, 1 / math.sqrt(len(indices))
    for tiling in range(len(indices)):
        index = int(table[tiling, 0])
        for column in range(1, table.shape[1], 3):
            dimension = np.uint64(int(table[tiling, column]))
            place = int(encoder.units[dimension] * encoder.counts[dimension] + table[tiling, column + 1])
            index += place * int(table[tiling, column + 2])
        indices[tiling], values[tiling] = index, height
    return 0


def _spread_over_pairs(n_dimensions: int, sizes: list[int]) -> list[list[int]]:
    """Groups of dimensions, of these sizes. Each member has been in the fewest groups, and with the others least."""
    meetings = np.zeros((n_dimensions, n_dimensions))
    groups = []
    for size in sizes:
        group: list[int] = []
        for _ in range(size):
            costs = meetings[group].sum(axis=0) + meetings.diagonal()
            costs[group] = np.inf
            group.append(int(costs.argmin()))
        meetings[np.ix_(group, group)] += 1
        groups.append(group)
    return groups


class PartialTiles(CompiledFeatures):
    """
    Shifted grids that each cover only ``n_dimensions`` of the dimensions.

    Among many dimensions, hardly two points share a tile of a full grid. Here those that are close in a few do.
    Every third grid covers one dimension fewer, which carries values to places that the agent has seldom seen.
    """

    def __init__(
        self,
        observations: Observations,
        n_tilings: int | None = None,
        n_tiles: Any = 8,
        n_dimensions: int = 3,
        low: Any = None,
        high: Any = None,
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        n_tilings = max(64, observations.n_dimensions) if n_tilings is None else n_tilings
        self.width = validation.whole_number("n_tilings", n_tilings, 1, MAX_DENSE_FEATURES)
        validation.check_size("The table of pairs of dimensions", observations.n_dimensions**2, "Use RobustDQN.")
        size = min(validation.whole_number("n_dimensions", n_dimensions), observations.n_dimensions)
        sizes = [size if tiling % 3 else max(size - 1, 1) for tiling in range(self.width)]
        counts = _counts("n_tiles", n_tiles, observations)
        self._n_tiles = np.array(counts, dtype=np.int64)
        self._table, self.size = np.zeros((self.width, 1 + 3 * size)), 0
        n_uses = np.zeros(observations.n_dimensions)
        for row, group in zip(self._table, _spread_over_pairs(len(counts), sizes), strict=True):
            row[0], stride = self.size, 1
            for slot, dimension in enumerate(group):
                # Multiples of the golden ratio lie evenly, however many of them a dimension comes to need.
                shift = (n_uses[dimension] + dimension / len(counts)) * _GOLDEN_RATIO % 1
                row[1 + 3 * slot : 4 + 3 * slot] = dimension, shift, stride
                stride *= counts[dimension] + 1
            n_uses[group] += 1
            self.size += stride
        if not n_uses.all():
            raise ValueError(f"{self.width} tilings cannot cover {len(counts)} dimensions. Raise n_tilings.")

    def encoder(self) -> Encoder:
        return Encoder.of(_encode_partial_tiles, self.scaling.bounds, self._n_tiles, self._table)


def _counts(name: str, value: Any, observations: Observations, low: int = 1) -> list[int]:
    given = per_dimension(name, value, observations.n_dimensions)
    return [validation.whole_number(name, each, low, MAX_TILES) for each in given]


def _lattice(counts: list[int], hint: str) -> np.ndarray:
    if math.prod(counts) > MAX_DENSE_FEATURES:
        raise ValueError(f"That makes more than the limit of {MAX_DENSE_FEATURES:,} features. {hint}, or use tiles.")
    return np.array(list(itertools.product(*map(range, counts))), dtype=np.float64)


class Fourier(CompiledFeatures):
    """
    ``cos(pi * c . x)`` for every integer vector ``c`` up to ``order``.

    Each is divided by ``|c| ** decay``, so that fine detail is learned more slowly than the broad shape.
    """

    def __init__(
        self, observations: Observations, order: Any = 3, decay: float = 0.5, low: Any = None, high: Any = None
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        waves = _lattice([count + 1 for count in _counts("order", order, observations, 0)], "Lower the order")
        amplitudes = np.maximum(np.linalg.norm(waves, axis=1), 1) ** -validation.number("decay", decay, 0)
        self._waves = np.column_stack([np.pi * waves, amplitudes / np.linalg.norm(amplitudes)])
        self.size = self.width = len(waves)

    def encoder(self) -> Encoder:
        return Encoder.of(_encode_waves, self.scaling.bounds, EXAMPLE.counts, self._waves)


@kernel
def _encode_waves(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """A row of the table is a wave's frequencies, and then its amplitude."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    for wave in range(len(values)):
        phase = 0.0
        for dimension in range(len(point)):
            phase += encoder.table[wave, dimension] * encoder.units[dimension]
        values[wave] = encoder.table[wave, len(point)] * math.cos(phase)
    return 0


class RadialBasis(CompiledFeatures):
    """Gaussians on a grid, with a standard deviation of ``width`` times their spacing, scaled to norm 1."""

    def __init__(
        self, observations: Observations, n_centers: Any = 5, width: float = 0.7, low: Any = None, high: Any = None
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        counts = _counts("n_centers", n_centers, observations, 2)
        self._centers = _lattice(counts, "Lower n_centers")
        self._n_gaps = np.array(counts) - 1
        self._spread = validation.number("width", width, 1e-3)
        self.size = self.width = len(self._centers)

    def encoder(self) -> Encoder:
        return Encoder.of(_encode_bumps, self.scaling.bounds, self._n_gaps, self._centers, 2 * self._spread**2)


@kernel
def _encode_bumps(encoder: Encoder, point: np.ndarray, indices: np.ndarray, values: np.ndarray) -> int:
    """The table holds the centres, and the scalar is twice the variance."""
    if not scale_point(encoder.bounds, point, encoder.units):
        return -1
    nearest, squares = np.inf, 0.0
    for center in range(len(values)):
        distance = 0.0
        for dimension in range(len(point)):
            distance += (encoder.units[dimension] * encoder.counts[dimension] - encoder.table[center, dimension]) ** 2
        values[center], nearest = distance, min(nearest, distance)
    for center in range(len(values)):
        values[center] = math.exp((nearest - values[center]) / encoder.scalar)
        squares += values[center] ** 2
    for center in range(len(values)):
        values[center] /= math.sqrt(squares)
    return 0


class OneHot(CompiledFeatures):
    """One feature for each state, or for each cell of a Box."""

    def __init__(self, observations: Observations, bins: Any = None, low: Any = None, high: Any = None) -> None:
        self.scaling = self.grid = Grid(observations, bins, low, high)
        self.size, self.width = self.grid.n_states, 1

    def encoder(self) -> Encoder:
        return self.grid.encoder()


class Matrix(Features):
    """A user's row for each state."""

    def __init__(self, observations: Observations, matrix: Any) -> None:
        if not observations.finite:
            raise ValueError(f"A features matrix needs finite observations, not {observations.space}. Pass a function.")
        self._grid = Grid(observations)
        self._matrix = validation.feature_matrix(matrix, self._grid.n_states)
        self.size = self.width = self._matrix.shape[1]

    def _fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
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

    def _fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        self._scaling.to_units(points)
        for point, row in zip(points, values, strict=True):
            row[:] = validation.finite_array("The features function's result", self._function(point), (self.size,))


_BUILT_IN: dict[str, Any] = {
    "tiles": Tiles,
    "partial_tiles": PartialTiles,
    "fourier": Fourier,
    "rbf": RadialBasis,
    "one_hot": OneHot,
}


def default_features(observations: Observations, policy_kwargs: Mapping[str, Any]) -> str:
    """The name of those that suit a space. Options other than the bounds are taken to be those of full grids."""
    if observations.finite:
        return "one_hot"
    options = policy_kwargs.get("features_kwargs") or {}
    has_options = not isinstance(options, Mapping) or bool(options.keys() - {"low", "high"})
    return "tiles" if has_options or observations.n_dimensions <= _MOST_FOR_FULL_TILES else "partial_tiles"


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
