"""Robust reinforcement learning for Stable-Baselines3."""

from sb3_robust.q_learning import RobustQLearning, TabularPolicy
from sb3_robust.tdc import LinearPolicy, RobustTDC

__version__ = "0.1.0"
__all__ = ["LinearPolicy", "RobustQLearning", "RobustTDC", "TabularPolicy", "__version__"]
