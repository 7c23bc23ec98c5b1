"""What RobustQLearning and RobustTDC share: their settings, predictions and logs. ``learn_loop.py`` trains them."""

import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import safe_mean

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.layers import Layer, keys_normalized_by, seen_space
from sb3_robust.base.online.env_watch import EnvWatch
from sb3_robust.base.online.learn_loop import LearnLoop
from sb3_robust.base.online.update_interface import ABSOLUTE_ERROR, N_UPDATES, SQUARED_ERROR, STEP_SIZE, TALLY
from sb3_robust.base.robust_model import RobustModel
from sb3_robust.base.schedules import EXPLORATION_SETTINGS, check_exploration
from sb3_robust.common import validation
from sb3_robust.common.masks import draw_legal, without_illegal
from sb3_robust.common.spaces import Actions, Observation, Observations
from sb3_robust.envs.vec_envs import is_unseeded
from sb3_robust.kernels.sets.action import slip_values
from sb3_robust.kernels.streams import read_stream, spawn_generator

_TRAINING_STREAM, _PREDICT_STREAM = range(2)


class OnlineModel(LearnLoop):
    """
    Learns from each transition as it happens, on the CPU.

    :ivar exploration_rate: Epsilon now: the probability of a random action.
    :ivar predict_generator: What ``predict`` draws from when it explores. Training never does.
    """

    hyperparameters: tuple[str, ...] = (*RobustModel.hyperparameters, *EXPLORATION_SETTINGS)
    _default_contamination = None  # The set decides.
    _fixed_device = "cpu"
    learning_rate: float | Schedule | None  # type: ignore[assignment]
    policy_kwargs: Any = validation.FixedOnceBuilt("Make a new model.")
    exploration_final_eps: float
    _predict_state: Any

    def __init__(self, policy: Any, env: Any, settings: dict[str, Any], unknown: dict[str, Any]) -> None:
        [(policy_name, policy_class)] = self.policy_aliases.items()
        if policy != policy_name and not (isinstance(policy, type) and issubclass(policy, policy_class)):
            raise ValueError(f'{self.algorithm_name} has no policy {policy!r}. Write "{policy_name}" instead.')
        super().__init__(policy, env, settings | {"device": "cpu"}, unknown, support_multi_env=True)
        self.exploration_rate = 0.0
        self._learns_raw_rewards = True  # Steps here do not depend on the rewards' scale, and its drift only harms.
        self._recent_starts: deque[list[float]] = deque()
        self._tally = np.zeros(len(TALLY))
        self._env_watch: EnvWatch | None = None
        self._last_masks: np.ndarray | None = None  # Saved, since a mask from an info cannot be asked for again.

    @staticmethod
    def _check_spaces(observation_space: gym.Space, action_space: gym.Space) -> None:
        Observations(observation_space)
        Actions(action_space)

    @property
    def is_masked(self) -> bool:
        """:return: Whether it has learned with legal actions, and keeps to them."""
        return self.policy.is_masked

    @abstractmethod
    def _make_policy(self, observation_space: gym.Space) -> ArrayPolicy: ...

    @abstractmethod
    def _record_diagnostics(self) -> None: ...

    def _check_settings(self) -> None:
        super()._check_settings()
        check_exploration(self)
        self.use_masking = validation.flag_or_none("use_masking", self.use_masking)
        validation.one_of("rollout", self.rollout, ("auto", "stepwise", "compiled"))
        # Kernels write to these two, and they may come from a file.
        for name, dtype in (("_tally", np.float64), ("_stream", np.uint64)):
            array = getattr(self, name, np.zeros(4, dtype))
            if (
                not isinstance(array, np.ndarray)
                or array.shape != (4,)
                or array.dtype != dtype
                or not array.flags.carray
            ):
                raise ValueError(f"The model's {name} is damaged: it must be 4 numbers. Load another checkpoint.")

    def _setup_model(self) -> None:
        if not isinstance(self.policy_kwargs, Mapping):
            raise TypeError(f"policy_kwargs must be a dict, not {self.policy_kwargs!r}.")
        self._prepare_building()
        self.policy = self._make_policy(seen_space(self.observation_space, self._normalized_keys))
        if not hasattr(self, "_stream"):  # A loaded model brings its own.
            self._seed_streams(None)
            self.set_random_seed(self.seed)
        else:
            self.predict_generator = np.random.default_rng()
            self.predict_generator.bit_generator.state = self._predict_state

    def _check_env(self) -> None:
        super()._check_env()
        built_for = (seen_space(self.observation_space, self._normalized_keys), self.action_space)
        if (self.policy.observation_space, self.policy.action_space) != built_for:
            raise ValueError(f"The model's policy was made for other spaces than {built_for}. Make a new model.")

    def _adopt_units(self) -> None:
        """The bins and the features are built for the units that the model was made in."""
        self._check_same_units()

    def _check_takes_units_of(self, layers: list[Layer]) -> None:
        if set(keys_normalized_by(layers)) != set(self._normalized_keys):
            raise ValueError(
                "Only one of the two models takes VecNormalize's z-scores, so their bins or features differ. Make "
                "this one in the same wrappers as the other, or use load."
            )

    def _seed_streams(self, seed: int | None) -> None:
        self._stream = read_stream(spawn_generator(seed, _TRAINING_STREAM).bit_generator)
        self.predict_generator = spawn_generator(seed, _PREDICT_STREAM)

    def _seed_env_if_unseeded(self) -> None:
        """Keep a seeded model repeatable on a new environment, without rewinding one that is under way."""
        if self.env is not None and self.seed is not None and is_unseeded(self.env):
            self.env.seed(self.seed + self.num_timesteps)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """
        Learn on another environment from now on.

        :param env: One with the same spaces, and as many copies.
        :param force_reset: Whether the next ``learn`` starts a new episode.
        """
        super().set_env(env, force_reset)
        self._seed_env_if_unseeded()

    def _values(self, points: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        return slip_values(self.uncertainty.slip, self.policy.q_values(points), legal)

    def dump_logs(self) -> None:
        """Write the returns, the errors and the values under ``robust/`` to the logger."""
        record = self.logger.record
        elapsed = max((time.time_ns() - self.start_time) / 1e9, sys.float_info.epsilon)
        record("time/episodes", self._episode_num, exclude="tensorboard")
        record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / elapsed))
        record("time/time_elapsed", int(elapsed), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        if self.ep_info_buffer:
            record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        if self.ep_success_buffer:
            record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._tally[N_UPDATES]:
            means = (self._tally / self._tally[N_UPDATES]).tolist()
            record("train/td_error", means[ABSOLUTE_ERROR])
            record("train/loss", means[SQUARED_ERROR])
            record("train/learning_rate", means[STEP_SIZE])
            self._tally[:] = 0
        if self._recent_starts:
            starts = np.array(self._recent_starts)
            width = self.policy.observations.n_dimensions
            legal = starts[:, width:] > 0 if starts.shape[1] > width else None
            record("robust/start_value", float(self._values(starts[:, :width].copy(), legal).mean()))
        self._record_diagnostics()
        self.logger.dump(step=self.num_timesteps)

    def _explore(self, points: np.ndarray, legal: np.ndarray | None, generator: np.random.Generator) -> np.ndarray:
        if legal is None:
            random_actions = generator.integers(self.policy.actions.n, size=len(points))
        else:
            random_actions = draw_legal(legal, generator.random(len(points)))
        explores = generator.random(len(points)) < self.exploration_rate
        return np.where(explores, random_actions, self.policy.best_actions(points, legal))

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Choose an action.

        :param observation: One observation, or a batch.
        :param state: Accepted for SB3's sake. Only recurrent policies have one.
        :param episode_start: Likewise.
        :param deterministic: If False, explore at the current ``exploration_rate``. The draws come from a stream of
            their own, and never change training.
        :param action_masks: The legal actions. In a finite space the model remembers those that it has seen.
        :return: The action, in a form that the raw environment accepts, or the actions for a batch; and ``state``.
        """
        if deterministic:
            masks: dict[str, Any] = {} if action_masks is None else {"action_masks": action_masks}
            return self.policy.predict(observation, state, **masks)
        points, batched = self.policy.observations.parse(observation)
        legal = self.policy.legal_actions(points, action_masks)
        actions = self.policy.actions.from_indices(self._explore(points, legal, self.predict_generator))
        return (actions if batched else actions[0]), state

    def predict_values(self, observation: Observation, *, action_masks: ArrayLike | None = None) -> np.ndarray:
        """
        The robust value V: the discounted return that the model expects, with the adversary at work.

        :param observation: One observation, or a batch.
        :param action_masks: The legal actions, as for :meth:`predict`.
        :return: A scalar for one observation, ``[n]`` for a batch.
        """
        points, batched = self.policy.observations.parse(observation)
        values = self._values(points, self.policy.legal_actions(points, action_masks))
        return values if batched else values[0]

    def predict_q_values(self, observation: Observation, *, action_masks: ArrayLike | None = None) -> np.ndarray:
        """
        The robust value Q of each action.

        :param observation: One observation, or a batch.
        :param action_masks: The legal actions, as for :meth:`predict`.
        :return: ``[n_actions]`` for one observation, ``[n, n_actions]`` for a batch. An illegal action has -inf.
        """
        points, batched = self.policy.observations.parse(observation)
        q_values = without_illegal(self.policy.q_values(points), self.policy.legal_actions(points, action_masks))
        return q_values if batched else q_values[0]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "predict_generator"]

    def _prepare_saving(self) -> None:
        # A pickled generator may not open under another version of NumPy.
        self._predict_state = self.predict_generator.bit_generator.state

    def _finish_loading(self, overrides: dict[str, Any]) -> None:
        if self.use_masking is False:
            self.policy.forget_masks()
        if overrides.get("seed") is not None:
            self.set_random_seed(self.seed)
        self._seed_env_if_unseeded()
