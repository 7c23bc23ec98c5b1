"""
Solves a chain's equation, ``(I - M) x = b``, over the values of ``bellman``.

A chain that mixes fast needs few Krylov steps, and one that mixes slowly is usually local enough to factorise.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

_SMALL = 300
_LARGEST_TO_FACTORISE = 250_000
_KRYLOV_STEPS = 250


@functools.lru_cache(maxsize=1)
def _shadow_residual(size: int) -> np.ndarray:
    """The usual choice, b itself, breaks down when few states have a reward."""
    return np.random.default_rng(0).standard_normal(size)


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    """Without BLAS, whose threads cost more than they save here."""
    return np.einsum("i,i", left, right)


def _bicgstab(multiply: Callable[[np.ndarray], np.ndarray], b: np.ndarray, reduction: float) -> tuple[np.ndarray, bool]:
    """
    Van der Vorst's method. Gives its best iterate, and whether that has reduced the residual as asked.

    SciPy's takes neither a shadow nor a dot product, and its BLAS threads make it three times slower on a busy machine.
    """
    shadow = _shadow_residual(len(b))
    x = np.zeros(len(b))
    residual = b.copy()
    direction = b.copy()
    best = b
    least = _dot(b, b)
    rho = _dot(shadow, b)
    goal = reduction**2 * least
    with np.errstate(all="ignore"):
        for _ in range(_KRYLOV_STEPS):
            image = multiply(direction)
            alpha = rho / _dot(shadow, image)
            residual -= alpha * image
            second = multiply(residual)
            omega = _dot(second, residual) / max(_dot(second, second), 1e-300)
            x = x + alpha * direction + omega * residual
            residual -= omega * second
            size = _dot(residual, residual)
            if size < least:
                best = x
                least = size
            if not size > goal:
                break
            previous_rho = rho
            rho = _dot(shadow, residual)
            beta = (rho / previous_rho) * (alpha / omega)
            direction = residual + beta * (direction - omega * image)
    return best, least <= goal


def _deflated_bicgstab(system: sparse.csr_array, b: np.ndarray, reduction: float) -> tuple[np.ndarray, bool]:
    """Where no episode ends, the slowest error is one that all states share. That is solved for directly."""
    level = np.ones(len(b))
    level[-2] = 0.0  # The end of an episode.
    leaks = system @ level
    if not 0 < leaks[0] < 1 or np.ptp(leaks[:-2]) > 1e-3 * leaks[0]:
        return _bicgstab(system.__matmul__, b, reduction)
    boost = (1 / leaks[0] - 1) / len(b)

    def multiply(y: np.ndarray) -> np.ndarray:
        image = system @ y
        image += (boost * y.sum()) * leaks
        return image

    y, is_done = _bicgstab(multiply, b, reduction)
    return y + (boost * y.sum()) * level, is_done


class LinearSolver:
    """For the chains of one problem. Once Krylov steps have failed on one, the others are factorised at once."""

    def __init__(self) -> None:
        self._factorises = False

    def solve(self, system: sparse.csr_array, b: np.ndarray, reduction: float) -> np.ndarray:
        size = len(b)
        scale = np.abs(b).max()
        if scale == 0:
            return b
        # With about one move a state there is nothing to fill in, and nothing for Krylov steps to average.
        if not (self._factorises or size <= _SMALL or system.nnz <= 2.1 * size):
            x, is_done = _deflated_bicgstab(system, b / scale, reduction)
            if is_done or size > _LARGEST_TO_FACTORISE:
                return scale * x
            self._factorises = True
        return splu(system.tocsc()).solve(b)
