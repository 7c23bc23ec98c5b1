"""Connects a ``LinearPolicy`` to the kernel."""

import itertools
from typing import Any

import numpy as np

from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.min_tree import empty_tree
from sb3_robust.mdp.policies import check_coverage
from sb3_robust.rollout.update_interface import Learner
from sb3_robust.tdc.features import CompiledFeatures, OneHot
from sb3_robust.tdc.fixed_policy import FixedPolicy
from sb3_robust.tdc.update import N_ANCHORS, Anchors, LinearArrays, refresh_tree
from sb3_robust.tdc.weights import OMEGA, THETA, Weights, absorb_scale

# A step needs the states acted from, those reached and, after a reset, those to act from next.
_N_BLOCKS = 3


class LinearLearner(Learner):
    """
    In a finite space, the table of features has a row for each state. Otherwise it has the anchors' rows, and then
    blocks of a row for each environment, which are filled in turn.
    """

    def __init__(self, model: Any, is_masked: bool) -> None:
        policy, n_envs = model.policy, model.n_envs
        super().__init__(policy, is_masked)
        self._policy, self._fill_features, self._n_envs = policy, policy.features.filler(), n_envs
        self._fixed = [policy.target] * 2 if policy.target else []
        if model.behavior_policy is not None:
            self._fixed[1] = FixedPolicy(model.behavior_policy, policy.observations, policy.actions)
        self._asks_a_network = any(each.is_network for each in self._fixed)
        if self._asks_a_network:
            self.why_stepwise = "the policy to evaluate is a network"
        elif not (policy.grid or isinstance(policy.features, CompiledFeatures)):
            self.why_stepwise = "the features are a Python function"

        n_kept = policy.n_mask_rows
        n_rows = n_kept if policy.grid else n_kept + _N_BLOCKS * n_envs
        indices, features = policy.features.blank(n_rows)
        policies = np.full((len(self._fixed), n_rows, policy.actions.n), 1 / policy.actions.n)
        legal = policy.view("action_masks") if is_masked else None
        if policy.grid:
            points = policy.grid.all_points()
            self._fill_features(points, indices, features)
            self._fill_policies(points, None, policies)
        else:
            legal = np.ones((n_rows, policy.actions.n), dtype=bool) if is_masked else None
            masks = {} if legal is None else {"action_masks": legal}
            policy.house_anchors(anchor_indices=indices, anchor_values=features, **masks)
            blocks = [slice(first, first + n_envs) for first in range(n_kept, n_rows, n_envs)]
            self._blocks = itertools.cycle(
                [(np.arange(n_rows)[rows], indices[rows], features[rows], policies[:, rows]) for rows in blocks]
            )

        uncertainty = model.uncertainty
        stored = policy.rows_of("weights"), policy.rows_of("secondary_weights"), policy.view("weight_scales")
        self.arrays = LinearArrays(
            weights=Weights(*stored, np.zeros(2), model.projection_radius or np.inf),
            indices=indices,
            features=features,
            legal=legal,
            mask_memory=self._mask_memory,
            anchors=self._make_anchors(model, uncertainty.jump),
            policies=policies,
            is_uniform=np.array([each.is_uniform for each in self._fixed], dtype=bool),
            straying=np.zeros(int(model.strays)),
            scores=np.zeros((1, policy.actions.n)),
            gamma=model.gamma,
            jump=uncertainty.jump,
            slip=uncertainty.slip,
            smoothing=model.smoothing or np.inf,
            regularization=model.regularization,
            sharing=model.sharing,
        )
        self._absorb_scales()
        refresh_tree(self.arrays)

    def _make_anchors(self, model: Any, jump: float) -> Anchors:
        policy, needs_minimum = self._policy, jump > 0 and model.smoothing is None
        rows, counts = policy.view("anchor_states"), policy.view("anchor_counts")
        live, tree = np.zeros(0, dtype=bool), np.zeros(0)
        if policy.anchors_are_all_live_states:
            live = np.zeros(len(rows), dtype=bool)
            live[rows[: counts[N_ANCHORS]]] = True
            if needs_minimum and isinstance(policy.features, OneHot):
                tree = empty_tree(len(rows))
        scratch = np.zeros(len(rows)), np.zeros(len(rows), dtype=np.int64)
        own_rows = policy.grid is None
        # A step of theta moves a value by no more than its own length, if features are no longer than 1.
        is_drift_known = isinstance(policy.features, CompiledFeatures) and model.projection_radius is None
        floors = np.full(len(rows) if needs_minimum and own_rows and is_drift_known else 0, -np.inf)
        search = floors, np.zeros(1), np.zeros(1, dtype=np.int64)
        return Anchors(rows, counts, policy.view("any_terminated"), live, tree, own_rows, *scratch, *search)

    def _fill_policies(self, points: np.ndarray, masks: np.ndarray | None, policies: np.ndarray) -> None:
        """With masks, the kernel checks the policies as it acts."""
        if self._fixed:
            policies[:] = self._fixed[0].probabilities(points, masks, is_checked=False)
        if self._fixed and self._fixed[1] is not self._fixed[0]:
            policies[1] = self._fixed[1].probabilities(points, masks, is_checked=False)
            if self._mask_memory is None:
                check_coverage(*policies)

    def locate(self, points: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        if self._policy.grid:
            states = self._policy.grid.locate(points)
            if self._asks_a_network and masks is not None:
                rows = self.arrays.policies[:, states]
                self._fill_policies(points, masks, rows)
                self.arrays.policies[:, states] = rows
            return states
        rows, indices, features, policies = next(self._blocks)
        self._fill_features(points, indices, features)
        if self._asks_a_network:
            self._fill_policies(points, masks, policies)
        return rows

    def locator(self) -> Locator:
        policy = self._policy
        if policy.grid:
            return Locator.of_cells(policy.grid.encoder())
        assert isinstance(policy.features, CompiledFeatures)
        rows = self.arrays.indices, self.arrays.features
        return Locator(policy.features.encoder(), *rows, policy.n_mask_rows, self._n_envs)

    def _absorb_scales(self) -> None:
        weights = self.arrays.weights
        for which, stored in ((THETA, weights.theta), (OMEGA, weights.omega)):
            absorb_scale(stored, weights.scales, weights.squared_norms, which)

    def close(self) -> None:
        self._absorb_scales()
