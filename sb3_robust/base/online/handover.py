"""Hands the environments to the compiled steps while no callback has work to do, and takes them back."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_robust.base.online.step_kernel import Record, Schedule, run_steps
from sb3_robust.base.online.update_interface import Learner
from sb3_robust.base.schedules import Rate
from sb3_robust.compiled.callback_timing import quiet_span, skip_steps
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.monitors import update_monitors
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.compiled.why_stepwise import RolloutNotice, compiled_form, shortest_worthwhile_run
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.jit import for_types_of

# A batch's buffers are all the memory that the rollout needs, and its duration is how long Ctrl-C waits.
_MAX_BATCH_TRANSITIONS = 1 << 18
_BATCH_SECONDS = 0.1
# Gymnasium's checker looks at an environment's first two steps.
_CHECKED_STEPS = 2
_LONGEST_PAUSE = 64


class Handover:
    """Decides when an ``OnlineModel`` steps compiled, and for how long."""

    def __init__(self, model: Any) -> None:
        self._model, self._notice = model, RolloutNotice(model)

    def connect(self, learner: Learner, source: MaskSource | None, rates: Sequence[Rate]) -> None:
        """:param rates: Epsilon, alpha and perhaps beta."""
        self._learner, self._source, self._rates = learner, source, rates
        self._envs: CompiledEnvs | None = None
        self._compiled: CompiledRollout | None = None
        self._choice_may_be_stale = True
        self._shortest_run = shortest_worthwhile_run(self._model.rollout, self._model.env)

    def begin(self) -> None:
        self._next_look, self._pause = self._model.num_timesteps + _CHECKED_STEPS * self._model.n_envs, 0

    def choose(self, callback: Any) -> None:
        """Asked again after each real step, on which a callback may have changed the environment or the callbacks."""
        model, obstacle = self._model, self._learner.why_stepwise
        try:
            self._envs = compiled_form(model, model.env, self._source, obstacle, callback, self._envs)
            self._notice.compiled(self._envs)
        except StepwiseOnlyError as reason:
            self._envs = None
            self._notice.stepwise(reason)

    def run(
        self, callback: BaseCallback, states: np.ndarray, end: int, most_steps: float, dump_interval: int | None
    ) -> bool:
        """
        Make some steps compiled. Return False if the next step must be a real one.

        :param end: The model's count of steps at the end of the rollout.
        :param dump_interval: The number of episodes between dumps of the logs, if they go by episodes.
        """
        model, n_envs = self._model, self._model.n_envs
        is_stale, self._choice_may_be_stale = self._choice_may_be_stale, True
        if model.num_timesteps < self._next_look:
            return False
        quiet_steps, quiet_episodes = quiet_span(callback, model.num_timesteps, n_envs)
        n_steps = int(min(quiet_steps, most_steps, (end - model.num_timesteps) // n_envs - 1))
        # The kernel stops after the step that reaches max_episodes, and every environment may end one on that step.
        max_episodes = int(min(quiet_episodes - n_envs + 1, 1 << 62))
        if dump_interval:
            max_episodes = min(max_episodes, dump_interval - model._episode_num % dump_interval)
        if n_steps < self._shortest_run or max_episodes < 1:
            self._look_later()
            return False

        if is_stale:
            self.choose(callback)
        compiled = self._loaded()
        if compiled is None:
            self._next_look = end
            return False
        n_steps = compiled.fill_rates(self._rates, n_steps, max_episodes)
        if n_steps == 0:
            return False
        self._learner.make_room(n_envs)
        with interrupt_deferred():
            n_made = compiled.run(callback, states, n_steps, max_episodes)
        if n_made < self._shortest_run:
            self._look_later()
        else:
            self._pause = 0
        self._choice_may_be_stale = False
        return True

    def _look_later(self) -> None:
        """Looking for a chance to run compiled has a cost, so each look in vain doubles the pause before the next."""
        if self._model.rollout != "compiled":
            self._next_look = self._model.num_timesteps + self._pause * self._model.n_envs
            self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)

    def _loaded(self) -> "CompiledRollout | None":
        if self._envs is None:
            return None
        if self._compiled is None or self._compiled.envs is not self._envs:
            self._compiled = CompiledRollout(self._model, self._envs, self._learner)
        try:
            self._envs.load()
        except StepwiseOnlyError as reason:
            self._notice.stepwise(reason)
            return None
        return self._compiled


class CompiledRollout:
    """Makes a batch of steps in loaded environments, and leaves all as real steps would have."""

    def __init__(self, model: Any, envs: CompiledEnvs, learner: Learner) -> None:
        self.envs, self._model, self._learner = envs, model, learner
        n_envs, width = envs.points().shape
        max_steps = max(1, _MAX_BATCH_TRANSITIONS // n_envs)
        n_starts = min(model._stats_window_size, max_steps * n_envs)
        self._record = Record(
            counts=np.zeros(3, dtype=np.int64),
            states=np.zeros(n_envs, dtype=np.int64),
            actions=np.zeros(n_envs, dtype=np.int64),
            rewards=np.empty((max_steps, n_envs)),
            endings=np.empty((max_steps * n_envs, 2), dtype=np.int64),
            starts=np.zeros((n_starts, width + (0 if envs.masks is None else envs.masks.shape[1]))),
        )
        self._rates = np.zeros((3, max_steps))
        self._batch_steps, self._steps_per_episode = 256, float(max_steps)
        self._locator = learner.locator()
        self._count = None if n_envs == 1 and envs.is_quick and learner.is_quick else n_envs
        # Compiled now, while Ctrl-C is still heard.
        self._run_steps = for_types_of(run_steps, *self._arguments(0, 0))

    def _arguments(self, n_steps: int, max_episodes: int) -> tuple[Any, ...]:
        envs, schedule = self.envs, Schedule(self._rates, n_steps, max_episodes)
        moving = (self._learner.arrays, envs.arrays, envs.clocks, envs.masks, self._locator)
        return *moving, self._record, schedule, self._model._stream, self._model._tally, self._count

    def fill_rates(self, rates: Sequence[Rate], n_steps: int, max_episodes: int) -> int:
        """Work out the rates of the next batch. Return how many steps precede a bad rate: a real step reports that."""
        likely_steps = int(2 * max_episodes * self._steps_per_episode) + 16  # Rates far past these would be wasted.
        rows = self._rates[:, : min(n_steps, self._batch_steps, likely_steps)]
        model = self._model
        timesteps = range(model.num_timesteps, model._total_timesteps, model.n_envs)[: rows.shape[1]]
        return min(rate.fill(timesteps, model._total_timesteps, row) for rate, row in zip(rates, rows, strict=False))

    def run(self, callback: BaseCallback, states: np.ndarray, n_steps: int, max_episodes: int) -> int:
        """Make up to ``n_steps`` steps in each environment, and return how many."""
        model, envs, record, error = self._model, self.envs, self._record, None
        record.counts[:], record.states[:] = 0, states
        began = time.perf_counter()
        try:
            self._run_steps(*self._arguments(n_steps, max_episodes))
        except Exception as raised:  # From a user's function. What was learned before it still counts.
            error = raised
        n_steps, n_episodes, has_diverged = record.counts.tolist()
        affordable = n_steps * _BATCH_SECONDS / max(time.perf_counter() - began, 1e-9)
        self._batch_steps = int(max(16, min(affordable, 16 * self._batch_steps, len(record.rewards))))
        self._steps_per_episode = n_steps / max(n_episodes, 1)

        model._last_obs = None
        envs.store(model.env.reset_infos)
        monitors = [stack.monitor for stack in envs.stacks]
        rewards, endings, ring = record.rewards[:n_steps], record.endings[:n_episodes], len(record.starts)
        model.ep_info_buffer.extend(update_monitors(monitors, rewards, endings, model._stats_window_size))
        model._recent_starts.extend(record.starts[np.arange(max(n_episodes - ring, 0), n_episodes) % ring].tolist())
        model._count_steps(n_steps, n_episodes, float(self._rates[0, max(n_steps - 1, 0)]))
        skip_steps(callback, n_steps, n_episodes)
        if error is not None:
            raise envs.explain(error)
        if has_diverged:
            raise model._divergence_error()
        model._last_obs = model.policy.observations.restore(envs.points())
        model._last_masks = None if envs.masks is None else envs.masks.copy()
        return n_steps
