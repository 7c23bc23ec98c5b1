"""
The one handover between SB3's objects and compiled code. The table, TDC, PPO and scoring all go through it.

Compiled code works on arrays. A :class:`Handover` loads the environments into those, and afterwards leaves the
environments and their Monitors as real steps would have.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.monitors import update_monitors
from sb3_robust.compiled.python_envs import PythonEnvs
from sb3_robust.compiled.simulators import CompiledSimulators
from sb3_robust.compiled.stacks import StepwiseOnlyError, read_python_stacks, read_stacks
from sb3_robust.compiled.tables import CompiledTables
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.table_env import TABLE_ENVS
from sb3_robust.kernels.interrupts import interrupt_deferred


class Handover:
    """
    Making one raises a ``StepwiseOnlyError`` if the environments have no compiled form.

    :param masks: Where the legal actions are read, if they are.
    :param reset_infos: A VecEnv's, in which a callback finds the current draw of parameters.
    :param earlier: A handover whose arrays are used again, if they still mirror the environments.
    :param for_network: Whether a network will play. It takes no table in compiled form, and any environment in Python.
    :ivar envs: The environments in compiled form.
    """

    envs: CompiledEnvs

    def __init__(
        self,
        envs: Sequence[gym.Env],
        masks: MaskSource | None = None,
        reset_infos: list[dict[str, Any]] | None = None,
        earlier: "Handover | None" = None,
        for_network: bool = False,
    ) -> None:
        self._reset_infos = reset_infos
        try:
            stacks = read_stacks(envs, masks)
            is_table = isinstance(stacks[0].core, TABLE_ENVS)
            if is_table and for_network:
                raise StepwiseOnlyError("networks are not compiled on tables")
            if earlier is not None and earlier.envs.stacks == stacks and earlier.envs.is_current():
                self.envs = earlier.envs
            else:
                if is_table:
                    self.envs = CompiledTables(stacks, masks)
                else:
                    self.envs = CompiledSimulators(stacks, masks)
        except StepwiseOnlyError:
            if not for_network:
                raise
            self.envs = PythonEnvs(list(envs), read_python_stacks(envs))

    def load(self) -> None:
        """Read where the environments stand. Nothing else may touch them until :meth:`release`."""
        self.envs.load()

    def release(self) -> None:
        """Leave the environments as real steps would have."""
        with interrupt_deferred():
            self.envs.store(self._reset_infos)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Around a kernel that calls a user's functions. After an error, the environments have been released."""
        try:
            yield
        except Exception as error:
            self.release()
            raise self.envs.explain(error) from None

    def report(self, rewards: np.ndarray, endings: np.ndarray, n_recent: int) -> list[dict[str, float]]:
        """
        Tell the Monitors of some steps, and return the ``info["episode"]`` of the most recent episodes.

        :param rewards: ``[step, env]``.
        :param endings: The step and the environment of each episode that has ended.
        """
        return update_monitors([stack.monitor for stack in self.envs.stacks], rewards, endings, n_recent)
