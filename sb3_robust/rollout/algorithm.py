"""SB3's contract, as both algorithms keep it."""

import os
import sys
import time
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, safe_mean

from sb3_robust.common import validation
from sb3_robust.common.policy import ArrayPolicy
from sb3_robust.common.saving import FORMAT_VERSION, Location, read_checked, replacing, zip_path
from sb3_robust.common.schedules import Rate
from sb3_robust.kernels.streams import read_stream, spawn_generator
from sb3_robust.rollout.eligibility import choose_rollout
from sb3_robust.rollout.env_watch import EnvWatch
from sb3_robust.rollout.evaluation_warning import warn_of_endless_evaluation
from sb3_robust.rollout.learner import ABSOLUTE_ERROR, N_UPDATES, SQUARED_ERROR, STEP_SIZE, Learner
from sb3_robust.rollout.training import Training

Self = TypeVar("Self", bound="RobustAlgorithm")
_TRAINING_STREAM, _PREDICT_STREAM = range(2)


class RobustAlgorithm(BaseAlgorithm):
    """An online learner with a robust target. The subclasses document the arguments."""

    algorithm_name: ClassVar[str]
    hyperparameters: ClassVar[tuple[str, ...]] = (
        "learning_rate",
        "gamma",
        "contamination",
        "uncertainty_set",
        "exploration_fraction",
        "exploration_initial_eps",
        "exploration_final_eps",
    )
    """The attributes that TensorBoard shows, and that a callback may change during training."""

    policy: ArrayPolicy
    learning_rate: Any
    policy_kwargs: Any = validation.FixedOnceBuilt("Make a new model.")

    def __init__(
        self,
        policy: str | type[ArrayPolicy],
        env: GymEnv | str | None,
        *,
        gamma: float,
        contamination: float,
        uncertainty_set: str,
        exploration_fraction: float,
        exploration_initial_eps: float,
        exploration_final_eps: float,
        rollout: str,
        device: th.device | str,
        unknown: dict[str, Any],
        **sb3_arguments: Any,
    ) -> None:
        validation.reject_unknown(self.algorithm_name, unknown, self._keywords())
        [(policy_name, policy_class)] = self.policy_aliases.items()
        if policy != policy_name and not (isinstance(policy, type) and issubclass(policy, policy_class)):
            raise ValueError(f'{self.algorithm_name} has no policy {policy!r}. Write "{policy_name}" instead.')
        if str(device) not in ("auto", "cpu"):
            warnings.warn(f"{self.algorithm_name} runs on the CPU, not on device={device!r}.", stacklevel=3)
        super().__init__(policy, env, device="cpu", support_multi_env=True, **sb3_arguments)
        self.gamma = gamma
        self.contamination = contamination
        self.uncertainty_set = uncertainty_set
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.rollout = rollout
        self.exploration_rate = 0.0
        self.algorithm = self.algorithm_name
        self.format_version = FORMAT_VERSION
        self._recent_starts: deque[list[float]] = deque()
        self._tally = np.zeros(4)
        self._env_watch: EnvWatch | None = None

    @property
    def lr_schedule(self) -> Schedule:
        """``learning_rate`` as a schedule. Assigning to either changes the step size."""
        return FloatSchedule(self._step_sizes()[0].schedule)

    @lr_schedule.setter
    def lr_schedule(self, schedule: Schedule) -> None:
        self.learning_rate = schedule

    @abstractmethod
    def _make_policy(self) -> ArrayPolicy: ...

    @abstractmethod
    def _make_learner(self) -> Learner: ...

    @abstractmethod
    def _step_sizes(self) -> tuple[Rate, Rate]:
        """What the update gets as ``alpha`` and ``beta``."""

    @abstractmethod
    def _values(self, points: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _record_diagnostics(self) -> None: ...

    @abstractmethod
    def _divergence_error(self) -> ValueError: ...

    @classmethod
    def _keywords(cls) -> list[str]:
        """The constructor's, with those that a user's subclass passes on."""
        owners = cls.__mro__[: cls.__mro__.index(RobustAlgorithm)]
        return list(dict.fromkeys(name for owner in owners for name in validation.keywords_of(owner)))

    def _check_settings(self) -> None:
        """Check the attributes, which may come from the constructor, from ``load`` or from an assignment."""
        for name in ("gamma", "contamination", *(each for each in self.hyperparameters if "exploration" in each)):
            setattr(self, name, validation.fraction(name, getattr(self, name)))
        validation.one_of("rollout", self.rollout, ("auto", "stepwise", "compiled"))
        self._stats_window_size = validation.whole_number("stats_window_size", self._stats_window_size)
        if self.seed is not None:
            self.seed = validation.whole_number("seed", self.seed, 0)

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError(f"{self.algorithm_name} needs an environment or its id as env, not None.")
        if not isinstance(self.policy_kwargs, Mapping):
            raise TypeError(f"policy_kwargs must be a dict, not {self.policy_kwargs!r}.")
        self._check_settings()
        self.policy = self._make_policy()
        if not hasattr(self, "_stream"):  # A loaded model brings its own.
            self._seed_streams(None)
            self.set_random_seed(self.seed)

    def _seed_streams(self, seed: int | None) -> None:
        self._stream = read_stream(spawn_generator(seed, _TRAINING_STREAM).bit_generator)
        self._predict_state = spawn_generator(seed, _PREDICT_STREAM).bit_generator.state

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed what SB3 seeds, and start the model's own streams afresh."""
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_streams(seed)

    def _seed_env_if_unseeded(self) -> None:
        """Keep a seeded model repeatable on a new environment, without rewinding one that is under way."""
        if self.env is None or self.seed is None:
            return
        inner = self.env.unwrapped
        waiting = any(seed is not None for seed in inner._seeds)
        if not waiting and inner.has_attr("_np_random") and not any(inner.get_attr("_np_random")):
            self.env.seed(self.seed + self.num_timesteps)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._seed_env_if_unseeded()

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train for ``total_timesteps`` steps, counted over all environments.

        :param callback: A callback, a list of them or a function, as in SB3.
        :param log_interval: "auto" dumps the logs 100 times a run, evenly spaced. An integer counts episodes, as in
            DQN. None or 0 dumps nothing.
        :param tb_log_name: The run's name in TensorBoard. By default, the algorithm's.
        :param reset_num_timesteps: If False, go on from the last call: the episode continues, and exploration does
            not rise again.
        :param progress_bar: Show one.
        """
        if self.env is None:
            raise ValueError("This model has no environment to learn from. Pass env to load(), or call set_env().")
        self._check_settings()
        total_timesteps = validation.whole_number("total_timesteps", total_timesteps, 0)
        if log_interval not in ("auto", None):
            log_interval = validation.whole_number("log_interval", log_interval, 0) or None
        tb_log_name = tb_log_name or self.algorithm_name
        choose_rollout(self.rollout, self.env, callback)  # Any refusal comes before the counters are reset.
        warn_of_endless_evaluation(callback)

        if reset_num_timesteps or self._last_obs is None:  # SB3 is about to reset the environment.
            self._env_watch = None
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if self.num_timesteps == 0:
            self._tally[:] = 0
            self._recent_starts = deque(self.policy.observations.flatten(self._last_obs).tolist())
        for name in ("ep_info_buffer", "ep_success_buffer", "_recent_starts"):
            setattr(self, name, deque(getattr(self, name), maxlen=self._stats_window_size))
        self._update_current_progress_remaining(self.num_timesteps, max(total_timesteps, 1))
        self._record_hyperparameters()

        env = self.env
        callback.on_training_start(locals(), globals())
        Training(self, callback, log_interval).run()
        callback.on_training_end()
        return self

    def _record_hyperparameters(self) -> None:
        settings = {name: getattr(self, name) for name in self.hyperparameters}
        shown = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        metrics = {"rollout/ep_rew_mean": 0.0, "robust/start_value": 0.0}
        hyperparameters = HParam({"algorithm": self.algorithm_name, **shown}, metrics)
        self.logger.record("hparams", hyperparameters, exclude=("stdout", "log", "json", "csv"))

    def dump_logs(self) -> None:
        """Write the keys of docs/logging.md."""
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
        record("robust/start_value", float(self._values(np.array(self._recent_starts)).mean()))
        self._record_diagnostics()
        self.logger.dump(step=self.num_timesteps)

    def _explore(self, points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        random_actions = generator.integers(self.policy.actions.n, size=len(points))
        explores = generator.random(len(points)) < self.exploration_rate
        return np.where(explores, random_actions, self.policy.best_actions(points))

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        The action for one observation, in a form that the raw environment accepts, or the actions for a batch.

        :param deterministic: If False, explore at the current ``exploration_rate``. The draws come from a stream of
            their own, and never change training.
        """
        if deterministic:
            return self.policy.predict(observation, state)
        points, batched = self.policy.observations.parse(observation)
        generator = np.random.default_rng(0)
        generator.bit_generator.state = self._predict_state
        actions = self.policy.actions.from_indices(self._explore(points, generator))
        self._predict_state = generator.bit_generator.state
        return (actions if batched else actions[0]), state

    def predict_values(self, observation: Any) -> np.ndarray:
        """The robust value V: a scalar for one observation, ``[n]`` for a batch."""
        points, batched = self.policy.observations.parse(observation)
        values = self._values(points)
        return values if batched else values[0]

    def predict_q_values(self, observation: Any) -> np.ndarray:
        """The robust values Q: ``[n_actions]`` for one observation, ``[n, n_actions]`` for a batch."""
        points, batched = self.policy.observations.parse(observation)
        q_values = self.policy.q_values(points)
        return q_values if batched else q_values[0]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_env_watch"]

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does. A file already at ``path`` stays whole until the new one is."""
        if not isinstance(path, str | os.PathLike):
            super().save(path, exclude, include)
            return
        with replacing(zip_path(path)) as file:
            super().save(file, exclude, include)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if not isinstance(load_path_or_dict, dict):
            load_path_or_dict, _ = read_checked(load_path_or_dict, self.algorithm_name)
        super().set_parameters(load_path_or_dict, exact_match, "cpu")

    @classmethod
    def _check_overrides(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
        """Refuse what ``load`` cannot honour. ``saved`` is the file's JSON part."""
        validation.reject_unknown(f"{cls.algorithm_name}.load", overrides, cls._keywords())

    def _check_same_policy_kwargs(self, given: Any) -> None:
        if given is not None and not _same(given, self.policy_kwargs):
            raise ValueError(
                f"policy_kwargs cannot change on loading: the model was learned with {self.policy_kwargs}. "
                "Give those or none, or train a new model."
            )

    @classmethod
    def load(
        cls: type[Self],
        path: Location,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **overrides: Any,
    ) -> Self:
        """
        Load a saved model. The file holds pickles: load only files that you trust.

        :param overrides: Arguments of the constructor, which replace the saved ones. ``seed`` starts the random
            streams afresh. The other parameters are SB3's.
        """
        content, saved = read_checked(path, cls.algorithm_name)
        cls._check_overrides(saved, overrides)
        policy_kwargs = overrides.pop("policy_kwargs", None)
        if "stats_window_size" in overrides:
            overrides["_stats_window_size"] = overrides.pop("stats_window_size")
        if isinstance(env, str):
            env = maybe_make_env(env, verbose=0)
        try:
            model = super().load(content, env, "cpu", custom_objects, print_system_info, force_reset, **overrides)
        except KeyError as error:  # SB3 answers a ValueError from the policy by looking for an optimizer.
            if isinstance(error.__context__, ValueError):
                raise error.__context__ from None
            raise
        model._check_same_policy_kwargs(policy_kwargs)
        if model._last_obs is not None and len(model.policy.observations.flatten(model._last_obs)) != model.n_envs:
            model._last_obs = None
        if overrides.get("seed") is not None:
            model.set_random_seed(model.seed)
        model._seed_env_if_unseeded()
        return model


def _same(left: Any, right: Any) -> bool:
    """Equality that holds across SB3's JSON, which turns tuples into lists."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if callable(left) and callable(right):  # A loaded function is a copy, and only its name can be compared.
        return getattr(left, "__qualname__", type(left)) == getattr(right, "__qualname__", type(right))
    return np.array_equal(left, right)
