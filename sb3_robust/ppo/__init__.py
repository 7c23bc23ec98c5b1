"""Robust PPO."""

from sb3_robust.ppo.algorithm import RobustPPO
from sb3_robust.ppo.policy import HistoryPolicy

__all__ = ["HistoryPolicy", "RobustPPO"]
