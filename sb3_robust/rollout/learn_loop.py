"""The one learn loop."""

import math
from operator import attrgetter
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_robust.base.schedules import Rate
from sb3_robust.base.vec_env_step import Stepper
from sb3_robust.common.masks import parse_masks
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource, mask_source, tabled_masks
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.rollout.callbacks import quiet_span, skip_steps, why_unpredictable
from sb3_robust.rollout.eligibility import choose_rollout, shortest_worthwhile_run, stepwise_because
from sb3_robust.rollout.env_watch import EnvWatch
from sb3_robust.rollout.handover import CompiledRollout
from sb3_robust.rollout.online_model import OnlineModel
from sb3_robust.rollout.stepwise import StepwiseRollout
from sb3_robust.rollout.update_interface import DIVERGED

N_ROLLOUTS = 100
# Gymnasium's checker looks at an environment's first two steps.
_CHECKED_STEPS = 2
_LONGEST_PAUSE = 64
# The scale of unbounded observations is fitted to readings from a model's first steps, at gaps that grow by a share.
_FITTING_STEPS, _READINGS_A_GAP = 10_000, 16


def _next_reading(earliest: int, n_envs: int) -> int:
    """The first count of steps, from ``earliest`` on, at which the observations are read."""
    due = 0
    while due < earliest:
        due += n_envs * (1 + due // _READINGS_A_GAP)
    return due


class Training:
    """
    One call of ``learn``, as up to 100 rollouts of even length.

    Each step on which a callback has work to do, and the last of each rollout, goes through ``env.step``. The
    compiled rollout only makes the steps between them, so callbacks always meet a real step.
    """

    def __init__(self, model: OnlineModel, callback: Any) -> None:
        self.model, self.callback, self.n_envs = model, callback, model.n_envs
        watched = ("env", "policy", "policy.revision", "use_masking", "radius", "set_kwargs")
        self.read_settings = attrgetter(*model.hyperparameters, *watched)
        self.announced: str | None = None
        self.envs: CompiledEnvs | None = None
        self.next_reading: float = _next_reading(model._n_updates, self.n_envs)
        self._adopt_settings()
        if model.rollout == "compiled" or model.verbose >= 1:
            self._choose_path()

    def _adopt_settings(self) -> None:
        model = self.model
        model._check_env()
        model._check_settings()
        assert model.env is not None
        self.env, self.source = model.env, mask_source(model.env, model.use_masking)
        if self.source is not None and (legal := tabled_masks(self.env)) is not None:
            model.policy.learn_masks(legal)
        self.learner = model._make_learner(self.source is not None)
        self.settings, self.stream = self.read_settings(model), model._stream
        stepper = Stepper(self.env, self.source, gives_raw_rewards=model._learns_raw_rewards)
        self.stepwise = StepwiseRollout(stepper, model.policy, self.learner, model._stream, model._tally)
        self.compiled: CompiledRollout | None = None
        self.envs, self.path_may_be_stale = None, True
        self.shortest_run = shortest_worthwhile_run(model.rollout, self.env)
        initial, final, span = model.exploration_initial_eps, model.exploration_final_eps, model.exploration_fraction
        self.rates = (
            Rate("exploration", LinearSchedule(initial, final, span) if span else final),
            *model._step_sizes(),
        )

    def note_reset(self) -> None:
        self.model._env_watch, self.model._last_masks = None, self.stepwise.stepper.first_masks(self.model._last_obs)

    def stand(self) -> None:
        """Take up where the environment stands, or start a new episode if that is not known."""
        model, watch, stepper = self.model, self.model._env_watch, self.stepwise.stepper
        has_moved = watch is not None and watch.env is self.env and watch.has_moved()
        lacks_masks = self.source is MaskSource.INFO and not model._knows_last_masks()
        if model._last_obs is None or has_moved or lacks_masks:
            # Going on from the old observation would teach a transition that never happened.
            model._last_obs = self.env.reset()  # type: ignore[assignment]
            self.note_reset()
        if self.source is MaskSource.INFO and model._last_masks is not None:
            model._last_masks = parse_masks(model._last_masks, model.policy.actions, self.n_envs)
        else:
            model._last_masks = stepper.first_masks(model._last_obs)
        self.watch = model._env_watch = EnvWatch(self.env)
        self.stepwise.stand_at(model._last_obs, model._last_masks)
        stepper.is_watched = why_unpredictable(self.callback) is not None
        starts = self.stepwise.starts(slice(None))
        if not model._recent_starts or len(model._recent_starts[0]) != len(starts[0]):
            model._recent_starts.clear()
            model._recent_starts.extend(starts)

    def run(self, callback: BaseCallback, log_interval: Any) -> None:
        model, self.callback = self.model, callback
        self.episodes_between_dumps = log_interval if isinstance(log_interval, int) else None
        start, self.total_timesteps = model.num_timesteps, model._total_timesteps
        self.epsilon_at_start = model.exploration_rate if start else 1.0
        # Looking for a chance to run compiled has a cost, so each look in vain doubles the pause before the next.
        self.next_look, self.pause = start + _CHECKED_STEPS * self.n_envs, 0
        self.path_may_be_stale = True
        n_steps = -((start - self.total_timesteps) // self.n_envs)
        n_rollouts = min(N_ROLLOUTS, n_steps)
        try:
            for rollout in range(1, n_rollouts + 1):
                callback.on_rollout_start()
                go_on = self._collect_until(start + n_steps * rollout // n_rollouts * self.n_envs)
                callback.on_rollout_end()
                if log_interval == "auto":
                    model.dump_logs()
                if not go_on:
                    break
        finally:
            self.learner.close()

    def _settings_have_changed(self) -> bool:
        try:
            return self.read_settings(self.model) != self.settings or self.model._stream is not self.stream
        except ValueError:  # Two different arrays were compared.
            return True

    def _collect_until(self, end: int) -> bool:
        model, go_on = self.model, True
        self.stepwise.stepper.is_watched = why_unpredictable(self.callback) is not None
        while go_on and model.num_timesteps < end:
            if self._settings_have_changed():
                self._adopt_settings()
                self.stand()
            elif model._last_obs is None or self.watch.has_moved():
                self.stand()
            if model._n_updates >= self.next_reading:
                self._take_reading()
                continue
            episodes_before = model._episode_num
            if model.num_timesteps < self.next_look or not self._run_compiled(end):
                go_on = self._step()
                self.path_may_be_stale = True
            self.learner.warn_if_a_mask_has_changed()
            interval = self.episodes_between_dumps
            if interval and model._episode_num // interval > episodes_before // interval:
                model.dump_logs()
        return go_on

    def _take_reading(self) -> None:
        policy, self.next_reading = self.model.policy, math.inf
        if policy.is_fitting_scale:
            self.next_reading = _next_reading(self.model._n_updates + 1, self.n_envs)
            policy.fit_scale(self.stepwise.points, is_last=self.next_reading > _FITTING_STEPS)

    def _announce(self, explanation: str) -> None:
        if self.model.verbose >= 1 and explanation != self.announced:
            print(explanation)
        self.announced = explanation

    def _choose_path(self) -> None:
        """Asked again whenever a callback may have changed the environment or the other callbacks."""
        asked = (self.model.rollout, self.env, self.source, self.learner.why_stepwise, self.callback)
        self.envs, explanation = choose_rollout(*asked, self.envs)
        self._announce(explanation)
        self.path_may_be_stale = False

    @property
    def _epsilon_cap(self) -> float:
        return max(self.epsilon_at_start, self.model.exploration_final_eps)

    def _step(self) -> bool:
        model, stepwise, rates = self.model, self.stepwise, self.rates
        progress = 1.0 - model.num_timesteps / self.total_timesteps
        epsilon = min(rates[0].at(progress), self._epsilon_cap)
        alpha, beta = rates[1].at(progress), rates[2].at(progress) if len(rates) > 2 else 0.0
        actions = stepwise.act(epsilon)

        # If this step fails or is interrupted, the next learn() must not trust the old observation.
        obs, model._last_obs = model._last_obs, None
        result = new_obs, rewards, dones, infos = stepwise.stepper.step(actions)
        n_ended = int(np.count_nonzero(dones))
        if stepwise.learn_from(result, n_ended > 0, alpha, beta) == DIVERGED:
            raise model._divergence_error()

        model._last_obs, model._last_masks, model._last_episode_starts = new_obs, stepwise.masks, dones
        self._count(1, n_ended, epsilon)
        if n_ended:
            model._update_info_buffer(infos, dones)
            model._recent_starts.extend(stepwise.starts(dones))
        self.callback.update_locals(
            {"obs": obs, "actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
        )
        return bool(self.callback.on_step())

    def _count(self, n_steps: int, n_episodes: int, epsilon: float) -> None:
        model = self.model
        model.num_timesteps += n_steps * self.n_envs
        model._n_updates += n_steps * self.n_envs
        model._episode_num += n_episodes
        model.exploration_rate = epsilon
        self.watch.remember()
        model._current_progress_remaining = max(0.0, 1.0 - model.num_timesteps / self.total_timesteps)

    def _quiet_span(self, end: int) -> tuple[int, int]:
        """How many vector steps may be made compiled, and after how many episodes they must stop."""
        model = self.model
        quiet_steps, quiet_episodes = quiet_span(self.callback, model.num_timesteps, self.n_envs)
        n_steps = min(quiet_steps, (end - model.num_timesteps) // self.n_envs - 1)
        n_steps = min(n_steps, (self.next_reading - model._n_updates) / self.n_envs)
        # The kernel stops after the step that reaches max_episodes, and every environment may end one on that step.
        max_episodes = min(quiet_episodes - self.n_envs + 1, 1 << 62)
        if interval := self.episodes_between_dumps:
            max_episodes = min(max_episodes, interval - model._episode_num % interval)
        return int(n_steps) if max_episodes >= 1 else 0, int(max_episodes)

    def _look_later(self) -> bool:
        if self.model.rollout != "compiled":
            self.next_look = self.model.num_timesteps + self.pause * self.n_envs
            self.pause = min(2 * self.pause + 1, _LONGEST_PAUSE)
        return False

    def _loaded_rollout(self) -> CompiledRollout | None:
        model = self.model
        if self.path_may_be_stale:
            self._choose_path()
        if self.envs is None:
            return None
        if self.compiled is None or self.compiled.envs is not self.envs:
            self.compiled = CompiledRollout(
                self.envs, self.learner, model._stats_window_size, model._stream, model._tally
            )
        try:
            self.envs.load()
        except StepwiseOnlyError as reason:
            self._announce(stepwise_because(model.rollout, reason))
            return None
        return self.compiled

    def _run_compiled(self, end: int) -> bool:
        """Make some steps compiled. Return False if the next step must be a real one."""
        model = self.model
        n_steps, max_episodes = self._quiet_span(end)
        if n_steps < self.shortest_run:
            return self._look_later()
        if (compiled := self._loaded_rollout()) is None:
            self.next_look = end
            return False
        n_steps = min(n_steps, compiled.batch_steps)
        if self.episodes_between_dumps:
            n_steps = min(n_steps, compiled.steps_likely_to_cover(max_episodes))
        if (n_steps := self._fill_rates(compiled.rates[:, :n_steps])) == 0:
            return False

        self.learner.make_room(self.n_envs)
        with interrupt_deferred():
            batch = compiled.run(self.stepwise.states, n_steps, max_episodes)
            model._last_obs = None
            assert model.ep_info_buffer is not None
            model.ep_info_buffer.extend(batch.recent_episodes)
            model._recent_starts.extend(batch.recent_starts)
            compiled.envs.update_reset_infos(self.env.reset_infos)
            self._count(batch.n_steps, batch.n_episodes, float(compiled.rates[0, max(batch.n_steps - 1, 0)]))
            skip_steps(self.callback, batch.n_steps, batch.n_episodes)
            if batch.error or batch.has_diverged:
                raise batch.error or model._divergence_error()
            envs = compiled.envs
            model._last_obs = model.policy.observations.restore(envs.points())
            model._last_masks = None if envs.masks is None else envs.masks.copy()
            self.stepwise.stand_at(model._last_obs, model._last_masks)
        if batch.n_steps < self.shortest_run:
            self._look_later()
        else:
            self.pause = 0
        return True

    def _fill_rates(self, rows: np.ndarray) -> int:
        """Epsilon, alpha and beta for the next steps. Return how many precede a bad one: a real step reports that."""
        timesteps = range(self.model.num_timesteps, self.total_timesteps, self.n_envs)[: rows.shape[1]]
        n_good = min(
            rate.fill(timesteps, self.total_timesteps, row) for rate, row in zip(self.rates, rows, strict=False)
        )
        if max(rows[0, 0], rows[0, -1]) > self._epsilon_cap:
            np.minimum(rows[0], self._epsilon_cap, out=rows[0])
        return n_good
