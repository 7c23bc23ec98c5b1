"""The linear values that the update reads. Each comes with the features that make up its gradient."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.greedy import is_legal
from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.sets.action import slip_value
from sb3_robust.tdc.arrays import NO_ROW, LinearArrays, is_control
from sb3_robust.tdc.weights import OMEGA, THETA, fill_scores, two_dots


class Phi(NamedTuple):
    """The features of a state and an action: a row of the table of features, placed in the action's row of theta."""

    row: int
    action: int


class Extremes(NamedTuple):
    """A state's best and worst legal action. The values are of the stored theta, before its scale."""

    best: float
    best_action: int
    worst: float
    worst_action: int


class NextValue(NamedTuple):
    """V(s'). Its gradient mixes the features of the best action with those of the worst."""

    value: float
    row: int
    best_action: int
    worst_action: int


@inline
def features_of(arrays: LinearArrays, state: int, action: int) -> Phi:
    weights_row = action if is_control(arrays) else 0
    return Phi(state, weights_row)


@inline
def weights_times(arrays: LinearArrays, phi: Phi) -> tuple[float, float]:
    """theta . phi and omega . phi"""
    weights = arrays.weights
    by_theta, by_omega = two_dots(
        weights.theta, phi.action, weights.omega, phi.action, arrays.indices, arrays.features, phi.row
    )
    return weights.scales[THETA] * by_theta, weights.scales[OMEGA] * by_omega


@inline
def extremes_of(arrays: LinearArrays, row: int) -> Extremes:
    theta = arrays.weights.theta
    fill_scores(theta, arrays.indices, arrays.features, row, arrays.scores)
    best = -np.inf
    worst = np.inf
    best_action = 0
    worst_action = 0
    for action in range(len(theta)):
        if len(theta) == 1 or is_legal(arrays.legal, row, action):
            value = arrays.scores[0, action]
            if value > best:
                best_action = action
            if value < worst:
                worst_action = action
            best = max(best, value)
            worst = min(worst, value)
    return Extremes(best, best_action, worst, worst_action)


@inline
def next_value(arrays: LinearArrays, reached: int, terminated: bool) -> NextValue:
    """V(s') = max_a Q(s', a) or, under the set "action", (1 - R) * max_a Q(s', a) + R * min_a Q(s', a)"""
    if terminated:
        return NextValue(0.0, NO_ROW, 0, 0)
    extremes = extremes_of(arrays, reached)
    stored_value = slip_value(arrays.action_contamination, extremes.best, extremes.worst)
    return NextValue(arrays.weights.scales[THETA] * stored_value, reached, extremes.best_action, extremes.worst_action)
