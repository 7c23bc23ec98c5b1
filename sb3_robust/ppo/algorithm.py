"""RobustPPO: SB3's PPO with an adversary, a history and a critic that sees the draw."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.robust_model import DEFAULT_CONTAMINATION, RobustModel, keyword_arguments
from sb3_robust.base.schedules import step_size
from sb3_robust.base.shared_adversary import STEPS_BETWEEN_AIMS, SharedAdversary
from sb3_robust.common import validation
from sb3_robust.common.spaces import Observation, refuse_old_gym
from sb3_robust.envs.vec_envs import has_method
from sb3_robust.kernels.sets.action import ActionSet
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.ppo.policy import HistoryPolicy
from sb3_robust.ppo.quick_update import QuickLearner, has_plain_adam, on_one_thread, why_no_plain_mlp
from sb3_robust.ppo.rollout import Rollouts
from sb3_robust.ppo.update import AutogradLearner, update

LONGEST_HISTORY = 100
_TRAINING_STREAM = 0
_SB3_BUFFERS = (RolloutBuffer, DictRolloutBuffer)


class RobustPPO(RobustModel, PPO):
    """
    SB3's PPO, learning for the worst of the worlds that it may meet. The arguments up to ``device`` are PPO's.

    If you know the ranges of the parameters, train under :class:`~sb3_robust.robustness.DomainRandomization` with an
    ``adversary``, and pass ``contamination=0``, a ``history`` and ``privileged_critic=True``. If you do not,
    ``contamination`` stands in for them.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.
    :param env: The environment, a VecEnv or a Gymnasium id.
    :param learning_rate: A number, a function of the share of the run that is left, or "lin_1e-3" to fall to 0.
    :param n_steps: The length of a rollout in each environment.
    :param batch_size: The number of steps in an update.
    :param n_epochs: The number of passes over a rollout.
    :param gamma: The discount.
    :param gae_lambda: How far an advantage looks ahead: one step at 0, and the whole rollout at 1.
    :param clip_range: How far an action's probability may move in a rollout's updates. It may be a schedule.
    :param clip_range_vf: The same for the values, or None.
    :param normalize_advantage: Whether each batch's advantages are standardised.
    :param ent_coef: The weight of the entropy.
    :param vf_coef: The weight of the critic's loss.
    :param max_grad_norm: The length to which a gradient is cut.
    :param use_sde: Whether to explore by generalized state-dependent exploration (gSDE).
    :param sde_sample_freq: With gSDE, draw new noise after so many steps. -1 is once a rollout.
    :param rollout_buffer_class: None picks one for the observations.
    :param rollout_buffer_kwargs: Its arguments.
    :param target_kl: Stop a rollout's updates once the policy has moved 1.5 times so far.
    :param stats_window_size: The number of episodes that logged means cover.
    :param tensorboard_log: The folder for TensorBoard's files.
    :param policy_kwargs: The policy's arguments, such as ``net_arch``.
    :param verbose: 1 prints the logs, and which rollout is used and why.
    :param seed: Seeds the agent and the environment.
    :param device: Where the networks run. For "MlpPolicy", "auto" is the CPU, which is quicker.
    :param contamination: R, in [0, 1]: the probability that an adversary decides a step.
    :param uncertainty_set: What it picks. Under "action", a second network plays that step in training. Under
        "global", the target takes the lowest value of the rollout.
    :param history: The number of earlier observations and actions that the networks see, up to 100. From these the
        actor can infer hidden parameters. ``predict`` then needs its ``state``.
    :param privileged_critic: Whether the critic and the action adversary see the episode's draw of parameters.
    :param rollout: "auto" runs compiled where it can, and "compiled" insists. "stepwise" uses torch alone, and with
        ``contamination=0`` is PPO bit for bit.
    :param radius: Refused. The sets that have a radius need ``RobustQLearning`` or a ``FiniteMDP``.
    :param set_kwargs: Refused likewise.
    :param unknown: Refused, with the nearest name that is known.
    :ivar adversary: The action adversary's policy.
    """

    algorithm_name = "RobustPPO"
    ordinary_algorithm = PPO
    uncertainty_sets = ("global", "action")
    hyperparameters = (*RobustModel.hyperparameters, "n_steps", "batch_size", "history", "privileged_critic")
    _fixed_on_loading = ("history", "privileged_critic", "use_sde")
    contamination: float
    rollout: str
    history: Any = validation.FixedOnceBuilt("Make a new model.")
    privileged_critic: Any = validation.FixedOnceBuilt("Make a new model.")
    n_steps: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | str = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule | str = 0.2,
        clip_range_vf: float | Schedule | str | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        contamination: float | None = DEFAULT_CONTAMINATION,
        uncertainty_set: str = "action",
        history: int = 0,
        privileged_critic: bool = False,
        rollout: str = "auto",
        radius: None = None,
        set_kwargs: None = None,
        **unknown: Any,
    ) -> None:
        settings = keyword_arguments(RobustPPO, locals())
        if device == "auto" and policy in ("MlpPolicy", ActorCriticPolicy) and rollout != "stepwise":
            settings["device"] = "cpu"
        settings["n_steps"] = validation.whole_number("n_steps", n_steps)
        settings["batch_size"] = validation.whole_number("batch_size", batch_size, 2 if normalize_advantage else 1)
        super().__init__(policy, env, settings, unknown, _init_setup_model=False)
        self._any_terminated = self._is_learning = False
        self._reward_scale = 1.0
        self._range_names = _range_names(self.env) if privileged_critic and self.env else []
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
        refuse_old_gym(action_space)
        if np.any(getattr(action_space, "start", 0)):
            raise ValueError(
                f"RobustPPO numbers actions from 0, unlike {action_space}. Shift them with TransformAction."
            )
        if isinstance(action_space, spaces.Box) and not action_space.is_bounded():
            raise ValueError(f"Each action needs finite bounds, unlike those of {action_space}.")

    def _check_settings(self) -> None:
        super()._check_settings()
        validation.one_of("rollout", self.rollout, ("auto", "compiled", "stepwise"))
        self.learning_rate = step_size("learning_rate", self.learning_rate)
        self.clip_range = FloatSchedule(step_size("clip_range", self.clip_range))
        if self.clip_range_vf is not None:
            self.clip_range_vf = FloatSchedule(step_size("clip_range_vf", self.clip_range_vf))
        self.batch_size = validation.whole_number("batch_size", self.batch_size)
        self.n_epochs = validation.whole_number("n_epochs", self.n_epochs)
        self.gae_lambda = validation.fraction("gae_lambda", self.gae_lambda)
        self.ent_coef = validation.number("ent_coef", self.ent_coef)
        self.vf_coef = validation.number("vf_coef", self.vf_coef, 0.0)
        if self.max_grad_norm != math.inf:
            self.max_grad_norm = validation.number("max_grad_norm", self.max_grad_norm, 0.0)
        self.target_kl = validation.positive_or_none("target_kl", self.target_kl)
        self._check_flags("normalize_advantage", "use_sde", "privileged_critic")
        has_own_buffer = self.rollout_buffer_class not in (None, *_SB3_BUFFERS)
        if has_own_buffer and (self._adversarys_share or self.history or self.privileged_critic):
            raise ValueError(
                "A rollout_buffer_class of your own is not supported with history, privileged_critic or the action "
                'adversary. Leave it out, or pass contamination=0 or uncertainty_set="global".'
            )

    @property
    def _adversarys_share(self) -> float:
        """Of the steps played in training."""
        return self.contamination if self.uncertainty_set == ActionSet.name else 0.0

    def _check_takes_rows(self) -> None:
        space = self.observation_space
        if any(map(is_image_space, space.values() if isinstance(space, spaces.Dict) else [space])):
            raise ValueError("history and privileged_critic do not support images. Stack those with VecFrameStack.")
        is_default = self.policy_class in (ActorCriticPolicy, MultiInputActorCriticPolicy)
        if not is_default or "features_extractor_class" in self.policy_kwargs:
            raise ValueError(
                'history and privileged_critic need "MlpPolicy" or "MultiInputPolicy", with no '
                "features_extractor_class. For a policy of your own, stack observations with VecFrameStack."
            )

    def _make_policy(self, is_adversary: bool) -> ActorCriticPolicy:
        policy_class, settings = self.policy_class, {"use_sde": self.use_sde, **self.policy_kwargs}
        if self.history or self.privileged_critic:
            policy_class = HistoryPolicy
            settings |= {"history": self.history, "n_ranges": len(self._range_names), "is_adversary": is_adversary}
        policy: Any = policy_class(self.observation_space, self.action_space, self.lr_schedule, **settings)
        return policy.to(self.device)

    def _setup_model(self) -> None:
        self._prepare_building()
        self.history = validation.whole_number("history", self.history, 0, LONGEST_HISTORY)
        self.n_steps = validation.whole_number("n_steps", self.n_steps)
        if self.history or self.privileged_critic:
            self._check_takes_rows()
        super()._setup_model()
        if self.history or self.privileged_critic:
            self.policy = self._make_policy(is_adversary=False)
            rows = spaces.Box(-np.inf, np.inf, (self.policy.row_width,))  # type: ignore[arg-type]
            self.rollout_buffer = RolloutBuffer(self.n_steps, rows, self.action_space, self.device, n_envs=self.n_envs)
        # It is built at R = 0 too, since R may change. The forked generator keeps PPO's own draws as they are.
        with th.random.fork_rng(devices=[]):
            self.adversary = self._make_policy(is_adversary=True)
        self._seed_streams(self.seed)
        self._rollouts: Rollouts | None = None
        self._parameter_adversary: SharedAdversary | None = None
        self._start_values: deque[float] = deque(maxlen=self._stats_window_size)

    def _seed_streams(self, seed: int | None) -> None:
        self._generator = spawn_generator(seed, _TRAINING_STREAM)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *rest: Any,
        **named: Any,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        if self.privileged_critic:
            self._show_critic(_range_names(self.env))
        if reset_num_timesteps or self._last_obs is None:
            self._past = np.zeros((self.n_envs, getattr(self.policy, "past_width", 0)), np.float32)
            self._parameter_adversary = None
            self._start_values.clear()
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *rest, **named)
        self._observations.check(self._last_obs)
        self._parameter_adversary = self._parameter_adversary or SharedAdversary.of(self.env, self.seed)
        return result

    def _show_critic(self, names: list[str]) -> None:
        """Let it see the draws of these ranges. One that it has not seen enters with weights of 0."""
        if names == self._range_names:
            return
        places = [self._range_names.index(name) if name in self._range_names else None for name in names]
        self._range_names = names
        for policy in (self.policy, self.adversary):
            assert isinstance(policy, HistoryPolicy)
            policy.take_ranges(places)
        rows = spaces.Box(-np.inf, np.inf, (self.policy.row_width,))  # type: ignore[arg-type]
        self.rollout_buffer = RolloutBuffer(self.n_steps, rows, self.action_space, self.device, n_envs=self.n_envs)

    @contextmanager
    def _learning(self, callback: MaybeCallback) -> Iterator[None]:
        self._is_learning = True
        try:
            with super()._learning(callback):
                yield
        finally:
            self._is_learning = False
            self._release_envs()

    def _release_envs(self) -> None:
        rollouts, self._rollouts = self._rollouts, None
        if rollouts is not None:
            rollouts.release()

    def _reset_noise(self) -> None:
        self.policy.reset_noise(self.n_envs)
        if self._adversarys_share:
            self.adversary.reset_noise(self.n_envs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """
        Step the environments, and fill the buffer with the steps and their robust advantages.

        :param env: The environments to step.
        :param callback: May stop training.
        :param rollout_buffer: The model's buffer.
        :param n_rollout_steps: Its length.
        :return: Whether training goes on.
        """
        self.policy.set_training_mode(False)
        self.adversary.set_training_mode(False)
        rollout_buffer.reset()
        self._by_adversary = np.zeros((n_rollout_steps, env.num_envs), dtype=bool)
        if self.use_sde:
            self._reset_noise()
        callback.on_rollout_start()
        self._check_settings()
        # Under "global":  target = r + gamma * R * W + gamma * (1 - R) * V(s')
        weight_of_worst = self.gamma * (self.contamination - self._adversarys_share)
        rollout_buffer.gamma, rollout_buffer.gae_lambda = self.gamma - weight_of_worst, self.gae_lambda
        rollouts = self._rollouts = self._rollouts or Rollouts(self, env, callback)
        with self._new_episode_after_an_error():
            values = rollouts.fill(rollout_buffer, self._adversarys_share)
        if values is None:
            return False
        worst = min(rollout_buffer.values.min(), values.min().item(), 0.0 if self._any_terminated else np.inf)
        if weight_of_worst:
            rollout_buffer.rewards += weight_of_worst * worst
        rollout_buffer.compute_returns_and_advantage(values, self._last_episode_starts)  # type: ignore[arg-type]

        has_passed_mark = self.num_timesteps % STEPS_BETWEEN_AIMS < n_rollout_steps * env.num_envs
        if self._parameter_adversary and has_passed_mark:
            self._parameter_adversary.take_aim(env, self.logger, rollouts.loaded_draws)
        self._record_values(rollout_buffer, worst)
        if not self._is_learning:
            self._release_envs()
        callback.update_locals({"rollout_buffer": rollout_buffer, "values": values})
        callback.on_rollout_end()
        return True

    def _record_values(self, buffer: RolloutBuffer, worst: float) -> None:
        normalizer = self.get_vec_normalize_env()
        self._reward_scale = 1.0 if normalizer is None else normalizer.unnormalize_reward(np.ones(1)).item()
        self._start_values.extend((self._reward_scale * buffer.values[buffer.episode_starts > 0]).tolist())
        if self._start_values:
            self.logger.record("robust/start_value", sum(self._start_values) / len(self._start_values))
        self.logger.record("robust/worst_value", self._reward_scale * float(worst))

    def train(self) -> None:
        """Update the agent, and the action adversary, from the rollout buffer."""
        is_quick = self.rollout != "stepwise" and type(self.rollout_buffer) in _SB3_BUFFERS
        for policy in (self.policy, self.adversary) if self._by_adversary.any() else (self.policy,):
            is_quick = is_quick and why_no_plain_mlp(policy) is None and has_plain_adam(policy)
        if not is_quick and not self._by_adversary.any():
            super().train()
            return
        self._update_learning_rate([self.policy.optimizer, self.adversary.optimizer])
        if is_quick:
            with on_one_thread():
                update(self, QuickLearner, self._by_adversary.ravel())
        else:
            update(self, AutogradLearner, self._by_adversary.ravel())

    def predict_values(self, observation: Observation) -> np.ndarray:
        """
        The critic's robust values, in the environment's units.

        :param observation: One observation, or a batch. With a ``history``, each is taken as an episode's first. A
            privileged critic is told the middle of each range.
        :return: A value for each.
        """
        self._observations.check(observation)
        self.policy.set_training_mode(False)
        inputs, is_batch = self.policy.obs_to_tensor(observation)  # type: ignore[arg-type]
        with th.no_grad():
            if isinstance(self.policy, HistoryPolicy):
                inputs = self.policy.first_rows(inputs)
            values = self._reward_scale * self.policy.predict_values(inputs).cpu().numpy().ravel()
        return values if is_batch else values[0]

    def _excluded_save_params(self) -> list[str]:
        passing = ["_generator", "_rollouts", "_parameter_adversary", "_start_values", "_by_adversary"]
        return [*super()._excluded_save_params(), *passing, "_is_learning"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "adversary", "adversary.optimizer"], []

    @staticmethod
    def _is_ordinary_file(saved: dict[str, Any]) -> bool:
        is_from_sb3 = saved.get("policy_class", {}).get("__module__", "").split(".")[0] != "sb3_contrib"
        return "clip_range" in saved and is_from_sb3

    def _optional_parameters(self) -> dict[str, Any]:
        return {name: state for name, state in self.get_parameters().items() if name.startswith("adversary")}


def _range_names(env: VecEnv) -> list[str]:
    draws = env.env_method("_privileged_draw") if has_method(env, "_privileged_draw") else []
    names = [[name for name, _ in draw] for draw in draws]
    if not names or any(each != names[0] for each in names):
        raise ValueError(
            "privileged_critic shows the critic the episode's draw, so every environment must be wrapped in "
            "DomainRandomization, with the same ranges. Wrap them, or leave it out."
        )
    return names[0]
