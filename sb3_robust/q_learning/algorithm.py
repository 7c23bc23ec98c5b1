"""Robust Q-learning."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_robust.common import validation
from sb3_robust.common.schedules import Rate, step_size
from sb3_robust.q_learning.kernel import summarise
from sb3_robust.q_learning.learner import TableLearner
from sb3_robust.q_learning.policy import TabularPolicy
from sb3_robust.rollout.algorithm import RobustAlgorithm
from sb3_robust.sets import SETS
from sb3_robust.sets.interface import fill_greedy_values
from sb3_robust.sets.outcomes import Outcomes


class RobustQLearning(RobustAlgorithm):
    """
    Tabular Q-learning that plans for a world in which an adversary decides with probability R.

    Paper: https://arxiv.org/abs/2109.14523

    :param policy: "TabularPolicy".
    :param env: The environment, a VecEnv or a Gymnasium id.
    :param learning_rate: None steps by ``visits(s, a) ** -visit_decay``. A number in [0, 1] or a schedule is used as
        given.
    :param visit_decay: See ``learning_rate``. Above 0.5, the table converges.
    :param gamma: The discount.
    :param contamination: R, in [0, 1]. At 0 this is ordinary Q-learning.
    :param uncertainty_set: What the adversary picks: any state ("global"), any outcome of the current state
        ("adjacent") or the next action ("action").
    :param exploration_fraction: The share of the run over which epsilon falls.
    :param exploration_initial_eps: The first probability of a random action.
    :param exploration_final_eps: The last one.
    :param rollout: "stepwise" calls ``env.step``; "compiled" replays a known table, with the same result; "auto" is
        compiled where it can be.
    :param policy_kwargs: See :class:`TabularPolicy`.
    :param stats_window_size: The number of episodes that logged means cover.
    :param tensorboard_log: The folder for TensorBoard's files.
    :param verbose: 1 prints the logs, and which rollout runs.
    :param seed: Seeds the agent and the environment.
    :param device: Accepted for SB3's sake. Everything runs on the CPU.
    """

    algorithm_name = "RobustQLearning"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TabularPolicy": TabularPolicy}
    hyperparameters = (*RobustAlgorithm.hyperparameters, "visit_decay")
    policy: TabularPolicy

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        visit_decay: float = 0.6,
        gamma: float = 0.99,
        contamination: float = 0.01,
        uncertainty_set: str = "global",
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
        **unknown: Any,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            gamma=gamma,
            contamination=contamination,
            uncertainty_set=uncertainty_set,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            rollout=rollout,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
            unknown=unknown,
        )
        self.visit_decay = visit_decay
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        validation.one_of("uncertainty_set", self.uncertainty_set, SETS)
        self.visit_decay = validation.fraction("visit_decay", self.visit_decay)
        if self.learning_rate is not None:
            self.learning_rate = step_size("learning_rate", self.learning_rate, limit=1.0)

    def _make_policy(self) -> TabularPolicy:
        policy_class: Any = self.policy_class
        validation.reject_unknown("policy_kwargs", self.policy_kwargs, validation.keywords_of(policy_class))
        return policy_class(self.observation_space, self.action_space, **self.policy_kwargs)

    def _make_learner(self) -> TableLearner:
        visit_decay = self.visit_decay if self.learning_rate is None else None
        return TableLearner(self.policy, SETS[self.uncertainty_set], self.gamma, self.contamination, visit_decay)

    def _step_sizes(self) -> tuple[Rate, Rate]:
        return Rate("learning_rate", self.learning_rate or 0.0, limit=1.0), Rate("unused", 0.0)

    def _rule_for_values(self) -> Any:
        """The set with no memory, which is enough to turn Q into V."""
        return SETS[self.uncertainty_set].create(float(self.gamma), float(self.contamination), 0, Outcomes.spare(0))

    def _values(self, points: np.ndarray) -> np.ndarray:
        values = np.empty(len(points))
        fill_greedy_values(self._rule_for_values(), self.policy.q_values(points), values)
        return values

    def _record_diagnostics(self) -> None:
        visits = self.policy.view("visits")
        worst, n_tried = summarise(self._rule_for_values(), self.policy.view("q_table"), visits)
        if n_tried:
            self.logger.record("robust/worst_value", min(worst, 0.0) if self.policy.view("any_terminated") else worst)
        self.logger.record("train/pairs_tried", n_tried / visits.size)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _divergence_error(self) -> ValueError:
        return ValueError("The table's values are no longer finite. Use a smaller initial_value, or gamma below 1.")
