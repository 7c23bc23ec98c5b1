"""What the kernels of Q-learning work on, and how the values that follow from the Q-table are kept in step with it."""

from typing import NamedTuple

import numpy as np

from sb3_robust.base.online import update_interface
from sb3_robust.base.online.update_interface import MaskMemory
from sb3_robust.kernels.greedy import rank
from sb3_robust.kernels.jit import implements, inline, kernel
from sb3_robust.kernels.sets import interface as sets
from sb3_robust.kernels.sets.action import slip_value
from sb3_robust.q_learning.step_sizes import VisitSteps


class TableArrays(NamedTuple):
    """Views of the policy's tensors, and what follows from them. ``learner.py`` builds it."""

    q_table: np.ndarray
    visits: np.ndarray
    any_terminated: np.ndarray
    values: np.ndarray
    """V of every state."""
    greedy_actions: np.ndarray
    """Each state's best action or ``TIED``, so that acting need not wait for the last update."""
    legal: np.ndarray | None
    """Each state's latest mask."""
    mask_memory: MaskMemory | None
    uncertainty: sets.CompiledSet
    visit_steps: VisitSteps


@inline
def record_transition(
    arrays: TableArrays, state: int, action: int, reward: float, reached: int, terminated: bool, is_first_visit: bool
) -> None:
    """Let the adversary choose what this transition shows: its state, its outcome, and the end of an episode."""
    if is_first_visit:
        sets.record_live_value(arrays.uncertainty, state, arrays.values[np.uint64(state)])
    if terminated and not arrays.any_terminated[0]:
        arrays.any_terminated[0] = True
        sets.record_live_value(arrays.uncertainty, len(arrays.values), 0.0)
    sets.record_outcome(arrays.uncertainty, state, action, reward, reached, terminated)


@inline
def _refresh_value(arrays: TableArrays, row: np.uint64) -> None:
    best, worst, greedy_action = rank(arrays.q_table, row, arrays.legal, row)
    arrays.values[row] = sets.state_value(arrays.uncertainty, best, worst)
    if greedy_action != arrays.greedy_actions[row]:  # It seldom changes, so the processor can run ahead.
        arrays.greedy_actions[row] = greedy_action


@inline
def refresh_live_state(arrays: TableArrays, state: int) -> None:
    """Work out what follows from the Q-values of a state that has been acted from."""
    row = np.uint64(state)
    _refresh_value(arrays, row)
    sets.record_live_value(arrays.uncertainty, state, arrays.values[row])


@inline
def refresh_state(arrays: TableArrays, state: int) -> None:
    """The same for any state. The adversary cannot lead to one that has never been acted from."""
    _refresh_value(arrays, np.uint64(state))
    n_visits = 0
    for action in range(arrays.visits.shape[1]):
        n_visits += arrays.visits[state, action]
    if n_visits > 0:
        sets.record_live_value(arrays.uncertainty, state, arrays.values[state])


@kernel
def refresh_all_states(arrays: TableArrays) -> None:
    for state in range(len(arrays.values)):
        refresh_state(arrays, state)
    if arrays.any_terminated[0]:
        sets.record_live_value(arrays.uncertainty, len(arrays.values), 0.0)


@implements(update_interface.has_room, TableArrays)
def _has_room(arrays: TableArrays, n_transitions: int) -> bool:
    return sets.room_left(arrays.uncertainty) >= n_transitions


@kernel
def summarise(slip: float, q_table: np.ndarray, visits: np.ndarray, legal: np.ndarray | None) -> tuple[float, int]:
    """For the logs: the lowest value of a live state, and the number of pairs tried."""
    worst = np.inf
    n_tried = 0
    for state in range(len(q_table)):
        n_tried_before = n_tried
        for action in range(q_table.shape[1]):
            n_tried += visits[state, action] > 0
        if n_tried > n_tried_before:
            best_q, worst_q, _ = rank(q_table, state, legal, state)
            worst = min(worst, slip_value(slip, best_q, worst_q))
    return worst, n_tried
