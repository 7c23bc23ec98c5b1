"""What the learn loop asks of an algorithm. The stepwise and the compiled rollout call the same functions."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.common.masks import warn_of_changed_mask
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.greedy import copy_mask
from sb3_robust.kernels.jit import generic, inline, kernel

# Sums since the last log dump.
TALLY = N_UPDATES, ABSOLUTE_ERROR, SQUARED_ERROR, STEP_SIZE = range(4)
LEARNED, BAD_REWARD, DIVERGED = range(3)
# What followed a step. A transition is skipped if the mask of the state that it reached cannot be known.
GOES_ON, TERMINATED, SKIPPED = range(3)


class MaskMemory(NamedTuple):
    known: np.ndarray
    """A flag for each state of a finite space. Otherwise empty."""
    has_changed: np.ndarray
    """One flag."""


class Learner(ABC):
    """An algorithm at work during one call of ``learn``: views of its policy's tensors, and what follows from them."""

    arrays: Any
    """A NamedTuple, for whose class :func:`act`, :func:`update` and :func:`set_mask` are implemented."""
    why_stepwise: str | None = None
    """Why its observations need Python, if they do."""
    is_quick = False
    """Whether an update is so short that the loop around it matters."""

    def __init__(self, policy: ArrayPolicy, is_masked: bool) -> None:
        policy.check_state()
        self._mask_memory = None
        if is_masked:
            policy.expect_masks()
            self._mask_memory = MaskMemory(policy.view("masks_known"), np.zeros(1, dtype=bool))

    @abstractmethod
    def locate(self, points: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """
        Check one point for each environment, and give the integers by which the kernels know them.

        :param masks: Those of states that will be acted from.
        """

    @abstractmethod
    def locator(self) -> Locator:
        """:meth:`locate` for the compiled loop."""

    def warn_if_a_mask_has_changed(self) -> None:
        if self._mask_memory is not None and self._mask_memory.has_changed[0]:
            self._mask_memory.has_changed[0] = False
            warn_of_changed_mask()

    def make_room(self, n_transitions: int) -> None:  # noqa: B027
        """Grow whatever grows, so that :func:`has_room` holds."""

    def close(self) -> None:  # noqa: B027
        """Leave the policy as users should find it."""


@generic
def act(arrays: tuple, state: int, epsilon: float, stream: np.ndarray) -> int:
    """The index of the action to take."""
    raise NotImplementedError


@generic
def update(
    arrays: tuple,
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
def set_mask(arrays: tuple, state: int, masks: np.ndarray, env: int) -> None:
    """Take an environment's mask as that of a state."""
    raise NotImplementedError


@inline
def see_mask(arrays: tuple, state: int, masks: np.ndarray | None, env: int) -> None:
    if masks is not None:
        set_mask(arrays, state, masks, env)


@inline
def remember_mask(legal: np.ndarray, memory: MaskMemory, state: int, masks: np.ndarray, env: int) -> bool:
    """Return whether the state's row of ``legal`` has changed."""
    changed = copy_mask(masks, env, legal, state)
    if len(memory.known):
        memory.has_changed[0] |= changed & memory.known[state]
        memory.known[state] = True
    return changed


@generic
def has_room(arrays: tuple, n_transitions: int) -> bool:
    """Whether so many updates can follow without :meth:`Learner.make_room`."""
    return True


@inline
def add_to_tally(tally: np.ndarray, error: float, step_size: float) -> None:
    tally[N_UPDATES] += 1
    tally[ABSOLUTE_ERROR] += abs(error)
    tally[SQUARED_ERROR] += error * error
    tally[STEP_SIZE] += step_size


@kernel
def act_in_all(
    arrays: tuple, states: np.ndarray, masks: np.ndarray | None, epsilon: float, stream: np.ndarray, actions: np.ndarray
) -> bool:
    """Fill ``actions``, and say whether there is room to learn from them."""
    for env in range(len(states)):
        see_mask(arrays, states[env], masks, env)
        actions[env] = act(arrays, states[env], epsilon, stream)
    return has_room(arrays, len(states))


@kernel
def update_from_all(
    arrays: tuple,
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    reached: np.ndarray,
    masks: np.ndarray | None,
    endings: np.ndarray,
    alpha: float,
    beta: float,
    stream: np.ndarray,
    tally: np.ndarray,
) -> int:
    """Learn from one step of every environment, in their order. The masks are those of the states reached."""
    for env in range(len(states)):
        if not np.isfinite(rewards[env]):
            return BAD_REWARD
    for env in range(len(states)):
        if endings[env] == SKIPPED:
            continue
        terminated = endings[env] == TERMINATED
        if not terminated:
            see_mask(arrays, reached[env], masks, env)
        error, step_size = update(
            arrays, states[env], actions[env], rewards[env], reached[env], terminated, alpha, beta, stream
        )
        if np.isnan(error):
            return DIVERGED
        add_to_tally(tally, error, step_size)
    return LEARNED
