"""Robust reinforcement learning for Stable-Baselines3."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import gymnasium

if TYPE_CHECKING:
    from sb3_robust.dqn import RobustDQN
    from sb3_robust.export import export_onnx
    from sb3_robust.ppo import RobustPPO
    from sb3_robust.q_learning import RobustQLearning, TabularPolicy
    from sb3_robust.sac import RobustSAC
    from sb3_robust.tdc import LinearPolicy, RobustTDC

__version__ = "0.5.0"
__all__ = [
    "LinearPolicy",
    "RobustDQN",
    "RobustPPO",
    "RobustQLearning",
    "RobustSAC",
    "RobustTDC",
    "TabularPolicy",
    "__version__",
    "export_onnx",
]

# These load torch, which planning does not need. So each is imported on first use.
_FOLDERS = {
    "LinearPolicy": "tdc",
    "RobustDQN": "dqn",
    "RobustPPO": "ppo",
    "RobustQLearning": "q_learning",
    "RobustSAC": "sac",
    "RobustTDC": "tdc",
    "TabularPolicy": "q_learning",
    "export_onnx": "export",
}

gymnasium.register("sb3_robust/Drone-v0", "sb3_robust.envs.examples:drone")
gymnasium.register("sb3_robust/Inventory-v0", "sb3_robust.envs.examples:inventory")
gymnasium.register("sb3_robust/Reservoir-v0", "sb3_robust.envs.examples:reservoir")


def __getattr__(name: str) -> object:
    if name in _FOLDERS:
        return getattr(import_module(f"{__name__}.{_FOLDERS[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
