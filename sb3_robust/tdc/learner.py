"""Connects a ``LinearPolicy`` to the kernels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sb3_robust.base.online.update_interface import Learner
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.min_tree import empty_tree
from sb3_robust.kernels.sets.interface import UncertaintySet
from sb3_robust.planning.mdp.policies import check_coverage
from sb3_robust.tdc import acting, update  # noqa: F401  Importing them gives the learn loop its act and its update.
from sb3_robust.tdc.anchors import refresh_tree
from sb3_robust.tdc.arrays import BEHAVIOR, N_ANCHORS, TARGET, Anchors, LinearArrays
from sb3_robust.tdc.features import CompiledFeatures, OneHot
from sb3_robust.tdc.fixed_policy import FixedPolicy, Frozen
from sb3_robust.tdc.policy import LinearPolicy
from sb3_robust.tdc.weights import OMEGA, THETA, Weights, absorb_scale

# A step needs the states acted from, those reached and, after a reset, those to act from next.
_N_BLOCKS = 3


@dataclass(frozen=True)
class LinearSettings:
    """What a learner needs of ``RobustTDC``'s settings, whose docstring describes them."""

    gamma: float
    uncertainty: UncertaintySet
    smoothing: float | None
    regularization: float
    sharing: float
    projection_radius: float | None
    behavior_policy: Frozen | None
    explores_in_evaluation: bool
    """Whether random actions are mixed into the target's."""


class _Block(NamedTuple):
    """A row for each environment: the rows' numbers, and views of them."""

    rows: np.ndarray
    indices: np.ndarray
    features: np.ndarray
    policies: np.ndarray


def _target_and_behavior(policy: LinearPolicy, behavior_policy: Frozen | None) -> list[FixedPolicy]:
    """Empty in control."""
    if policy.target is None:
        return []
    if behavior_policy is None:
        return [policy.target, policy.target]
    return [policy.target, FixedPolicy(behavior_policy, policy.observations, policy.actions)]


class LinearLearner(Learner):
    """
    Gives the update its arrays.

    In a finite space, the table of features has a row for each state. Otherwise it has the anchors' rows, and then
    blocks of a row for each environment, which are filled in turn.
    """

    arrays: LinearArrays

    def __init__(self, policy: LinearPolicy, settings: LinearSettings, n_envs: int, is_masked: bool) -> None:
        super().__init__(policy, is_masked)
        self._policy = policy
        self._n_envs = n_envs
        self._fill_features = policy.features.filler()
        self._fixed_policies = _target_and_behavior(policy, settings.behavior_policy)
        self._asks_a_network = any(each.is_network for each in self._fixed_policies)
        if self._asks_a_network:
            self.why_stepwise = "the policy to evaluate is a network"
        elif not (policy.grid or isinstance(policy.features, CompiledFeatures)):
            self.why_stepwise = "the features are a Python function"

        self.arrays = self._make_arrays(settings, is_masked)
        if policy.grid:
            points = policy.grid.all_points()
            self._fill_features(points, self.arrays.indices, self.arrays.features)
            self._fill_policies(points, None, self.arrays.policies)
        else:
            self._share_anchor_rows()
            self._blocks = self._cycle_of_blocks()
        self._absorb_scales()
        refresh_tree(self.arrays)

    def _make_arrays(self, settings: LinearSettings, is_masked: bool) -> LinearArrays:
        policy = self._policy
        n_actions = policy.actions.n
        n_rows = policy.n_mask_rows  # One for each state or anchor.
        if not policy.grid:
            n_rows += _N_BLOCKS * self._n_envs
        indices, features = policy.features.blank(n_rows)

        legal = None
        if is_masked and policy.grid:
            legal = policy.view("action_masks")
        elif is_masked:
            legal = np.ones((n_rows, n_actions), dtype=bool)

        weights = Weights(
            theta=policy.rows_of("weights"),
            omega=policy.rows_of("secondary_weights"),
            scales=policy.view("weight_scales"),
            squared_norms=np.zeros(2),
            radius=settings.projection_radius or np.inf,
        )
        return LinearArrays(
            weights=weights,
            indices=indices,
            features=features,
            legal=legal,
            mask_memory=self._mask_memory,
            anchors=self._make_anchors(settings),
            policies=np.full((len(self._fixed_policies), n_rows, n_actions), 1 / n_actions),
            is_uniform=np.array([each.is_uniform for each in self._fixed_policies], dtype=bool),
            epsilon=np.zeros(int(settings.explores_in_evaluation)),
            scores=np.zeros((1, n_actions)),
            gamma=settings.gamma,
            state_contamination=settings.uncertainty.jump,
            action_contamination=settings.uncertainty.slip,
            smoothing=settings.smoothing or np.inf,
            regularization=settings.regularization,
            sharing=settings.sharing,
        )

    def _make_anchors(self, settings: LinearSettings) -> Anchors:
        policy = self._policy
        rows = policy.view("anchor_states")
        counts = policy.view("anchor_counts")
        needs_hard_minimum = settings.uncertainty.jump > 0 and settings.smoothing is None
        has_own_rows = policy.grid is None

        live = np.zeros(0, dtype=bool)
        tree = np.zeros(0)
        if policy.anchors_are_all_live_states:
            live = np.zeros(len(rows), dtype=bool)
            live[rows[: counts[N_ANCHORS]]] = True
            if needs_hard_minimum and isinstance(policy.features, OneHot):
                tree = empty_tree(len(rows))

        # A step of theta moves a value by no more than its own length, if features are no longer than 1.
        are_moves_bounded = isinstance(policy.features, CompiledFeatures) and settings.projection_radius is None
        lower_bounds = np.zeros(0)
        if needs_hard_minimum and has_own_rows and are_moves_bounded:
            lower_bounds = np.full(len(rows), -np.inf)

        return Anchors(
            rows=rows,
            counts=counts,
            any_terminated=policy.view("any_terminated"),
            live=live,
            tree=tree,
            has_own_rows=has_own_rows,
            shares=np.zeros(len(rows)),
            actions=np.zeros(len(rows), dtype=np.int64),
            lower_bounds=lower_bounds,
            path_length=np.zeros(1),
            last_worst=np.zeros(1, dtype=np.int64),
        )

    def _share_anchor_rows(self) -> None:
        """Keep the policy's anchors in the first rows of the table, so that a checkpoint sees what kernels write."""
        self._policy.house_anchors(anchor_indices=self.arrays.indices, anchor_values=self.arrays.features)
        if self.arrays.legal is not None:
            self._policy.house_anchors(action_masks=self.arrays.legal)

    def _cycle_of_blocks(self) -> Iterator[_Block]:
        arrays = self.arrays
        blocks = []
        for first in range(self._policy.n_mask_rows, len(arrays.indices), self._n_envs):
            end = first + self._n_envs
            block = _Block(
                rows=np.arange(first, end),
                indices=arrays.indices[first:end],
                features=arrays.features[first:end],
                policies=arrays.policies[:, first:end],
            )
            blocks.append(block)
        return itertools.cycle(blocks)

    def _fill_policies(self, points: np.ndarray, masks: np.ndarray | None, policies: np.ndarray) -> None:
        """With masks, the kernel checks the policies as it acts."""
        if not self._fixed_policies:
            return
        target, behavior = self._fixed_policies
        policies[:] = target.probabilities(points, masks, is_checked=False)
        if behavior is not target:
            policies[BEHAVIOR] = behavior.probabilities(points, masks, is_checked=False)
            if self._mask_memory is None:
                check_coverage(policies[TARGET], policies[BEHAVIOR])

    def locate(self, points: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        if self._policy.grid:
            states = self._policy.grid.locate(points)
            if self._asks_a_network and masks is not None:
                policies = self.arrays.policies[:, states]
                self._fill_policies(points, masks, policies)
                self.arrays.policies[:, states] = policies
            return states
        block = next(self._blocks)
        self._fill_features(points, block.indices, block.features)
        if self._asks_a_network:
            self._fill_policies(points, masks, block.policies)
        return block.rows

    def locator(self) -> Locator:
        policy = self._policy
        if policy.grid:
            return Locator.of_cells(policy.grid.encoder())
        assert isinstance(policy.features, CompiledFeatures)
        return Locator(
            encoder=policy.features.encoder(),
            indices=self.arrays.indices,
            values=self.arrays.features,
            first_row=policy.n_mask_rows,
            stride=self._n_envs,
        )

    def _absorb_scales(self) -> None:
        weights = self.arrays.weights
        absorb_scale(weights.theta, weights.scales, weights.squared_norms, THETA)
        absorb_scale(weights.omega, weights.scales, weights.squared_norms, OMEGA)

    def close(self) -> None:
        self._absorb_scales()
