"""A user's own ball: ``(probabilities, returns, radius) -> the worst probabilities``."""

import functools
from collections.abc import Callable

import numpy as np
from numba import njit, types

from sb3_robust.kernels.pointers import VECTOR, CompileError, compile_users
from sb3_robust.kernels.sets.balls.shared import BallFunction, BallKind, Extras

_NO_DISTRIBUTION = (
    "The uncertainty_set function returned no distribution. It must return one probability for each outcome: none "
    "negative or NaN, and summing to 1."
)


@functools.cache
def _checked(compiled: Callable[[np.ndarray, np.ndarray, float], np.ndarray]) -> BallFunction:
    @njit
    def worst(p: np.ndarray, z: np.ndarray, radius: float, q: np.ndarray, extras: Extras) -> float:
        # Copies, since the function may well change its arguments.
        result = compiled(p.copy(), z.copy(), radius)
        total = 0.0
        if len(result) != len(p):
            raise ValueError(_NO_DISTRIBUTION)
        for outcome in range(len(p)):
            if not result[outcome] >= -1e-9:  # NaN fails this too.
                raise ValueError(_NO_DISTRIBUTION)
            q[outcome] = max(result[outcome], 0.0)
            total += q[outcome]
        if not abs(total - 1) <= 1e-6:
            raise ValueError(_NO_DISTRIBUTION)
        for outcome in range(len(p)):
            q[outcome] /= total
        return 0.0

    return worst


def custom_ball(function: Callable[..., object]) -> BallKind:
    try:
        compiled = compile_users(function, types.float64[:](VECTOR, VECTOR, types.float64))
    except CompileError as error:
        raise ValueError(
            "As a function, uncertainty_set must take (probabilities, returns, radius), return a distribution as an "
            f"array of floats, and compile with numba. {error}"
        ) from None
    return BallKind(function.__name__, _checked(compiled), None)
