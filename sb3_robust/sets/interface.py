"""
What an uncertainty set does. The bodies here are ordinary Q-learning; a set replaces those in which it differs.

A set is a NamedTuple with the fields ``gamma`` and ``contamination``, and a static
``create(gamma, contamination, n_states, outcomes)``.
"""

from typing import Any

import numpy as np

from sb3_robust.kernels.greedy import rank
from sb3_robust.kernels.jit import generic, inline, kernel


@generic
def state_value(rule: Any, chosen: float, worst_action: float) -> float:
    """V(s), from the value of the agent's choice and that of the worst action."""
    return chosen


@generic
def adversary_value(rule: Any, values: np.ndarray, state: int) -> float:
    """The value of the adversary's move from ``state``."""
    return 0.0


@generic
def target(rule: Any, reward: float, next_value: float, adversary: float) -> float:
    """The target for Q(s, a). It must be affine in ``reward`` and ``next_value``: the planner passes their means."""
    return reward + rule.gamma * next_value


@generic
def note_outcome(rule: Any, state: int, action: int, reward: float, reached: int, ended: bool, weight: float) -> None:
    """Hear of a transition: with weight 1 from a learner, and with its probability from the planner."""


@generic
def note_live_value(rule: Any, state: int, value: float) -> None:
    """Hear the new value of a live state. The end of an episode is the state ``n_states``, and is worth 0."""


@generic
def room_left(rule: Any) -> int:
    """How many more transitions the set is sure to have memory for."""
    return 1 << 62


@inline
def greedy_value(rule: Any, q_values: np.ndarray, state: int | np.uint64) -> float:
    best, worst, _ = rank(q_values, state)
    return state_value(rule, best, worst)


@kernel
def fill_greedy_values(rule: Any, q_values: np.ndarray, values: np.ndarray) -> None:
    for state in range(len(values)):
        values[state] = greedy_value(rule, q_values, state)


@kernel
def note_live_values(rule: Any, values: np.ndarray, live: np.ndarray, any_ended: bool) -> None:
    for state in range(len(values)):
        if live[state]:
            note_live_value(rule, state, values[state])
    if any_ended:
        note_live_value(rule, len(values), 0.0)
