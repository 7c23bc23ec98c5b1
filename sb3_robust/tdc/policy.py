"""The linear value function. Saved models name this module."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.common import validation
from sb3_robust.compiled.playing import Greedy
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.scaling import Grid
from sb3_robust.tdc.arrays import N_ANCHORS
from sb3_robust.tdc.features import CompiledFeatures, make_features
from sb3_robust.tdc.fixed_policy import FixedPolicy, Frozen
from sb3_robust.tdc.weights import OMEGA, THETA, fill_products

DEFAULT_ANCHORS = 64


class LinearPolicy(ArrayPolicy):
    """
    ``Q(s, a) = weights[a] . phi(s)`` in control, and ``V(s) = weights . phi(s)`` in policy evaluation.

    :param observation_space: Discrete, MultiDiscrete, MultiBinary, Box, or a flat Tuple or Dict of those.
    :param action_space: Discrete or MultiDiscrete.
    :param features: "tiles", "partial_tiles", "fourier", "rbf", "one_hot", an ``[S, d]`` array, or a function from one
        observation to a vector. ``RobustTDC`` takes "one_hot" in a finite space, "tiles" up to four dimensions, and
        "partial_tiles" beyond.
    :param features_kwargs: The options of the features, such as ``n_tiles``, or a function's keywords.
    :param initial_weights: A number, or an array with the shape of ``weights`` or of one of its rows.
    :param target_policy: Set by the algorithm.
    :param n_anchors: Set by the algorithm.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features: str | ArrayLike | Callable[..., ArrayLike] | None = None,
        features_kwargs: dict[str, Any] | None = None,
        initial_weights: ArrayLike = 0.0,
        *,
        target_policy: Frozen | None = None,
        n_anchors: int | None = None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features=features,
            features_kwargs=features_kwargs,
            initial_weights=initial_weights,
            target_policy=target_policy,
            n_anchors=n_anchors,
        )
        self.features = make_features(self.observations, features, features_kwargs)
        scaling = None
        if isinstance(self.features, CompiledFeatures):
            scaling = self.features.scaling
        self._scale_by(scaling)
        self.target: FixedPolicy | None = None
        if target_policy is not None:
            self.target = FixedPolicy(target_policy, self.observations, self.actions)
        if self.observations.finite:
            self.grid = Grid(self.observations)
        else:
            self.grid = None
        self.anchors_are_all_live_states = self.grid is not None and n_anchors is None

        if not n_anchors:
            n_anchors = self.grid.n_states if self.grid else DEFAULT_ANCHORS
        self._check_sizes(n_anchors)
        self._add_weights(initial_weights)
        self._add_anchors(n_anchors)

    @property
    def _weights_shape(self) -> tuple[int, ...]:
        if self.target:
            return (self.features.size,)
        return (self.actions.n, self.features.size)

    def _check_sizes(self, n_anchors: int) -> None:
        n_weights = math.prod(self._weights_shape)
        validation.check_size("The array of weights", n_weights, "Use fewer features, or a smaller max_size.")
        n_rows = self.grid.n_states if self.grid else n_anchors
        n_entries = max(n_anchors, n_rows * self.features.width)
        hint = "Use fewer anchors, features or actions, or describe the observations as a Box."
        validation.check_size("The table of the states' or anchors' features", n_entries, hint)
        if self.target:
            validation.check_size("The table of the target's probabilities", n_rows * self.actions.n, hint)

    def _add_weights(self, initial_weights: ArrayLike) -> None:
        shape = self._weights_shape
        initial = validation.finite_array("initial_weights", initial_weights)
        if initial.shape not in ((), (self.features.size,), shape):
            raise ValueError(f"initial_weights must be a number or have shape {shape}, not {initial.shape}.")
        self._add_values("weights", np.broadcast_to(initial, shape).copy())
        self._add_values("secondary_weights", np.zeros(shape))
        self._add_record("weight_scales", np.ones(2))

    def _add_anchors(self, n_anchors: int) -> None:
        """In a finite space an anchor is the number of a state. Otherwise it has a row of features of its own."""
        if self.grid:
            states = np.zeros(n_anchors, dtype=np.int64)
            indices, values = self.features.blank(0)
        else:
            states = np.arange(n_anchors)
            indices, values = self.features.blank(n_anchors)
        self._add_record("any_terminated", np.zeros(1, dtype=bool))
        self._add_record("anchor_counts", np.zeros(2, dtype=np.int64))
        self._add_record("anchor_states", states)
        self._add_record("anchor_indices", indices)
        self._add_record("anchor_values", values)  # The features' entries, and not V.

    def _scaled(self, name: str, which: int) -> th.Tensor:
        stored = self._parameters[name]
        assert stored is not None
        scale = self.view("weight_scales")[which]
        return stored if scale == 1 else stored * scale

    @property
    def weights(self) -> th.Tensor:
        """:return: Theta: ``[n_actions, d]`` in control, ``[d]`` in policy evaluation."""
        return self._scaled("weights", THETA)

    @property
    def secondary_weights(self) -> th.Tensor:
        """:return: Omega, with the shape of theta."""
        return self._scaled("secondary_weights", OMEGA)

    def rows_of(self, name: str) -> np.ndarray:
        """
        The stored weights, before their scale.

        :param name: "weights" or "secondary_weights".
        :return: A view with one row for each action, or a single row in policy evaluation.
        """
        return self.view(name).reshape(-1, self.features.size)

    def products(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """
        Multiply each row of theta by each of the given features.

        :param indices: For each state, the indices of its active features.
        :param values: Those features' values.
        :return: ``[n, n_actions]`` in control, ``[n, 1]`` in policy evaluation.
        """
        theta = self.rows_of("weights")
        result = np.empty((len(indices), len(theta)))
        fill_products(theta, self.view("weight_scales")[THETA], indices, values, result)
        return result

    def house_anchors(self, **homes: np.ndarray) -> None:
        """
        Share the anchors' tensors with a learner. The anchors are the states over which the worst value is sought.

        :param homes: For each tensor by name, the array in whose first rows it is kept from now on.
        """
        for name, home in homes.items():
            rows = home[: self.n_mask_rows]
            rows[:] = self.view(name)
            self._add_record(name, rows)

    @property
    def n_mask_rows(self) -> int:
        if self.grid:
            return self.grid.n_states
        return len(self.view("anchor_states"))

    def anchor_masks(self) -> np.ndarray | None:
        """:return: The anchors' legal actions, or None if they do not matter."""
        if self.target or not self.is_masked:
            return None
        n_anchors = self.view("anchor_counts")[N_ANCHORS]
        anchors = self.view("anchor_states")[:n_anchors]
        return self.view("action_masks")[anchors]

    def greedy(self) -> Greedy | None:
        if self.target is not None:
            return None
        if self.grid:
            indices, values = self.features.of(self.grid.all_points())
            locator = Locator.of_cells(self.grid.encoder())
        elif isinstance(self.features, CompiledFeatures):
            indices, values = self.features.blank(1)
            locator = Locator(self.features.encoder(), indices, values, first_row=0, stride=0)
        else:
            return None
        return Greedy(self.rows_of("weights"), self.view("weight_scales")[THETA], indices, values, locator)

    def anchor_features(self) -> tuple[np.ndarray, np.ndarray]:
        """:return: The anchors' features, as :meth:`products` takes them."""
        n_anchors = self.view("anchor_counts")[N_ANCHORS]
        if self.grid:
            return self.features.of(self.grid.points_of(self.view("anchor_states")[:n_anchors]))
        self.check_state()
        return self.view("anchor_indices")[:n_anchors], self.view("anchor_values")[:n_anchors]

    def q_values(self, points: np.ndarray) -> np.ndarray:
        if self.target:
            raise ValueError("With a target_policy, RobustTDC learns only V and has no Q-values. Use predict_values.")
        indices, values = self.features.of(points)
        return self.products(indices, values)

    def best_actions(self, points: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        if self.target:
            return self.target.probabilities(points, legal).argmax(axis=1)
        return super().best_actions(points, legal)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        scales = self.view("weight_scales")  # A checkpoint from the middle of a run may hold some other than 1.
        for name, which in (("weights", THETA), ("secondary_weights", OMEGA)):
            self.view(name)[:] *= scales[which]
        scales[:] = 1
        return result

    def _check_indices(self, state: dict[str, np.ndarray]) -> None:
        super()._check_indices(state)
        states = state["anchor_states"]
        indices = state["anchor_indices"]
        n_anchors, n_seen = state["anchor_counts"]
        n_rows = self.grid.n_states if self.grid else len(states)
        is_valid = (
            0 <= n_anchors <= min(n_seen, len(states))
            and ((states >= 0) & (states < n_rows)).all()
            and ((indices >= 0) & (indices < self.features.size)).all()
            and not (self.anchors_are_all_live_states and len(np.unique(states[:n_anchors])) < n_anchors)
            and (state["weight_scales"] > 0).all()
        )
        if not is_valid:
            raise ValueError("The anchors or weight_scales among the parameters do not belong to a model like this.")
