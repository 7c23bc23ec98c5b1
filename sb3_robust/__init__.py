"""Robust reinforcement learning for Stable-Baselines3."""

from sb3_robust.dqn import RobustDQN
from sb3_robust.q_learning import RobustQLearning, TabularPolicy
from sb3_robust.tdc import LinearPolicy, RobustTDC

__version__ = "0.2.0"
__all__ = ["LinearPolicy", "RobustDQN", "RobustQLearning", "RobustTDC", "TabularPolicy", "__version__"]
