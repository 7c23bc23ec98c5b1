"""Loads models for the zoo's ``enjoy`` and ``record_video``, which pass no masks and know only the last statistics."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from rl_zoo3 import utils
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_robust.base.statistics import restore_statistics
from sb3_robust.base.vec_env_step import Stepper
from sb3_robust.base.wrapping import wrapping_of
from sb3_robust.common.classes import replaced
from sb3_robust.envs.legal_actions import mask_source
from sb3_robust.zoo.runs import check_has_own_statistics


class _LastStep(VecEnvWrapper):
    """Keeps what masks can be read from. Whether the model wants any is not known when the environment is made."""

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self.last_step: tuple[Any, ...] = observations, np.ones(self.num_envs, dtype=bool), [{}] * self.num_envs
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        result = observations, _, dones, infos = self.venv.step_wait()
        self.last_step = observations, dones, infos
        return result


def _read_masks_from(env: _LastStep, model: Any) -> None:
    if (source := mask_source(env, getattr(model, "use_masking", False))) is not None:
        predict = model.predict
        masks = Stepper(env, source).next_masks
        model.predict = lambda *given, **named: predict(*given, **named, action_masks=masks(*env.last_step))


class _Loader:
    """Stands in the zoo's table of algorithms, where only ``load`` is called."""

    def __init__(self, algorithm: Any, envs: list[_LastStep]) -> None:
        self._algorithm = algorithm
        self._envs = envs

    def load(self, path: str, **named: Any) -> Any:
        if issubclass(self._algorithm, OffPolicyAlgorithm):  # The zoo does this for those that it knows by name.
            named |= {"buffer_size": 1, "optimize_memory_usage": False}
        model = self._algorithm.load(path, **named)
        env = self._envs[-1]
        check_has_own_statistics(model, Path(path), unwrap_vec_normalize(env))
        restore_statistics(wrapping_of(model) or [], env)
        _read_masks_from(env, model)
        return model


@contextmanager
def played_as_trained() -> Iterator[None]:
    """The zoo's scripts look these names up in the middle of one long function, so they are replaced for the call."""
    create_test_env = utils.create_test_env
    envs = []

    def create(*arguments: Any, **named: Any) -> VecEnv:
        envs.append(_LastStep(create_test_env(*arguments, **named)))
        return envs[-1]

    loaders = {name: _Loader(algorithm, envs) for name, algorithm in utils.ALGOS.items()}
    with ExitStack() as stack:
        for module in (import_module("rl_zoo3.enjoy"), utils):
            stack.enter_context(replaced(module, "create_test_env", create))
            stack.enter_context(replaced(module, "ALGOS", loaders))
        yield
