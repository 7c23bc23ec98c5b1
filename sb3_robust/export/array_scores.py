"""
The Q-values of ``TabularPolicy`` and ``LinearPolicy`` in torch's operations, which can be exported.

They mirror the kernels of common/scaling.py and tdc/features.py, in float64. Only operations that onnxruntime has for
that type are used. A score may differ from the Q-value by a positive factor, which leaves the best action the same.
"""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.kernels.scaling import Grid
from sb3_robust.tdc.features import HASH_FACTOR, HASH_SHIFT, Fourier, Function, OneHot, PartialTiles, RadialBasis, Tiles
from sb3_robust.tdc.policy import LinearPolicy

Scores = Callable[[th.Tensor], th.Tensor]
"""From ``[n, n_dimensions]`` points to ``[n, n_actions]`` scores."""
_ALL_BUT_SIGN = (1 << 63) - 1


def _unit_scaling(bounds: np.ndarray) -> Callable[[th.Tensor], th.Tensor]:
    """Each coordinate's place in [0, 1], as ``Scaling`` gives it."""
    has_low, has_high = np.isfinite(bounds[:2])
    is_bounded = has_low & has_high
    is_discrete = bounds[2] > 0
    low, high = np.where([has_low, has_high], bounds[:2], 0.0)
    is_constant = is_bounded & (low == high) & ~is_discrete
    offset = th.tensor(np.where(is_discrete | is_constant, 0.5, 0.0))
    span = th.tensor(np.where(is_bounded & ~is_constant, high - low + is_discrete, 1.0))
    lowest, highest, lows, highs = map(th.tensor, (bounds[0], bounds[1], low, high))
    is_fitted = bounds[4] > 0
    center = th.tensor(bounds[3])
    spread = th.tensor(np.where(is_fitted, bounds[4], 1.0))
    bounded, from_below, from_above = map(th.tensor, (is_bounded, has_low & ~is_fitted, has_high & ~is_fitted))

    def to_units(points: th.Tensor) -> th.Tensor:
        points = th.minimum(th.maximum(points, lowest), highest)
        above = points - lows
        below = highs - points
        centered = (points - center) / spread
        units = th.where(from_above, 1 / (1 + below), 0.5 + 0.5 * centered / (1 + centered.abs()))
        return th.where(bounded, (above + offset) / span, th.where(from_below, above / (1 + above), units))

    return to_units


def _strides(sizes: np.ndarray) -> th.Tensor:
    """For numbering with the last dimension changing fastest."""
    return th.tensor(np.append(np.cumprod(sizes[:0:-1])[::-1], 1))


def _table_scores(grid: Grid, q_values: np.ndarray) -> Scores:
    to_units = _unit_scaling(grid.bounds)
    sizes = grid.encoder().counts
    counts = th.tensor(sizes)
    strides = _strides(sizes)
    table = th.tensor(q_values)
    low, high = map(th.tensor, np.where(grid.observations.discrete, grid.bounds[:2], [[-np.inf], [np.inf]]))

    def scores(points: th.Tensor) -> th.Tensor:
        cells = (th.minimum((to_units(points) * counts).long(), counts - 1) * strides).sum(dim=1)
        # What predict refuses is sent past the table's end, so that running the file fails too.
        return table[th.where(((points >= low) & (points <= high)).all(dim=1), cells, len(table))]

    return scores


def _hashed(places: th.Tensor, size: int) -> th.Tensor:
    """The kernel's hash of ``[n, n_dimensions, n_tilings]`` places, with its unsigned numbers held in signed ones."""
    tile = th.zeros_like(places[:, 0])
    tilings = th.arange(1, places.shape[2] + 1)
    for place in places.unbind(dim=1):
        tile = (tile + place + tilings) * (HASH_FACTOR - (1 << 64))
        tile = tile ^ ((tile & _ALL_BUT_SIGN) // (1 << HASH_SHIFT) + (tile < 0).long() * (1 << 63 - HASH_SHIFT))
    return ((tile & _ALL_BUT_SIGN) % size + (tile < 0).long() * ((1 << 63) % size)) % size


def _tile_scores(features: Tiles, weights: th.Tensor) -> Scores:
    encoder = features.encoder()
    size = features.size // features.width
    to_units = _unit_scaling(encoder.bounds)
    counts = th.tensor(encoder.counts)
    shifts = th.tensor(encoder.table)
    is_hashed = bool(encoder.scalar)
    strides = _strides(encoder.counts + 1)
    firsts = th.arange(features.width) * size

    def scores(points: th.Tensor) -> th.Tensor:
        places = th.minimum(((to_units(points) * counts).unsqueeze(2) + shifts).long(), counts.unsqueeze(1))
        if is_hashed:
            tiles = _hashed(places, size)
        else:
            tiles = (places * strides.unsqueeze(1)).sum(dim=1)
        return weights[tiles + firsts].sum(dim=1)

    return scores


def _partial_tile_scores(features: PartialTiles, weights: th.Tensor) -> Scores:
    encoder = features.encoder()
    to_units = _unit_scaling(encoder.bounds)
    counts = th.tensor(encoder.counts)
    table = th.tensor(encoder.table)
    firsts = table[:, 0].long()
    dimensions = table[:, 1::3].long()
    strides = table[:, 3::3].long()
    shifts = table[:, 2::3].contiguous()

    def scores(points: th.Tensor) -> th.Tensor:
        places = ((to_units(points) * counts)[:, dimensions] + shifts).long()
        return weights[(places * strides).sum(dim=2) + firsts].sum(dim=1)

    return scores


def _fourier_scores(features: Fourier, weights: th.Tensor) -> Scores:
    encoder = features.encoder()
    quarter_turn = th.tensor(np.array([np.pi / 2]))
    to_units = _unit_scaling(encoder.bounds)
    frequencies = th.tensor(encoder.table[:, :-1].T.copy())
    weights = weights * th.tensor(encoder.table[:, -1:])
    return lambda points: th.sin(to_units(points) @ frequencies + quarter_turn) @ weights


def _radial_scores(features: RadialBasis, weights: th.Tensor) -> Scores:
    encoder = features.encoder()
    to_units = _unit_scaling(encoder.bounds)
    counts = th.tensor(encoder.counts)
    centers = th.tensor(encoder.table)
    spread = th.tensor(np.array([encoder.scalar], dtype=np.float64))

    def scores(points: th.Tensor) -> th.Tensor:
        offsets = (to_units(points) * counts).unsqueeze(1) - centers
        distances = (offsets * offsets).sum(dim=2)
        return th.exp((distances.amin(dim=1, keepdim=True) - distances) / spread) @ weights

    return scores


def scores_of(policy: ArrayPolicy) -> Scores:
    if not isinstance(policy, LinearPolicy):
        assert policy.grid is not None
        return _table_scores(policy.grid, policy.view("q_table"))
    if policy.target is not None:
        raise ValueError("This RobustTDC evaluates a target_policy and has none of its own. Export that policy.")
    features = policy.features
    weights = policy.weights.detach().T.contiguous()
    if isinstance(features, Function):
        raise ValueError(
            'The features are a Python function, which an ONNX file cannot hold. Train with "tiles", "fourier", "rbf", '
            '"one_hot" or a matrix. In a finite space, to_csv writes the policy.'
        )
    if policy.grid is not None:
        return _table_scores(policy.grid, policy.q_values(policy.grid.all_points()))
    if isinstance(features, Tiles):
        return _tile_scores(features, weights)
    if isinstance(features, PartialTiles):
        return _partial_tile_scores(features, weights)
    if isinstance(features, Fourier):
        return _fourier_scores(features, weights)
    if isinstance(features, RadialBasis):
        return _radial_scores(features, weights)
    assert isinstance(features, OneHot)
    return _table_scores(features.grid, weights.numpy())
