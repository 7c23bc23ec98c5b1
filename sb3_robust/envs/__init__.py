"""Environments: your own simulator, tables, and the compiled copies of both and of the classic physics."""

import gymnasium

from sb3_robust.envs.simulator import Simulator

__all__ = ["Simulator"]

gymnasium.register("sb3_robust/Inventory-v0", "sb3_robust.envs.examples:inventory")
gymnasium.register("sb3_robust/Reservoir-v0", "sb3_robust.envs.examples:reservoir")
