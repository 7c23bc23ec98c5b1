"""Tabular robust Q-learning."""

from sb3_robust.q_learning.algorithm import RobustQLearning
from sb3_robust.q_learning.policy import TabularPolicy

__all__ = ["RobustQLearning", "TabularPolicy"]
