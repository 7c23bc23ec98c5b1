"""Robust Q-learning. ``update.py`` has the rule, and ``base/online/learn_loop.py`` the loop that applies it."""

import os
from collections.abc import Callable
from typing import Any, ClassVar, cast

import gymnasium as gym
import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_robust.base.online.online_model import OnlineModel
from sb3_robust.base.policy_csv import write_rows
from sb3_robust.base.robust_model import keyword_arguments
from sb3_robust.base.schedules import Rate, step_size
from sb3_robust.common import validation
from sb3_robust.common.masks import best_legal
from sb3_robust.kernels.sets import SETS
from sb3_robust.kernels.sets.action import slip_values
from sb3_robust.kernels.sets.interface import Problem
from sb3_robust.q_learning.arrays import summarise
from sb3_robust.q_learning.learner import TableLearner, TableSettings
from sb3_robust.q_learning.policy import TabularPolicy
from sb3_robust.q_learning.step_sizes import GIVEN_STEPS, default_horizon, visit_steps


class RobustQLearning(OnlineModel):
    """
    Tabular Q-learning for an environment in which an adversary decides a step with probability R.

    Paper: https://arxiv.org/abs/2109.14523

    :param policy: "TabularPolicy".
    :param env: The environment, a VecEnv or a Gymnasium id.
    :param learning_rate: None steps by ``(1 + n / visit_horizon) ** -visit_decay``, after ``n`` earlier visits of the
        state and action. A number in [0, 1] or a schedule is used as given.
    :param visit_decay: See ``learning_rate``. Above 0.5, the values converge.
    :param gamma: The discount.
    :param contamination: R, in [0, 1]. None is 0.01, unless the set is a ball. At 0 this is ordinary Q-learning.
    :param uncertainty_set: What the adversary picks: any state ("global"), any outcome of the current state
        ("adjacent") or the next action ("action"). Or a ball, by its name or as a function: all the probabilities of
        an action's outcomes that lie within ``radius`` of those seen, such as "kl" or "cvar".
    :param exploration_fraction: The share of the run over which epsilon falls.
    :param exploration_initial_eps: The first probability of a random action.
    :param exploration_final_eps: The last one.
    :param rollout: "stepwise" calls ``env.step``; "compiled" runs a compiled copy, with the same result; "auto" is
        compiled where it can be.
    :param policy_kwargs: See :class:`TabularPolicy`.
    :param stats_window_size: The number of episodes that logged means cover.
    :param tensorboard_log: The folder for TensorBoard's files.
    :param verbose: 1 prints the logs, and which rollout runs.
    :param seed: Seeds the agent and the environment.
    :param device: Accepted for SB3's sake. Everything runs on the CPU.
    :param radius: The size of a ball: a number, or ``[S, A]`` of them.
    :param set_kwargs: For "wasserstein", ``{"distance": [S, S]}``.
    :param use_masking: None reads ``env.action_masks()`` if there is one. True also reads ``info["action_mask"]``, and
        False reads neither.
    :param visit_horizon: See ``learning_rate``. None is ``1 / (1 - gamma)``, at most 1,000, and 100 if gamma is 1.
    :param unknown: Refused, with the nearest name that is known.
    """

    algorithm_name = "RobustQLearning"
    uncertainty_sets = SETS
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TabularPolicy": TabularPolicy}
    hyperparameters = (*OnlineModel.hyperparameters, "visit_decay", "visit_horizon", "radius")
    policy: TabularPolicy
    visit_decay: float
    visit_horizon: float | None

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        visit_decay: float = 0.8,
        gamma: float = 0.99,
        contamination: float | None = None,
        uncertainty_set: str | Callable[..., object] = "global",
        exploration_fraction: float = 0.5,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.1,
        rollout: str = "auto",
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        radius: ArrayLike | None = None,
        set_kwargs: dict[str, Any] | None = None,
        use_masking: bool | None = None,
        visit_horizon: float | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(policy, env, keyword_arguments(RobustQLearning, locals()), unknown)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        self.uncertainty.check_fits(self._problem())

    def _check_settings(self) -> None:
        super()._check_settings()
        self.visit_decay = validation.fraction("visit_decay", self.visit_decay)
        self.visit_horizon = validation.positive_or_none("visit_horizon", self.visit_horizon)
        if self.learning_rate is not None:
            self.learning_rate = step_size("learning_rate", self.learning_rate, limit=1.0)

    def _make_policy(self, observation_space: gym.Space) -> TabularPolicy:
        policy_class = cast(type[TabularPolicy], self.policy_class)
        validation.reject_unknown("policy_kwargs", self.policy_kwargs, validation.keywords_of(policy_class))
        return policy_class(observation_space, self.action_space, **self.policy_kwargs)

    def _problem(self) -> Problem:
        n_states = self.policy.grid.n_states
        observations = self.policy.observations
        positions = None
        if observations.finite and observations.n_dimensions == 1:
            positions = self.labels.positions(n_states)
        return Problem(n_states, self.policy.actions.n, positions)

    def _make_learner(self, is_masked: bool) -> TableLearner:
        steps = GIVEN_STEPS
        if self.learning_rate is None:
            horizon = self.visit_horizon or default_horizon(self.gamma)
            steps = visit_steps(self.visit_decay, horizon)
        settings = TableSettings(self.gamma, self.uncertainty, self._problem(), steps)
        return TableLearner(self.policy, settings, is_masked)

    def _step_sizes(self) -> tuple[Rate]:
        return (Rate("learning_rate", self.learning_rate or 0.0, limit=1.0),)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write the best action and the value of each state that has been acted from, in the FiniteMDP's labels if any.

        :param path: The CSV file to write.
        """
        policy = self.policy
        states = np.flatnonzero(policy.view("visits").any(axis=1))
        q_values = policy.view("q_table")[states]
        legal = None
        if policy.is_masked and policy.observations.finite:
            legal = policy.view("action_masks")[states]
        elif policy.is_masked:  # A bin has no one mask, so there the actions that were tried count.
            legal = policy.view("visits")[states] > 0
        values = slip_values(self.uncertainty.slip, q_values, legal)
        write_rows(path, policy, self.labels, states, best_legal(q_values, legal), values)

    def _record_diagnostics(self) -> None:
        policy = self.policy
        visits = policy.view("visits")
        legal = policy.view("action_masks") if policy.is_masked else None
        worst_value, n_tried = summarise(self.uncertainty.slip, policy.view("q_table"), visits, legal)
        if policy.view("any_terminated"):
            worst_value = min(worst_value, 0.0)
        if n_tried:
            self.logger.record("robust/worst_value", worst_value)
        self.logger.record("train/pairs_tried", n_tried / visits.size)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _divergence_error(self) -> ValueError:
        return ValueError("The Q-values are no longer finite. Use a smaller initial_value, or gamma below 1.")
