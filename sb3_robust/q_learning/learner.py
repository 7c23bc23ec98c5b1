"""Connects a ``TabularPolicy`` to the kernels."""

from dataclasses import dataclass

import numpy as np

from sb3_robust.base.online.update_interface import Learner
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.sets.interface import Problem, UncertaintySet
from sb3_robust.kernels.sets.outcomes import COUNT, Outcomes
from sb3_robust.q_learning import acting, update  # noqa: F401  They give the learn loop its act and its update.
from sb3_robust.q_learning.arrays import TableArrays, refresh_all_states
from sb3_robust.q_learning.policy import TabularPolicy
from sb3_robust.q_learning.step_sizes import VisitSteps


@dataclass(frozen=True)
class TableSettings:
    """What a learner needs of ``RobustQLearning``'s settings."""

    gamma: float
    uncertainty: UncertaintySet
    problem: Problem
    visit_steps: VisitSteps


class TableLearner(Learner):
    """Gives the update its arrays, which are views of the policy's tensors."""

    arrays: TableArrays
    is_quick = True

    def __init__(self, policy: TabularPolicy, settings: TableSettings, is_masked: bool) -> None:
        super().__init__(policy, is_masked)
        self._policy = policy
        self._settings = settings
        self._memory = settings.uncertainty.memory
        self._make_arrays()

    def _make_arrays(self) -> None:
        """At the start, and again whenever the outcomes have moved to larger tensors."""
        policy = self._policy
        settings = self._settings
        self._outcomes = Outcomes.spare(0)
        if self._memory:
            self._outcomes = policy.outcomes(self._memory)
        legal = None
        if self._mask_memory is not None:
            legal = policy.view("action_masks")
        self.arrays = TableArrays(
            q_table=policy.view("q_table"),
            visits=policy.view("visits"),
            any_terminated=policy.view("any_terminated"),
            values=np.empty(policy.grid.n_states),
            greedy_actions=np.zeros(policy.grid.n_states, dtype=np.int32),
            legal=legal,
            mask_memory=self._mask_memory,
            uncertainty=settings.uncertainty.for_learner(settings.gamma, settings.problem, self._outcomes),
            visit_steps=settings.visit_steps,
        )
        refresh_all_states(self.arrays)

    def locate(self, points: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        return self._policy.grid.locate(points)

    def locator(self) -> Locator:
        return Locator.of_cells(self._policy.grid.encoder())

    def make_room(self, n_transitions: int) -> None:
        counts = self._outcomes.rewards[:, COUNT]  # Spare rows come last.
        if self._memory and (len(counts) < n_transitions or counts[-n_transitions] > 0):
            with interrupt_deferred():
                self._policy.grow_outcomes(n_transitions, self._memory)
            self._make_arrays()
