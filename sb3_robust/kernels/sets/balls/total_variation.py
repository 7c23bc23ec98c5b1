"""
``total_variation``: sum |q - p| / 2 <= radius

Iyengar, "Robust Dynamic Programming" (2005).
"""

import numpy as np

from sb3_robust.kernels.jit import kernel
from sb3_robust.kernels.sets.balls.shared import BallKind, Extras, copy_into, worst_first


@kernel
def total_variation(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """Move mass from the best outcomes to the worst."""
    order = worst_first(z, extras.indices[0, : len(z)])
    left = radius
    copy_into(q, p)
    for place in range(len(p) - 1, 0, -1):
        moved = min(left, q[order[place]])
        q[order[place]] -= moved
        q[order[0]] += moved
        left -= moved
    return 0.0


def _radius_of(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    return np.abs(q - p).sum() / 2


BALL = BallKind("total_variation", total_variation, _radius_of)
