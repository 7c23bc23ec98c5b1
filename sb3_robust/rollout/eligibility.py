"""The one place that decides whether the rollout is compiled or stepwise."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_robust.common.schedules import class_path
from sb3_robust.envs.table_env import TABLE_ENVS, why_no_table
from sb3_robust.rollout.callbacks import why_unpredictable

TIME_LIMITS = ("gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit")
CHECKERS = ("gymnasium.wrappers.common.OrderEnforcing", "gymnasium.wrappers.common.PassiveEnvChecker")


class Chain(NamedTuple):
    """The layers of one environment that keep state."""

    monitor: Monitor | None
    time_limit: Any
    core: Any


class _CannotReplayError(Exception):
    pass


def _read_chain(env: gym.Env) -> Chain:
    monitor = time_limit = None
    while isinstance(env, gym.Wrapper):
        name = type(env).__name__
        if {"step", "reset"} & vars(env).keys():
            raise _CannotReplayError(f"the wrapper {name} has had its step or reset replaced")
        if type(env) is Monitor and monitor is None and time_limit is None:
            if env.info_keywords or env.reset_keywords:
                raise _CannotReplayError("Monitor records extra keywords")
            monitor = env
        elif class_path(env) in TIME_LIMITS and time_limit is None:
            time_limit = env
        elif class_path(env) not in CHECKERS:
            raise _CannotReplayError(f"the wrapper {name} is not part of the standard Monitor(TimeLimit(env))")
        env = env.env
    if reason := why_no_table(env):
        raise _CannotReplayError(reason)
    if type(env) not in TABLE_ENVS:
        raise _CannotReplayError(f"{type(env).__name__} is a subclass of an environment, and may behave otherwise")
    if env.render_mode == "human":
        raise _CannotReplayError("the environment renders every step")
    if env._np_random is not None and type(env._np_random.bit_generator) is not np.random.PCG64:
        raise _CannotReplayError("the environment's generator is not Gymnasium's usual PCG64")
    return Chain(monitor, time_limit, env)


def _read_chains(env: VecEnv, callback: Any) -> list[Chain]:
    if type(env) is not DummyVecEnv:
        raise _CannotReplayError(f"the environments are in a {type(env).__name__}, not in a plain DummyVecEnv")
    chains = [_read_chain(each) for each in env.envs]
    generators = [id(chain.core._np_random.bit_generator) for chain in chains if chain.core._np_random is not None]
    if len(set(generators)) < len(generators):
        raise _CannotReplayError("several environments share a generator")
    if any(chain.core.observation_space != env.observation_space for chain in chains) or any(
        chain.core.action_space != env.action_space for chain in chains
    ):
        raise _CannotReplayError("the environments differ in their spaces")
    if reason := why_unpredictable(callback):
        raise _CannotReplayError(reason)
    return chains


def choose_rollout(rollout: str, env: VecEnv, callback: Any) -> tuple[list[Chain] | None, str]:
    """The environments to replay, or None to go stepwise, and a sentence that says why."""
    if rollout == "stepwise":
        return None, 'Using the stepwise rollout: rollout="stepwise" asks for it.'
    try:
        return _read_chains(env, callback), "Using the compiled rollout: the environment is a known table."
    except _CannotReplayError as reason:
        if rollout == "compiled":
            raise ValueError(f'rollout="compiled" is not possible: {reason}. Use rollout="auto".') from None
        return None, f"Using the stepwise rollout: {reason}."
