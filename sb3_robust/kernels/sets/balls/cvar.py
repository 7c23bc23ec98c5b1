"""
``cvar``: q <= p / (1 - radius)

The dual form of the conditional value at risk, applied anew at each step. That makes it a Markov risk measure, as in
Ruszczynski, "Risk-averse dynamic programming for Markov decision processes" (2010), and not the CVaR of the return.
"""

import numpy as np

from sb3_robust.kernels.jit import kernel
from sb3_robust.kernels.sets.balls.shared import BallKind, Extras, worst_first


@kernel
def cvar(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
    """Keep the worst ``1 - radius`` of the mass."""
    left = 1.0
    for outcome in worst_first(z, extras.indices[0, : len(z)]):
        q[outcome] = min(left, p[outcome] / (1 - radius))
        left -= q[outcome]
    return 0.0


def _radius_of(p: np.ndarray, q: np.ndarray, extras: Extras) -> float:
    return 1 - 1 / (q / p).max()


BALL = BallKind("cvar", cvar, _radius_of, radius_below=1.0)
