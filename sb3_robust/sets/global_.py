"""``global``, the paper's R-contamination set: the adversary picks any live state, or the end of the episode."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import implements
from sb3_robust.kernels.min_tree import empty_tree, set_leaf
from sb3_robust.sets import interface
from sb3_robust.sets.outcomes import Outcomes


class GlobalSet(NamedTuple):
    gamma: float
    contamination: float
    live_values: np.ndarray

    @staticmethod
    def create(gamma: float, contamination: float, n_states: int, outcomes: Outcomes) -> "GlobalSet":
        return GlobalSet(gamma, contamination, empty_tree(n_states + 1))


@implements(interface.note_live_value, GlobalSet)
def _note_live_value(rule: GlobalSet, state: int, value: float) -> None:
    if rule.contamination > 0:
        set_leaf(rule.live_values, state, value)


@implements(interface.adversary_value, GlobalSet)
def _adversary_value(rule: GlobalSet, values: np.ndarray, state: int) -> float:
    """W = min of V over the live states"""
    return rule.live_values[0] if rule.contamination > 0 else 0.0


@implements(interface.target, GlobalSet)
def _target(rule: GlobalSet, reward: float, next_value: float, adversary: float) -> float:
    """r + gamma * ((1 - R) * V(s') + R * W)"""
    return reward + rule.gamma * ((1 - rule.contamination) * next_value + rule.contamination * adversary)
