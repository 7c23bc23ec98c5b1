"""Feature maps. Each gives, for a point, a fixed number of weight indices and the features' values there."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.common.spaces import Observations
from sb3_robust.kernels.encoders import EXAMPLE, Encoder
from sb3_robust.kernels.scaling import Grid, Scaling, per_dimension
from sb3_robust.tdc.feature_kernels import HASH_FACTOR as HASH_FACTOR
from sb3_robust.tdc.feature_kernels import HASH_SHIFT as HASH_SHIFT
from sb3_robust.tdc.feature_kernels import (
    encode_bumps,
    encode_partial_tiles,
    encode_tiles,
    encode_waves,
    typed_encode_all,
)

MAX_DENSE_FEATURES = 100_000
MAX_TILES = 1_000_000_000
# Up to so many dimensions, the default is full grids.
_MOST_FOR_FULL_TILES = 4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
Filler = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class Features:
    """A map from points to sparse rows of features."""

    size: int
    """The number of weights, for each action."""
    width: int
    """How many of them a point touches. No index occurs twice in a row."""

    _fill: Filler

    def filler(self) -> Filler:
        """A function that checks ``points``, and writes their features into rows that :meth:`blank` made."""
        return self._fill

    def blank(self, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows of indices and of values. The indices are already those of dense features."""
        indices = np.tile(np.arange(self.width), (n_rows, 1))
        values = np.zeros((n_rows, self.width))
        return indices, values

    def of(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the values of each point's features."""
        indices, values = self.blank(len(points))
        fill = self.filler()
        fill(np.require(points, np.float64, ["C", "W"]), indices, values)
        return indices, values


class CompiledFeatures(Features, ABC):
    """Those that the compiled rollout can work out too."""

    scaling: Scaling

    @abstractmethod
    def encoder(self) -> Encoder: ...

    def filler(self) -> Filler:
        """The encoder holds an address, so this must not be kept where it could be saved."""
        encoder = self.encoder()
        observations = self.scaling.observations
        encode = typed_encode_all()

        def fill(points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
            bad_row = encode(encoder, points, indices, values)
            if bad_row >= 0:
                raise observations.refuse(points[bad_row])

        return fill


class Tiles(CompiledFeatures):
    """Shifted grids, with one active tile in each. Past ``max_size`` tiles in all, they are hashed into that many."""

    def __init__(
        self,
        observations: Observations,
        n_tilings: int = 16,
        n_tiles: ArrayLike = 8,
        max_size: int = 1 << 20,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        self.width = validation.whole_number("n_tilings", n_tilings, 1, MAX_DENSE_FEATURES)
        counts = _counts("n_tiles", n_tiles, observations)
        self._n_tiles = np.array(counts, dtype=np.int64)
        needed = math.prod(count + 1 for count in counts)
        allowed = validation.whole_number("max_size", max_size, self.width) // self.width
        self._per_tiling = min(needed, allowed)
        self._hashed_size = self._per_tiling if needed > self._per_tiling else 0
        self.size = self.width * self._per_tiling
        # Odd multiples keep the tilings off the diagonal, along which equal shifts would generalise.
        odd_numbers = 2 * np.arange(len(counts)) + 1
        self._shifts = np.outer(odd_numbers, np.arange(self.width)) % self.width / self.width

    def encoder(self) -> Encoder:
        return Encoder.of(encode_tiles, self.scaling.bounds, self._n_tiles, self._shifts, self._hashed_size)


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
        n_tiles: ArrayLike = 8,
        n_dimensions: int = 3,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        if n_tilings is None:
            n_tilings = max(64, observations.n_dimensions)
        self.width = validation.whole_number("n_tilings", n_tilings, 1, MAX_DENSE_FEATURES)
        validation.check_size("The table of pairs of dimensions", observations.n_dimensions**2, "Use RobustDQN.")
        size = min(validation.whole_number("n_dimensions", n_dimensions), observations.n_dimensions)
        sizes = [size] * self.width
        for tiling in range(0, self.width, 3):
            sizes[tiling] = max(size - 1, 1)
        counts = _counts("n_tiles", n_tiles, observations)
        self._n_tiles = np.array(counts, dtype=np.int64)
        self._table = np.zeros((self.width, 1 + 3 * size))
        self.size = 0
        n_uses = np.zeros(observations.n_dimensions)
        for row, group in zip(self._table, _spread_over_pairs(len(counts), sizes), strict=True):
            row[0] = self.size
            stride = 1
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
        return Encoder.of(encode_partial_tiles, self.scaling.bounds, self._n_tiles, self._table)


def _counts(name: str, value: ArrayLike, observations: Observations, low: int = 1) -> list[int]:
    given = per_dimension(name, value, observations.n_dimensions)
    return [validation.whole_number(name, each, low, MAX_TILES) for each in given]


def _lattice(counts: list[int], hint: str) -> np.ndarray:
    if math.prod(counts) > MAX_DENSE_FEATURES:
        raise ValueError(f"That makes more than the limit of {MAX_DENSE_FEATURES:,} features. {hint}, or use tiles.")
    axes = [range(count) for count in counts]
    return np.array(list(itertools.product(*axes)), dtype=np.float64)


class Fourier(CompiledFeatures):
    """
    ``cos(pi * c . x)`` for every integer vector ``c`` up to ``order``.

    Each is divided by ``|c| ** decay``, so that fine detail is learned more slowly than the broad shape.
    """

    def __init__(
        self,
        observations: Observations,
        order: ArrayLike = 3,
        decay: float = 0.5,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        orders = _counts("order", order, observations, 0)
        waves = _lattice([highest + 1 for highest in orders], "Lower the order")
        decay = validation.number("decay", decay, 0)
        amplitudes = np.maximum(np.linalg.norm(waves, axis=1), 1) ** -decay
        self._waves = np.column_stack([np.pi * waves, amplitudes / np.linalg.norm(amplitudes)])
        self.size = self.width = len(waves)

    def encoder(self) -> Encoder:
        return Encoder.of(encode_waves, self.scaling.bounds, EXAMPLE.counts, self._waves)


class RadialBasis(CompiledFeatures):
    """Gaussians on a grid, with a standard deviation of ``width`` times their spacing, scaled to norm 1."""

    def __init__(
        self,
        observations: Observations,
        n_centers: ArrayLike = 5,
        width: float = 0.7,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.scaling = Scaling(observations, low, high)
        counts = _counts("n_centers", n_centers, observations, 2)
        self._centers = _lattice(counts, "Lower n_centers")
        self._n_gaps = np.array(counts) - 1
        self._spread = validation.number("width", width, 1e-3)
        self.size = self.width = len(self._centers)

    def encoder(self) -> Encoder:
        return Encoder.of(encode_bumps, self.scaling.bounds, self._n_gaps, self._centers, 2 * self._spread**2)


class OneHot(CompiledFeatures):
    """One feature for each state, or for each cell of a Box."""

    def __init__(
        self,
        observations: Observations,
        bins: ArrayLike | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.scaling = self.grid = Grid(observations, bins, low, high)
        self.size = self.grid.n_states
        self.width = 1

    def encoder(self) -> Encoder:
        return self.grid.encoder()


class Matrix(Features):
    """A user's row for each state."""

    def __init__(self, observations: Observations, matrix: ArrayLike) -> None:
        if not observations.finite:
            raise ValueError(f"A features matrix needs finite observations, not {observations.space}. Pass a function.")
        self._grid = Grid(observations)
        self._matrix = validation.feature_matrix(matrix, self._grid.n_states)
        self.size = self._matrix.shape[1]
        self.width = self._matrix.shape[1]

    def _fill(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        values[:] = self._matrix[self._grid.locate(points)]


class Function(Features):
    """A user's function, from one observation to a vector."""

    def __init__(
        self, observations: Observations, function: Callable[..., ArrayLike], keywords: Mapping[str, object]
    ) -> None:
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


_BUILT_IN: dict[str, Callable[..., Features]] = {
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
    if has_options or observations.n_dimensions <= _MOST_FOR_FULL_TILES:
        return "tiles"
    return "partial_tiles"


def make_features(
    observations: Observations,
    features: str | ArrayLike | Callable[..., ArrayLike] | None,
    keywords: Mapping[str, object] | None,
) -> Features:
    """The checked features, from ``LinearPolicy``'s arguments."""
    if keywords is None:
        keywords = {}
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
