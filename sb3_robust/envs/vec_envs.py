"""Looks inside SB3's VecEnvs. This loads torch, so planning must not import it."""

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_robust.envs.wrappers import time_limit_of


def vec_wrappers(env: object) -> list[VecEnvWrapper]:
    """A VecEnv's wrappers, from the inside out. Anything else has none."""
    if isinstance(env, VecEnvWrapper):
        return [*vec_wrappers(env.venv), env]
    return []


def local_envs(env: VecEnv) -> list[gym.Env]:
    """The environments of a VecEnv, if they are in this process and can be looked at."""
    inner = env.unwrapped
    return inner.envs if isinstance(inner, DummyVecEnv) else []


def _answers_for_envs(env: VecEnv) -> bool:
    """Whether ``has_attr`` is known to tell the truth."""
    inner = env.unwrapped
    return isinstance(inner, DummyVecEnv | SubprocVecEnv) or type(inner).__module__.startswith("sb3_robust.")


def attribute_of(env: VecEnv, name: str) -> list[object]:
    """Its value in each environment, or no values. Other people's VecEnvs often lack ``get_attr`` and ``has_attr``."""
    if _answers_for_envs(env):
        return env.get_attr(name) if env.has_attr(name) else []
    try:
        return list(env.get_attr(name) or [])
    except (AttributeError, LookupError, NotImplementedError, TypeError):
        return []


def has_method(env: VecEnv, name: str) -> bool:
    """Whether ``env_method`` can call it."""
    if _answers_for_envs(env):
        return env.has_attr(name)
    return any(map(callable, attribute_of(env, name)))


def has_time_limit(env: VecEnv) -> bool:
    envs = local_envs(env)
    if envs:
        return time_limit_of(envs[0]) is not None
    # In another process only attributes show.
    return any(attribute_of(env, "_max_episode_steps") + attribute_of(env, "max_episode_steps"))


def is_unseeded(env: VecEnv) -> bool:
    """Whether no seed is waiting, and no environment has drawn yet."""
    if any(seed is not None for seed in getattr(env.unwrapped, "_seeds", ())):
        return False
    generators = attribute_of(env, "_np_random")
    return bool(generators) and not any(generators)
