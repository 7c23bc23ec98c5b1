"""``adjacent``: the adversary picks any outcome that some action can produce from the current state."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import implements
from sb3_robust.sets import interface
from sb3_robust.sets.outcomes import ENDED, MEAN_REWARD, REACHED, OutcomeIndex, Outcomes, index_outcomes, record


class AdjacentSet(NamedTuple):
    gamma: float
    contamination: float
    seen: OutcomeIndex

    @staticmethod
    def create(gamma: float, contamination: float, n_states: int, outcomes: Outcomes) -> "AdjacentSet":
        return AdjacentSet(gamma, contamination, index_outcomes(outcomes, n_states))


@implements(interface.note_outcome, AdjacentSet)
def _note_outcome(
    rule: AdjacentSet, state: int, action: int, reward: float, reached: int, ended: bool, weight: float
) -> None:
    record(rule.seen, state, action, reward, reached, ended, weight)


@implements(interface.room_left, AdjacentSet)
def _room_left(rule: AdjacentSet) -> int:
    return len(rule.seen.keys) - rule.seen.n_used[0]


@implements(interface.adversary_value, AdjacentSet)
def _adversary_value(rule: AdjacentSet, values: np.ndarray, state: int) -> float:
    """min over the outcomes of s of (m + gamma * V(outcome's s'))"""
    seen = rule.seen
    worst = np.inf
    row = seen.latest[state]
    while row >= 0:
        future = 0.0 if seen.keys[row, ENDED] else values[seen.keys[row, REACHED]]
        worst = min(worst, seen.rewards[row, MEAN_REWARD] + rule.gamma * future)
        row = seen.earlier[row]
    return worst


@implements(interface.target, AdjacentSet)
def _target(rule: AdjacentSet, reward: float, next_value: float, adversary: float) -> float:
    """(1 - R) * (r + gamma * V(s')) + R * the worst outcome"""
    return (1 - rule.contamination) * (reward + rule.gamma * next_value) + rule.contamination * adversary
