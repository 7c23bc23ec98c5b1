"""RobustPPO: its settings, its networks, its update and its files. ``rollout.py`` collects its steps."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.parallel_envs import ParallelEnvs
from sb3_robust.base.robust_model import RobustModel, keyword_arguments
from sb3_robust.base.schedules import step_size
from sb3_robust.base.shared_adversary import SharedAdversary
from sb3_robust.common import validation
from sb3_robust.common.processes import checked_n_jobs
from sb3_robust.common.spaces import Observation, Observations, refuse_old_gym
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.ppo import defaults
from sb3_robust.ppo.losses import ENTROPY_LOSS, POLICY_LOSS, VALUE_LOSS
from sb3_robust.ppo.own_envs import (
    EnvSettings,
    EnvSource,
    checked_count,
    has_users_randomization,
    own_envs,
    plain_ranges,
    randomize_in_place,
    range_names_in,
)
from sb3_robust.ppo.plain_mlp import has_plain_adam, why_no_plain_mlp
from sb3_robust.ppo.policy import HistoryPolicy
from sb3_robust.ppo.quick_update import QuickLearner
from sb3_robust.ppo.returns import RunningReturns
from sb3_robust.ppo.rollout import RobustRollouts
from sb3_robust.ppo.update import LOGGED, AutogradLearner, Epochs, Losses, Steps, run_epochs

LONGEST_HISTORY = 100
MOST_TRACES = 10
_TRAINING_STREAM = 0
_SB3_BUFFERS = (RolloutBuffer, DictRolloutBuffer)
_NEW_MODEL = "Make a new model."


class RobustPPO(RobustRollouts):
    """
    SB3's PPO, learning for the worst of the worlds that it may meet. The arguments up to ``device`` are PPO's.

    If you know the ``ranges`` of the parameters, pass them: the model then makes and randomizes its environments, and
    each setting that is None gets the first of its two defaults. If you do not, ``contamination`` stands in for them.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.
    :param env: An id, a class or function that makes an environment, a Simulator, or what ``gym.make`` returned. A
        VecEnv, or any other environment, is used as it is.
    :param learning_rate: A number, a function of the share of the run that is left, or "lin_3e-3" to fall to 0. By
        default "lin_3e-3", or 3e-4.
    :param n_steps: The length of a rollout in each environment. By default 4096 in all, or 2048 in each.
    :param batch_size: The number of steps in an update. By default 512, or 64.
    :param n_epochs: The number of passes over a rollout. By default 4, or 10.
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
    :param verbose: 1 prints the logs, the settings that were chosen, and which rollout is used and why.
    :param seed: Seeds the agent and the environment.
    :param device: Where the networks run. For "MlpPolicy", "auto" is the CPU, which is quicker.
    :param ranges: As for :class:`~sb3_robust.robustness.DomainRandomization`.
    :param parameter_adversary: With ranges, the share of the episodes that are drawn where returns have been lowest. By
        default 0.5.
    :param n_envs: How many environments it makes. With ranges, by default 128 if they are compiled, and otherwise 16.
        If copies disturb each other, as on a shared engine, each gets a process, and there is one for each job.
    :param n_jobs: The number of processes that step Python environments, each its share of them.
    :param normalize: Whether the policy scales observations, rewards and Box actions itself. By default it does, but
        for images and policies of your own. What a VecNormalize scales is left to that. False is PPO's way.
    :param history: The number of the last changes of the observation, and of the last actions, that the networks see,
        up to 100. By default 2, or 0. With a memory, ``predict`` needs its ``state``.
    :param traces: The networks also see a running mean of the observations and one of the actions, over so many steps
        for each number. By default (6, 30), or none.
    :param privileged_critic: Whether the critic and the action adversary see the episode's draw of parameters. By
        default True, or False. A list names keys of a Dict observation that only those two see, beside any draw.
    :param contamination: R, in [0, 1]: the probability that an adversary decides a step. By default 0, or 0.1.
    :param uncertainty_set: What it picks. Under "action", a second network plays that step in training. Under
        "global", the target takes the lowest value of the rollout.
    :param rollout: "auto" runs compiled where it can, and "compiled" insists. "stepwise" uses torch alone, and with
        ``contamination=0`` and ``normalize=False`` is PPO bit for bit.
    :param radius: Refused. The sets that have a radius need ``RobustQLearning`` or a ``FiniteMDP``.
    :param set_kwargs: Refused likewise.
    :param unknown: Refused, with the nearest name that is known.
    :ivar adversary: The action adversary's policy.
    """

    algorithm_name = "RobustPPO"
    ordinary_algorithm = PPO
    uncertainty_sets = ("global", "action")
    hyperparameters = (*RobustModel.hyperparameters, "n_steps", "batch_size", "history", "privileged_critic")
    _fixed_on_loading = ("normalize", "history", "traces", "privileged_critic", "use_sde")
    _keeps_changes = True
    _n_envs_asked: int | None
    normalize: Any = validation.FixedOnceBuilt(_NEW_MODEL)
    history: Any = validation.FixedOnceBuilt(_NEW_MODEL)
    traces: Any = validation.FixedOnceBuilt(_NEW_MODEL)
    privileged_critic: Any = validation.FixedOnceBuilt(_NEW_MODEL)
    n_steps: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")
    parameter_adversary: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")
    n_jobs: Any = validation.FixedOnceBuilt("Make a new model, or pass it to load().")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource,
        learning_rate: float | Schedule | str | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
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
        ranges: RangesByName | None = None,
        parameter_adversary: float | None = None,
        n_envs: int | None = None,
        n_jobs: int = 1,
        normalize: bool | None = None,
        history: int | None = None,
        traces: Sequence[float] | None = None,
        privileged_critic: bool | Sequence[str] | None = None,
        contamination: float | None = None,
        uncertainty_set: str = "action",
        rollout: str = "auto",
        radius: None = None,
        set_kwargs: None = None,
        **unknown: Any,
    ) -> None:
        settings = keyword_arguments(RobustPPO, locals())
        validation.reject_unknown(self.algorithm_name, unknown, self.keywords())
        env_settings = _env_settings(settings)
        made: Any = None if env is None else maybe_make_env(own_envs(env, env_settings), verbose)
        chosen = defaults.WITHOUT_RANGES
        if isinstance(made, gym.Env | VecEnv):
            chosen = defaults.defaults_for(policy, made.observation_space, getattr(made, "num_envs", 1), settings)
        chosen = {name: value for name, value in chosen.items() if settings[name] is None}
        settings |= chosen
        if device == "auto" and policy in ("MlpPolicy", ActorCriticPolicy) and rollout != "stepwise":
            settings["device"] = "cpu"
        settings["n_steps"] = validation.whole_number("n_steps", settings["n_steps"])
        least_batch = 2 if normalize_advantage else 1
        settings["batch_size"] = validation.whole_number("batch_size", settings["batch_size"], least_batch)
        del settings["ranges"], settings["n_envs"]
        settings |= _attributes_of(env_settings)
        super().__init__(policy, made, settings, unknown, _init_setup_model=False)

        self._has_usual_rollouts = ranges is not None and n_steps is None
        self._log_std_init = None if ranges is None else defaults.LOG_STD_INIT
        self._any_terminated = False
        self._is_learning = False
        self._reward_scale = 1.0
        self._range_names = self._names_for_critic() if self.env else []
        if _init_setup_model:
            self._setup_model()
            if self.verbose >= 1:
                self._say_what_was_chosen(list(chosen))

    def _say_what_was_chosen(self, names: list[str]) -> None:
        names = ["n_envs", *names] + ["parameter_adversary"] * bool(self.ranges)
        if self._log_std_init is not None:
            shown = defaults.WITH_RANGES
        else:
            shown = defaults.WITHOUT_RANGES
        values = {name: getattr(self, name) for name in names}
        if "learning_rate" in values:
            values["learning_rate"] = shown["learning_rate"]
        print("RobustPPO uses " + ", ".join(f"{name}={value!r}" for name, value in values.items()) + ".")

    @property
    def ranges(self) -> RangesByName | None:
        """:return: The ranges that it trains over. New ones may be assigned, and count from the next reset on."""
        if self._ranges is None:
            return None
        return {name: tuple(each) for name, each in self._ranges.items()}

    @ranges.setter
    def ranges(self, ranges: RangesByName) -> None:
        ranges = plain_ranges(ranges)
        if self.env is not None:
            self._release_envs()
            randomize_in_place(self.env, ranges, self.parameter_adversary)
            if self._ranges is None and not self._is_learning:
                self._last_obs = None
        self._ranges: RangesByName | None = ranges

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
        self._check_flags("normalize_advantage", "use_sde", "normalize")
        has_own_buffer = self.rollout_buffer_class not in (None, *_SB3_BUFFERS)
        if has_own_buffer and (self._adversarys_share or self._takes_rows):
            raise ValueError(
                "A rollout_buffer_class of your own is not supported with a memory, privileged_critic or the action "
                'adversary. Leave it out, or pass contamination=0 or uncertainty_set="global".'
            )

    @property
    def _takes_rows(self) -> bool:
        return bool(self.history or self.traces or self.privileged_critic)

    @property
    def _critic_keys(self) -> list[str]:
        if isinstance(self.privileged_critic, list | tuple):
            return list(self.privileged_critic)
        return []

    def _check_memory_and_critic(self) -> None:
        self.history = validation.whole_number("history", self.history, 0, LONGEST_HISTORY)
        if not isinstance(self.traces, list | tuple) or len(self.traces) > MOST_TRACES:
            raise ValueError(f"traces must be up to {MOST_TRACES} numbers of steps, like (6, 30), not {self.traces!r}.")
        spans = [validation.number("Each of traces", span, 1.0) for span in self.traces]
        self.traces = tuple(int(span) if span.is_integer() else span for span in spans)
        if not isinstance(self.privileged_critic, bool | np.bool_ | list | tuple):
            raise ValueError(
                f"privileged_critic must be True, False or a list of keys, not {self.privileged_critic!r}."
            )
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            keys = list(space.keys())
        else:
            keys = []
        if self._critic_keys and not set(self._critic_keys) < set(keys):
            raise ValueError(
                f"privileged_critic names {self._critic_keys}, which must be some of the keys of a Dict observation, "
                f"and leave one for the actor. The observation has {keys or 'no keys'}."
            )
        reason = defaults.why_no_own_policy(self.policy_class, space, self.policy_kwargs)
        if reason and (self._takes_rows or self.normalize):
            raise ValueError(f"normalize, history, traces and privileged_critic {reason}.")

    def _make_policy(self, is_adversary: bool) -> ActorCriticPolicy:
        settings = {"use_sde": self.use_sde, **self.policy_kwargs}
        if self._log_std_init is not None and issubclass(self.policy_class, ActorCriticPolicy):
            settings.setdefault("log_std_init", self._log_std_init)
        policy_class: Any = self.policy_class
        if self._takes_rows or self.normalize:
            policy_class = HistoryPolicy
            settings |= {
                "history": self.history,
                "n_ranges": len(self._range_names),
                "is_adversary": is_adversary,
                "traces": self.traces,
                "keeps_changes": self._keeps_changes,
                "critic_keys": self._critic_keys,
                "takes_rows": self._takes_rows,
                "normalize": self.normalize,
                "scaled_keys": self._normalized_keys,
            }
        return policy_class(self.observation_space, self.action_space, self.lr_schedule, **settings).to(self.device)

    def _setup_model(self) -> None:
        self._check_memory_and_critic()
        self._prepare_building()
        if self._has_usual_rollouts:
            self.n_steps = defaults.steps_of_each(self.n_envs)
        self.n_steps = validation.whole_number("n_steps", self.n_steps)
        super()._setup_model()
        if self._takes_rows or self.normalize or self._log_std_init is not None:
            self.policy = self._make_policy(is_adversary=False)
        if self._policy_of_rows is not None:
            rows = spaces.Box(-np.inf, np.inf, (self._policy_of_rows.row_width,))
            self.rollout_buffer = RolloutBuffer(self.n_steps, rows, self.action_space, self.device, n_envs=self.n_envs)
        # It is built at R = 0 too, since R may change. The forked generator keeps PPO's own draws as they are.
        with th.random.fork_rng(devices=[]):
            self.adversary = self._make_policy(is_adversary=True)
        self._actors_observations = Observations(getattr(self.policy, "actor_space", self.observation_space))
        self._seed_streams(self.seed)
        self._run = None
        self._shared_adversary = None
        self._running_returns = RunningReturns(self.n_envs)
        self._start_values = deque(maxlen=self._stats_window_size)

    def _seed_streams(self, seed: int | None) -> None:
        self._generator = spawn_generator(seed, _TRAINING_STREAM)

    def _names_for_critic(self) -> list[str]:
        """Those of the ranges whose draws the critic sees in the environments as they now are."""
        assert self.env is not None
        names = range_names_in(self.env) if self.privileged_critic else []
        if names is None and self.privileged_critic in (True, np.True_):
            raise ValueError(
                "privileged_critic shows the critic the episode's draw. Pass ranges, or wrap every environment in "
                "DomainRandomization with the same ranges, or leave it out."
            )
        return names or []

    def _follow_ranges(self) -> None:
        names = self._names_for_critic()
        if names == self._range_names:
            return
        places = [self._range_names.index(name) if name in self._range_names else None for name in names]
        self._range_names = names
        for policy in (self.policy, self.adversary):
            assert isinstance(policy, HistoryPolicy)
            policy.take_ranges(places)
            self.rollout_buffer.obs_shape = (policy.row_width,)
            self.rollout_buffer.observation_space = spaces.Box(-np.inf, np.inf, (policy.row_width,))
        if self._run is not None:
            self._run.draws = None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *rest: Any,
        **named: Any,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        self._follow_ranges()
        if reset_num_timesteps or self._last_obs is None:
            self._past = np.zeros((self.n_envs, getattr(self.policy, "past_width", 0)), np.float32)
            self._shared_adversary = None
            self._start_values.clear()
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *rest, **named)
        with self._new_episode_after_an_error():
            self._observations.check(self._last_obs)
        self._shared_adversary = self._shared_adversary or SharedAdversary.of(self.env, self.seed)
        return result

    @contextmanager
    def _learning(self, callback: MaybeCallback) -> Iterator[None]:
        workers = self.env if isinstance(self.env, ParallelEnvs) else None
        if workers is not None and workers.closed:
            self._last_obs = None
        self._is_learning = True
        try:
            with super()._learning(callback):
                yield
        except BaseException:
            if workers is not None:
                workers.kill()
            raise
        finally:
            self._is_learning = False
            self._end_run()

    def train(self) -> None:
        """Update the agent, and the action adversary, from the rollout buffer."""
        by_adversary = self._by_adversary.ravel()
        if by_adversary.any():
            policies = [self.policy, self.adversary]
        else:
            policies = [self.policy]
        is_quick = self.rollout != "stepwise" and type(self.rollout_buffer) in _SB3_BUFFERS
        is_quick = is_quick and all(why_no_plain_mlp(each) is None and has_plain_adam(each) for each in policies)
        if not is_quick and not by_adversary.any():
            super().train()
            return

        self._update_learning_rate([self.policy.optimizer, self.adversary.optimizer])
        steps = Steps.of(self.rollout_buffer)
        losses = self._losses()
        batch_size = min(self.batch_size, len(by_adversary))
        learner_class = QuickLearner if is_quick else AutogradLearner
        agent = learner_class(self.policy, steps, losses, batch_size, has_critic=True)
        adversary = None
        if by_adversary.any():
            adversary = learner_class(self.adversary, steps, losses, batch_size, has_critic=False)
        epochs = Epochs(self.n_epochs, batch_size, self.normalize_advantage, self.target_kl)
        by_batch, n_epochs = run_epochs(agent, adversary, steps.advantages, by_adversary, epochs, self._generator)
        agent.finish()
        if adversary is not None:
            adversary.finish()
        self._n_updates += n_epochs
        self._log_update(steps, losses, by_batch)

    def _losses(self) -> Losses:
        progress = self._current_progress_remaining
        clip_range_vf = math.inf
        if callable(self.clip_range_vf):
            clip_range_vf = float(self.clip_range_vf(progress))
        assert callable(self.clip_range)
        return Losses(float(self.clip_range(progress)), clip_range_vf, self.ent_coef, self.vf_coef, self.max_grad_norm)

    def _log_update(self, steps: Steps, losses: Losses, by_batch: np.ndarray) -> None:
        """As PPO does."""
        record = self.logger.record
        means = by_batch.mean(axis=0).tolist()
        for name, column in LOGGED.items():
            record(f"train/{name}", means[column])
        last = by_batch[-1].tolist()
        record("train/loss", last[POLICY_LOSS] + self.ent_coef * last[ENTROPY_LOSS] + self.vf_coef * last[VALUE_LOSS])
        record("train/explained_variance", explained_variance(steps.values, steps.returns))
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.detach().exp().mean().item())
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/clip_range", losses.clip_range)
        if self.clip_range_vf is not None:
            record("train/clip_range_vf", losses.clip_range_vf)

    def _check_observation(self, observation: Observation) -> None:
        if isinstance(observation, dict):
            observation = {key: part for key, part in observation.items() if key not in self._critic_keys}
        self._actors_observations.check(observation)

    def predict_values(self, observation: Observation) -> np.ndarray:
        """
        The critic's robust values, in the environment's units.

        :param observation: One observation, or a batch. With a memory, each is taken as an episode's first. A
            privileged critic is told the middle of each range, and needs its own keys.
        :return: A value for each.
        """
        self._observations.check(observation)
        self.policy.set_training_mode(False)
        inputs, is_batch = self.policy.obs_to_tensor(observation)  # type: ignore[arg-type]
        with th.no_grad():
            if self._policy_of_rows is not None:
                inputs = self._policy_of_rows.first_rows(inputs)
            values = self._value_scale * self.policy.predict_values(inputs).cpu().numpy().ravel()
        return values if is_batch else values[0]

    def set_env(self, env: EnvSource, force_reset: bool = True) -> None:
        """
        Learn on another environment from now on, under the model's ranges.

        :param env: One with the same spaces. A VecEnv must have as many copies.
        :param force_reset: Whether the next ``learn`` starts a new episode.
        """
        ranges = None if has_users_randomization(env) else self.ranges
        made = env
        if not isinstance(env, VecEnv) and (ranges or self._n_envs_asked or self.n_jobs > 1 or callable(env)):
            made = own_envs(env, EnvSettings(ranges, self.parameter_adversary, self.n_envs, self.n_jobs))
        elif ranges and isinstance(env, VecEnv):
            randomize_in_place(env, ranges, self.parameter_adversary)
        super().set_env(maybe_make_env(made, 0), force_reset)  # type: ignore[arg-type]
        self._ranges = ranges
        self._shared_adversary = None

    def _excluded_save_params(self) -> list[str]:
        passing = ["_generator", "_run", "_shared_adversary", "_start_values", "_by_adversary", "_is_learning"]
        return [
            *super()._excluded_save_params(),
            *passing,
            "_running_returns",
            "_actors_observations",
            "_was_loaded_trained",
        ]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "adversary", "adversary.optimizer"], []

    @staticmethod
    def _is_ordinary_file(saved: dict[str, Any]) -> bool:
        is_from_sb3 = saved.get("policy_class", {}).get("__module__", "").split(".")[0] != "sb3_contrib"
        return "clip_range" in saved and is_from_sb3

    @classmethod
    def _env_to_load_with(cls, env: Any, saved: dict[str, Any], overrides: dict[str, Any]) -> GymEnv | None:
        keeps_ranges = env is None or not has_users_randomization(env)
        given = {
            "ranges": saved["_ranges"] if keeps_ranges else None,
            "parameter_adversary": None,
            "n_envs": None,
            "n_jobs": 1,
        }
        if not isinstance(env, VecEnv):
            given |= {"n_envs": saved["_n_envs_asked"], "n_jobs": saved["n_jobs"]}
        given |= {name: overrides.pop(name) for name in list(given) if name in overrides}
        if given["ranges"] is not None and saved["_ranges"] is not None and given["parameter_adversary"] is None:
            given["parameter_adversary"] = saved["parameter_adversary"]
        settings = _env_settings(given)
        overrides |= _attributes_of(settings)
        if "n_steps" in overrides:
            overrides["_has_usual_rollouts"] = False
        if env is None:
            return None
        return maybe_make_env(own_envs(env, settings), 0)

    def _optional_parameters(self) -> dict[str, Any]:
        return {name: state for name, state in self.get_parameters().items() if name.startswith("adversary")}

    def _prepare_for_parameters(self, given: dict[str, Any]) -> None:
        """Weights that were learned without scaling, or with whole past observations, mean something only so."""
        weights = given.get("policy", {})
        is_whole = any(name.startswith("action_net") for name in weights) and "value_net.bias" in weights
        if not (self.normalize and is_whole) or "input_scaling.mean" in weights:
            return
        if self._takes_rows:
            raise ValueError(
                "These parameters were learned without normalize, and perhaps with another memory. Open their file "
                "with load, or make the model with normalize=False."
            )
        vars(self)["normalize"] = False
        with th.random.fork_rng(devices=[]):
            self.policy = self._make_policy(is_adversary=False)
            self.adversary = self._make_policy(is_adversary=True)


def _env_settings(given: dict[str, Any]) -> EnvSettings:
    """From the constructor's arguments."""
    ranges = given["ranges"]
    adversary = given["parameter_adversary"]
    if ranges is None and adversary:
        raise ValueError("parameter_adversary goes with ranges. Pass those, or give DomainRandomization its adversary.")
    if ranges is not None and ranges is not defaults.NOTHING_DRAWN:
        ranges = plain_ranges(ranges)
    if adversary is None:
        adversary = defaults.PARAMETER_ADVERSARY
    n_jobs = checked_n_jobs(given["n_jobs"])
    return EnvSettings(
        ranges, validation.fraction("parameter_adversary", adversary), checked_count("n_envs", given["n_envs"]), n_jobs
    )


def _attributes_of(settings: EnvSettings) -> dict[str, Any]:
    """Those in which a model keeps them."""
    return {
        "_ranges": settings.ranges or None,
        "parameter_adversary": settings.adversary,
        "_n_envs_asked": settings.n_envs,
        "n_jobs": settings.n_jobs,
    }
