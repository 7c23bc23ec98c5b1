"""What the learn loop asks of an algorithm. The stepwise and the compiled rollout call the same functions."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_robust.kernels.jit import generic, inline, kernel

# Sums since the last log dump.
N_UPDATES, ABSOLUTE_ERROR, SQUARED_ERROR, STEP_SIZE = range(4)
LEARNED, BAD_REWARD, DIVERGED = range(3)


class Learner(ABC):
    """An algorithm at work during one call of ``learn``: views of its policy's tensors, and what follows from them."""

    arrays: Any
    """A NamedTuple, for whose class :func:`act` and :func:`update` are implemented."""

    @abstractmethod
    def locate(self, points: np.ndarray) -> np.ndarray:
        """Check one point for each environment, and give the integers by which the kernels know them."""

    def make_room(self, n_transitions: int) -> None:  # noqa: B027
        """Grow whatever grows, so that :func:`has_room` holds."""

    def close(self) -> None:  # noqa: B027
        """Leave the policy as users should find it."""


@generic
def act(arrays: Any, state: int, epsilon: float, stream: np.ndarray) -> int:
    """The index of the action to take."""
    raise NotImplementedError


@generic
def update(
    arrays: Any,
    state: int,
    action: int,
    reward: float,
    reached: int,
    terminated: bool,
    alpha: float,
    beta: float,
    stream: np.ndarray,
) -> tuple[float, float]:
    """Learn from a transition. Return the TD error and the step size; a NaN error says that learning has diverged."""
    raise NotImplementedError


@generic
def has_room(arrays: Any, n_transitions: int) -> bool:
    """Whether so many updates can follow without :meth:`Learner.make_room`."""
    return True


@inline
def add_to_tally(tally: np.ndarray, error: float, step_size: float) -> None:
    tally[N_UPDATES] += 1
    tally[ABSOLUTE_ERROR] += abs(error)
    tally[SQUARED_ERROR] += error * error
    tally[STEP_SIZE] += step_size


@kernel
def act_in_all(arrays: Any, states: np.ndarray, epsilon: float, stream: np.ndarray, actions: np.ndarray) -> bool:
    """Fill ``actions``, and say whether there is room to learn from them."""
    for env in range(len(states)):
        actions[env] = act(arrays, states[env], epsilon, stream)
    return has_room(arrays, len(states))


@kernel
def update_from_all(
    arrays: Any,
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    reached: np.ndarray,
    terminated: np.ndarray,
    alpha: float,
    beta: float,
    stream: np.ndarray,
    tally: np.ndarray,
) -> int:
    """Learn from one step of every environment, in their order."""
    for env in range(len(states)):
        if not np.isfinite(rewards[env]):
            return BAD_REWARD
    for env in range(len(states)):
        error, step_size = update(
            arrays, states[env], actions[env], rewards[env], reached[env], terminated[env], alpha, beta, stream
        )
        if np.isnan(error):
            return DIVERGED
        add_to_tally(tally, error, step_size)
    return LEARNED
