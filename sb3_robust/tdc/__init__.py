"""Robust TDC: linear policy evaluation and control."""

from sb3_robust.tdc.algorithm import RobustTDC
from sb3_robust.tdc.policy import LinearPolicy

__all__ = ["LinearPolicy", "RobustTDC"]
