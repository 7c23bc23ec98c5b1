"""
``chi_square``: sum (q - p)^2 / p <= radius

Iyengar, "Robust Dynamic Programming" (2005).
"""

import math

import numpy as np

from sb3_robust.kernels.jit import kernel
from sb3_robust.kernels.sets.balls.shared import FINEST_GAP, BallKind, Extras, rescale, worst_first


@kernel
def chi_square(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """q is p * max(c - z, 0), normalised. Given the outcomes below c, it has a closed form."""
    order = worst_first(z, extras.indices[0, : len(z)])
    u = extras.numbers[0]
    spread = rescale(z, u)
    mass_after = extras.numbers[1]
    mass_after[len(p) - 1] = 0.0
    for place in range(len(p) - 1, 0, -1):
        mass_after[place - 1] = mass_after[place] + p[order[place]]

    # Take in outcomes from the worst up, until c lies below the next one.
    mass = 0.0
    # The mean is kept as its distance below the last outcome, which is a sum of positive terms and loses no digits.
    below = 0.0
    squares = 0.0
    spare_radius = 0.0
    last = 0
    for last in range(len(p)):
        weight = p[order[last]]
        step = below + (u[order[last]] - u[order[max(last - 1, 0)]])
        below = step * (mass / (mass + weight))
        squares += weight * step * below
        mass += weight
        spare_radius = radius - mass_after[last] / mass
        if last + 1 < len(p) and spare_radius >= 0:
            reach = mass * (below + (u[order[last + 1]] - u[order[last]]))
            if reach > 0 and math.sqrt(spare_radius) * reach >= math.sqrt(squares):
                break

    slope = 0.0
    if squares > 0:
        slope = math.sqrt(spare_radius) / math.sqrt(squares)
    total = 0.0
    for place in range(len(p)):
        outcome = order[place]
        probability = 0.0
        if place <= last:
            above_mean = below - (u[order[last]] - u[outcome])
            probability = max(p[outcome] / mass - p[outcome] * slope * above_mean, 0.0)
        q[outcome] = probability
        total += probability
    for outcome in range(len(p)):
        q[outcome] /= total
    return FINEST_GAP * len(p) * spread


def _radius_of(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    return ((q - p) ** 2 / p).sum()


BALL = BallKind("chi_square", chi_square, _radius_of)
