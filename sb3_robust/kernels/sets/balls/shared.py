"""The form of a ball's function, and the small steps that several share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import typeof, types

from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.pointers import VECTOR, caller

SEARCH_STEPS = 100
FINEST_GAP = 2e-15


class Extras(NamedTuple):
    """What some balls read beside ``p`` and ``z``, and room to work. The arrays are at least as long as ``p``."""

    next_states: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    distance: np.ndarray
    """``[S, S]``, or empty for the distance between ``positions``."""
    positions: np.ndarray
    gap: float
    """Where a search stops, for each outcome, as a share of the spread of the returns."""
    indices: np.ndarray
    """Scratch: two rows of integers."""
    numbers: np.ndarray
    """Scratch: three rows of floats."""

    @staticmethod
    def for_up_to(n_outcomes: int) -> "Extras":
        indices = np.zeros((3, n_outcomes), dtype=np.int64)
        numbers = np.zeros((5, n_outcomes))
        return Extras(
            next_states=indices[0],
            lower=numbers[0],
            upper=numbers[1],
            distance=np.zeros((0, 0)),
            positions=np.zeros(0),
            gap=FINEST_GAP,
            indices=indices[1:],
            numbers=numbers[2:],
        )


SIGNATURE = types.float64(VECTOR, VECTOR, types.float64, VECTOR, typeof(Extras.for_up_to(1)))
"""``(p, z, radius, q, extras)``. It fills ``q``, and returns a bound on what its search leaves of ``q . z``."""
BallFunction = Callable[[np.ndarray, np.ndarray, float, np.ndarray, Extras], float]
call_ball = caller(SIGNATURE)


class BallKind(NamedTuple):
    name: str
    worst: BallFunction
    """A kernel with the :data:`SIGNATURE`."""
    radius_of: Callable[[np.ndarray, np.ndarray, Extras], float] | None
    """From ``(p, q, extras)``, the least radius that holds ``q``."""
    radius_below: float = math.inf
    uses_distance: bool = False
    uses_bounds: bool = False
    keeps_proportions: bool = False
    """Whether the outcomes of one next state can only be reweighed together."""


@inline
def worst_first(z: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Fill ``order`` so that it sorts ``z``. Shell's method needs no memory, and on few outcomes is plain insertion."""
    stride = 1
    for place in range(len(z)):
        order[place] = place
    while 9 * stride < len(z):
        stride = 3 * stride + 1
    while stride > 0:
        for start in range(stride, len(z)):
            outcome = order[start]
            place = start
            while place >= stride and z[order[place - stride]] > z[outcome]:
                order[place] = order[place - stride]
                place -= stride
            order[place] = outcome
        stride //= 3
    return order


@inline
def copy_into(q: np.ndarray, p: np.ndarray) -> None:
    for outcome in range(len(q)):
        q[outcome] = p[outcome]


@inline
def rescale(z: np.ndarray, u: np.ndarray) -> float:
    """Write the returns, moved onto [0, 1], into ``u``. Return their spread."""
    lowest = z[0]
    highest = z[0]
    for outcome in range(1, len(z)):
        lowest = min(lowest, z[outcome])
        highest = max(highest, z[outcome])
    spread = highest - lowest
    for outcome in range(len(z)):
        if spread > 0:
            u[outcome] = (z[outcome] - lowest) / spread
        else:
            u[outcome] = 0.0
    return spread


@inline
def first_tilt(p: np.ndarray, u: np.ndarray, radius: float) -> tuple[float, float]:
    """A small tilt has the divergence ``tilt^2 * variance / 2``. Also gives the mean."""
    mean = 0.0
    variance = 0.0
    for outcome in range(len(p)):
        mean += p[outcome] * u[outcome]
    for outcome in range(len(p)):
        variance += p[outcome] * (u[outcome] - mean) ** 2
    return min(math.sqrt(2 * radius / variance), 1e6), mean


@inline
def next_tilt(
    tilt: float, divergence: float, slope: float, radius: float, low: float, high: float
) -> tuple[float, float, float]:
    """A step of Newton's method between the logarithms, kept inside the bracket. Also gives the new bracket."""
    if divergence < radius:
        low = tilt
    else:
        high = tilt
    if not (divergence > 0 and slope > 0):
        tilt = np.nan
    elif 0.9 * radius < divergence < 1.1 * radius:  # Nearly the same step, with no logarithm.
        tilt += 2 * divergence * (radius - divergence) / ((radius + divergence) * slope)
    else:
        tilt *= math.exp(min(math.log(radius / divergence) * divergence / (tilt * slope), 5.0))
    if not low < tilt < high:
        tilt = _middle_of_bracket(low, high)
    return tilt, low, high


@inline
def _middle_of_bracket(low: float, high: float) -> float:
    """The geometric mean, or a long step toward an end that is still open."""
    if high == np.inf:
        return 8 * low
    if low == 0:
        return high / 8
    return math.sqrt(low) * math.sqrt(high)


@inline
def overshoot(divergence: float, radius: float, loss: float) -> float:
    """Outside the ball, a mix with ``p`` is inside, as the divergence is convex. This is what that mix gives back."""
    if divergence > radius:
        return (1 - radius / divergence) * loss
    return 0.0
