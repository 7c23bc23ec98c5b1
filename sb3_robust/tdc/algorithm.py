"""Robust TDC. ``update.py`` has the rule, and ``base/online/learn_loop.py`` the loop that applies it."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_robust.base.online.online_model import OnlineModel
from sb3_robust.base.policy_csv import write_rows
from sb3_robust.base.robust_model import keyword_arguments
from sb3_robust.base.schedules import Rate, step_size
from sb3_robust.common import validation
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.legal_actions import mask_source
from sb3_robust.kernels.sets import check_smoothing
from sb3_robust.kernels.sets.action import slip_values
from sb3_robust.kernels.sets.global_ import GlobalSet
from sb3_robust.kernels.soft_minimum import soft_minimum
from sb3_robust.planning.mdp.policies import check_coverage, policy_table
from sb3_robust.tdc.defaults import STEP_SETTINGS, OnAssignment, Task, default_steps
from sb3_robust.tdc.features import default_features
from sb3_robust.tdc.fixed_policy import Frozen, freeze
from sb3_robust.tdc.learner import LinearLearner, LinearSettings
from sb3_robust.tdc.policy import LinearPolicy

_OWN_HYPERPARAMETERS = ("secondary_learning_rate", "regularization", "projection_radius", "smoothing", "sharing")
_SET_BY_THE_ALGORITHM = ("target_policy", "n_anchors")


class RobustTDC(OnlineModel):
    """
    Linear TD learning with gradient correction and a robust target: control, or the evaluation of a given policy.

    Paper: https://arxiv.org/abs/2109.14523

    :param policy: "LinearPolicy".
    :param env: The environment, a VecEnv or a Gymnasium id.
    :param learning_rate: Alpha, a number or a schedule. By default it falls in a straight line to 0, from a start
        that suits the features: in control 0.6 for tiles and 0.9 for partial tiles, and otherwise at most 0.3.
        If it is assigned or given to ``load`` before the first step, the defaults that depend on it follow.
    :param secondary_learning_rate: Beta, likewise. By default 0.005, or 0.05 in evaluation with a ``learning_rate``.
    :param regularization: Pulls the active entries of omega toward 0. By default 1, or 0 in evaluation with a
        ``learning_rate``, which is then the paper's update.
    :param projection_radius: If given, theta and omega are each scaled back to at most this Euclidean norm.
    :param gamma: The discount.
    :param contamination: R, in [0, 1]. None is 0.01.
    :param uncertainty_set: "global" or, in control, "action".
    :param smoothing: Rho, the sharpness of the soft minimum of "global". None is the hard minimum.
    :param n_anchors: The minimum is over a sample of so many visited states. None is all of them in a finite space,
        and 64 otherwise.
    :param target_policy: None for control. To evaluate: "uniform", or an SB3 model, whose deterministic actions as
        they are now become the target. In a finite space, any policy that :func:`~sb3_robust.planning.evaluate`
        takes, such as ``[S, A]`` probabilities, a dict or the path of a CSV file.
    :param behavior_policy: What acts during evaluation, in the same forms. It must cover the target's actions. None
        acts by the target, with a random action at the rate epsilon, since the worst state may lie off its path.
    :param exploration_fraction: The share of the run over which epsilon falls.
    :param exploration_initial_eps: The first probability of a random action.
    :param exploration_final_eps: The last one.
    :param rollout: "auto", "stepwise" or "compiled", as for :class:`RobustQLearning`.
    :param policy_kwargs: See :class:`LinearPolicy`.
    :param stats_window_size: The number of episodes that logged means cover.
    :param tensorboard_log: The folder for TensorBoard's files.
    :param verbose: 1 prints the logs, and which rollout runs.
    :param seed: Seeds the agent and the environment.
    :param device: Accepted for SB3's sake. Everything runs on the CPU.
    :param use_masking: As for :class:`RobustQLearning`.
    :param sharing: In control, the share of an action's step that the other actions' weights make too, in [0, 1). It
        keeps the value of a state from passing for the merit of the action tried there. By default it is 0.9 for
        tiles and 0.98 for partial tiles, or 0 with other features or with a ``learning_rate``.
    :param radius: Refused. The sets that have a radius need ``RobustQLearning`` or a ``FiniteMDP``.
    :param set_kwargs: Refused likewise.
    :param unknown: Refused, with the nearest name that is known.
    """

    algorithm_name = "RobustTDC"
    uncertainty_sets = ("global", "action")
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"LinearPolicy": LinearPolicy}
    hyperparameters = (*OnlineModel.hyperparameters, *_OWN_HYPERPARAMETERS)
    _fixed_on_loading = ("n_anchors",)
    policy: LinearPolicy
    _left_to_default: Sequence[str] = ()
    """The step settings that the user has not set. In a file without this list, all count as set."""
    projection_radius: float | None
    smoothing: float | None
    n_anchors: Any = validation.FixedOnceBuilt("Make a new model.")
    target_policy: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")
    behavior_policy: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")

    def __init__(
        self,
        policy: str | type[LinearPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        secondary_learning_rate: float | Schedule | None = None,
        regularization: float | None = None,
        projection_radius: float | None = None,
        gamma: float = 0.99,
        contamination: float | None = None,
        uncertainty_set: str = "global",
        smoothing: float | None = None,
        n_anchors: int | None = None,
        target_policy: object = None,
        behavior_policy: object = None,
        exploration_fraction: float = 0.5,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        rollout: str = "auto",
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        use_masking: bool | None = None,
        sharing: float | None = None,
        radius: None = None,
        set_kwargs: None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(policy, env, keyword_arguments(RobustTDC, locals()), unknown)
        self._may_stray = True
        self._default_features: dict[str, Any] | None = None  # Saved, so that a model keeps those of its release.
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        evaluates = self.target_policy is not None
        self._fill_in_steps()
        self._check_steps()
        self.projection_radius = validation.positive_or_none("projection_radius", self.projection_radius)
        self.smoothing = check_smoothing(self.smoothing, self.uncertainty)
        if evaluates and not self.uncertainty.jumps:
            raise ValueError(
                f"With a target_policy, uncertainty_set must be {GlobalSet.name!r}: there are no Q-values."
            )
        if self.behavior_policy is not None and not evaluates:
            raise ValueError("behavior_policy needs a target_policy to evaluate. Control explores by epsilon instead.")

    def _check_steps(self) -> None:
        checked = {
            "learning_rate": step_size("learning_rate", self.learning_rate),
            "secondary_learning_rate": step_size("secondary_learning_rate", self.secondary_learning_rate),
            "regularization": validation.number("regularization", self.regularization, 0.0),
            "sharing": validation.fraction("sharing", self.sharing),
        }
        vars(self).update(checked)  # An assignment would count as the user's.
        if self.sharing == 1:
            raise ValueError("sharing must be below 1, or all actions would keep the same value.")

    def _assign_step_setting(self, name: str, value: object) -> None:
        vars(self)[name] = value
        self._left_to_default = [other for other in self._left_to_default if other != name]
        # Once it has learned, a new learning rate changes the length of the steps and not their kind.
        if name == "learning_rate" and hasattr(self, "policy") and self._n_updates == 0:
            for other in self._left_to_default:
                vars(self)[other] = None
            self._fill_in_steps()

    learning_rate: float | Schedule = cast(float, OnAssignment(_assign_step_setting))
    secondary_learning_rate: float | Schedule = cast(float, OnAssignment(_assign_step_setting))
    regularization = cast(float, OnAssignment(_assign_step_setting))
    sharing = cast(float, OnAssignment(_assign_step_setting))

    @classmethod
    def _implied_by(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        left_to_default = [name for name in saved.get("_left_to_default", ()) if name not in overrides]
        implied: dict[str, Any] = {"_left_to_default": left_to_default}
        changes_defaults = "learning_rate" in overrides or "behavior_policy" in overrides
        if changes_defaults and saved.get("_n_updates") == 0:
            implied.update(dict.fromkeys(left_to_default))
        return implied

    def _fill_in_steps(self) -> None:
        """Give each step setting that is None its default."""
        missing = [name for name in STEP_SETTINGS if getattr(self, name) is None]
        if not missing:
            return
        self._left_to_default = sorted({*self._left_to_default, *missing})
        defaults = default_steps(self._task())
        for name in missing:
            vars(self)[name] = defaults[name]

    def _task(self) -> Task:
        features = self.policy_kwargs.get("features")
        if features is None:
            features = default_features(self._observations, self.policy_kwargs)
        features_name = features if isinstance(features, str) else ""
        return Task(
            features=features_name,
            n_actions=Actions(self.action_space).n,
            is_evaluation=self.target_policy is not None,
            has_behavior_policy=self.behavior_policy is not None,
            has_learning_rate="learning_rate" not in self._left_to_default,
        )

    def _make_policy(self, observation_space: gym.Space) -> LinearPolicy:
        if self.n_anchors is not None:
            self.n_anchors = validation.whole_number("n_anchors", self.n_anchors)
        observations = Observations(observation_space)
        actions = Actions(self.action_space)
        self.target_policy = freeze("target_policy", self.target_policy, observations, actions, self)
        self.behavior_policy = freeze("behavior_policy", self.behavior_policy, observations, actions, self)
        self._check_coverage(observations, actions)

        policy_class = cast(type[LinearPolicy], self.policy_class)
        known = [name for name in validation.keywords_of(policy_class) if name not in _SET_BY_THE_ALGORITHM]
        validation.reject_unknown("policy_kwargs", self.policy_kwargs, known)
        if self._default_features is None:
            self._default_features = {}
            if self.policy_kwargs.get("features") is None:
                self._default_features["features"] = default_features(observations, self.policy_kwargs)
        keywords = {**self.policy_kwargs, **self._default_features}
        return policy_class(
            observation_space, self.action_space, target_policy=self.target_policy, n_anchors=self.n_anchors, **keywords
        )

    def _check_coverage(self, observations: Observations, actions: Actions) -> None:
        """Refuse a behaviour that never takes one of the target's actions. With masks or a network, learning does."""
        is_unmasked = self.env is not None and mask_source(self.env, self.use_masking) is None
        are_tables = all(isinstance(each, str | np.ndarray) for each in (self.target_policy, self.behavior_policy))
        if is_unmasked and observations.finite and are_tables:
            target = policy_table("target_policy", self.target_policy, observations, actions)
            behavior = policy_table("behavior_policy", self.behavior_policy, observations, actions)
            check_coverage(target, behavior)

    @classmethod
    def _check_overrides(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
        super()._check_overrides(saved, overrides)
        if "target_policy" in overrides and (overrides["target_policy"] is None) != (saved["target_policy"] is None):
            raise ValueError(
                "target_policy cannot switch a saved model between control and evaluation, whose weights differ. "
                "Make a new RobustTDC."
            )

    @property
    def strays(self) -> bool:
        """:return: Whether it mixes random actions into the target's, to find bad states that the target avoids."""
        is_left_to_us = self.policy.target is not None and self.behavior_policy is None and self._may_stray
        return is_left_to_us and self.uncertainty.jump > 0 and not isinstance(self.target_policy, str)

    def final_behavior(self, legal: np.ndarray) -> Frozen | None:
        """
        What acts in a finite space, once epsilon has fallen.

        :param legal: ``[S, A]`` booleans: the legal actions.
        :return: ``behavior_policy`` or, if the model :attr:`strays`, ``[S, A]`` probabilities.
        """
        if not self.strays:
            return self.behavior_policy
        assert self.policy.target is not None and self.policy.grid is not None
        target = self.policy.target.probabilities(self.policy.grid.all_points(), legal, is_checked=False)
        epsilon = self.exploration_final_eps
        return (1 - epsilon) * target + epsilon * legal / legal.sum(axis=1, keepdims=True)

    def _make_learner(self, is_masked: bool) -> LinearLearner:
        settings = LinearSettings(
            gamma=self.gamma,
            uncertainty=self.uncertainty,
            smoothing=self.smoothing,
            regularization=self.regularization,
            sharing=self.sharing,
            projection_radius=self.projection_radius,
            behavior_policy=self.behavior_policy,
            explores_in_evaluation=self.strays,
        )
        return LinearLearner(self.policy, settings, self.n_envs, is_masked)

    def _step_sizes(self) -> tuple[Rate, Rate]:
        return Rate("learning_rate", self.learning_rate), Rate("secondary_learning_rate", self.secondary_learning_rate)

    def _values(self, points: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        indices, features = self.policy.features.of(points)
        products = self.policy.products(indices, features)
        if self.policy.target:  # The one column is V, and no action's value.
            legal = None
        return slip_values(self.uncertainty.slip, products, legal)

    def _explore(self, points: np.ndarray, legal: np.ndarray | None, generator: np.random.Generator) -> np.ndarray:
        if self.policy.target is None:
            return super()._explore(points, legal, generator)
        probabilities = self.policy.target.probabilities(points, legal)
        return generator.multinomial(1, probabilities).argmax(axis=1)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write the best action and the value of each state of a finite space, in the FiniteMDP's labels if any.

        With legal actions, the states whose mask is not known are left out. With a ``target_policy``, the actions are.

        :param path: The CSV file to write.
        """
        policy = self.policy
        if policy.grid is None:
            raise ValueError(f"to_csv lists every state, and {self.observation_space} is not finite. Use export_onnx.")
        states = np.arange(policy.grid.n_states)
        points = policy.grid.all_points()
        legal = None
        if policy.is_masked:
            legal = policy.remembered_masks(points)
            known = legal.any(axis=1)
            states = states[known]
            points = points[known]
            legal = legal[known]
        if policy.target:
            actions = None
        else:
            actions = policy.best_actions(points, legal)
        write_rows(path, policy, self.labels, states, actions, self._values(points, legal))

    def _record_diagnostics(self) -> None:
        record = self.logger.record
        policy = self.policy
        indices, features = policy.anchor_features()
        values = slip_values(self.uncertainty.slip, policy.products(indices, features), policy.anchor_masks())
        if len(values):
            any_terminated = bool(policy.view("any_terminated")[0])
            worst_value, _ = soft_minimum(values, any_terminated, self.smoothing)
            record("robust/worst_value", worst_value)
        record("train/weight_norm", policy.weights.norm().item())
        record("train/secondary_weight_norm", policy.secondary_weights.norm().item())
        _, beta = self._step_sizes()
        record("train/secondary_learning_rate", beta.at(self._current_progress_remaining))
        if policy.target is None or self.strays:
            record("rollout/exploration_rate", self.exploration_rate)

    def _divergence_error(self) -> ValueError:
        return ValueError(
            f"RobustTDC diverged after {self.num_timesteps:,} steps: its weights would not stay finite. "
            f"Lower learning_rate ({self.learning_rate}) and secondary_learning_rate ({self.secondary_learning_rate}), "
            f"or bound the weights with projection_radius ({self.projection_radius})."
        )
