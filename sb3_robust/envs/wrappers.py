"""Walks through Gymnasium's wrappers, and reads the time limits among them."""

from typing import Any

import gymnasium as gym

from sb3_robust.common.classes import inherits_from
from sb3_robust.envs.simulator import Simulator

# By name: importing rl_zoo3 rebinds TimeLimit to a class of its own.
TIME_LIMITS = ("gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit")
CHECKERS = ("gymnasium.wrappers.common.OrderEnforcing", "gymnasium.wrappers.common.PassiveEnvChecker")


def layers_of(env: gym.Env) -> list[Any]:
    """An environment's wrappers from the outside in, and last what they wrap."""
    layers = [env]
    while isinstance(env, gym.Wrapper):
        env = env.env
        layers.append(env)
    return layers


def own_layers_of(env: gym.Env) -> list[gym.Env]:
    """Its layers, without the faults that ranges and curves have put among them."""
    return [layer for layer in layers_of(env) if vars(layer).get("is_in_spec", True)]


def only_watches(layer: gym.Env) -> bool:
    """Whether it is one of the wrappers that ``gym.make`` and SB3 add by themselves."""
    return inherits_from(layer, *CHECKERS, *TIME_LIMITS, "stable_baselines3.common.monitor.Monitor")


def is_time_limit(layer: gym.Env) -> bool:
    if isinstance(layer, Simulator):
        return layer.max_episode_steps is not None
    return inherits_from(layer, *TIME_LIMITS)


def time_limit_of(env: gym.Env) -> int | None:
    return min((read_clock(layer)[1] for layer in layers_of(env) if is_time_limit(layer)), default=None)


def read_clock(time_limit: Any) -> tuple[int, int]:
    """The steps of the episode so far, and their limit."""
    if isinstance(time_limit, Simulator):
        return time_limit.elapsed_steps, time_limit.max_episode_steps or 0
    return time_limit._elapsed_steps, time_limit._max_episode_steps


def set_clock(time_limit: gym.Env, elapsed: int) -> None:
    setattr(time_limit, "elapsed_steps" if isinstance(time_limit, Simulator) else "_elapsed_steps", elapsed)


def reset_env(env: gym.Env, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """As in SB3, options are passed only if there are some, since many environments take none."""
    if options is None:
        return env.reset(seed=seed)
    return env.reset(seed=seed, options=options)
