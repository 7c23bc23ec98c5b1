"""
``global``: the adversary picks any live state, or the end of the episode.

The R-contamination set of Wang and Zou, "Online Robust Reinforcement Learning with Model Uncertainty" (2021).
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_robust.kernels.jit import implements, inline
from sb3_robust.kernels.min_tree import empty_tree, set_leaf
from sb3_robust.kernels.sets import interface
from sb3_robust.kernels.sets.interface import TO_WORST_STATE, ContaminationSet, Model, Plan, Problem, Response
from sb3_robust.kernels.sets.outcomes import Outcomes
from sb3_robust.kernels.tables.layout import TransitionTable


@inline
def jump_target(gamma: Any, contamination: float, reward: Any, next_value: Any, worst_value: Any) -> Any:
    """r + gamma * ((1 - R) * V(s') + R * W), for numbers, arrays or tensors."""
    return reward + gamma * ((1 - contamination) * next_value + contamination * worst_value)


class WorstSeenState(NamedTuple):
    gamma: float
    contamination: float
    live_values: np.ndarray


class WorstState(NamedTuple):
    gamma: float
    contamination: float


class GlobalSet(ContaminationSet):
    name = "global"
    jumps = True

    def for_learner(self, gamma: float, problem: Problem, outcomes: Outcomes) -> WorstSeenState:
        return WorstSeenState(gamma, self.size, empty_tree(problem.n_states + 1))

    def for_planner(self, gamma: float, problem: Problem, table: TransitionTable) -> Plan:
        response = Response(table.probabilities, self.size, np.full(table.n_states, TO_WORST_STATE), 0.0)
        return Plan(table, WorstState(gamma, self.size), response)


@implements(interface.target, WorstSeenState, WorstState)
def _target(uncertainty: WorstState, reward: float, next_value: float, adversary: float) -> float:
    return jump_target(uncertainty.gamma, uncertainty.contamination, reward, next_value, adversary)


@implements(interface.record_live_value, WorstSeenState)
def _record_live_value(uncertainty: WorstSeenState, state: int, value: float) -> None:
    if uncertainty.contamination > 0:
        set_leaf(uncertainty.live_values, state, value)


@implements(interface.adversary_value, WorstSeenState)
def _adversary_value(
    uncertainty: WorstSeenState, values: np.ndarray, legal: np.ndarray | None, state: int, action: int
) -> float:
    """W = min of V over the live states"""
    if uncertainty.contamination > 0:
        return uncertainty.live_values[0]
    return 0.0


@implements(interface.diverted_value, WorstState)
def _diverted_value(uncertainty: WorstState, model: Model, values: np.ndarray, state: int) -> float:
    return values[-1]
