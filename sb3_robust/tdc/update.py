"""
The update of robust TDC.

States are rows of a table of features. Policy evaluation is the case of a single row of weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.kernels.greedy import copy_mask, count_legal, epsilon_greedy, is_legal, rank
from sb3_robust.kernels.jit import implements, inline, kernel
from sb3_robust.kernels.min_tree import lowest_leaf, set_leaf
from sb3_robust.kernels.streams import next_uniform
from sb3_robust.rollout import update_interface
from sb3_robust.sets.action import slip_value
from sb3_robust.sets.global_ import jump_target
from sb3_robust.tdc.weights import OMEGA, THETA, Weights, add, add_measured, fill_scores, project, two_dots

N_ANCHORS, N_SEEN = range(2)
# A step this large counts as divergence. Refusing it keeps the weights and their squared norms finite.
_DIVERGED_FROM = 1e100
# A floor is lowered by this share, which is more than the sums behind it can be off by.
_ROUNDING = 1e-9


class Anchors(NamedTuple):
    """The states over which W is taken: all the live ones, or a reservoir sample of those visited."""

    rows: np.ndarray
    counts: np.ndarray
    any_terminated: np.ndarray
    live: np.ndarray
    """A flag for each state, if all the live ones are anchors. Otherwise empty."""
    tree: np.ndarray
    """With one-hot features and the hard minimum, the live states' stored values. Otherwise empty."""
    own_rows: bool
    """Whether an anchor's features are copied into a row of its own, since the state's row will be used again."""
    shares: np.ndarray
    """Scratch: each anchor's value, and then its share of grad W."""
    actions: np.ndarray
    """Scratch: each anchor's best action."""
    floors: np.ndarray
    """Each anchor's value is at least its floor less the drift. Empty unless the features are known to be short."""
    drift: np.ndarray
    """One number: the lengths of all of theta's steps, summed. No value can have moved by more."""
    last_worst: np.ndarray
    """One number: the anchor that was the worst at the last step."""


class LinearArrays(NamedTuple):
    weights: Weights
    indices: np.ndarray
    features: np.ndarray
    """With ``indices``, a sparse row for each state."""
    legal: Any
    """A mask for each row, or None."""
    mask_memory: Any
    anchors: Anchors
    policies: np.ndarray
    """``[target or behaviour, state, action]`` probabilities. Empty in control."""
    is_uniform: np.ndarray
    """For the target and the behaviour: whether it spreads evenly over the legal actions."""
    straying: np.ndarray
    """The share of random actions mixed into the behaviour at this step. Empty if none ever are."""
    scores: np.ndarray
    """Scratch: ``[1, n_actions]``."""
    gamma: float
    jump: float
    """The set's weight of W."""
    slip: float
    """The set's weight of the worst action."""
    smoothing: float
    """Infinite for the hard minimum."""
    regularization: float
    sharing: float
    """The share of a step of one action's weights that every other action's make too."""


@inline
def _extremes(arrays: LinearArrays, row: int) -> tuple[float, int, float, int]:
    """The best stored value of a state and its action, then the worst."""
    theta = arrays.weights.theta
    best, worst, best_action, worst_action = -np.inf, np.inf, 0, 0
    fill_scores(theta, arrays.indices, arrays.features, row, arrays.scores)
    for action in range(len(theta)):
        if len(theta) == 1 or is_legal(arrays.legal, row, action):
            value = arrays.scores[0, action]
            best_action = action if value > best else best_action
            worst_action = action if value < worst else worst_action
            best, worst = max(best, value), min(worst, value)
    return best, best_action, worst, worst_action


@inline
def _refresh_leaf(arrays: LinearArrays, state: int) -> None:
    if arrays.anchors.live[state]:
        set_leaf(arrays.anchors.tree, state, _extremes(arrays, state)[0])


@kernel
def refresh_tree(arrays: LinearArrays) -> None:
    if len(arrays.anchors.tree):
        for anchor in range(arrays.anchors.counts[N_ANCHORS]):
            _refresh_leaf(arrays, arrays.anchors.rows[anchor])


@implements(update_interface.set_mask, LinearArrays)
def _set_mask(arrays: LinearArrays, state: int, masks: np.ndarray, env: int) -> None:
    if update_interface.remember_mask(arrays.legal, arrays.mask_memory, state, masks, env) and len(arrays.anchors.tree):
        _refresh_leaf(arrays, state)


@inline
def _copy_row(legal: Any, source: int, destination: int) -> None:
    if legal is not None:
        copy_mask(legal, source, legal, destination)


@inline
def _offer_anchor(arrays: LinearArrays, state: int, stream: np.ndarray) -> None:
    anchors = arrays.anchors
    if len(anchors.live):
        if anchors.live[state]:
            return
        anchors.live[state] = True
        if len(anchors.tree):
            _refresh_leaf(arrays, state)
    anchors.counts[N_SEEN] += 1
    place = anchors.counts[N_ANCHORS]
    if place < len(anchors.rows):
        anchors.counts[N_ANCHORS] += 1
    else:
        place = int(next_uniform(stream) * anchors.counts[N_SEEN])
        if place >= len(anchors.rows):
            return
    if anchors.own_rows:
        for entry in range(arrays.indices.shape[1]):
            arrays.indices[place, entry] = arrays.indices[state, entry]
            arrays.features[place, entry] = arrays.features[state, entry]
        _copy_row(arrays.legal, state, place)
        if len(anchors.floors):
            anchors.floors[place] = -np.inf
    else:
        anchors.rows[place] = state


@inline
def _every_state_touches_every_weight(arrays: LinearArrays) -> bool:
    return arrays.weights.theta.size == arrays.features.shape[1]


@inline
def _worst_above_floors(arrays: LinearArrays, lowest: float) -> tuple[float, int]:
    """The hard minimum and its row. Only the anchors that could have fallen to it are valued again."""
    anchors, lowest_row = arrays.anchors, -1
    drift, n_anchors = anchors.drift[0], anchors.counts[N_ANCHORS]
    anchor, next_anchor = anchors.last_worst[0], 0  # Beginning with the likeliest rules out most of the others.
    while anchor < n_anchors:
        if anchors.floors[anchor] <= lowest + drift:
            value = _extremes(arrays, anchor)[0]
            anchors.floors[anchor] = value + drift - _ROUNDING * (abs(value) + drift)
            if value < lowest or (value == lowest and anchor < lowest_row):
                lowest, lowest_row = value, anchor
        anchor, reach = next_anchor, lowest + drift
        while anchor < n_anchors and (anchors.floors[np.uint64(anchor)] > reach or anchor == lowest_row):
            anchor += 1
        next_anchor = anchor + 1
    anchors.last_worst[0] = max(lowest_row, 0)
    return lowest, lowest_row


@inline
def _worst_value(arrays: LinearArrays) -> tuple[float, int]:
    """
    W = -log(sum_j exp(-rho * V(j))) / rho, or min_j V(j)

    Also gives the row whose gradient is that of the hard minimum: -1 for the end of an episode, which has none. For
    the soft one, it leaves softmax(-rho * V) in ``anchors.shares``.
    """
    anchors, scale = arrays.anchors, arrays.weights.scales[THETA]
    n_anchors = anchors.counts[N_ANCHORS]
    lowest, lowest_row = (0.0 if anchors.any_terminated[0] else np.inf), -1
    if len(anchors.tree):
        if scale * anchors.tree[0] < lowest:
            return scale * anchors.tree[0], lowest_leaf(anchors.tree)
        return lowest, lowest_row
    if len(anchors.floors):
        return _worst_above_floors(arrays, lowest)
    if arrays.smoothing < np.inf and _every_state_touches_every_weight(arrays):
        # The same sums as below, without the search for an action or the look-up of indices.
        for anchor in range(n_anchors):
            value, row = 0.0, np.uint64(anchors.rows[anchor])
            for entry in range(arrays.features.shape[1]):
                value += arrays.weights.theta[0, entry] * arrays.features[row, entry]
            anchors.shares[anchor] = scale * value
            lowest = min(lowest, scale * value)
    else:
        for anchor in range(n_anchors):
            state = anchors.rows[anchor]
            value, action, _, _ = _extremes(arrays, state)
            anchors.shares[anchor], anchors.actions[anchor] = scale * value, action
            lowest, lowest_row = min(lowest, scale * value), state if scale * value < lowest else lowest_row
    if arrays.smoothing == np.inf:
        return lowest, lowest_row
    total = math.exp(arrays.smoothing * lowest) if anchors.any_terminated[0] else 0.0
    for anchor in range(n_anchors):
        anchors.shares[anchor] = math.exp(arrays.smoothing * (lowest - anchors.shares[anchor]))
        total += anchors.shares[anchor]
    for anchor in range(n_anchors):
        anchors.shares[anchor] *= 1 / total
    return lowest - math.log(total) / arrays.smoothing, -1


@inline
def _move_theta(arrays: LinearArrays, action: int, row: int, amount: float) -> None:
    weights, indices, features = arrays.weights, arrays.indices, arrays.features
    if amount == 0:
        return
    arrays.anchors.drift[0] += abs(amount)
    first, last = (0, len(weights.theta)) if arrays.sharing > 0 else (action, action + 1)
    for moved in range(first, last):
        own = amount if moved == action else amount * arrays.sharing
        if weights.radius == np.inf:
            add(weights.theta, moved, indices, features, row, own)
        else:
            own /= weights.scales[THETA]
            weights.squared_norms[THETA] += add_measured(weights.theta, moved, indices, features, row, own, 0.0)
    if len(arrays.anchors.tree):
        _refresh_leaf(arrays, row)


@inline
def _move_theta_along_soft_minimum(arrays: LinearArrays, amount: float) -> None:
    anchors, theta = arrays.anchors, arrays.weights.theta
    n_anchors = anchors.counts[N_ANCHORS]
    if _every_state_touches_every_weight(arrays) and arrays.weights.radius == np.inf:
        # Each weight is then written once, not once for each anchor.
        for entry in range(theta.size):
            slope = 0.0
            for anchor in range(n_anchors):
                slope += anchors.shares[anchor] * arrays.features[np.uint64(anchors.rows[anchor]), entry]
            theta[0, entry] += amount * slope
    else:
        for anchor in range(n_anchors):
            _move_theta(arrays, anchors.actions[anchor], anchors.rows[anchor], amount * anchors.shares[anchor])


@inline
def _keep_policies_legal(policies: np.ndarray, is_uniform: np.ndarray, legal: Any, state: int) -> None:
    if legal is not None:
        share = 1 / count_legal(legal, state, legal.shape[1])
        for action in range(legal.shape[1]):
            for which in range(2):
                if is_uniform[which]:
                    policies[which, state, action] = share * legal[state, action]
                elif policies[which, state, action] > 0 and not legal[state, action]:
                    raise ValueError("target_policy or behavior_policy takes an illegal action. It must keep to masks.")
            if policies[0, state, action] > 0 and policies[1, state, action] == 0:
                raise ValueError("behavior_policy must cover target_policy, but never takes one of its legal actions.")


@inline
def _behavior(arrays: LinearArrays, state: int, action: int) -> float:
    probability = arrays.policies[1, state, action]
    if len(arrays.straying) == 0 or not is_legal(arrays.legal, state, action):
        return probability
    share = arrays.straying[0]
    return (1 - share) * probability + share / count_legal(arrays.legal, state, arrays.policies.shape[2])


@implements(update_interface.act, LinearArrays)
def _act(arrays: LinearArrays, state: int, epsilon: float, stream: np.ndarray) -> int:
    if len(arrays.policies) == 0:
        fill_scores(arrays.weights.theta, arrays.indices, arrays.features, state, arrays.scores)
        leader = rank(arrays.scores, 0, arrays.legal, state)[2]
        return epsilon_greedy(arrays.scores, 0, arrays.legal, state, leader, epsilon, stream)
    _keep_policies_legal(arrays.policies, arrays.is_uniform, arrays.legal, state)
    if len(arrays.straying):
        arrays.straying[0] = epsilon
    remaining, chosen = next_uniform(stream), 0
    for action in range(arrays.policies.shape[2]):
        probability = _behavior(arrays, state, action)
        chosen = action if (remaining >= 0) & (probability > 0) else chosen
        remaining -= probability
    return chosen


@implements(update_interface.update, LinearArrays)
def _update(
    arrays: LinearArrays,
    state: int,
    action: int,
    reward: float,
    reached: int,
    terminated: bool,
    alpha: float,
    beta: float,
    stream: np.ndarray,
) -> tuple[float, float]:
    """
    delta  = r + gamma * ((1 - R) * V(s') + R * W) - theta . phi
    theta += alpha * w * (delta * phi - gamma * ((1 - R) * grad V(s') + R * grad W) * (phi . omega))
    omega += beta * ((w * delta - phi . omega) * phi - regularization * omega)

    With the ``action`` set, R is 0 here and V(s') mixes the best action with the worst. In control, each
    action's row of theta also makes ``sharing`` times the steps of the other rows.
    """
    weights, anchors, indices, features = arrays.weights, arrays.anchors, arrays.indices, arrays.features
    jump, slip = arrays.jump, arrays.slip
    importance = 1.0
    if len(arrays.policies):
        importance, action = arrays.policies[0, state, action] / _behavior(arrays, state, action), 0
        if len(arrays.straying):  # The inverse of the largest weight, so that straying cannot make a step too long.
            damping = 1 - arrays.straying[0] * (1 - 1 / arrays.policies.shape[2])
            alpha, beta = alpha * damping, beta * damping
    _offer_anchor(arrays, state, stream)
    anchors.any_terminated[0] |= terminated

    # Everything is read before anything is written.
    best, best_action, worst, worst_action = (0.0, 0, 0.0, 0) if terminated else _extremes(arrays, reached)
    next_value = weights.scales[THETA] * slip_value(slip, best, worst)
    adversary, adversary_row = _worst_value(arrays) if jump > 0 else (0.0, -1)
    adversary_action = _extremes(arrays, adversary_row)[1] if adversary_row >= 0 else 0
    value, expected_error = two_dots(weights.theta, action, weights.omega, action, indices, features, state)
    value, expected_error = weights.scales[THETA] * value, weights.scales[OMEGA] * expected_error
    error = jump_target(arrays.gamma, jump, reward, next_value, adversary) - value
    step = alpha * importance * error
    correction = -alpha * importance * arrays.gamma * expected_error
    omega_step = beta * (importance * error - expected_error)
    if not abs(step) + abs(correction) + abs(omega_step) < _DIVERGED_FROM:
        return np.nan, alpha

    onward = 0.0 if terminated else correction * (1 - jump)
    # One loop, since each call of an inlined function is compiled anew.
    for moved_action, row, amount in (
        (action, state, step),
        (best_action, reached, onward * (1 - slip)),
        (worst_action, reached, onward * slip),
        (adversary_action, adversary_row, correction * jump if adversary_row >= 0 else 0.0),
    ):
        _move_theta(arrays, moved_action, row, amount)
    if jump > 0 and arrays.smoothing < np.inf:
        _move_theta_along_soft_minimum(arrays, correction * jump)
    weights.squared_norms[OMEGA] += add_measured(
        weights.omega,
        action,
        indices,
        features,
        state,
        omega_step / weights.scales[OMEGA],
        beta * arrays.regularization,
    )

    project(weights, OMEGA)
    if project(weights, THETA):
        refresh_tree(arrays)
    return error, alpha
