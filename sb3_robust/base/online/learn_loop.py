"""
How RobustQLearning and RobustTDC learn: act in every environment, step them, and update from each transition.

``act`` and ``update`` are in the algorithm's own folder. Between the steps on which a callback has work to do, the same
steps are made in compiled code.
"""

import math
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.layers import normalized_keys
from sb3_robust.base.online.compiled_steps import CompiledSteps
from sb3_robust.base.online.env_watch import EnvWatch
from sb3_robust.base.online.pacing import Pacing
from sb3_robust.base.online.real_steps import RealSteps
from sb3_robust.base.online.update_interface import Learner
from sb3_robust.base.robust_model import RobustModel
from sb3_robust.base.schedules import EXPLORATION_SETTINGS, Exploration, Rate
from sb3_robust.base.vec_env_step import RAW_REWARDS, Stepper
from sb3_robust.common import validation
from sb3_robust.common.masks import parse_masks
from sb3_robust.compiled.callback_timing import skip_steps, why_unpredictable
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.compiled.why_stepwise import RolloutChoice
from sb3_robust.envs.legal_actions import MaskSource, mask_source, tabled_masks
from sb3_robust.kernels.interrupts import interrupt_deferred

N_ROLLOUTS = 100
# The scale of unbounded observations is fitted to readings from a model's first steps, at gaps that grow by a share.
_FITTING_STEPS = 10_000
_READINGS_A_GAP = 16
# Beside the hyperparameters, a callback may change these.
_ALSO_WATCHED = ("env", "policy", "policy.revision", "use_masking", "radius", "set_kwargs", "rollout")
Self = TypeVar("Self", bound="LearnLoop")


def _next_reading(earliest: int, n_envs: int) -> int:
    """The first count of steps, from ``earliest`` on, at which the observations are read."""
    due = 0
    while due < earliest:
        due += n_envs * (1 + due // _READINGS_A_GAP)
    return due


@dataclass
class _Run:
    """
    What lasts for one call of ``learn``.

    :ivar settings: Those that ``real`` and ``rates`` were made for.
    :ivar rates: Epsilon, alpha and perhaps beta.
    :ivar may_have_changed: Whether a real step has been made since the handover was chosen.
    """

    epsilon_before: float
    next_reading: float
    choice: RolloutChoice
    read_settings: attrgetter
    settings: object = None
    rates: tuple[Rate, ...] = ()
    handover: Handover | None = None
    compiled: CompiledSteps | None = None
    may_have_changed: bool = True
    real: RealSteps = field(init=False)
    pacing: Pacing = field(init=False)


class LearnLoop(RobustModel):
    """The ``learn`` of an :class:`OnlineModel`, as up to 100 rollouts of even length."""

    env: VecEnv
    policy: ArrayPolicy
    rollout: str
    use_masking: bool | None
    exploration_rate: float
    _run: _Run
    _stream: np.ndarray
    _tally: np.ndarray
    _last_masks: np.ndarray | None
    _recent_starts: deque[list[float]]
    _env_watch: EnvWatch | None
    _learns_raw_rewards: bool

    @abstractmethod
    def _make_learner(self, is_masked: bool) -> Learner: ...

    @abstractmethod
    def _step_sizes(self) -> tuple[Rate, ...]:
        """What the update gets as ``alpha`` and, if it has one, as ``beta``."""

    @abstractmethod
    def _divergence_error(self) -> ValueError: ...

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
        Train.

        :param total_timesteps: The number of steps, counted over all environments.
        :param callback: A callback, a list of them or a function, as in SB3.
        :param log_interval: "auto" dumps the logs 100 times a run, evenly spaced. An integer counts episodes, as in
            DQN. None or 0 dumps nothing.
        :param tb_log_name: The run's name in TensorBoard. By default, the algorithm's.
        :param reset_num_timesteps: If False, go on from the last call: the episode continues, and exploration does
            not rise again.
        :param progress_bar: Whether to show one.
        :return: The model itself.
        """
        total_timesteps = validation.whole_number("total_timesteps", total_timesteps, 0, 1 << 62)
        if log_interval not in ("auto", None):
            log_interval = validation.whole_number("log_interval", log_interval, 0) or None
        tb_log_name = tb_log_name or self.algorithm_name
        with self._learning(callback):
            self._start_run(callback, reset_num_timesteps)  # Its refusals come before the counters are reset.
            is_fresh = reset_num_timesteps or self._last_obs is None  # SB3 is about to reset the environment.
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self._prepare_run()
            self._resume(is_fresh)
            env = self.env  # Callbacks find it in their locals.
            callback.on_training_start(locals(), globals())
            try:
                self._collect_rollouts(callback, log_interval)
            finally:
                self._run.real.learner.close()
                del self._run
        callback.on_training_end()
        return self

    def _collect_rollouts(self, callback: BaseCallback, log_interval: int | str | None) -> None:
        start = self.num_timesteps
        n_steps = len(range(start, self._total_timesteps, self.n_envs))
        n_rollouts = min(N_ROLLOUTS, n_steps)
        episodes_between_dumps = log_interval if isinstance(log_interval, int) else None
        self._run.pacing = Pacing(self.env, start, insists=self.rollout == "compiled")
        for rollout in range(1, n_rollouts + 1):
            callback.on_rollout_start()
            end = start + n_steps * rollout // n_rollouts * self.n_envs
            go_on = self._learn_until(end, callback, episodes_between_dumps)
            callback.on_rollout_end()
            if log_interval == "auto":
                self.dump_logs()
            if not go_on:
                break

    def _learn_until(self, end: int, callback: BaseCallback, dump_interval: int | None) -> bool:
        """Return whether training goes on. The last step is a real one, so that callbacks always meet one."""
        run = self._run
        go_on = True
        is_watched = why_unpredictable(callback) is not None
        while go_on and self.num_timesteps < end:
            if self._settings_have_changed():
                self._adopt_settings()
                self._resume()
            elif self._last_obs is None or self._env_has_moved():
                self._resume()
            if self._n_updates >= run.next_reading:
                self._refit_scale()
                continue
            episodes_before = self._episode_num
            if not self._run_compiled(end, callback, dump_interval):
                run.real.stepper.is_watched = is_watched
                go_on = self._step(callback)
            run.real.learner.warn_if_a_mask_has_changed()
            if dump_interval and self._episode_num // dump_interval > episodes_before // dump_interval:
                self.dump_logs()
        return go_on

    def _step(self, callback: BaseCallback) -> bool:
        """One real step of all environments. Return whether the callback lets training go on."""
        real = self._run.real
        rates = self._run.rates
        progress = 1.0 - self.num_timesteps / self._total_timesteps
        epsilon = rates[0].at(progress)
        alpha = rates[1].at(progress)
        beta = rates[2].at(progress) if len(rates) > 2 else 0.0

        actions = real.act(self._last_masks, epsilon)

        obs = self._last_obs
        self._last_obs = None  # If this step fails or is interrupted, the next learn() must not trust the old one.
        new_obs, rewards, dones, infos = real.stepper.step(actions)
        if self._last_masks is None:
            masks = None
        else:
            masks = real.stepper.next_masks(new_obs, dones, infos)
        ended = {env: infos[env] for env in dones.nonzero()[0].tolist()}

        if not real.update(new_obs, masks, rewards, ended, (alpha, beta)):
            raise self._divergence_error()

        self._last_obs = new_obs
        self._last_masks = masks
        self._last_episode_starts = dones
        self._count_steps(1, len(ended), epsilon)
        if ended:
            self._update_info_buffer(infos, dones)
            self._recent_starts.extend(self._starts()[dones].tolist())
        self._run.may_have_changed = True
        callback.update_locals(
            {"obs": obs, "actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
        )
        return bool(callback.on_step())

    def _run_compiled(self, end: int, callback: BaseCallback, dump_interval: int | None) -> bool:
        """Make some steps in compiled code. Return False if the next step must be a real one."""
        run = self._run
        steps_to_reading = (run.next_reading - self._n_updates) / self.n_envs
        steps_to_end = (end - self.num_timesteps) // self.n_envs - 1
        episodes_to_dump = dump_interval and dump_interval - self._episode_num % dump_interval
        plan = run.pacing.plan(callback, self.num_timesteps, min(steps_to_reading, steps_to_end), episodes_to_dump)
        if plan is None:
            return False
        compiled = self._load_envs(callback)
        if compiled is None or run.handover is None:
            run.pacing.wait_until(end)
            return False
        most_steps, n_episodes = plan
        timesteps = range(self.num_timesteps, self._total_timesteps, self.n_envs)
        n_steps = compiled.fill_rates(run.rates, timesteps, most_steps, n_episodes)
        if n_steps == 0:
            return False

        run.real.learner.make_room(self.n_envs)
        with interrupt_deferred():
            self._last_obs = None
            try:
                with run.handover.explaining_errors():
                    compiled.run(run.real.states, n_steps, n_episodes)
                run.handover.release()
            finally:  # What was learned before an error in a user's function still counts.
                self._count_compiled_steps(run.handover, compiled, callback)
            if compiled.has_diverged:
                raise self._divergence_error()
            self._last_obs = self.policy.observations.restore(compiled.envs.points())
            if compiled.envs.masks is None:
                self._last_masks = None
            else:
                self._last_masks = compiled.envs.masks.copy()
        run.pacing.note_run(compiled.n_steps, self.num_timesteps)
        run.real.start_from(self._last_obs, self._last_masks)
        return True

    def _choose_rollout(self, callback: MaybeCallback) -> None:
        run = self._run
        run.handover = None
        if run.choice.allows(callback, run.real.learner.why_stepwise):
            run.handover = run.choice.hand_over(self.env, run.real.stepper.source)
        if run.handover is not None:
            run.choice.go_compiled(run.handover.envs.kind)

    def _load_envs(self, callback: BaseCallback) -> CompiledSteps | None:
        run = self._run
        if run.may_have_changed:  # On a real step, a callback may have changed the environment or the callbacks.
            self._choose_rollout(callback)
            run.may_have_changed = False
        if run.handover is None:
            return None
        envs = run.handover.envs
        if run.compiled is None or run.compiled.envs is not envs:
            run.compiled = CompiledSteps(envs, run.real.learner, self._stream, self._tally, self._stats_window_size)
        try:
            run.handover.load()
        except StepwiseOnlyError as reason:
            run.choice.go_stepwise(reason)
            return None
        return run.compiled

    def _count_compiled_steps(self, handover: Handover, compiled: CompiledSteps, callback: BaseCallback) -> None:
        assert self.ep_info_buffer is not None
        self.ep_info_buffer.extend(handover.report(compiled.rewards, compiled.endings, self._stats_window_size))
        self._recent_starts.extend(compiled.recent_starts)
        self._count_steps(compiled.n_steps, len(compiled.endings), compiled.last_epsilon)
        skip_steps(callback, compiled.n_steps, len(compiled.endings))

    def _count_steps(self, n_steps: int, n_episodes: int, epsilon: float) -> None:
        """:param n_steps: Those that each environment has made."""
        assert self._env_watch is not None
        self.num_timesteps += n_steps * self.n_envs
        self._n_updates += n_steps * self.n_envs
        self._episode_num += n_episodes
        self.exploration_rate = epsilon
        self._env_watch.remember()
        self._current_progress_remaining = max(0.0, 1.0 - self.num_timesteps / self._total_timesteps)

    def _start_run(self, callback: MaybeCallback, starts_anew: bool) -> None:
        is_first = starts_anew or self.num_timesteps == 0
        self._run = _Run(
            epsilon_before=1.0 if is_first else self.exploration_rate,
            next_reading=_next_reading(self._n_updates, self.n_envs),
            choice=RolloutChoice(self.rollout, self.verbose),
            read_settings=attrgetter(*self.hyperparameters, *_ALSO_WATCHED),
        )
        self._adopt_settings()
        if self.rollout == "compiled" or self.verbose >= 1:
            self._choose_rollout(callback)

    def _prepare_run(self) -> None:
        if not normalized_keys(self.get_vec_normalize_env()):
            self._last_original_obs = None  # In a saved model, it is a sign of z-scores.
        for name in ("ep_info_buffer", "ep_success_buffer", "_recent_starts"):
            setattr(self, name, deque(getattr(self, name), maxlen=self._stats_window_size))
        if self.num_timesteps == 0:
            self._tally[:] = 0
            self._recent_starts.clear()
        self._update_current_progress_remaining(self.num_timesteps, max(self._total_timesteps, 1))

    def _settings_have_changed(self) -> bool:
        run = self._run
        try:
            return run.read_settings(self) != run.settings or self._stream is not run.real.stream
        except ValueError:  # Two different arrays were compared.
            return True

    def _adopt_settings(self) -> None:
        """At the start, and again whenever a callback has changed a setting."""
        self._check_env()
        self._check_settings()
        source = mask_source(self.env, self.use_masking)
        if source is not None and not self.policy.knows_all_masks:
            legal = tabled_masks(self.env)
            if legal is not None:
                self.policy.learn_masks(legal)
        learner = self._make_learner(source is not None)
        stepper = Stepper(self.env, source, RAW_REWARDS if self._learns_raw_rewards else None)
        initial, final, span = (getattr(self, name) for name in EXPLORATION_SETTINGS)

        run = self._run
        run.settings = run.read_settings(self)
        run.rates = (Exploration(initial, final, span, run.epsilon_before), *self._step_sizes())
        run.real = RealSteps(self.policy, learner, stepper, self._stream, self._tally)
        run.choice.rollout = self.rollout
        run.compiled = None
        run.may_have_changed = True

    def _env_has_moved(self) -> bool:
        watch = self._env_watch
        return watch is not None and watch.env is self.env and watch.has_moved()

    def _resume(self, is_fresh: bool = False) -> None:
        """
        Take up where the environment stands, or start a new episode if that is not known.

        :param is_fresh: Whether the environment has just been reset.
        """
        real = self._run.real
        knows_masks = self._last_masks is not None and len(self._last_masks) == self.n_envs
        needs_old_masks = real.stepper.source is MaskSource.INFO
        is_lost = self._last_obs is None or self._env_has_moved() or (needs_old_masks and not knows_masks)
        if is_lost and not is_fresh:
            # Going on from the old observation would teach a transition that never happened.
            self._last_obs = self.env.reset()  # type: ignore[assignment]
            is_fresh = True
        if needs_old_masks and not is_fresh and self._last_masks is not None:
            self._last_masks = parse_masks(self._last_masks, self.policy.actions, self.n_envs)
        else:
            self._last_masks = real.stepper.first_masks(self._last_obs)
        self._env_watch = EnvWatch(self.env)
        real.start_from(self._last_obs, self._last_masks)
        starts = self._starts().tolist()
        if not self._recent_starts or len(self._recent_starts[0]) != len(starts[0]):
            self._recent_starts.clear()
            self._recent_starts.extend(starts)

    def _starts(self) -> np.ndarray:
        """The points to act from, each followed by its mask, as the log keeps them."""
        if self._last_masks is None:
            return self._run.real.points
        return np.hstack([self._run.real.points, self._last_masks])

    def _refit_scale(self) -> None:
        """A new scale for unbounded readings starts the learning again."""
        run = self._run
        run.next_reading = math.inf
        if self.policy.is_fitting_scale:
            run.next_reading = _next_reading(self._n_updates + 1, self.n_envs)
            self.policy.fit_scale(run.real.points, is_last=run.next_reading > _FITTING_STEPS)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_env_watch", "_run"]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_env_watch": None}
        state.pop("_run", None)
        return state
