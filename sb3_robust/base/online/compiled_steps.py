"""Runs the loop of ``step_kernel.py`` in batches, and keeps what it has done."""

import time
from collections.abc import Sequence

import numpy as np

from sb3_robust.base.online.step_kernel import HAS_DIVERGED, N_EPISODES, N_STEPS, Record, Schedule, run_steps
from sb3_robust.base.online.update_interface import Learner
from sb3_robust.base.schedules import Rate
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.kernels.jit import for_types_of

# A batch's buffers are all the memory that the rollout needs, and its duration is how long Ctrl-C waits.
_MAX_BATCH_TRANSITIONS = 1 << 18
_BATCH_SECONDS = 0.1
_SHORTEST_BATCH = 16


class CompiledSteps:
    """
    :param stream: The agent's random stream.
    :param tally: The sums for the log.
    :param n_recent: How many first observations of episodes the log keeps.
    """

    def __init__(
        self, envs: CompiledEnvs, learner: Learner, stream: np.ndarray, tally: np.ndarray, n_recent: int
    ) -> None:
        self.envs = envs
        self._learner = learner
        self._stream = stream
        self._tally = tally
        n_envs, width = envs.points().shape
        max_steps = max(1, _MAX_BATCH_TRANSITIONS // n_envs)
        mask_width = 0 if envs.masks is None else envs.masks.shape[1]
        self._record = Record(
            counts=np.zeros(3, dtype=np.int64),
            states=np.zeros(n_envs, dtype=np.int64),
            actions=np.zeros(n_envs, dtype=np.int64),
            rewards=np.empty((max_steps, n_envs)),
            endings=np.empty((max_steps * n_envs, 2), dtype=np.int64),
            starts=np.zeros((min(n_recent, max_steps * n_envs), width + mask_width)),
        )
        self._rates = np.zeros((3, max_steps))
        self._batch_steps = 256
        self._steps_per_episode = float(max_steps)
        self._locator = learner.locator()
        is_one_quick_env = n_envs == 1 and envs.is_quick and learner.is_quick
        self._n_envs = None if is_one_quick_env else n_envs
        # Compiled now, while Ctrl-C is still heard.
        self._run_steps = for_types_of(run_steps, *self._arguments(0, 0))

    def _arguments(self, n_steps: int, n_episodes: int) -> tuple[object, ...]:
        return (
            self._learner.arrays,
            self.envs.arrays,
            self.envs.clocks,
            self.envs.masks,
            self._locator,
            self._record,
            Schedule(self._rates, n_steps, n_episodes),
            self._stream,
            self._tally,
            self._n_envs,
        )

    def fill_rates(self, rates: Sequence[Rate], timesteps: range, n_steps: int, n_episodes: int) -> int:
        """
        Work out the rates of the next batch. Return how many steps precede a bad rate: a real step reports that.

        :param timesteps: The model's count of steps before each vector step, to the end of training.
        """
        likely_steps = int(2 * n_episodes * self._steps_per_episode) + 16  # Rates far past these would be wasted.
        rows = self._rates[:, : min(n_steps, self._batch_steps, likely_steps)]
        ahead = timesteps[: rows.shape[1]]
        return min(rate.fill(ahead, timesteps.stop, row) for rate, row in zip(rates, rows, strict=False))

    def run(self, states: np.ndarray, n_steps: int, n_episodes: int) -> None:
        """Make up to so many steps in each environment. The properties tell what was done, also after an error."""
        self._record.counts[:] = 0
        self._record.states[:] = states
        began = time.perf_counter()
        self._run_steps(*self._arguments(n_steps, n_episodes))
        affordable = self.n_steps * _BATCH_SECONDS / max(time.perf_counter() - began, 1e-9)
        longest = min(affordable, 16 * self._batch_steps, len(self._record.rewards))
        self._batch_steps = int(max(_SHORTEST_BATCH, longest))
        self._steps_per_episode = self.n_steps / max(len(self.endings), 1)

    @property
    def n_steps(self) -> int:
        return int(self._record.counts[N_STEPS])

    @property
    def has_diverged(self) -> bool:
        return bool(self._record.counts[HAS_DIVERGED])

    @property
    def rewards(self) -> np.ndarray:
        return self._record.rewards[: self.n_steps]

    @property
    def endings(self) -> np.ndarray:
        return self._record.endings[: self._record.counts[N_EPISODES]]

    @property
    def last_epsilon(self) -> float:
        return float(self._rates[0, max(self.n_steps - 1, 0)])

    @property
    def recent_starts(self) -> list[list[float]]:
        n_episodes = len(self.endings)
        ring = self._record.starts
        return ring[np.arange(max(n_episodes - len(ring), 0), n_episodes) % len(ring)].tolist()
