"""Plays a batched environment, which has no Gymnasium environments inside, as one."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common.classes import inherits_from

# By name, since importing SB3 loads torch.
_SB3 = "stable_baselines3.common.vec_env"
_VEC_ENV = f"{_SB3}.base_vec_env.VecEnv"
_VEC_WRAPPER = f"{_SB3}.base_vec_env.VecEnvWrapper"
_OF_GYMNASIUM_ENVS = (f"{_SB3}.dummy_vec_env.DummyVecEnv", f"{_SB3}.subproc_vec_env.SubprocVecEnv")
_APPLIED_FOR_THE_MODEL = (
    f"{_SB3}.vec_normalize.VecNormalize",
    f"{_SB3}.vec_monitor.VecMonitor",
    f"{_SB3}.vec_frame_stack.VecFrameStack",
    f"{_SB3}.vec_transpose.VecTransposeImage",
)
_NO_PARAMETERS = ("num_envs", "reset_infos")


def row_of(batch: Any, index: int) -> Any:
    """One observation of a VecEnv's batch."""
    if isinstance(batch, dict):
        return {key: part[index] for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(part[index] for part in batch)
    return batch[index]


class Lanes(gym.Env):
    """
    Each episode is played in the next of a VecEnv's lanes. The VecEnv's attributes show as its own.

    :ivar wrapper_names: Those of the VecEnv's wrappers.
    """

    wrapper_names: list[str]

    def __init__(self, batched: Any) -> None:
        layers = [batched]
        while inherits_from(layers[-1], _VEC_WRAPPER):
            layers.append(layers[-1].venv)
        vars(self).update(
            observation_space=batched.observation_space,
            action_space=batched.action_space,
            wrapper_names=[type(layer).__name__ for layer in layers[:-1]],
            _batched=batched,
            _innermost=layers[-1],
            _lane=-1,
        )

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._innermost) if name not in _NO_PARAMETERS]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "action_masks":
            raise AttributeError(name)
        return getattr(self._innermost, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in vars(self) or hasattr(gym.Env, name):
            super().__setattr__(name, value)
        else:
            setattr(self._innermost, name, value)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._batched.seed(seed)
        self._lane: int = (self._lane + 1) % self._batched.num_envs
        return row_of(self._batched.reset(), self._lane), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, dones, infos = self._batched.step(np.array([action] * self._batched.num_envs))
        observation = row_of(observations, self._lane)
        reward = float(rewards[self._lane])
        info = infos[self._lane]
        if not dones[self._lane]:
            return observation, reward, False, False, info
        truncated = bool(info.get("TimeLimit.truncated", False))
        return info.get("terminal_observation", observation), reward, not truncated, truncated, info

    def close(self) -> None:
        self._batched.close()


def as_one_env(made: Any) -> gym.Env:
    """What a user's function gave, as a Gymnasium environment."""
    if not inherits_from(made, _VEC_ENV):
        return made
    if inherits_from(made.unwrapped, *_OF_GYMNASIUM_ENVS):
        made.close()
        raise TypeError(
            "env must make one Gymnasium environment, not a VecEnv of them. Pass the function that makes each: the "
            "model's own VecEnv wrappers are applied for it."
        )
    while inherits_from(made, *_APPLIED_FOR_THE_MODEL):
        made = made.venv
    return Lanes(made)
