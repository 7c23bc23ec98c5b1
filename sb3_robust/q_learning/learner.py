"""Connects a ``TabularPolicy`` to the kernel."""

import functools

import numpy as np

from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.q_learning.policy import TabularPolicy
from sb3_robust.q_learning.update import TableArrays, fill_early_steps, refresh_states
from sb3_robust.rollout.update_interface import Learner
from sb3_robust.sets.interface import Problem, UncertaintySet
from sb3_robust.sets.outcomes import COUNT, Outcomes

_N_EARLY_STEPS = 1 << 20


@functools.lru_cache(maxsize=1)
def _early_steps(visit_decay: float, visit_horizon: float) -> np.ndarray:
    steps = np.empty(_N_EARLY_STEPS)
    fill_early_steps(visit_decay, visit_horizon, steps)
    return steps


class TableLearner(Learner):
    """
    :param visit_rule: The decay and the horizon of the step size, or None if the step size is given.
    """

    is_quick = True

    def __init__(
        self,
        policy: TabularPolicy,
        is_masked: bool,
        uncertainty: UncertaintySet,
        gamma: float,
        problem: Problem,
        visit_rule: tuple[float, float] | None,
    ) -> None:
        super().__init__(policy, is_masked)
        self._policy, self._memory, self._visit_rule = policy, uncertainty.memory, visit_rule
        self._make_uncertainty = functools.partial(uncertainty.for_learner, gamma, problem)
        self._connect()

    def _connect(self) -> None:
        policy, rule = self._policy, self._visit_rule
        self._outcomes = policy.outcomes(self._memory) if self._memory else Outcomes.spare(0)
        q_table, visits, any_terminated = map(policy.view, ("q_table", "visits", "any_terminated"))
        derived = np.empty(len(q_table)), np.zeros(len(q_table), dtype=np.int32)
        masks = None if self._mask_memory is None else policy.view("action_masks"), self._mask_memory
        steps = (np.nan, np.nan, np.empty(0)) if rule is None else (*rule, _early_steps(*rule))
        uncertainty = self._make_uncertainty(self._outcomes)
        self.arrays = TableArrays(q_table, visits, any_terminated, *derived, *masks, uncertainty, *steps)
        refresh_states(self.arrays)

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
