"""Hands the environments and VecNormalize to the compiled loop, and fills the rollout buffer with what it did."""

from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_robust.compiled.handover import Handover
from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.ppo.loop import COUNT, GOES_ON, MEAN, TERMINATED, TRUNCATED, VARIANCE, Normalizer, Record, run_steps
from sb3_robust.ppo.network import Actor, Network
from sb3_robust.ppo.policy import HistoryPolicy
from sb3_robust.ppo.quick_update import on_one_thread
from sb3_robust.ppo.rows import Layout, Scale

# It bounds the memory of a run, and how long Ctrl-C waits.
_MOST_TRANSITIONS = 1 << 14
_MOST_ENTRIES = 1 << 21
# Values are found for so many rows at a time, which stay in the processor's cache.
_VALUE_ROWS = 512


def _moments_of(statistics: RunningMeanStd) -> np.ndarray:
    parts = np.broadcast_arrays(statistics.mean, statistics.var, statistics.count)
    return np.array([part.ravel() for part in parts], dtype=np.float64)


def _write_moments(statistics: RunningMeanStd, moments: np.ndarray) -> None:
    shape = np.shape(statistics.mean)
    statistics.mean, statistics.var = moments[MEAN].reshape(shape), moments[VARIANCE].reshape(shape)
    statistics.count = float(moments[COUNT, 0])


def _read_normalizer(wrapper: Any, n_envs: int, n_dimensions: int) -> Normalizer:
    scale, moments = Scale.none(n_dimensions), np.ones((3, n_dimensions))
    if wrapper is None:
        return Normalizer(False, moments, scale, False, np.ones((3, 1)), np.zeros((n_envs, 1)), False, 0.0, 0.0)
    if wrapper.norm_obs:
        moments = _moments_of(wrapper.obs_rms)
        scale = Scale(moments[MEAN].copy(), np.sqrt(moments[VARIANCE] + wrapper.epsilon), float(wrapper.clip_obs))
    return Normalizer(
        bool(wrapper.training and wrapper.norm_obs),
        moments,
        scale,
        bool(wrapper.training),
        _moments_of(wrapper.ret_rms),
        np.array(wrapper.returns, dtype=np.float64).reshape(n_envs, 1),
        bool(wrapper.norm_reward),
        float(wrapper.gamma),
        float(wrapper.epsilon),
    )


def _write_normalizer(wrapper: VecNormalize, normalizer: Normalizer) -> None:
    if normalizer.learns_observations:
        _write_moments(wrapper.obs_rms, normalizer.observation_moments)  # type: ignore[arg-type]
    _write_moments(wrapper.ret_rms, normalizer.return_moments)
    wrapper.returns = normalizer.returns.ravel()


class CompiledRollout:
    """
    Loading and storing the environments costs as much as a rollout, so they stay loaded until :meth:`release`.

    :ivar max_steps: The most vector steps of one run.
    """

    def __init__(self, model: Any, handover: Handover) -> None:
        envs = handover.envs
        self.envs = envs
        self.handover = handover
        self._model = model
        self._layout, self._observations = Layout.of(model.policy, envs), model._observations
        n_envs, n_dimensions = envs.points().shape
        n_transitions = min(_MOST_TRANSITIONS, _MOST_ENTRIES // self._layout.width)
        self.max_steps = min(max(n_transitions // n_envs, 1), model.n_steps)
        shape, longer, width = (self.max_steps, n_envs), (self.max_steps + 1, n_envs), self._layout.width
        self._record = Record(
            rows=np.zeros((*longer, width), np.float32),
            points=np.zeros((*longer, n_dimensions)),
            last_rows=np.zeros((*shape, width), np.float32),
            last_points=np.zeros((n_envs, n_dimensions)),
            actions=np.zeros((*shape, model.rollout_buffer.action_dim), np.float32),
            log_probs=np.zeros(shape, np.float32),
            by_adversary=np.zeros(shape, bool),
            raw_rewards=np.zeros(shape),
            rewards=np.zeros(shape, np.float32),
            endings=np.zeros(shape, np.int8),
            n_steps=np.zeros(1, np.int64),
        )
        self._critic = Network(model.policy.mlp_extractor.value_net, model.policy.value_net, _VALUE_ROWS)

    def load(self, rows: np.ndarray) -> None:
        """:param rows: What the networks see now."""
        self.handover.load()
        self._record.rows[0], self._record.points[0] = rows, self._observations.flatten(self._model._last_obs)

    def _values_of(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty(len(rows), np.float32)
        with on_one_thread():
            for first in range(0, len(rows), _VALUE_ROWS):
                values[first : first + _VALUE_ROWS] = self._critic.forward(rows[first : first + _VALUE_ROWS])[:, 0]
        return values

    def last_values(self) -> np.ndarray:
        return self._values_of(self._record.rows[0])

    def run(self, n_steps: int, contamination: float) -> int:
        """Make so many vector steps. Return how many episodes ended."""
        model, record, error = self._model, self._record, None
        wrapper = model.get_vec_normalize_env()
        normalizer = _read_normalizer(wrapper, *record.last_points.shape)
        agent = Actor.of(model.policy)
        players = (agent, Actor.of(model.adversary) if contamination else agent, contamination, self._layout)
        world = (self.envs.arrays, self.envs.clocks, normalizer)
        arguments = (*players, *world, record, n_steps, generator_address(model._generator))
        run = for_types_of(run_steps, *arguments)  # Compiled now, while Ctrl-C is still heard.
        with interrupt_deferred():
            record.n_steps[0] = 0
            try:
                with self.handover.explaining_errors():
                    run(*arguments)
            except Exception as raised:  # From a user's function.
                error = raised
            n_steps = int(record.n_steps[0])
            endings = np.argwhere(record.endings[:n_steps])
            assert model.ep_info_buffer is not None
            model.ep_info_buffer.extend(
                self.handover.report(record.raw_rewards[:n_steps], endings, model._stats_window_size)
            )
            model.num_timesteps += n_steps * model.n_envs
            model._episode_num += len(endings)
            if wrapper is not None:
                _write_normalizer(wrapper, normalizer)
            if error is not None:
                raise error
            self._fill_buffer(n_steps)
            self._move_on(n_steps, wrapper)
        return len(endings)

    def _seen(self, steps: slice) -> np.ndarray:
        """The observations, as the VecEnv gave them."""
        is_discrete = len(self._layout.n_values) > 0
        return self._record.points[steps] if is_discrete else self._record.rows[steps, :, : self._layout.n_features]

    def _fill_buffer(self, n_steps: int) -> None:
        model, record, buffer = self._model, self._record, self._model.rollout_buffer
        rows, endings, rewards = record.rows[:n_steps], record.endings[:n_steps], record.rewards[:n_steps]
        is_cut = endings == TRUNCATED
        rewards[is_cut] += buffer.gamma * self._values_of(record.last_rows[:n_steps][is_cut])
        steps = slice(buffer.pos, buffer.pos + n_steps)
        seen = rows if isinstance(model.policy, HistoryPolicy) else self._seen(slice(n_steps))
        buffer.observations[steps] = seen.reshape(buffer.observations[steps].shape)
        buffer.actions[steps] = record.actions[:n_steps]
        buffer.rewards[steps] = rewards
        buffer.episode_starts[steps] = [model._last_episode_starts, *(endings[:-1] != GOES_ON)]
        buffer.values[steps] = self._values_of(rows.reshape(-1, rows.shape[2])).reshape(n_steps, -1)
        buffer.log_probs[steps] = record.log_probs[:n_steps]
        model._by_adversary[steps] = record.by_adversary[:n_steps]
        model._any_terminated |= bool((endings == TERMINATED).any())
        buffer.pos += n_steps
        buffer.full = buffer.pos == buffer.buffer_size

    def _move_on(self, n_steps: int, wrapper: VecNormalize | None) -> None:
        model, record, layout = self._model, self._record, self._layout
        record.rows[0], record.points[0] = record.rows[n_steps], record.points[n_steps]
        model._last_obs = raw = self._observations.restore(record.points[0])
        if wrapper is not None:
            wrapper.old_obs, wrapper.old_reward = raw, record.raw_rewards[n_steps - 1].astype(np.float32)
            model._last_obs = wrapper.normalize_obs(raw)
        model._last_episode_starts = record.endings[n_steps - 1] != GOES_ON
        model._past = record.rows[0, :, layout.n_features : layout.width - layout.n_ranges].copy()
