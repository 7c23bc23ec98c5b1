"""The default step size of Q-learning, which falls with the visits of a state and an action."""

import functools
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel, prefetch

_N_EARLY_STEPS = 1 << 20
_UNDISCOUNTED_HORIZON = 100.0
_LONGEST_HORIZON = 1000.0


class VisitSteps(NamedTuple):
    """The step size ``(1 + n / horizon) ** -decay``, after ``n`` earlier visits."""

    decay: float
    horizon: float
    early_steps: np.ndarray
    """The step sizes of the first visits, since a power costs as much as the rest of the update."""


GIVEN_STEPS = VisitSteps(np.nan, np.nan, np.empty(0))
"""For a model with a ``learning_rate``."""


@inline
def step_size(steps: VisitSteps, n_visits: int, learning_rate: float) -> float:
    if n_visits < len(steps.early_steps):
        step = steps.early_steps[np.uint64(n_visits)]
        prefetch(steps.early_steps, n_visits + 8)  # type: ignore[call-arg]
        return step
    if np.isnan(steps.decay):
        return learning_rate
    return _visit_step(n_visits, steps.decay, steps.horizon)


@inline
def _visit_step(n_visits: int, decay: float, horizon: float) -> float:
    return (n_visits / horizon + 1.0) ** -decay


@kernel
def _fill_early_steps(decay: float, horizon: float, steps: np.ndarray) -> None:
    for n_visits in range(len(steps)):
        steps[n_visits] = _visit_step(n_visits, decay, horizon)


@functools.lru_cache(maxsize=1)
def visit_steps(decay: float, horizon: float) -> VisitSteps:
    early_steps = np.empty(_N_EARLY_STEPS)
    _fill_early_steps(decay, horizon, early_steps)
    return VisitSteps(decay, horizon, early_steps)


def default_horizon(gamma: float) -> float:
    """A value sums about so many rewards, so it needs as many large steps to forget where it started."""
    if gamma == 1:
        return _UNDISCOUNTED_HORIZON
    return min(1 / (1 - gamma), _LONGEST_HORIZON)
