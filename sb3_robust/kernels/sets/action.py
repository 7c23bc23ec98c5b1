"""
``action``: the adversary picks the next action.

Tessler, Efroni and Mannor, "Action Robust Reinforcement Learning and Applications in Continuous Control" (2019), call
it probabilistic action robustness. As a TD target it is the kappa operator of Klima et al. (2019).
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_robust.kernels.jit import implements, inline
from sb3_robust.kernels.sets import interface
from sb3_robust.kernels.sets.interface import ContaminationSet, Plan, Problem, Response
from sb3_robust.kernels.sets.outcomes import Outcomes
from sb3_robust.kernels.tables.layout import TransitionTable


@inline
def slip_value(contamination: float, chosen: Any, worst_action: Any) -> Any:
    """V(s) = (1 - R) * max_a Q(s, a) + R * min_a Q(s, a), for numbers, arrays or tensors."""
    return (1 - contamination) * chosen + contamination * worst_action


def slip_values(contamination: float, q_values: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """V of each row."""
    where: np.ndarray | bool = True if legal is None else legal
    best = q_values.max(axis=1, where=where, initial=-np.inf)
    worst = q_values.min(axis=1, where=where, initial=np.inf)
    return slip_value(contamination, best, worst)


class WorstAction(NamedTuple):
    gamma: float
    contamination: float


class ActionSet(ContaminationSet):
    name = "action"
    slips = True

    def for_learner(self, gamma: float, problem: Problem, outcomes: Outcomes) -> WorstAction:
        return WorstAction(gamma, self.size)

    def for_planner(self, gamma: float, problem: Problem, table: TransitionTable) -> Plan:
        response = Response(table.probabilities, 0.0, np.zeros(0, dtype=np.int64), self.size)
        return Plan(table, WorstAction(gamma, self.size), response)


@implements(interface.state_value, WorstAction)
def _state_value(uncertainty: WorstAction, chosen: float, worst_action: float) -> float:
    return slip_value(uncertainty.contamination, chosen, worst_action)
