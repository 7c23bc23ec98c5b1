"""The kernels that run before and after the steps of Python environments."""

from typing import NamedTuple

import numpy as np

from sb3_robust.compiled.exchange import Exchange, count_step_on_clock
from sb3_robust.compiled.faults import Faults, apply_faults
from sb3_robust.kernels.jit import kernel
from sb3_robust.kernels.pointers import generator_at

NOT_FINITE = -1
_LARGEST = float(np.finfo(np.float32).max)


class Bookkeeping(NamedTuple):
    """Each array has an entry for each environment."""

    is_playing: np.ndarray
    push_generators: np.ndarray
    """0 where there is no Push."""
    push_probabilities: np.ndarray
    is_pushed: np.ndarray
    returns: np.ndarray
    """Since the randomizations were last told, like ``n_steps``."""
    n_steps: np.ndarray


@kernel
def before_steps(actuators: Faults, books: Bookkeeping) -> bool:
    """Put the actions through their faults. Return whether any environment is pushed on this step."""
    is_any_pushed = False
    for env in range(len(books.is_playing)):
        books.is_pushed[env] = False
        if not books.is_playing[env]:
            continue
        apply_faults(actuators, env, None)
        if books.push_generators[env]:
            books.is_pushed[env] = generator_at(books.push_generators[env]).random() < books.push_probabilities[env]
            is_any_pushed |= books.is_pushed[env]
    return is_any_pushed


@kernel
def after_steps(sensors: Faults, books: Bookkeeping, clocks: np.ndarray, exchange: Exchange) -> int:
    """Put the observations through their faults. Return how many episodes have ended, or NOT_FINITE."""
    n_ended = 0
    for env in range(len(clocks)):
        if not books.is_playing[env]:
            continue
        apply_faults(sensors, env, None)
        is_finite = abs(exchange.rewards[env]) <= _LARGEST
        for value in exchange.observations[env]:
            is_finite &= abs(value) <= _LARGEST
        if not is_finite:
            return NOT_FINITE
        books.returns[env] += exchange.rewards[env]
        books.n_steps[env] += 1
        n_ended += count_step_on_clock(exchange, clocks, env)
    return n_ended
