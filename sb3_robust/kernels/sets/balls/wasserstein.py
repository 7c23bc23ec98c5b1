"""
``wasserstein``: the cheapest transport from p to q costs at most the radius

A ball around each transition distribution, as in Hou et al., "Robust Reinforcement Learning with Wasserstein
Constraint" (2020). Here mass moves only between the pair's own next states, each worth its mean return.
"""

import numpy as np
from scipy import sparse

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.sets.balls.shared import BallKind, Extras


@inline
def _distance(extras: Extras, source: int, destination: int) -> float:
    here = extras.next_states[source]
    there = extras.next_states[destination]
    if len(extras.distance):
        return extras.distance[here, there]
    return abs(extras.positions[here] - extras.positions[there])


@inline
def _find_next_move(extras: Extras, n_outcomes: int, source: int) -> None:
    """Where the mass from ``source`` loses the most for each unit of further cost, and how much that is."""
    mean_returns = extras.numbers[0]
    rates = extras.numbers[2]
    location = extras.indices[0, source]
    rates[source] = 0.0
    paid = _distance(extras, source, location)
    for other in range(n_outcomes):
        if mean_returns[other] < mean_returns[location]:
            cost = _distance(extras, source, other) - paid
            rate = np.inf
            if cost > 0:
                rate = (mean_returns[location] - mean_returns[other]) / cost
            if rate > rates[source]:
                rates[source] = rate
                extras.indices[1, source] = other


@kernel
def wasserstein(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """A knapsack: keep making the move that loses the most for its cost, and the last one in part."""
    n = len(p)
    states = extras.next_states
    mean_returns = extras.numbers[0]
    mass = extras.numbers[1]
    rates = extras.numbers[2]
    location = extras.indices[0]
    for outcome in range(n):
        mass[outcome] = 0.0
        total = 0.0
        for other in range(n):
            if states[other] == states[outcome]:
                mass[outcome] += p[other]
                total += p[other] * z[other]
        mean_returns[outcome] = total / mass[outcome]
        location[outcome] = outcome
        q[outcome] = p[outcome]
    for source in range(n):
        _find_next_move(extras, n, source)
    left = radius
    share = 1.0
    while share == 1:
        source = 0
        for other in range(1, n):
            if rates[other] > rates[source]:
                source = other
        if rates[source] == 0:
            break
        onward = extras.indices[1, source]
        cost = p[source] * (_distance(extras, source, onward) - _distance(extras, source, location[source]))
        share = 1.0 if cost <= left else left / cost
        q[location[source]] -= share * p[source]
        q[onward] += share * p[source]
        left -= cost
        location[source] = onward
        _find_next_move(extras, n, source)
    # The outcomes of one next state keep their proportions.
    moved_mass = rates  # The rates are no longer needed.
    for outcome in range(n):
        moved_mass[outcome] = 0.0
        for other in range(n):
            if states[other] == states[outcome]:
                moved_mass[outcome] += q[other]
    for outcome in range(n):
        q[outcome] = max(moved_mass[outcome], 0.0) * p[outcome] / mass[outcome]
    return 0.0


def _transport_cost(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    n = len(p)
    states = extras.next_states[:n]
    if not len(extras.distance):  # On a line, the mass that must cross each gap is known.
        order = np.argsort(extras.positions[states])
        crossing_mass = np.abs(np.cumsum((p - q)[order])[:-1])
        gaps = np.diff(extras.positions[states][order])
        return crossing_mass @ gaps
    from scipy.optimize import linprog  # Slow to import, and seldom needed.

    ones = np.ones((1, n))
    identity = sparse.eye_array(n)
    sums = sparse.vstack([sparse.kron(identity, ones), sparse.kron(ones, identity)])
    costs = extras.distance[np.ix_(states, states)].ravel()
    return linprog(costs, A_eq=sums, b_eq=np.append(p, q)).fun


BALL = BallKind("wasserstein", wasserstein, _transport_cost, uses_distance=True, keeps_proportions=True)
