"""Runs a function on each environment of a VecEnv, in whatever process that lives."""

from collections.abc import Callable
from typing import TypeVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_robust.base.parallel_envs import ParallelEnvs

Workers = SubprocVecEnv | ParallelEnvs
Result = TypeVar("Result")


class _Calling(type):
    def __instancecheck__(cls, env: gym.Env) -> bool:
        vars(env)["result_of_call"] = vars(env).pop("function_to_call")(env)
        return True


class _Call(metaclass=_Calling):
    """The test of ``env_is_wrapped`` is the only code of ours that a SubprocVecEnv will run on its environments."""


def call_on_wrappers(workers: Workers, function: Callable[[gym.Wrapper], Result]) -> list[Result]:
    """For the outermost wrapper of each environment that has any."""
    workers.set_attr("function_to_call", function)
    are_wrapped = workers.env_is_wrapped(_Call)  # type: ignore[arg-type]
    return workers.get_attr("result_of_call", np.flatnonzero(are_wrapped).tolist())
