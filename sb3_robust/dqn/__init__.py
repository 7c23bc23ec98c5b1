"""DQN with a robust target."""

from sb3_robust.dqn.algorithm import RobustDQN

__all__ = ["RobustDQN"]
