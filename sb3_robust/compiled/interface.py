"""Environments in compiled form: their arrays, the functions that move them, and the way back into the objects."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.compiled.stacks import Stack, StepwiseOnlyError
from sb3_robust.envs.legal_actions import INFO_KEY, MaskSource
from sb3_robust.envs.wrappers import read_clock, set_clock
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.greedy import count_legal, nth_legal
from sb3_robust.kernels.jit import generic, inline
from sb3_robust.kernels.pointers import generator_address, generator_at, integer_below

NEVER = 1 << 62
ELAPSED, TIME_LIMIT = range(2)


class Slips(NamedTuple):
    """``[env, layer]``, for each ActionSlip."""

    probabilities: np.ndarray
    generators: np.ndarray


class WrapperState(NamedTuple):
    """What the wrappers hold, with a row for each environment."""

    clocks: np.ndarray
    n_actions: int
    slips: Any
    """:class:`Slips`, or None. With None their code is compiled away, which makes a short step quicker."""


class CompiledEnvs(ABC):
    """
    :ivar arrays: A NamedTuple, for whose class the functions below are implemented.
    :ivar masks: ``[n_envs, n_actions]``, or None if they are not read.
    """

    arrays: Any
    kind: str
    """For users: what the environment is known as."""
    is_quick = False
    """Whether a step is so short that the loop around it matters."""

    def __init__(self, stacks: list[Stack], masks: MaskSource | None, n_actions: int) -> None:
        self.stacks = stacks
        self.masks = None if masks is None else np.ones((len(stacks), n_actions), dtype=bool)
        shape = (len(stacks), len(stacks[0].slips))
        slips = None if self.is_quick and not shape[1] else Slips(np.zeros(shape), np.zeros(shape, dtype=np.int64))
        self.wrappers = WrapperState(np.zeros((len(stacks), 2), dtype=np.int64), n_actions, slips)

    @abstractmethod
    def is_current(self) -> bool:
        """Whether all that :meth:`load` does not read again is still as it was."""

    @abstractmethod
    def points(self) -> np.ndarray:
        """The latest observations."""

    @abstractmethod
    def _load_core(self, env: int, core: Any) -> None: ...

    @abstractmethod
    def _store_core(self, env: int, core: Any) -> None: ...

    def explain(self, error: Exception) -> Exception:
        """What to raise for an error from a kernel, once the environments have been stored."""
        return error

    def load(self) -> None:
        """Read where the environments stand. Nothing else may touch them before the kernel has run."""
        for env, stack in enumerate(self.stacks):
            clocks = [read_clock(each) for each in stack.clocks] or [(0, NEVER)]
            if (stack.monitor and stack.monitor.needs_reset) or any(each[0] != clocks[0][0] for each in clocks):
                raise StepwiseOnlyError("the environment's wrappers are out of step with each other")
            self.wrappers.clocks[env] = clocks[0][0], min(NEVER, *(limit for _, limit in clocks))
            for layer, slip in enumerate(stack.slips):
                self.wrappers.slips.probabilities[env, layer] = slip.probability
                self.wrappers.slips.generators[env, layer] = generator_address(slip.generator)
            self._load_core(env, stack.core)

    def store(self) -> None:
        """Leave the environments as ``step`` would have. Monitors are left to the caller."""
        for env, stack in enumerate(self.stacks):
            for clock in stack.clocks:
                set_clock(clock, int(self.wrappers.clocks[env, ELAPSED]))
            for slip in stack.slips if self.masks is not None else ():
                slip.remember_mask({INFO_KEY: self.masks[env].copy()})  # type: ignore[index]
            self._store_core(env, stack.core)

    def update_reset_infos(self, infos: list[dict[str, Any]]) -> None:
        """A callback finds the current draw of parameters there."""
        for env, stack in enumerate(self.stacks):
            if stack.randomization:
                infos[env] = stack.randomization._with_draw(infos[env])


@generic
def reset(envs: tuple, env: int) -> None:
    raise NotImplementedError


@generic
def step(envs: tuple, env: int, action: int) -> tuple[float, bool]:
    """The reward, and whether the episode has terminated."""
    raise NotImplementedError


@generic
def observe(envs: tuple, env: int, locator: Locator, previous: int) -> int:
    """Look at an environment once. Return what the agent knows the observation by."""
    raise NotImplementedError


@generic
def copy_point(envs: tuple, env: int, point: np.ndarray) -> None:
    """Write the latest observation into the first entries of ``point``."""
    raise NotImplementedError


@generic
def fill_mask(envs: tuple, env: int, masks: np.ndarray) -> None:
    raise NotImplementedError


@inline
def read_mask(envs: tuple, env: int, masks: np.ndarray | None) -> None:
    if masks is not None:
        fill_mask(envs, env, masks)


@inline
def slipped(slips: Slips | None, n_actions: int, env: int, action: int, masks: np.ndarray | None) -> int:
    """The action as it comes out of the ActionSlips."""
    if slips is not None:
        for layer in range(slips.probabilities.shape[1]):
            generator = generator_at(slips.generators[env, layer])
            if generator.random() < slips.probabilities[env, layer]:
                action = nth_legal(masks, env, integer_below(generator, count_legal(masks, env, n_actions)))
    return action
