"""Environments in compiled form: their arrays, the functions that move them, and the way back into the objects."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_robust.common.masks import MASK_KEY
from sb3_robust.compiled.faults import CompiledFaults
from sb3_robust.compiled.stacks import Stack, StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.wrappers import read_clock, set_clock
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.jit import generic, inline

NEVER = 1 << 62
ELAPSED, TIME_LIMIT = range(2)


class CompiledEnvs(ABC):
    """
    :ivar arrays: A NamedTuple, for whose class the functions below are implemented.
    :ivar masks: ``[n_envs, n_actions]``, or None if they are not read.
    :ivar clocks: For each environment, the steps of its episode so far, and their limit.
    """

    arrays: Any
    kind: str
    """For users: what the environment is known as."""
    is_quick = False
    """Whether a step is so short that the loop around it matters."""

    def __init__(self, stacks: list[Stack], masks: MaskSource | None, n_actions: int) -> None:
        self.stacks = stacks
        if masks is None:
            self.masks = None
        else:
            self.masks = np.ones((len(stacks), n_actions), dtype=bool)
        self.clocks = np.zeros((len(stacks), 2), dtype=np.int64)
        self._actuators = CompiledFaults([stack.actuators for stack in stacks], stacks[0].core.action_space, True)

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
        for env in range(len(self.stacks)):
            self.load_one(env)

    def load_one(self, env: int) -> None:
        stack = self.stacks[env]
        clocks = [read_clock(each) for each in stack.clocks] or [(0, NEVER)]
        elapsed = clocks[0][0]
        if (stack.monitor and stack.monitor.needs_reset) or any(own != elapsed for own, _ in clocks):
            raise StepwiseOnlyError("the environment's wrappers are out of step with each other")
        self.clocks[env, ELAPSED] = elapsed
        self.clocks[env, TIME_LIMIT] = min(NEVER, *(limit for _, limit in clocks))
        self._actuators.load(env)
        self._load_core(env, stack.core)

    def take_last_infos(self) -> list[dict[str, Any]]:
        """What the logs want from the last infos of the episodes that have ended since the last call."""
        return []

    def store(self, reset_infos: list[dict[str, Any]] | None = None) -> None:
        """
        Leave the environments as ``step`` would have. Monitors are left to the caller.

        :param reset_infos: A VecEnv's, in which a callback finds the current draw of parameters.
        """
        for env, stack in enumerate(self.stacks):
            for clock in stack.clocks:
                set_clock(clock, int(self.clocks[env, ELAPSED]))
            self._store_core(env, stack.core)
            self._actuators.store(env)
            if self.masks is not None:
                for slip in stack.actuators:
                    slip.remember_mask({MASK_KEY: self.masks[env].copy()})
            if stack.randomization and reset_infos is not None:
                reset_infos[env] = stack.randomization.with_draw(reset_infos[env])


@generic
def reset(envs: tuple, env: int) -> None:
    raise NotImplementedError


@generic
def step(envs: tuple, env: int, action: int, masks: np.ndarray | None) -> tuple[float, bool]:
    """Play an action through its faults. Return the reward, and whether the episode has terminated."""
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
