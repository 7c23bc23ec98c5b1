"""Applies the steps that ``update.py`` has worked out to theta and omega, and keeps the anchors up to date."""

import numpy as np

from sb3_robust.kernels.jit import inline
from sb3_robust.tdc.anchors import WorstValue, refresh_leaf, refresh_tree
from sb3_robust.tdc.arrays import N_ANCHORS, NO_ROW, LinearArrays, is_dense
from sb3_robust.tdc.values import NextValue, Phi
from sb3_robust.tdc.weights import OMEGA, THETA, add, add_measured, project

# A step this large counts as divergence. Refusing it keeps the weights and their squared norms finite.
_DIVERGED_FROM = 1e100

ThetaTerms = tuple[tuple[float, Phi], tuple[float, NextValue], tuple[float, WorstValue]]
"""The factors of phi, of grad V(s') and of grad W, each with what it multiplies."""


@inline
def has_diverged(td_step: float, correction: float, omega_step: float) -> bool:
    """True for NaN too."""
    return not abs(td_step) + abs(correction) + abs(omega_step) < _DIVERGED_FROM


@inline
def step_theta(arrays: LinearArrays, terms: ThetaTerms) -> None:
    """theta += phi_factor * phi + next_factor * grad V(s') + worst_factor * grad W"""
    phi_factor, phi = terms[0]
    next_factor, following = terms[1]
    worst_factor, worst = terms[2]
    # One loop, since each call of an inlined function is compiled anew.
    for row, action, amount in (
        (phi.row, phi.action, phi_factor),
        (following.row, following.best_action, next_factor * (1 - arrays.action_contamination)),
        (following.row, following.worst_action, next_factor * arrays.action_contamination),
        (worst.row, worst.action, worst_factor),
    ):
        _add_to_theta(arrays, row, action, amount)
    if arrays.state_contamination > 0 and arrays.smoothing < np.inf:
        _add_soft_minimum_gradient(arrays, worst_factor)


@inline
def _add_to_theta(arrays: LinearArrays, row: int, action: int, amount: float) -> None:
    """Add ``amount`` times a row of features to an action's weights, and ``sharing`` times that to the others'."""
    if amount == 0 or row == NO_ROW:
        return
    weights = arrays.weights
    arrays.anchors.path_length[0] += abs(amount)
    first = action
    end = action + 1
    if arrays.sharing > 0:
        first = 0
        end = len(weights.theta)
    for moved in range(first, end):
        step = amount
        if moved != action:
            step *= arrays.sharing
        if weights.radius == np.inf:
            add(weights.theta, moved, arrays.indices, arrays.features, row, step)
        else:
            stored_step = step / weights.scales[THETA]
            growth = add_measured(weights.theta, moved, arrays.indices, arrays.features, row, stored_step, 0.0)
            weights.squared_norms[THETA] += growth
    if len(arrays.anchors.tree):
        refresh_leaf(arrays, row)


@inline
def _add_soft_minimum_gradient(arrays: LinearArrays, amount: float) -> None:
    """grad W = sum_j softmax(-rho * V)_j * grad V(j)"""
    anchors = arrays.anchors
    theta = arrays.weights.theta
    n_anchors = anchors.counts[N_ANCHORS]
    if is_dense(arrays) and arrays.weights.radius == np.inf:
        # Each weight is then written once, not once for each anchor.
        for entry in range(theta.size):
            slope = 0.0
            for anchor in range(n_anchors):
                slope += anchors.shares[anchor] * arrays.features[np.uint64(anchors.rows[anchor]), entry]
            theta[0, entry] += amount * slope
    else:
        for anchor in range(n_anchors):
            _add_to_theta(arrays, anchors.rows[anchor], anchors.actions[anchor], amount * anchors.shares[anchor])


@inline
def step_omega(arrays: LinearArrays, phi: Phi, step: float, decay: float) -> None:
    """omega += step * phi - decay * omega, where only the entries that phi touches decay."""
    weights = arrays.weights
    stored_step = step / weights.scales[OMEGA]
    growth = add_measured(weights.omega, phi.action, arrays.indices, arrays.features, phi.row, stored_step, decay)
    weights.squared_norms[OMEGA] += growth


@inline
def project_weights(arrays: LinearArrays) -> None:
    """Scale omega and theta back into the ball of ``projection_radius``."""
    project(arrays.weights, OMEGA)
    has_rewritten_theta = project(arrays.weights, THETA)
    if has_rewritten_theta:
        refresh_tree(arrays)
