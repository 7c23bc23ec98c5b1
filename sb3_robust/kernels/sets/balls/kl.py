"""
``kl``: sum q log(q / p) <= radius

Nilim and El Ghaoui, "Robust Control of Markov Decision Processes with Uncertain Transition Matrices" (2005).
"""

import math

import numpy as np
from scipy.special import rel_entr

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.sets.balls import shared
from sb3_robust.kernels.sets.balls.shared import SEARCH_STEPS, BallKind, Extras

# Under a slighter tilt, the mass that is lost would drown in the rounding of exp.
_SLIGHT_TILT = 0.1


@inline
def _apply_tilt(p: np.ndarray, u: np.ndarray, tilt: float, q: np.ndarray) -> tuple[float, float, float, float]:
    """Write p * exp(-tilt * u) into ``q``. Return its sum, the sum's logarithm, and the mean and variance of u."""
    total = 0.0
    lost = 0.0
    first_moment = 0.0
    second_moment = 0.0
    for outcome in range(len(p)):
        if tilt < _SLIGHT_TILT:
            change = math.expm1(-tilt * u[outcome])
            q[outcome] = p[outcome] * (1 + change)
            lost += p[outcome] * change
        else:
            q[outcome] = p[outcome] * math.exp(-tilt * u[outcome])
        total += q[outcome]
        first_moment += q[outcome] * u[outcome]
        second_moment += q[outcome] * u[outcome] ** 2
    mean = first_moment / total
    variance = second_moment / total - mean**2
    if tilt < _SLIGHT_TILT:
        return total, math.log1p(lost), mean, variance
    return total, math.log(total), mean, variance


@kernel
def kl(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """q is p * exp(-tilt * z), normalised. The search for the tilt stops on the gap to the dual."""
    u = extras.numbers[0]
    spread = shared.rescale(z, u)
    shared.copy_into(q, p)
    if radius == 0 or spread == 0:
        return 0.0
    total = 0.0
    for outcome in range(len(p)):
        if u[outcome] != 0:
            q[outcome] = 0.0
        total += q[outcome]
    gap = 0.0
    if radius < -math.log(total):  # Otherwise all the mass can go to the worst outcomes.
        tilt, nominal_mean = shared.first_tilt(p, u, radius)
        low = 0.0
        high = np.inf
        for _ in range(SEARCH_STEPS):
            total, log_total, mean, variance = _apply_tilt(p, u, tilt, q)
            divergence = -tilt * mean - log_total
            to_dual = (radius - divergence) / tilt
            gap = max(min(to_dual, mean), shared.overshoot(divergence, radius, nominal_mean - mean))
            if gap <= extras.gap * len(p):
                break
            tilt, low, high = shared.next_tilt(tilt, divergence, tilt * variance, radius, low, high)
    for outcome in range(len(p)):
        q[outcome] /= total
    return (gap + extras.gap * len(p)) * spread


def _radius_of(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    return rel_entr(q, p).sum()


BALL = BallKind("kl", kl, _radius_of)
