"""``action``: the adversary picks the next action."""

from typing import NamedTuple

from sb3_robust.kernels.jit import implements
from sb3_robust.sets import interface
from sb3_robust.sets.outcomes import Outcomes


class ActionSet(NamedTuple):
    gamma: float
    contamination: float

    @staticmethod
    def create(gamma: float, contamination: float, n_states: int, outcomes: Outcomes) -> "ActionSet":
        return ActionSet(gamma, contamination)


@implements(interface.state_value, ActionSet)
def _state_value(rule: ActionSet, chosen: float, worst_action: float) -> float:
    """V(s) = (1 - R) * max_a Q(s, a) + R * min_a Q(s, a)"""
    return (1 - rule.contamination) * chosen + rule.contamination * worst_action
