"""How robust Q-learning acts and learns. The rule is ``_update``, and ``TableLearner`` gives it its arrays."""

import functools
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.greedy import epsilon_greedy, rank
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.jit import implements, inline, kernel, prefetch
from sb3_robust.rollout import update_interface
from sb3_robust.rollout.update_interface import Learner
from sb3_robust.sets import interface as sets
from sb3_robust.sets.action import slip_value
from sb3_robust.sets.outcomes import COUNT, Outcomes

_N_EARLY_STEPS = 1 << 20
_UNDISCOUNTED_HORIZON, _LONGEST_HORIZON = 100.0, 1000.0


class TableArrays(NamedTuple):
    q_table: np.ndarray
    visits: np.ndarray
    any_terminated: np.ndarray
    values: np.ndarray
    """V of every state, kept in step with the Q-table."""
    leaders: np.ndarray
    """Likewise each state's best action, so that acting need not wait for the last update."""
    legal: Any
    """Each state's latest mask, or None."""
    mask_memory: Any
    uncertainty: Any
    visit_decay: float
    """NaN if the step size is given."""
    visit_horizon: float
    early_steps: np.ndarray
    """The step sizes of the first visits, since a power costs as much as the rest of the update."""


@inline
def _visit_step(n_earlier_visits: int, visit_decay: float, visit_horizon: float) -> float:
    return (n_earlier_visits / visit_horizon + 1.0) ** -visit_decay


@kernel
def _fill_early_steps(visit_decay: float, visit_horizon: float, steps: np.ndarray) -> None:
    for n_earlier_visits in range(len(steps)):
        steps[n_earlier_visits] = _visit_step(n_earlier_visits, visit_decay, visit_horizon)


@inline
def _refresh_state(arrays: TableArrays, row: np.uint64) -> None:
    best, worst, leader = rank(arrays.q_table, row, arrays.legal, row)
    arrays.values[row] = sets.state_value(arrays.uncertainty, best, worst)
    if leader != arrays.leaders[row]:  # It seldom changes, so the processor can run ahead.
        arrays.leaders[row] = leader


@inline
def _is_live(visits: np.ndarray, state: int) -> bool:
    n_visits = 0
    for action in range(visits.shape[1]):
        n_visits += visits[state, action]
    return n_visits > 0


@kernel
def _refresh_states(arrays: TableArrays) -> None:
    """Work out all that follows from the Q-table."""
    for state in range(len(arrays.values)):
        _refresh_state(arrays, np.uint64(state))
        if _is_live(arrays.visits, state):
            sets.record_live_value(arrays.uncertainty, state, arrays.values[state])
    if arrays.any_terminated[0]:
        sets.record_live_value(arrays.uncertainty, len(arrays.values), 0.0)


@implements(update_interface.set_mask, TableArrays)
def _set_mask(arrays: TableArrays, state: int, masks: np.ndarray, env: int) -> None:
    if update_interface.remember_mask(arrays.legal, arrays.mask_memory, state, masks, env):
        _refresh_state(arrays, np.uint64(state))
        if _is_live(arrays.visits, state):
            sets.record_live_value(arrays.uncertainty, state, arrays.values[state])


@implements(update_interface.act, TableArrays)
def _act(arrays: TableArrays, state: int, epsilon: float, stream: np.ndarray) -> int:
    row = np.uint64(state)
    return epsilon_greedy(arrays.q_table, row, arrays.legal, row, arrays.leaders[row], epsilon, stream)


@implements(update_interface.has_room, TableArrays)
def _has_room(arrays: TableArrays, n_transitions: int) -> bool:
    return sets.room_left(arrays.uncertainty) >= n_transitions


@implements(update_interface.update, TableArrays)
def _update(
    arrays: TableArrays,
    state: int,
    action: int,
    reward: float,
    reached: int,
    terminated: bool,
    alpha: float,
    beta: float,
    stream: np.ndarray,
) -> tuple[float, float]:
    """
    Q(s, a) += step * (target - Q(s, a))

    The set writes the target. That of the default, ``global``, is r + gamma * ((1 - R) * V(s') + R * W), where
    V(s) = max_a Q(s, a), and W is the lowest V of the states visited, or 0 if that is lower and episodes can end.
    """
    uncertainty, values = arrays.uncertainty, arrays.values
    row, column = np.uint64(state), np.uint64(action)  # Unsigned indices skip the test for negative ones.
    n_earlier_visits = arrays.visits[row, column]

    # The adversary's choices include what this transition shows.
    if n_earlier_visits == 0:
        sets.record_live_value(uncertainty, state, values[row])
    if terminated and not arrays.any_terminated[0]:
        arrays.any_terminated[0] = True
        sets.record_live_value(uncertainty, len(values), 0.0)
    sets.record_outcome(uncertainty, state, action, reward, reached, terminated)

    next_value = 0.0 if terminated else values[np.uint64(reached)]
    adversary = sets.adversary_value(uncertainty, values, arrays.legal, state, action)
    target = sets.target(uncertainty, reward, next_value, adversary)
    error = target - arrays.q_table[row, column]
    if not np.isfinite(error):
        return np.nan, alpha
    if n_earlier_visits < len(arrays.early_steps):
        alpha = arrays.early_steps[np.uint64(n_earlier_visits)]
        prefetch(arrays.early_steps, n_earlier_visits + 8)  # type: ignore[call-arg]
    elif not np.isnan(arrays.visit_decay):
        alpha = _visit_step(n_earlier_visits, arrays.visit_decay, arrays.visit_horizon)
    arrays.q_table[row, column] += alpha * error
    arrays.visits[row, column] = n_earlier_visits + 1

    _refresh_state(arrays, row)
    sets.record_live_value(uncertainty, state, values[row])
    return error, alpha


@kernel
def summarise(slip: float, q_table: np.ndarray, visits: np.ndarray, legal: Any) -> tuple[float, int]:
    """The lowest value of a live state, and the number of pairs tried."""
    worst, n_tried = np.inf, 0
    for state in range(len(q_table)):
        n_tried_before = n_tried
        for action in range(q_table.shape[1]):
            n_tried += visits[state, action] > 0
        if n_tried > n_tried_before:
            best_q, worst_q, _ = rank(q_table, state, legal, state)
            worst = min(worst, slip_value(slip, best_q, worst_q))
    return worst, n_tried


def _horizon_of(gamma: float) -> float:
    """A value sums about so many rewards, so it needs as many large steps to forget where it started."""
    return _UNDISCOUNTED_HORIZON if gamma == 1 else min(1 / (1 - gamma), _LONGEST_HORIZON)


@functools.lru_cache(maxsize=1)
def _early_steps(visit_decay: float, visit_horizon: float) -> np.ndarray:
    steps = np.empty(_N_EARLY_STEPS)
    _fill_early_steps(visit_decay, visit_horizon, steps)
    return steps


class TableLearner(Learner):
    """Gives the update its arrays, which are views of the policy's tensors."""

    is_quick = True

    def __init__(self, model: Any, is_masked: bool) -> None:
        super().__init__(model.policy, is_masked)
        self._model, self._policy, self._uncertainty = model, model.policy, model.uncertainty
        self._memory = self._uncertainty.memory
        self._connect()

    def _connect(self) -> None:
        model, policy = self._model, self._policy
        self._outcomes = policy.outcomes(self._memory) if self._memory else Outcomes.spare(0)
        q_table, visits, any_terminated = map(policy.view, ("q_table", "visits", "any_terminated"))
        derived = np.empty(len(q_table)), np.zeros(len(q_table), dtype=np.int32)
        masks = None if self._mask_memory is None else policy.view("action_masks"), self._mask_memory
        steps: Any = (np.nan, np.nan, np.empty(0))
        if model.learning_rate is None:
            rule = model.visit_decay, model.visit_horizon or _horizon_of(model.gamma)
            steps = (*rule, _early_steps(*rule))
        uncertainty = self._uncertainty.for_learner(model.gamma, model._problem(), self._outcomes)
        self.arrays = TableArrays(q_table, visits, any_terminated, *derived, *masks, uncertainty, *steps)
        _refresh_states(self.arrays)

    def locate(self, points: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        return self._policy.grid.locate(points)

    def locator(self) -> Locator:
        return Locator.of_cells(self._policy.grid.encoder())

    def make_room(self, n_transitions: int) -> None:
        counts = self._outcomes.rewards[:, COUNT]  # Spare rows come last.
        if self._memory and (len(counts) < n_transitions or counts[-n_transitions] > 0):
            with interrupt_deferred():
                self._policy.grow_outcomes(n_transitions, self._memory)
            self._connect()
