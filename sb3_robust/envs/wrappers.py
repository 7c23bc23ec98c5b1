"""The one walker of wrappers, and what is known about those of Gymnasium, SB3 and rl_zoo3."""

import functools
import inspect
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_robust.envs.simulator import Simulator

# By name: importing rl_zoo3 rebinds TimeLimit to a class of its own.
TIME_LIMITS = ("gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit")
CHECKERS = ("gymnasium.wrappers.common.OrderEnforcing", "gymnasium.wrappers.common.PassiveEnvChecker")


def layers_of(env: Any) -> list[Any]:
    """An environment's or a VecEnv's wrappers from the outside in, and last what they wrap."""
    layers = [env]
    while isinstance(env, gym.Wrapper | VecEnvWrapper):
        layers.append(env := env.env if isinstance(env, gym.Wrapper) else env.venv)
    return layers


def local_envs(env: VecEnv) -> list[gym.Env]:
    """The environments of a VecEnv, if they are in this process and can be looked at."""
    inner = env.unwrapped
    return inner.envs if isinstance(inner, DummyVecEnv) else []


def is_time_limit(layer: Any) -> bool:
    if isinstance(layer, Simulator):
        return layer.max_episode_steps is not None
    return any(f"{kind.__module__}.{kind.__qualname__}" in TIME_LIMITS for kind in type(layer).__mro__)


def time_limit_of(env: gym.Env) -> int | None:
    return min((read_clock(layer)[1] for layer in layers_of(env) if is_time_limit(layer)), default=None)


def has_time_limit(env: VecEnv) -> bool:
    if envs := local_envs(env):
        return time_limit_of(envs[0]) is not None
    # In another process only attributes show.
    return any(env.has_attr(name) and env.get_attr(name)[0] for name in ("_max_episode_steps", "max_episode_steps"))


def read_clock(time_limit: Any) -> tuple[int, int]:
    """The steps of the episode so far, and their limit."""
    if isinstance(time_limit, Simulator):
        return time_limit.elapsed_steps, time_limit.max_episode_steps or 0
    return time_limit._elapsed_steps, time_limit._max_episode_steps


def set_clock(time_limit: Any, elapsed: int) -> None:
    setattr(time_limit, "elapsed_steps" if isinstance(time_limit, Simulator) else "_elapsed_steps", elapsed)


def has_own_methods(layer: Any) -> bool:
    """Whether a method has been replaced on the object."""
    kind: Any = type(layer)
    return not _methods_of(kind).isdisjoint(vars(layer))


@functools.cache
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))


def is_unseeded(env: VecEnv) -> bool:
    """Whether no seed is waiting, and no environment has drawn yet."""
    inner = env.unwrapped
    if any(seed is not None for seed in getattr(inner, "_seeds", ())):
        return False
    return inner.has_attr("_np_random") and not any(inner.get_attr("_np_random") or [None])


def generator_if_any(core: gym.Env) -> Any:
    """Reading ``np_random`` would make an unseeded one."""
    return core._np_random
