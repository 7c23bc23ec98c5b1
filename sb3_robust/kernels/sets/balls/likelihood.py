"""
``likelihood``: sum p log(p / q) <= radius

Nilim and El Ghaoui, "Robust Control of Markov Decision Processes with Uncertain Transition Matrices" (2005).
Alone among the divergences, it can put mass on an outcome with p = 0.
"""

import math

import numpy as np
from scipy.special import rel_entr

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.sets.balls import shared
from sb3_robust.kernels.sets.balls.shared import FINEST_GAP, SEARCH_STEPS, BallKind, Extras


@inline
def _log1p(x: float) -> float:
    """The plain logarithm is twice as quick, and as exact away from 0."""
    if x > 0.1:
        return math.log(1 + x)
    return math.log1p(x)


@inline
def _give_rest_to_unseen(p: np.ndarray, u: np.ndarray, radius: float, q: np.ndarray) -> bool:
    """Try l = min z, which is the answer if the worst outcome has p = 0 and some mass is left over for it."""
    unseen = 0
    for outcome in range(len(p)):
        if u[outcome] == 0:
            if p[outcome] > 0:
                return False
            unseen = outcome
    logarithm = 0.0
    for outcome in range(len(p)):
        if p[outcome] > 0:
            logarithm += p[outcome] * math.log(u[outcome])
    level = math.exp(logarithm - radius)
    left = 1.0
    for outcome in range(len(p)):
        if p[outcome] > 0:
            q[outcome] = p[outcome] * level / u[outcome]
        else:
            q[outcome] = 0.0
        left -= q[outcome]
    q[unseen] = left
    return left >= -FINEST_GAP


@kernel
def likelihood(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """q is p / (z - l), normalised, for some l <= min z. The tilt is 1 / (min z - l)."""
    u = extras.numbers[0]
    spread = shared.rescale(z, u)
    if radius == 0 or spread == 0:
        shared.copy_into(q, p)
        return 0.0
    gap = 0.0
    if _give_rest_to_unseen(p, u, radius, q):
        total = 1.0
    else:
        tilt, nominal_mean = shared.first_tilt(p, u, radius)
        low = 0.0
        high = np.inf
        for _ in range(SEARCH_STEPS):
            total = 0.0
            logarithm = 0.0
            first = 0.0
            second = 0.0
            for outcome in range(len(p)):
                weight = 1 / (1 + tilt * u[outcome])
                q[outcome] = p[outcome] * weight
                total += q[outcome]
                logarithm += p[outcome] * _log1p(tilt * u[outcome])
                first += q[outcome] * u[outcome]
                second += q[outcome] * u[outcome] * weight
            mean = first / total
            divergence = logarithm - _log1p(tilt * mean)
            to_dual = -math.expm1(divergence - radius) / (total * tilt)
            gap = max(min(to_dual, mean), shared.overshoot(divergence, radius, nominal_mean - mean))
            if gap <= extras.gap * len(p):
                break
            tilt, low, high = shared.next_tilt(tilt, divergence, first - second / total, radius, low, high)
    for outcome in range(len(p)):
        q[outcome] = max(q[outcome], 0.0) / total
    return (gap + extras.gap * len(p)) * spread


def _radius_of(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    return rel_entr(p, q).sum()


BALL = BallKind("likelihood", likelihood, _radius_of)
