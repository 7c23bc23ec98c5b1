"""Keeps the anchors, which are the states that the adversary may lead to, and finds W, the worst of their values."""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.greedy import copy_mask
from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.min_tree import lowest_leaf, set_leaf
from sb3_robust.kernels.streams import next_uniform
from sb3_robust.tdc.arrays import N_ANCHORS, N_SEEN, NO_ROW, LinearArrays, is_dense
from sb3_robust.tdc.values import extremes_of
from sb3_robust.tdc.weights import THETA

# A lower bound is lowered by this share, which is more than the sums behind it can be off by.
_ROUNDING = 1e-9


class WorstValue(NamedTuple):
    """
    W. The gradient of the hard minimum is the features of this row and action.

    The soft minimum has ``NO_ROW``, and leaves each anchor's share of its gradient in ``Anchors.shares``.
    """

    value: float
    row: int
    action: int


@inline
def worst_value(arrays: LinearArrays) -> WorstValue:
    if arrays.state_contamination == 0:
        return WorstValue(0.0, NO_ROW, 0)
    value, row = _minimum(arrays)
    action = 0
    if row >= 0:
        action = extremes_of(arrays, row).best_action
    return WorstValue(value, row, action)


@inline
def _minimum(arrays: LinearArrays) -> tuple[float, int]:
    """W and its row, by the quickest way that the features allow."""
    anchors = arrays.anchors
    # Once an episode has terminated, its end is one more anchor, with the value 0.
    ending = 0.0 if anchors.any_terminated[0] else np.inf
    if len(anchors.tree):
        lowest = arrays.weights.scales[THETA] * anchors.tree[0]
        if lowest < ending:
            return lowest, lowest_leaf(anchors.tree)
        return ending, NO_ROW
    if len(anchors.lower_bounds):
        return _minimum_by_bounds(arrays, ending)
    if arrays.smoothing < np.inf and is_dense(arrays):
        lowest = _value_dense_anchors(arrays, ending)
    else:
        lowest, lowest_row = _value_anchors(arrays, ending)
        if arrays.smoothing == np.inf:
            return lowest, lowest_row
    return _soft_minimum(arrays, lowest), NO_ROW


@inline
def _value_anchors(arrays: LinearArrays, lowest: float) -> tuple[float, int]:
    """Note each anchor's value and best action. Return the least of those values and ``lowest``, with its row."""
    anchors = arrays.anchors
    scale = arrays.weights.scales[THETA]
    lowest_row = NO_ROW
    for anchor in range(anchors.counts[N_ANCHORS]):
        row = anchors.rows[anchor]
        extremes = extremes_of(arrays, row)
        value = scale * extremes.best
        anchors.shares[anchor] = value
        anchors.actions[anchor] = extremes.best_action
        if value < lowest:
            lowest_row = row
        lowest = min(lowest, value)
    return lowest, lowest_row


@inline
def _value_dense_anchors(arrays: LinearArrays, lowest: float) -> float:
    """The same sums as in ``_value_anchors``, without the search for an action or the look-up of indices."""
    anchors = arrays.anchors
    scale = arrays.weights.scales[THETA]
    for anchor in range(anchors.counts[N_ANCHORS]):
        row = np.uint64(anchors.rows[anchor])
        stored_value = 0.0
        for entry in range(arrays.features.shape[1]):
            stored_value += arrays.weights.theta[0, entry] * arrays.features[row, entry]
        anchors.shares[anchor] = scale * stored_value
        lowest = min(lowest, scale * stored_value)
    return lowest


@inline
def _soft_minimum(arrays: LinearArrays, lowest: float) -> float:
    """
    W = -log(sum_j exp(-rho * V(j))) / rho

    It turns the values in ``anchors.shares`` into softmax(-rho * V). The shift by ``lowest`` keeps exp from overflow.
    """
    anchors = arrays.anchors
    n_anchors = anchors.counts[N_ANCHORS]
    total = 0.0
    if anchors.any_terminated[0]:
        total = math.exp(arrays.smoothing * lowest)
    for anchor in range(n_anchors):
        anchors.shares[anchor] = math.exp(arrays.smoothing * (lowest - anchors.shares[anchor]))
        total += anchors.shares[anchor]
    for anchor in range(n_anchors):
        anchors.shares[anchor] *= 1 / total
    return lowest - math.log(total) / arrays.smoothing


@inline
def _minimum_by_bounds(arrays: LinearArrays, lowest: float) -> tuple[float, int]:
    """The hard minimum and its row. Only the anchors that could have fallen to it are valued again."""
    anchors = arrays.anchors
    bounds = anchors.lower_bounds
    path_length = anchors.path_length[0]
    n_anchors = anchors.counts[N_ANCHORS]
    lowest_row = NO_ROW
    anchor = anchors.last_worst[0]  # Beginning with the likeliest rules out most of the others.
    next_anchor = 0
    while anchor < n_anchors:
        if bounds[anchor] <= lowest + path_length:
            value = extremes_of(arrays, anchor).best
            bounds[anchor] = value + path_length - _ROUNDING * (abs(value) + path_length)
            if value < lowest or (value == lowest and anchor < lowest_row):
                lowest = value
                lowest_row = anchor
        anchor = next_anchor
        threshold = lowest + path_length
        while anchor < n_anchors and (bounds[np.uint64(anchor)] > threshold or anchor == lowest_row):
            anchor += 1
        next_anchor = anchor + 1
    anchors.last_worst[0] = max(lowest_row, 0)
    return lowest, lowest_row


@inline
def record_visit(arrays: LinearArrays, state: int, terminated: bool, stream: np.ndarray) -> None:
    """Let the adversary choose what this transition shows: its state, and the end of an episode."""
    _sample_anchor(arrays, state, stream)
    arrays.anchors.any_terminated[0] |= terminated


@inline
def _sample_anchor(arrays: LinearArrays, state: int, stream: np.ndarray) -> None:
    """One step of reservoir sampling. Where all live states are anchors, the reservoir has room for them all."""
    anchors = arrays.anchors
    if len(anchors.live):
        if anchors.live[state]:
            return
        anchors.live[state] = True
        if len(anchors.tree):
            refresh_leaf(arrays, state)
    anchors.counts[N_SEEN] += 1
    place = anchors.counts[N_ANCHORS]
    if place < len(anchors.rows):
        anchors.counts[N_ANCHORS] += 1
    else:
        place = int(next_uniform(stream) * anchors.counts[N_SEEN])
        if place >= len(anchors.rows):
            return
    if not anchors.has_own_rows:
        anchors.rows[place] = state
        return
    for entry in range(arrays.indices.shape[1]):
        arrays.indices[place, entry] = arrays.indices[state, entry]
        arrays.features[place, entry] = arrays.features[state, entry]
    _copy_legal(arrays.legal, state, place)
    if len(anchors.lower_bounds):
        anchors.lower_bounds[place] = -np.inf


@inline
def _copy_legal(legal: np.ndarray | None, source: int, destination: int) -> None:
    if legal is not None:  # numba compiles this test away only for an argument.
        copy_mask(legal, source, legal, destination)


@inline
def refresh_leaf(arrays: LinearArrays, state: int) -> None:
    """Write a state's value into the tree, which must not be empty."""
    if arrays.anchors.live[state]:
        set_leaf(arrays.anchors.tree, state, extremes_of(arrays, state).best)


@kernel
def refresh_tree(arrays: LinearArrays) -> None:
    if len(arrays.anchors.tree):
        for anchor in range(arrays.anchors.counts[N_ANCHORS]):
            refresh_leaf(arrays, arrays.anchors.rows[anchor])
