"""Stops an evaluation that would never end: SB3's ``evaluate_policy`` has no cap on steps."""

from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EventCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_robust.envs.table_env import TABLE_ENVS
from sb3_robust.envs.vec_envs import has_time_limit, local_envs, vec_wrappers

# An episode counts as endless after so many steps, if that is also so many times the longest of recent training.
_LEAST_CAP = 1_000_000
_CAP_OVER_TRAINING = 1.5
# A table has no clock, so a policy that has gone round in it for so long goes round for ever.
_LEAST_CAP_OF_A_TABLE = 10_000


class _EpisodeCap(VecEnvWrapper):
    def __init__(self, env: VecEnv, model: BaseAlgorithm) -> None:
        super().__init__(env)
        self._model = model
        self._timestep = model.num_timesteps
        self._lengths = np.zeros(env.num_envs, dtype=np.int64)
        is_table = any(isinstance(each.unwrapped, TABLE_ENVS) for each in local_envs(env))
        self._least_cap = _LEAST_CAP_OF_A_TABLE if is_table else _LEAST_CAP

    def reset(self) -> VecEnvObs:
        self._lengths[:] = 0
        self._timestep = self._model.num_timesteps
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._lengths = np.where(dones, 0, self._lengths + 1)
        length = self._lengths.max()
        if length >= self._least_cap and self._model.num_timesteps == self._timestep:
            longest = max((episode["l"] for episode in self._model.ep_info_buffer or ()), default=0)
            if length > _CAP_OVER_TRAINING * longest:
                raise ValueError(
                    f"An episode of evaluation has not ended in {length:,} steps, and its environment has no time "
                    "limit. Pass max_episode_steps to gym.make, or put it under env_kwargs in a zoo config. The model "
                    "keeps what it has learned."
                )
        return observations, rewards, dones, infos


def _evaluations(callback: object) -> Iterator[EvalCallback]:
    if isinstance(callback, list | CallbackList):
        for child in callback if isinstance(callback, list) else callback.callbacks:
            yield from _evaluations(child)
    elif isinstance(callback, EventCallback):
        if isinstance(callback, EvalCallback):
            yield callback
        yield from _evaluations(callback.callback)


def _innermost_holder(evaluation: EvalCallback) -> tuple[object, str]:
    """SB3 copies VecNormalize's statistics to the wrapper at the same depth, so the cap must lie below all others."""
    wrappers = [wrapper for wrapper in vec_wrappers(evaluation.eval_env) if not isinstance(wrapper, _EpisodeCap)]
    if wrappers:
        return (wrappers[0], "venv")
    return (evaluation, "eval_env")


def cap_evaluations(callback: object, model: BaseAlgorithm) -> None:
    """Make each ``EvalCallback`` that has no time limit raise an error where it would hang."""
    for evaluation in _evaluations(callback):
        holder, name = _innermost_holder(evaluation)
        inner = getattr(holder, name)
        if not isinstance(inner, _EpisodeCap) and not has_time_limit(inner):
            setattr(holder, name, _EpisodeCap(inner, model))


def uncap_evaluations(callback: object) -> None:
    for evaluation in _evaluations(callback):
        holder, name = _innermost_holder(evaluation)
        inner = getattr(holder, name)
        if isinstance(inner, _EpisodeCap):
            setattr(holder, name, inner.venv)
