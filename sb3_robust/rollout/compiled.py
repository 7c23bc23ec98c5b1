"""Hands the environments to the compiled loop, and leaves them as ``step`` would have."""

import time
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.toy_text import TaxiEnv
from stable_baselines3.common.monitor import Monitor

from sb3_robust.kernels.streams import read_stream, write_stream
from sb3_robust.rollout import loop as kernel
from sb3_robust.rollout.eligibility import Chain
from sb3_robust.rollout.tables import Snapshot, pack

# A chunk's buffers are all the memory that the rollout needs, and its duration is how long Ctrl-C waits.
_MAX_CHUNK_TRANSITIONS = 1 << 18
_CHUNK_SECONDS = 0.1
_NO_TIME_LIMIT = 1 << 62


class Stretch(NamedTuple):
    """What one call of the compiled loop did. The arrays after ``states`` have an entry for each episode ended."""

    n_steps: int
    diverged: bool
    states: np.ndarray
    last_steps: np.ndarray
    envs: np.ndarray
    starts: np.ndarray


class CompiledRollout:
    def __init__(self, env: Any, chains: list[Chain]) -> None:
        self.env = env
        self.chains = chains
        distinct: list[Snapshot] = []
        self._snapshots = []
        for chain in chains:
            snapshot = next((each for each in distinct if each.describes(chain.core)), None)
            if snapshot is None:
                distinct.append(snapshot := Snapshot(chain.core))
            self._snapshots.append(snapshot)
        self._tables, places = pack([snapshot.table for snapshot in distinct])

        n_envs = len(chains)
        max_steps = max(1, _MAX_CHUNK_TRANSITIONS // n_envs)
        self._envs = kernel.Envs(
            status=np.zeros((n_envs, kernel.ACTION + 1), dtype=np.int64),
            streams=np.zeros((n_envs, 4), dtype=np.uint64),
            rewards=np.zeros((max_steps, n_envs)),
            endings=np.zeros((max_steps * n_envs, kernel.NEXT_START + 1), dtype=np.int64),
        )
        self._envs.status[:, kernel.FIRST_PAIR : kernel.END_START + 1] = places[[*map(distinct.index, self._snapshots)]]
        self.rates = np.zeros((3, max_steps))
        self.chunk_steps = min(16, max_steps)
        self._steps_per_episode = float(max_steps)

    def still_mirrors(self, chains: list[Chain]) -> bool:
        pairs = zip(self._snapshots, chains, strict=False)
        return chains == self.chains and all(snapshot.describes(chain.core) for snapshot, chain in pairs)

    def is_at(self, states: np.ndarray) -> bool:
        """Whether the environments stand where the agent last saw them. A callback may have moved them."""
        return all(
            getattr(core, "s", None) == state and not (monitor and monitor.needs_reset)
            for (monitor, _, core), state in zip(self.chains, states.tolist(), strict=True)
        )

    def steps_likely_to_cover(self, n_episodes: float) -> int:
        """A guess, so that schedules are not computed far past where the loop will stop."""
        return int(2 * max(n_episodes, 0) * self._steps_per_episode) + 16

    def compile_for(self, arrays: Any, stream: np.ndarray, tally: np.ndarray) -> None:
        """Compile now, while Ctrl-C is still heard."""
        kernel.run_steps(arrays, self._tables, self._envs, self.rates, 0, 0, stream, tally)

    def run(self, arrays: Any, n_steps: int, max_episodes: int, stream: np.ndarray, tally: np.ndarray) -> Stretch:
        """Make up to ``n_steps`` vector steps at the :attr:`rates`. Monitors are left to :meth:`update_monitors`."""
        status, streams = self._envs.status, self._envs.streams
        for env, (_, limit, core) in enumerate(self.chains):
            clock = (limit._elapsed_steps, limit._max_episode_steps) if limit else (0, _NO_TIME_LIMIT)
            status[env, : kernel.TIME_LIMIT + 1] = core.s, *clock
            streams[env] = read_stream(core.np_random.bit_generator)

        began = time.perf_counter()
        n_steps, n_episodes, diverged = kernel.run_steps(
            arrays, self._tables, self._envs, self.rates, n_steps, max_episodes, stream, tally
        )
        affordable = n_steps * _CHUNK_SECONDS / max(time.perf_counter() - began, 1e-9)
        self.chunk_steps = int(max(1, min(affordable, 16 * self.chunk_steps, self.rates.shape[1])))
        self._steps_per_episode = n_steps / max(n_episodes, 1)

        stretch = Stretch(n_steps, diverged, status[:, kernel.STATE].copy(), *self._envs.endings[:n_episodes].T)
        for env, (_, limit, core) in enumerate(self.chains):
            write_stream(core.np_random.bit_generator, streams[env])
            core.s = int(status[env, kernel.STATE])
            core.lastaction = status[env, kernel.ACTION] if status[env, kernel.ELAPSED] else None
            if limit:
                limit._elapsed_steps = int(status[env, kernel.ELAPSED])
            if isinstance(core, TaxiEnv) and (starts := stretch.starts[stretch.envs == env]).size:
                core.taxi_orientation = 0
                self.env.reset_infos[env] = {**self.env.reset_infos[env], "action_mask": core.action_mask(starts[-1])}
        self.env.buf_obs[None][:] = stretch.states
        return stretch

    def update_monitors(self, stretch: Stretch, n_recent: int) -> list[dict[str, float]]:
        """Bring each Monitor and its file up to date. Return the ``info["episode"]`` of the most recent episodes."""
        returns, lengths = np.zeros(len(stretch.envs)), np.zeros(len(stretch.envs), dtype=np.int64)
        monitors = [chain.monitor for chain in self.chains]
        for env, monitor in enumerate(monitors):
            if monitor:
                own = np.flatnonzero(stretch.envs == env)
                returns[own], lengths[own] = self._add_episodes(monitor, env, stretch.last_steps[own], stretch.n_steps)

        writers = [monitor.results_writer for monitor in monitors if monitor and monitor.results_writer]
        monitored = np.flatnonzero(lengths)
        wanted = monitored if writers else monitored[-n_recent:]
        episodes = []
        for env, total, length in zip(
            *(each[wanted].tolist() for each in (stretch.envs, returns, lengths)), strict=True
        ):
            monitor = monitors[env]
            assert monitor is not None
            # Stamped one by one, since SB3 orders the rows of Monitor files by their times.
            episodes.append({"r": round(total, 6), "l": length, "t": round(time.time() - monitor.t_start, 6)})
            if monitor.results_writer:
                monitor.results_writer.logger.writerow(episodes[-1])
        for writer in writers:
            writer.file_handler.flush()
        return episodes[-n_recent:]

    def _add_episodes(self, monitor: Monitor, env: int, last_steps: np.ndarray, n_steps: int) -> tuple[Any, Any]:
        rewards = self._envs.rewards
        returns, lengths = np.zeros(len(last_steps)), np.diff(last_steps, prepend=-1)
        unfinished = 0
        if len(last_steps):
            kernel.sum_episodes(rewards, env, last_steps, returns)
            first_episode = monitor.rewards + rewards[: last_steps[0] + 1, env].tolist()
            returns[0], lengths[0] = sum(first_episode), len(first_episode)
            # Equal returns share one Python float, which halves what Monitor's lists cost.
            distinct = np.unique(returns)
            monitor.episode_returns.extend(distinct.astype(object)[distinct.searchsorted(returns)].tolist())
            monitor.episode_lengths.extend(lengths.tolist())
            monitor.episode_times.extend([time.time() - monitor.t_start] * len(last_steps))
            monitor.rewards, unfinished = [], last_steps[-1] + 1
        monitor.rewards.extend(rewards[unfinished:n_steps, env].tolist())
        monitor.total_steps += n_steps
        return returns, lengths
