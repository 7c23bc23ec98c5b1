"""Environments as compiled code runs them. The compiled rollout and compiled evaluation know only ``interface``."""

from collections.abc import Sequence

import gymnasium as gym

from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.simulators import CompiledSimulators
from sb3_robust.compiled.stacks import read_stacks
from sb3_robust.compiled.tables import CompiledTables
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.table_env import TABLE_ENVS


def compile_envs(envs: Sequence[gym.Env], masks: MaskSource | None, known: CompiledEnvs | None = None) -> CompiledEnvs:
    """
    The compiled form of some environments, or a ``StepwiseOnlyError`` with the reason that there is none.

    :param known: Is given back if it still mirrors them.
    """
    stacks = read_stacks(envs, masks)
    if known is not None and known.stacks == stacks and known.is_current():
        return known
    return (CompiledTables if isinstance(stacks[0].core, TABLE_ENVS) else CompiledSimulators)(stacks, masks)
