"""Connects a ``LinearPolicy`` to the kernel."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from sb3_robust.common.policy_table import check_coverage
from sb3_robust.kernels.min_tree import empty_tree
from sb3_robust.rollout.learner import Learner
from sb3_robust.tdc.features import OneHot
from sb3_robust.tdc.fixed_policy import FixedPolicy
from sb3_robust.tdc.kernel import N_ANCHORS, Anchors, LinearArrays, refresh_tree
from sb3_robust.tdc.weights import OMEGA, THETA, Weights, absorb_scale

if TYPE_CHECKING:
    from sb3_robust.tdc.algorithm import RobustTDC

# A step needs the states acted from, those reached and, after a reset, those to act from next.
_N_BLOCKS = 3


class LinearLearner(Learner):
    """
    In a finite space, the table of features has a row for each state. Otherwise it has the anchors' rows, and then
    blocks of a row for each environment, which are filled in turn.
    """

    def __init__(self, model: "RobustTDC") -> None:
        policy = self._policy = model.policy
        self._behavior = None
        if model.behavior_policy is not None:
            self._behavior = FixedPolicy(model.behavior_policy, policy.observations, policy.actions)
        n_slots = len(policy.view("anchor_states"))
        n_rows = policy.grid.n_states if policy.grid else n_slots + _N_BLOCKS * model.n_envs
        indices, values = policy.features.blank(n_rows)
        policies = np.zeros((2 if policy.target else 0, n_rows, policy.actions.n))
        if policy.grid:
            self._describe(policy.grid.all_points(), indices, values, policies)
        else:
            policy.house_anchors(indices[:n_slots], values[:n_slots])
            blocks = [slice(first, first + model.n_envs) for first in range(n_slots, n_rows, model.n_envs)]
            self._blocks = itertools.cycle(
                [(np.arange(n_rows)[rows], indices[rows], values[rows], policies[:, rows]) for rows in blocks]
            )

        state_contamination = model.contamination if model.uncertainty_set == "global" else 0.0
        weights = Weights(
            policy.rows_of("weights"),
            policy.rows_of("secondary_weights"),
            policy.view("weight_scales"),
            np.zeros(2),
            model.projection_radius or np.inf,
        )
        self.arrays = LinearArrays(
            weights,
            indices,
            values,
            self._make_anchors(needs_minimum=state_contamination > 0 and model.smoothing is None),
            policies,
            np.zeros((1, policy.actions.n)),
            model.gamma,
            state_contamination,
            model.contamination - state_contamination,
            model.smoothing or np.inf,
            model.regularization,
        )
        self._absorb_scales()
        refresh_tree(self.arrays)

    def _make_anchors(self, needs_minimum: bool) -> Anchors:
        policy = self._policy
        rows, counts = policy.view("anchor_states"), policy.view("anchor_counts")
        live, tree = np.zeros(0, dtype=bool), np.zeros(0)
        if policy.anchors_are_all_live_states:
            live = np.zeros(len(rows), dtype=bool)
            live[rows[: counts[N_ANCHORS]]] = True
            if needs_minimum and isinstance(policy.features, OneHot):
                tree = empty_tree(len(rows))
        scratch = np.zeros(len(rows)), np.zeros(len(rows), dtype=np.int64)
        return Anchors(rows, counts, policy.view("any_terminated"), live, tree, policy.grid is None, *scratch)

    def _describe(self, points: np.ndarray, indices: np.ndarray, values: np.ndarray, policies: np.ndarray) -> None:
        policy = self._policy
        policy.features.fill(points, indices, values)
        if policy.target:
            policies[:] = policy.target.probabilities(points)
        if self._behavior:
            policies[1] = self._behavior.probabilities(points)
            check_coverage(*policies)

    def locate(self, points: np.ndarray) -> np.ndarray:
        if self._policy.grid:
            return self._policy.grid.locate(points)
        rows, indices, values, policies = next(self._blocks)
        self._describe(points, indices, values, policies)
        return rows

    def _absorb_scales(self) -> None:
        for which in (THETA, OMEGA):
            absorb_scale(self.arrays.weights, which)

    def close(self) -> None:
        self._absorb_scales()
