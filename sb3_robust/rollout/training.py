"""The one learn loop."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_robust.common.schedules import Rate
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.rollout.callbacks import quiet_span, skip_steps, why_unpredictable
from sb3_robust.rollout.compiled import CompiledRollout
from sb3_robust.rollout.eligibility import choose_rollout
from sb3_robust.rollout.env_watch import EnvWatch
from sb3_robust.rollout.learner import BAD_REWARD, DIVERGED, Learner, act_in_all, update_from_all
from sb3_robust.rollout.stepping import step_function

if TYPE_CHECKING:
    from sb3_robust.rollout.algorithm import RobustAlgorithm

N_ROLLOUTS = 100
# Gymnasium's checker looks at an environment's first two steps.
_CHECKED_STEPS = 2


class Training:
    """
    One call of ``learn``, as up to 100 rollouts of even length.

    Each step on which a callback has work to do, and the last of each rollout, goes through ``env.step``. The
    compiled rollout only crosses the stretches between them, so callbacks always meet a real step.
    """

    def __init__(self, model: "RobustAlgorithm", callback: BaseCallback, log_interval: Any) -> None:
        self.model = model
        self.callback = callback
        self.dumps_after_rollouts = log_interval == "auto"
        self.episodes_between_dumps = log_interval if isinstance(log_interval, int) else None
        self.n_envs = model.n_envs
        self.total_timesteps = model._total_timesteps
        self.first_replayed = model.num_timesteps + _CHECKED_STEPS * self.n_envs
        self.epsilon_at_start = model.exploration_rate if model.num_timesteps else 1.0
        self.action_indices = np.zeros(self.n_envs, dtype=np.int64)
        self.rewards = np.zeros(self.n_envs)
        self.none_terminated = np.zeros(self.n_envs, dtype=bool)
        self.read_settings = attrgetter(*model.hyperparameters, "env", "policy", "policy.revision")
        self.replay: CompiledRollout | None = None
        self.announced: str | None = None
        self.path_may_be_stale = True
        self._adopt_settings()

    def _adopt_settings(self) -> None:
        model = self.model
        model._check_settings()
        assert model.env is not None
        self.settings = self.read_settings(model)
        self.env = model.env
        self.flatten = model.policy.observations.flatten
        self.to_actions = model.policy.actions.from_indices
        self.learner: Learner = model._make_learner()
        self.alpha, self.beta = model._step_sizes()
        initial, final, span = model.exploration_initial_eps, model.exploration_final_eps, model.exploration_fraction
        self.epsilon = Rate("exploration", LinearSchedule(initial, final, span) if span else final)
        self.epsilon_cap = max(self.epsilon_at_start, final)
        watch = model._env_watch
        if model._last_obs is None or (watch and watch.env is self.env and watch.has_moved()):
            # Going on from the old observation would teach a transition that never happened.
            model._last_obs = self.env.reset()  # type: ignore[assignment]
        self.watch = model._env_watch = EnvWatch(self.env)
        self.states = self.learner.locate(self.flatten(model._last_obs))
        arrays, states, indices, stream = self.learner.arrays, self.states, self.action_indices, model._stream
        self.act = for_types_of(act_in_all, arrays, states, 0.0, stream, indices)
        transition = (states, indices, self.rewards, states, self.none_terminated)
        self.update = for_types_of(update_from_all, arrays, *transition, 0.0, 0.0, stream, model._tally)

    def run(self) -> None:
        model = self.model
        start = model.num_timesteps
        n_steps = -((start - self.total_timesteps) // self.n_envs)
        n_rollouts = min(N_ROLLOUTS, n_steps)
        try:
            for rollout in range(1, n_rollouts + 1):
                self.callback.on_rollout_start()
                go_on = self._collect_until(start + n_steps * rollout // n_rollouts * self.n_envs)
                self.callback.on_rollout_end()
                if self.dumps_after_rollouts:
                    model.dump_logs()
                if not go_on:
                    break
        finally:
            self.learner.close()

    def _collect_until(self, end: int) -> bool:
        model = self.model
        self._choose_path()
        go_on = True
        while go_on and model.num_timesteps < end:
            if self.read_settings(model) != self.settings or self.watch.has_moved():
                self._adopt_settings()
                self._choose_path()
            episodes_before = model._episode_num
            if self.replay is None or not self._replay_quiet_steps(end):
                go_on = self._step()
                self.path_may_be_stale = True
            interval = self.episodes_between_dumps
            if interval and model._episode_num // interval > episodes_before // interval:
                model.dump_logs()
        return go_on

    def _choose_path(self) -> None:
        """Asked again whenever a callback may have changed the environment or the other callbacks."""
        chains, explanation = choose_rollout(self.model.rollout, self.env, self.callback)
        self.step_env = step_function(self.env, is_watched=why_unpredictable(self.callback) is not None)
        if chains is None:
            self.replay = None
        elif self.replay is None or not self.replay.still_mirrors(chains):
            self.replay = CompiledRollout(self.env, chains)
        if self.model.verbose >= 1 and explanation != self.announced:
            print(explanation)
        self.announced, self.path_may_be_stale = explanation, False

    def _step(self) -> bool:
        model, learner, states = self.model, self.learner, self.states
        progress = 1.0 - model.num_timesteps / self.total_timesteps
        epsilon = min(self.epsilon.at(progress), self.epsilon_cap)
        alpha, beta = self.alpha.at(progress), self.beta.at(progress)
        if not self.act(learner.arrays, states, epsilon, model._stream, self.action_indices):
            learner.make_room(self.n_envs)
        actions = self.to_actions(self.action_indices)

        # If this step fails or is interrupted, the next learn() must not trust the old observation.
        obs, model._last_obs = model._last_obs, None
        new_obs, rewards, dones, infos = self.step_env(actions)
        points = self.flatten(new_obs)
        n_ended = np.count_nonzero(dones)
        if n_ended:
            reached, terminated = self._episode_endings(points, dones, infos)
            self.states = learner.locate(points)
        else:
            reached = self.states = learner.locate(points)
            terminated = self.none_terminated
        self.rewards[:] = rewards
        transition = (states, self.action_indices, self.rewards, reached, terminated)
        status = self.update(learner.arrays, *transition, alpha, beta, model._stream, model._tally)
        if status == BAD_REWARD:
            raise ValueError(f"The environment gave the rewards {rewards}. A reward must be finite, also as a float32.")
        if status == DIVERGED:
            raise model._divergence_error()

        model._last_obs, model._last_episode_starts = new_obs, dones
        self._count(1, int(n_ended), epsilon)
        if n_ended:
            model._update_info_buffer(infos, dones)
            model._recent_starts.extend(points[dones].tolist())
        self.callback.update_locals(
            {"obs": obs, "actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
        )
        return bool(self.callback.on_step())

    def _episode_endings(self, points: np.ndarray, dones: np.ndarray, infos: Any) -> tuple[np.ndarray, np.ndarray]:
        """The states that the step reached, where ``points`` already holds the next episodes' first."""
        reached, terminated = points.copy(), self.none_terminated.copy()
        for env in np.flatnonzero(dones):
            reached[env] = self.flatten(infos[env]["terminal_observation"])[0]
            terminated[env] = not infos[env].get("TimeLimit.truncated", False)
        return self.learner.locate(reached), terminated

    def _count(self, n_steps: int, n_episodes: int, epsilon: float) -> None:
        model = self.model
        model.num_timesteps += n_steps * self.n_envs
        model._n_updates += n_steps * self.n_envs
        model._episode_num += n_episodes
        model.exploration_rate = epsilon
        self.watch.remember()
        model._current_progress_remaining = max(0.0, 1.0 - model.num_timesteps / self.total_timesteps)

    def _replay_quiet_steps(self, end: int) -> bool:
        """Run some steps compiled. Return False if the next step must be a real one."""
        model = self.model
        if self.path_may_be_stale:
            self._choose_path()
        replay = self.replay
        if replay is None or model.num_timesteps < self.first_replayed or not replay.is_at(self.states):
            return False
        quiet_steps, quiet_episodes = quiet_span(self.callback, model.num_timesteps, self.n_envs)
        n_steps = int(min(quiet_steps, (end - model.num_timesteps) // self.n_envs - 1, replay.chunk_steps))
        # The kernel stops after the step that reaches max_episodes, and every environment may end one on that step.
        max_episodes = quiet_episodes - self.n_envs + 1
        if self.episodes_between_dumps:
            interval = self.episodes_between_dumps
            max_episodes = min(max_episodes, interval - model._episode_num % interval)
            n_steps = min(n_steps, replay.steps_likely_to_cover(max_episodes))
        if n_steps < 1 or max_episodes < 1:
            return False
        rates = self._upcoming_rates(n_steps, replay.rates)
        if rates.shape[1] == 0:
            return False

        self.learner.make_room(self.n_envs)
        replay.compile_for(self.learner.arrays, model._stream, model._tally)
        with interrupt_deferred():
            stretch = replay.run(
                self.learner.arrays, rates.shape[1], int(min(max_episodes, 1 << 62)), model._stream, model._tally
            )
            self.states = stretch.states
            model._last_obs = stretch.states.copy()
            assert model.ep_info_buffer is not None
            model.ep_info_buffer.extend(replay.update_monitors(stretch, model._stats_window_size))
            model._recent_starts.extend(stretch.starts[-model._stats_window_size :, np.newaxis].astype(float).tolist())
            n_learned = stretch.n_steps - stretch.diverged
            self._count(n_learned, len(stretch.starts), float(rates[0, stretch.n_steps - 1]))
            skip_steps(self.callback, n_learned, len(stretch.starts))
        if stretch.diverged:
            model._last_obs = None
            raise model._divergence_error()
        return True

    def _upcoming_rates(self, n_steps: int, buffer: np.ndarray) -> np.ndarray:
        """Epsilon, alpha and beta for the next steps, cut short before a bad value: the real step reports that."""
        timesteps = range(self.model.num_timesteps, self.total_timesteps, self.n_envs)[:n_steps]
        rates = buffer[:, :n_steps]
        rows = zip((self.epsilon, self.alpha, self.beta), rates, strict=True)
        n_good = min(rate.fill(timesteps, self.total_timesteps, row) for rate, row in rows)
        if max(rates[0, 0], rates[0, -1]) > self.epsilon_cap:
            np.minimum(rates[0], self.epsilon_cap, out=rates[0])
        return rates[:, :n_good]
