"""What the algorithms that build on one of SB3's off-policy ones share. They inherit its loop."""

import io
from collections import deque
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import (
    MaybeCallback,
    PyTorchObs,
    ReplayBufferSamples,
    RolloutReturn,
)
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.robust_model import RobustModel
from sb3_robust.base.schedules import step_size
from sb3_robust.base.vec_env_step import SteppedEnv, stacked
from sb3_robust.common import validation
from sb3_robust.common.spaces import Batch, Observation

_LEAST_COUNTS = {
    "buffer_size": 1,
    "learning_starts": 0,
    "batch_size": 1,
    "n_steps": 1,
    "target_update_interval": 1,
    "gradient_steps": -1,
}


class OffPolicyModel(RobustModel, OffPolicyAlgorithm):
    """Mixed in before one of SB3's algorithms. It changes nothing that the algorithm draws or stores."""

    contamination: float
    _usual_log_interval = 4

    def __init__(self, policy: Any, env: Any, settings: dict[str, Any], unknown: dict[str, Any]) -> None:
        super().__init__(policy, env, settings, unknown, _init_setup_model=False)
        self._any_terminated = False
        self._reward_scale = 1.0
        self._largest_reward = 0.0

    def _start_values(self, observations: Batch) -> np.ndarray:
        """V of the latest episodes' first observations."""
        return self.predict_values(observations)  # type: ignore[attr-defined]

    def _check_settings(self) -> None:
        super()._check_settings()
        self.learning_rate = step_size("learning_rate", self.learning_rate)
        self.tau = validation.fraction("tau", self.tau)
        for name, least in _LEAST_COUNTS.items():
            setattr(self, name, validation.whole_number(name, getattr(self, name), least))
        self._convert_train_freq()
        self._check_one_step()

    def _check_one_step(self) -> None:
        asked = self.replay_buffer_kwargs.get("n_steps", 1), getattr(self.replay_buffer, "n_steps", 1), self.n_steps
        if max(asked) > 1 and self.contamination > 0:
            raise ValueError(
                "n_steps above 1 needs contamination=0: an n-step return would skip the adversary's turns in between."
            )

    def _setup_model(self) -> None:
        self._prepare_building()
        super()._setup_model()
        self._stepped: SteppedEnv | None = None
        self._recent_starts: deque[Batch] = deque(maxlen=self._stats_window_size)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_stepped", "_recent_starts"]

    @classmethod
    def _implied_by(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """A file holds the buffer that SB3 chose for its ``n_steps`` and ``gamma``. That is chosen again."""
        if max(saved.get("n_steps", 1), validation.whole_number("n_steps", overrides.get("n_steps", 1))) == 1:
            return {}
        if saved["replay_buffer_class"].get("__module__") != ReplayBuffer.__module__:
            return {}
        kept = {name: each for name, each in saved["replay_buffer_kwargs"].items() if name not in ("n_steps", "gamma")}
        return {"replay_buffer_class": None, "replay_buffer_kwargs": kept}

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """
        Load what ``save_replay_buffer`` wrote. The file is a pickle: load only files that you trust.

        :param path: The path of the file, or an open binary file.
        :param truncate_last_traj: For HER, whether the buffer's last episode is over.
        """
        super().load_replay_buffer(path, truncate_last_traj)
        assert self.replay_buffer is not None
        self._any_terminated |= bool((self.replay_buffer.dones * (1 - self.replay_buffer.timeouts)).any())
        self._largest_reward = max(self._largest_reward, float(np.abs(self.replay_buffer.rewards).max()))

    def _draw_batch(self, buffer: ReplayBuffer, batch_size: int) -> ReplayBufferSamples:
        """
        As SB3 draws one. But where VecNormalize would clip rewards, all are scaled further down instead.

        The networks' values times ``_reward_scale`` are then in the environment's units.
        """
        normalizer = self._vec_normalize_env
        if normalizer is None or not normalizer.norm_reward:
            self._reward_scale = 1.0
            return buffer.sample(batch_size, env=normalizer)
        self._reward_scale = float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
        if self._largest_reward <= self._reward_scale * normalizer.clip_reward:
            return buffer.sample(batch_size, env=normalizer)
        self._reward_scale = self._largest_reward / normalizer.clip_reward
        normalizer.norm_reward = False
        try:
            samples = buffer.sample(batch_size, env=normalizer)
        finally:
            normalizer.norm_reward = True
        return samples._replace(rewards=samples.rewards / self._reward_scale)

    def _check_env(self) -> None:
        super()._check_env()
        normalizer = self.get_vec_normalize_env()
        if normalizer is not None and normalizer.observation_space.shape != self.observation_space.shape:
            raise ValueError(
                "The replay buffer stores what VecNormalize is given, so that must be the outer wrapper: VecNormalize("
                "VecFrameStack(env, n_stack)). In a zoo config with normalize, stack frames under vec_env_wrapper."
            )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *rest: Any,
        **named: Any,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        is_fresh = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *rest, **named)
        with self._new_episode_after_an_error():
            self._observations.check(self._last_obs)
            self._stepped = self._connect(self.env, is_fresh)
        if reset_num_timesteps:
            self._recent_starts.clear()
        if is_fresh or not self._recent_starts:
            self._note_starts(np.arange(self.n_envs))
        return result

    def _connect(self, env: VecEnv, is_fresh: bool) -> SteppedEnv:
        """:param is_fresh: Whether ``env`` has just been reset."""
        return SteppedEnv(env, None)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *arguments: Any, **named: Any) -> RolloutReturn:
        """
        Step the environment and fill the replay buffer, by SB3's own loop.

        :param env: The environment to step.
        :param callback: Is called after each step, and may stop training.
        :param arguments: SB3's other arguments.
        :param named: The same, by name.
        :return: The numbers of steps and episodes, and whether training goes on.
        """
        if self._stepped is None or self._stepped.venv is not env:
            self._stepped = self._connect(env, False)
        with self._new_episode_after_an_error():
            result = super().collect_rollouts(self._stepped, callback, *arguments, **named)
            if not result.continue_training:
                self._finish_step(callback.locals)
        return result

    def _finish_step(self, step: dict[str, Any]) -> None:
        """When a callback stops it, SB3 leaves its loop with the last step unstored and ``_last_obs`` stale."""
        dones = step["dones"]
        infos = step["infos"]
        self._update_info_buffer(infos, dones)
        self._store_transition(
            step["replay_buffer"], step["buffer_actions"], step["new_obs"], step["rewards"], dones, infos
        )
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        self._episode_num += int(dones.sum())

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Batch,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        ended = np.flatnonzero(dones)
        self._any_terminated |= any(not infos[index].get("TimeLimit.truncated", False) for index in ended)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._note_starts(ended)
        if self._vec_normalize_env is not None:
            largest = float(np.abs(self._vec_normalize_env.get_original_reward()).max())
            self._largest_reward = max(self._largest_reward, largest)

    def _note_starts(self, started: np.ndarray) -> None:
        """Keep ``_last_obs`` of these environments, for the log."""
        seen = self._last_obs
        assert isinstance(seen, dict | np.ndarray)
        for index in started:
            if isinstance(seen, dict):
                start = {key: part[index] for key, part in seen.items()}
            else:
                start = seen[index]
            self._recent_starts.append(deepcopy(start))

    def _as_tensor(self, observation: Observation) -> tuple[PyTorchObs, bool]:
        """A checked batch for the networks, which are put into evaluation mode, and whether a batch was given."""
        self._observations.check(observation)
        self.policy.set_training_mode(False)
        return self.policy.obs_to_tensor(observation)  # type: ignore[arg-type]

    def dump_logs(self) -> None:
        """Write SB3's keys to the logger, and those under ``robust/``."""
        if self._recent_starts:
            starts = stacked(self._recent_starts, self.observation_space)
            self.logger.record("robust/start_value", float(self._start_values(starts).mean()))
        super().dump_logs()
