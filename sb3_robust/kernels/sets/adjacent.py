"""
``adjacent``: the adversary picks any outcome that some legal action can produce from the current state.

Adjacent R-contamination: Hwang and Hong, "On Practical Robust Reinforcement Learning: Adjacent Uncertainty Set and
Double-Agent Algorithm" (2025).
"""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.greedy import is_legal
from sb3_robust.kernels.jit import implements
from sb3_robust.kernels.sets import interface
from sb3_robust.kernels.sets.interface import ContaminationSet, Model, Plan, Problem, Response
from sb3_robust.kernels.sets.outcomes import (
    ACTION,
    ENDED,
    REACHED,
    STATE,
    OutcomeIndex,
    Outcomes,
    add_row,
    count_reward,
    index_outcomes,
    n_spare,
    return_of,
)
from sb3_robust.kernels.tables.layout import TransitionTable, merged


class WorstSeenOutcome(NamedTuple):
    gamma: float
    contamination: float
    seen: OutcomeIndex


class WorstOutcome(NamedTuple):
    gamma: float
    contamination: float
    diversions: np.ndarray


class AdjacentSet(ContaminationSet):
    name = "adjacent"
    memory = "outcome"

    def for_learner(self, gamma: float, problem: Problem, outcomes: Outcomes) -> WorstSeenOutcome:
        seen = index_outcomes(outcomes, outcomes.keys[:, STATE], problem.n_states)
        return WorstSeenOutcome(gamma, self.size, seen)

    def for_planner(self, gamma: float, problem: Problem, table: TransitionTable) -> Plan:
        table = merged(table, keep_rewards_apart=False)
        diversions = np.zeros(table.n_states, dtype=np.int64)
        response = Response(table.probabilities, self.size, diversions, 0.0)
        return Plan(table, WorstOutcome(gamma, self.size, diversions), response)


@implements(interface.target, WorstSeenOutcome, WorstOutcome)
def _target(uncertainty: WorstOutcome, reward: float, next_value: float, adversary: float) -> float:
    """(1 - R) * (r + gamma * V(s')) + R * min over the outcomes of s of (m + gamma * V(outcome's s'))"""
    contamination = uncertainty.contamination
    return (1 - contamination) * (reward + uncertainty.gamma * next_value) + contamination * adversary


@implements(interface.record_outcome, WorstSeenOutcome)
def _record_outcome(
    uncertainty: WorstSeenOutcome, state: int, action: int, reward: float, reached: int, ended: bool
) -> None:
    seen = uncertainty.seen
    keys = seen.keys
    row = seen.latest[state]
    while row >= 0 and (keys[row, ACTION] != action) | (keys[row, REACHED] != reached) | (keys[row, ENDED] != ended):
        row = seen.earlier[row]
    if row < 0:
        row = add_row(seen, state, state, action, reached, ended)
    count_reward(seen, row, reward)


@implements(interface.room_left, WorstSeenOutcome)
def _room_left(uncertainty: WorstSeenOutcome) -> int:
    return n_spare(uncertainty.seen)


@implements(interface.adversary_value, WorstSeenOutcome)
def _adversary_value(
    uncertainty: WorstSeenOutcome, values: np.ndarray, legal: np.ndarray | None, state: int, action: int
) -> float:
    seen = uncertainty.seen
    worst = np.inf
    row = seen.latest[state]
    while row >= 0:
        # Within a bin the mask may have changed since the action was taken.
        if is_legal(legal, state, seen.keys[row, ACTION]) or seen.keys[row, ACTION] == action:
            worst = min(worst, return_of(seen, row, uncertainty.gamma, values))
        row = seen.earlier[row]
    return worst


@implements(interface.diverted_value, WorstOutcome)
def _diverted_value(uncertainty: WorstOutcome, model: Model, values: np.ndarray, state: int) -> float:
    table = model.table
    worst = np.inf
    for entry in range(table.offsets[state * table.n_actions], table.offsets[(state + 1) * table.n_actions]):
        value = table.rewards[entry] + uncertainty.gamma * values[model.successors[entry]]
        if value < worst:
            worst = value
            uncertainty.diversions[state] = entry
    return worst
