"""
``interval``: |q - p| <= radius, or an interval MDP's own lower <= q <= upper

Givan, Leach and Dean, "Bounded-parameter Markov decision processes" (2000).
"""

import numpy as np

from sb3_robust.kernels.jit import kernel
from sb3_robust.kernels.sets.balls.shared import BallKind, Extras, worst_first


@kernel
def interval(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """Start at the lower bounds, and fill from the worst up. A radius of NaN stands for the MDP's own bounds."""
    has_bounds = np.isnan(radius)
    left = 1.0
    for outcome in range(len(p)):
        if has_bounds:
            q[outcome] = extras.lower[outcome]
        else:
            q[outcome] = max(p[outcome] - radius, 0.0)
        left -= q[outcome]
    for outcome in worst_first(z, extras.indices[0, : len(z)]):
        upper = p[outcome] + radius
        if has_bounds:
            upper = extras.upper[outcome]
        added = max(min(left, upper - q[outcome]), 0.0)
        q[outcome] += added
        left -= added
    return 0.0


def _radius_of(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    return np.abs(q - p).max()


BALL = BallKind("interval", interval, _radius_of, uses_bounds=True)
