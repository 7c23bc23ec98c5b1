"""Connects a ``TabularPolicy`` to the kernel."""

import functools
from typing import Any

import numpy as np

from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.q_learning.kernel import TableArrays, fill_early_steps, has_room, refresh_states
from sb3_robust.q_learning.policy import TabularPolicy
from sb3_robust.rollout.learner import Learner
from sb3_robust.sets.interface import note_live_values

_N_EARLY_STEPS = 1 << 20


@functools.lru_cache(maxsize=1)
def _early_steps(visit_decay: float) -> np.ndarray:
    steps = np.empty(_N_EARLY_STEPS)
    fill_early_steps(visit_decay, steps)
    return steps


class TableLearner(Learner):
    """
    :param visit_decay: None if the step size is given.
    """

    def __init__(
        self, policy: TabularPolicy, set_class: Any, gamma: float, contamination: float, visit_decay: float | None
    ) -> None:
        self._policy = policy
        self._create_rule = functools.partial(set_class.create, gamma, contamination, policy.grid.n_states)
        self._visit_decay = visit_decay
        self._connect()

    def _connect(self) -> None:
        policy, decay = self._policy, self._visit_decay
        q_table, visits, any_terminated = map(policy.view, ("q_table", "visits", "any_terminated"))
        rule, values = self._create_rule(policy.outcomes()), np.empty(len(q_table))
        leaders = np.zeros(len(q_table), dtype=np.int32)
        steps = (np.nan, np.empty(0)) if decay is None else (decay, _early_steps(decay))
        self.arrays = TableArrays(q_table, visits, any_terminated, values, leaders, rule, *steps)
        refresh_states(self.arrays)
        note_live_values(rule, values, visits.max(axis=1) > 0, bool(any_terminated[0]))

    def locate(self, points: np.ndarray) -> np.ndarray:
        return self._policy.grid.locate(points)

    def make_room(self, n_transitions: int) -> None:
        if not has_room(self.arrays, n_transitions):
            with interrupt_deferred():
                self._policy.grow_outcomes(n_transitions)
            self._connect()
