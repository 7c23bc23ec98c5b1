"""
Solves a chain's equation, ``(I - M) x = b``.

A chain that mixes fast needs few Krylov steps, and one that mixes slowly is usually local enough to factorise.
"""

import functools

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

_SMALL = 300
_LARGEST_TO_FACTORISE = 250_000
_KRYLOV_STEPS = 250


@functools.lru_cache(maxsize=1)
def _shadow(size: int) -> np.ndarray:
    """The usual choice, b itself, breaks down when few states have a reward."""
    return np.random.default_rng(0).standard_normal(size)


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    """Without BLAS, whose threads cost more than they save here."""
    return np.einsum("i,i", left, right)


def _bicgstab(system: sparse.csr_array, b: np.ndarray, reduction: float) -> tuple[np.ndarray, bool]:
    """Van der Vorst's method. Gives its best iterate, and whether that has reduced the residual as asked."""
    shadow, x, residual, direction = _shadow(len(b)), np.zeros(len(b)), b.copy(), b.copy()
    best, least, rho = b, _dot(b, b), _dot(shadow, b)
    goal = reduction**2 * least
    with np.errstate(all="ignore"):
        for _ in range(_KRYLOV_STEPS):
            image = system @ direction
            alpha = rho / _dot(shadow, image)
            residual -= alpha * image
            second = system @ residual
            omega = _dot(second, residual) / max(_dot(second, second), 1e-300)
            x = x + alpha * direction + omega * residual
            residual -= omega * second
            if (size := _dot(residual, residual)) < least:
                best, least = x, size
            if not size > goal:
                break
            rho, before = _dot(shadow, residual), rho
            direction = residual + (rho / before) * (alpha / omega) * (direction - omega * image)
    return best, least <= goal


class LinearSolver:
    """For the chains of one problem. Once Krylov steps have failed on one, the others are factorised at once."""

    def __init__(self) -> None:
        self._factorises = False

    def solve(self, system: sparse.csr_array, b: np.ndarray, reduction: float) -> np.ndarray:
        size, scale = len(b), np.abs(b).max()
        if scale == 0:
            return b
        # With about one move a state there is nothing to fill in, and nothing for Krylov steps to average.
        if not (self._factorises or size <= _SMALL or system.nnz <= 2.1 * size):
            x, is_done = _bicgstab(system, b / scale, reduction)
            if is_done or size > _LARGEST_TO_FACTORISE:
                return scale * x
            self._factorises = True
        return splu(system.tocsc()).solve(b)
