"""Hands the environments to the compiled loop for some steps, and takes them back."""

import time
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.rollout.compiled_steps import Record, Schedule, run_steps
from sb3_robust.rollout.monitors import update_monitors
from sb3_robust.rollout.update_interface import Learner

# A batch's buffers are all the memory that the rollout needs, and its duration is how long Ctrl-C waits.
_MAX_BATCH_TRANSITIONS = 1 << 18
_BATCH_SECONDS = 0.1


class Batch(NamedTuple):
    """What one call of the compiled loop did."""

    n_steps: int
    n_episodes: int
    recent_episodes: list[dict[str, float]]
    recent_starts: list[list[float]]
    has_diverged: bool
    error: Exception | None


class CompiledRollout:
    """
    :param n_recent: How many of the latest episodes are reported.
    :ivar rates: To be filled with epsilon, alpha and beta before each run.
    :ivar batch_steps: The most vector steps that the next run may make.
    """

    def __init__(
        self, envs: CompiledEnvs, learner: Learner, n_recent: int, stream: np.ndarray, tally: np.ndarray
    ) -> None:
        self.envs, self._learner, self._n_recent, self._stream, self._tally = envs, learner, n_recent, stream, tally
        n_envs, width = envs.points().shape
        max_steps = max(1, _MAX_BATCH_TRANSITIONS // n_envs)
        n_starts = min(n_recent, max_steps * n_envs)
        self._record = Record(
            counts=np.zeros(3, dtype=np.int64),
            states=np.zeros(n_envs, dtype=np.int64),
            actions=np.zeros(n_envs, dtype=np.int64),
            rewards=np.empty((max_steps, n_envs)),
            endings=np.empty((max_steps * n_envs, 2), dtype=np.int64),
            starts=np.zeros((n_starts, width + (0 if envs.masks is None else envs.masks.shape[1]))),
        )
        self.rates = np.zeros((3, max_steps))
        self.batch_steps = min(256, max_steps)
        self._steps_per_episode = float(max_steps)
        self._locator = learner.locator()
        self._count = None if n_envs == 1 and envs.is_quick and learner.is_quick else n_envs
        # Compiled now, while Ctrl-C is still heard.
        self._run_steps = for_types_of(run_steps, *self._arguments(0, 0))

    def _arguments(self, n_steps: int, max_episodes: int) -> tuple[Any, ...]:
        envs, schedule = self.envs, Schedule(self.rates, n_steps, max_episodes)
        moving = (self._learner.arrays, envs.arrays, envs.wrappers, envs.masks, self._locator)
        return *moving, self._record, schedule, self._stream, self._tally, self._count

    def steps_likely_to_cover(self, n_episodes: float) -> int:
        """A guess, so that schedules are not computed far past where the loop will stop."""
        return int(2 * max(n_episodes, 0) * self._steps_per_episode) + 16

    def run(self, states: np.ndarray, n_steps: int, max_episodes: int) -> Batch:
        """Make up to ``n_steps`` vector steps in the loaded environments, and store them."""
        record, error = self._record, None
        record.counts[:], record.states[:] = 0, states
        began = time.perf_counter()
        try:
            self._run_steps(*self._arguments(n_steps, max_episodes))
        except Exception as raised:  # From a user's function. What was learned before it still counts.
            error = raised
        n_steps, n_episodes, has_diverged = record.counts.tolist()
        affordable = n_steps * _BATCH_SECONDS / max(time.perf_counter() - began, 1e-9)
        self.batch_steps = int(max(16, min(affordable, 16 * self.batch_steps)))
        self.batch_steps = min(self.batch_steps, self.rates.shape[1])
        self._steps_per_episode = n_steps / max(n_episodes, 1)

        self.envs.store()
        monitors = [stack.monitor for stack in self.envs.stacks]
        episodes = update_monitors(monitors, record.rewards[:n_steps], record.endings[:n_episodes], self._n_recent)
        ring = len(record.starts)
        starts = record.starts[np.arange(max(n_episodes - ring, 0), n_episodes) % ring].tolist()
        return Batch(n_steps, n_episodes, episodes, starts, bool(has_diverged), error and self.envs.explain(error))
