"""Notices when something else has moved the training environment, as an evaluation on it does."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

# Monitor's and TimeLimit's counts of steps, and the state of a table.
_TRACES = ("total_steps", "_elapsed_steps", "s")


def _layers(env: gym.Env) -> Iterator[gym.Env]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _layers(env.env)


class EnvWatch:
    def __init__(self, env: VecEnv) -> None:
        self.env, self._inner = env, env.unwrapped
        layers = [layer for each in getattr(self._inner, "envs", ()) for layer in _layers(each)]
        self._traces = [
            (layer, name) for layer in layers for name in _TRACES if isinstance(vars(layer).get(name), Integral)
        ]
        self.remember()

    def _read(self) -> list[Any]:
        return [getattr(layer, name) for layer, name in self._traces]

    def remember(self) -> None:
        # A VecEnv replaces this object when it resets, which shows even where the layers are in other processes.
        self._reset_info, self._values = self._inner.reset_infos[0], self._read()

    def has_moved(self) -> bool:
        return self._inner.reset_infos[0] is not self._reset_info or self._read() != self._values
