"""A quicker ``DummyVecEnv.step``, whose deep copies take as long as a small environment does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


def _step_sharing_infos(vec_env: Any, actions: np.ndarray) -> VecEnvStepReturn:
    observations, rewards, dones, infos = vec_env.buf_obs[None], vec_env.buf_rews, vec_env.buf_dones, vec_env.buf_infos
    vec_env.actions = actions
    for index, env in enumerate(vec_env.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        dones[index], infos[index] = terminated or truncated, info
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = observation
            observation, vec_env.reset_infos[index] = env.reset()
        observations[index] = observation
    return observations.copy(), rewards.copy(), dones.copy(), infos.copy()


def step_function(env: VecEnv, is_watched: bool) -> Callable[[np.ndarray], Any]:
    """
    :param is_watched: Whether a callback may read, and keep, every step's infos.
    """
    is_plain = type(env) is DummyVecEnv and env.keys == [None] and not {"step", "step_wait"} & vars(env).keys()
    return partial(_step_sharing_infos, env) if is_plain and not is_watched else env.step
