"""
How RobustQLearning and RobustTDC learn: act in every environment, step them, and update from each transition.

``act`` and ``update`` are in the algorithm's own ``update.py``. Between the steps on which a callback has work to do,
``handover.py`` may make the same steps in compiled code.
"""

import math
from operator import attrgetter
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_robust.base.online.env_watch import EnvWatch
from sb3_robust.base.online.handover import Handover
from sb3_robust.base.online.update_interface import (
    BAD_REWARD,
    DIVERGED,
    SKIPPED,
    TERMINATED,
    act_in_all,
    update_from_all,
)
from sb3_robust.base.schedules import Exploration
from sb3_robust.base.vec_env_step import RAW_REWARDS, Stepper, last_observation, refuse_rewards
from sb3_robust.common.masks import parse_masks
from sb3_robust.compiled.callback_timing import why_unpredictable
from sb3_robust.envs.legal_actions import MaskSource, mask_source, tabled_masks
from sb3_robust.kernels.jit import for_types_of

N_ROLLOUTS = 100
# The scale of unbounded observations is fitted to readings from a model's first steps, at gaps that grow by a share.
_FITTING_STEPS, _READINGS_A_GAP = 10_000, 16


def _next_reading(earliest: int, n_envs: int) -> int:
    """The first count of steps, from ``earliest`` on, at which the observations are read."""
    due = 0
    while due < earliest:
        due += n_envs * (1 + due // _READINGS_A_GAP)
    return due


class LearnLoop:
    """One call of an ``OnlineModel``'s ``learn``, as up to 100 rollouts of even length."""

    _states: np.ndarray

    def __init__(self, model: Any, callback: Any, starts_anew: bool) -> None:
        self._model, self._callback, self._handover = model, callback, Handover(model)
        watched = ("env", "policy", "policy.revision", "use_masking", "radius", "set_kwargs")
        self._read_settings = attrgetter(*model.hyperparameters, *watched)
        self._epsilon_before = 1.0 if starts_anew or model.num_timesteps == 0 else model.exploration_rate
        self._next_reading: float = _next_reading(model._n_updates, model.n_envs)
        self._actions, self._rewards = np.zeros(model.n_envs, dtype=np.int64), np.zeros(model.n_envs)
        self._all_go_on = np.zeros(model.n_envs, dtype=np.int8)
        self._adopt_settings()
        if model.rollout == "compiled" or model.verbose >= 1:
            self._handover.choose(callback)

    def run(self, callback: BaseCallback, log_interval: int | str | None) -> None:
        model, self._callback = self._model, callback
        start, n_envs = model.num_timesteps, model.n_envs
        n_steps = -((start - model._total_timesteps) // n_envs)
        n_rollouts = min(N_ROLLOUTS, n_steps)
        self._handover.begin()
        try:
            for rollout in range(1, n_rollouts + 1):
                callback.on_rollout_start()
                end = start + n_steps * rollout // n_rollouts * n_envs
                go_on = self._learn_until(end, log_interval if isinstance(log_interval, int) else None)
                callback.on_rollout_end()
                if log_interval == "auto":
                    model.dump_logs()
                if not go_on:
                    break
        finally:
            self._learner.close()

    def _learn_until(self, end: int, episodes_between_dumps: int | None) -> bool:
        """Return whether training goes on. The last step is a real one, so that callbacks always meet one."""
        model, go_on = self._model, True
        self._stepper.is_watched = why_unpredictable(self._callback) is not None
        while go_on and model.num_timesteps < end:
            if self._settings_have_changed():
                self._adopt_settings()
                self.stand()
            elif model._last_obs is None or model._env_watch.has_moved():
                self.stand()
            if model._n_updates >= self._next_reading:
                self._take_reading()
                continue
            episodes_before = model._episode_num
            steps_to_reading = (self._next_reading - model._n_updates) / model.n_envs
            if self._handover.run(self._callback, self._states, end, steps_to_reading, episodes_between_dumps):
                self._locate()
            else:
                go_on = self._step()
            self._learner.warn_if_a_mask_has_changed()
            interval = episodes_between_dumps
            if interval and model._episode_num // interval > episodes_before // interval:
                model.dump_logs()
        return go_on

    def _step(self) -> bool:
        """One real step of all environments. Return whether the callback lets training go on."""
        model, learner, rates = self._model, self._learner, self._rates
        progress = 1.0 - model.num_timesteps / model._total_timesteps
        epsilon, alpha = rates[0].at(progress), rates[1].at(progress)
        beta = rates[2].at(progress) if len(rates) > 2 else 0.0

        has_room = self._act(learner.arrays, self._states, model._last_masks, epsilon, self._stream, self._actions)
        if not has_room:
            learner.make_room(model.n_envs)
        actions = model.policy.actions.from_indices(self._actions)

        # If this step fails or is interrupted, the next learn() must not trust the old observation.
        obs, model._last_obs = model._last_obs, None
        new_obs, rewards, dones, infos = self._stepper.step(actions)
        points, n_ended = self._points_of(new_obs), int(np.count_nonzero(dones))
        masks = None if model._last_masks is None else self._stepper.next_masks(new_obs, dones, infos)
        if n_ended:
            reached, reached_masks, endings = self._episode_endings(points, masks, dones, infos)
            states = learner.locate(points, masks)
        else:
            reached = states = learner.locate(points, masks)
            reached_masks, endings = masks, self._all_go_on

        self._rewards[:] = rewards
        transitions = (self._states, self._actions, self._rewards, reached, reached_masks, endings)
        status = self._update(learner.arrays, *transitions, alpha, beta, self._stream, model._tally)
        if status == BAD_REWARD:
            raise refuse_rewards(rewards)
        if status == DIVERGED:
            raise model._divergence_error()

        self._points, self._states = points, states
        model._last_obs, model._last_masks, model._last_episode_starts = new_obs, masks, dones
        model._count_steps(1, n_ended, epsilon)
        if n_ended:
            model._update_info_buffer(infos, dones)
            model._recent_starts.extend(self._starts()[dones].tolist())
        self._callback.update_locals(
            {"obs": obs, "actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
        )
        return bool(self._callback.on_step())

    def _episode_endings(self, points: np.ndarray, masks: Any, dones: np.ndarray, infos: Any) -> tuple[Any, Any, Any]:
        """The states that the step reached, their masks and their endings. The arguments hold the next starts."""
        points, masks, endings = points.copy(), None if masks is None else masks.copy(), self._all_go_on.copy()
        policy = self._model.policy
        for env in np.flatnonzero(dones).tolist():
            info = infos[env]
            if not info.get("TimeLimit.truncated", False):
                endings[env] = TERMINATED
                if info.get("terminal_observation") is not None:
                    points[env] = policy.observations.flatten(info["terminal_observation"])[0]
                continue
            points[env] = policy.observations.flatten(last_observation(info, self._stepper.env))[0]
            if masks is not None:
                mask = self._stepper.last_mask(env, info)
                masks[env] = policy.remembered_masks(points[env : env + 1])[0] if mask is None else mask
                if not masks[env].any():
                    endings[env] = SKIPPED
        return self._learner.locate(points), masks, endings

    def _settings_have_changed(self) -> bool:
        try:
            return self._read_settings(self._model) != self._settings or self._model._stream is not self._stream
        except ValueError:  # Two different arrays were compared.
            return True

    def _adopt_settings(self) -> None:
        """At the start, and again whenever a callback has changed a setting."""
        model = self._model
        model._check_env()
        model._check_settings()
        source = mask_source(model.env, model.use_masking)
        legal = None if source is None else tabled_masks(model.env)
        if legal is not None:
            model.policy.learn_masks(legal)
        self._learner = model._make_learner(source is not None)
        self._settings, self._stream = self._read_settings(model), model._stream
        self._stepper = Stepper(model.env, source, RAW_REWARDS if model._learns_raw_rewards else None)
        self._rates = (Exploration(model, self._epsilon_before), *model._step_sizes())
        self._handover.connect(self._learner, source, self._rates)

        masks = None if source is None else np.ones((model.n_envs, model.policy.actions.n), dtype=bool)
        arrays, indices = self._learner.arrays, self._actions
        self._act = for_types_of(act_in_all, arrays, indices, masks, 0.0, self._stream, indices)
        transitions = (indices, indices, self._rewards, indices, masks, self._all_go_on)
        self._update = for_types_of(update_from_all, arrays, *transitions, 0.0, 0.0, self._stream, model._tally)

    def stand(self, is_fresh: bool = False) -> None:
        """
        Take up where the environment stands, or start a new episode if that is not known.

        :param is_fresh: Whether the environment has just been reset.
        """
        model, watch, stepper = self._model, self._model._env_watch, self._stepper
        has_moved = watch is not None and watch.env is model.env and watch.has_moved()
        knows_masks = model._last_masks is not None and len(model._last_masks) == model.n_envs
        needs_old_masks = stepper.source is MaskSource.INFO
        if not is_fresh and (model._last_obs is None or has_moved or (needs_old_masks and not knows_masks)):
            # Going on from the old observation would teach a transition that never happened.
            model._last_obs, is_fresh = model.env.reset(), True
        if needs_old_masks and not is_fresh:
            model._last_masks = parse_masks(model._last_masks, model.policy.actions, model.n_envs)
        else:
            model._last_masks = stepper.first_masks(model._last_obs)
        model._env_watch = EnvWatch(model.env)
        stepper.is_watched = why_unpredictable(self._callback) is not None
        self._locate()
        starts = self._starts().tolist()
        if not model._recent_starts or len(model._recent_starts[0]) != len(starts[0]):
            model._recent_starts.clear()
            model._recent_starts.extend(starts)

    def _points_of(self, observations: Any) -> np.ndarray:
        points = self._model.policy.observations.flatten(observations)
        if len(points) != len(self._actions):
            raise ValueError(
                f"The environment gave {points.size} numbers as observations, which does not fit its count and its "
                f"space {self._model.policy.observation_space}."
            )
        return points

    def _locate(self) -> None:
        """Find the integers by which the update knows the observations to act from."""
        self._points = self._points_of(self._model._last_obs)
        self._states = self._learner.locate(self._points, self._model._last_masks)

    def _starts(self) -> np.ndarray:
        """The points to act from, each followed by its mask, as the log keeps them."""
        masks = self._model._last_masks
        return self._points if masks is None else np.hstack([self._points, masks])

    def _take_reading(self) -> None:
        model, self._next_reading = self._model, math.inf
        if model.policy.is_fitting_scale:
            self._next_reading = _next_reading(model._n_updates + 1, model.n_envs)
            model.policy.fit_scale(self._points, is_last=self._next_reading > _FITTING_STEPS)
