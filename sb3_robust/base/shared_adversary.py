"""One parameter adversary for all the environments of a VecEnv, in whatever processes they run."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.kernels.pointers import generator_address
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.perturbations.adversary import N_AIMS, N_NEIGHBOURS, find_aims_once
from sb3_robust.perturbations.ranges import Range

_FIRST_EPISODES, _REMEMBERED = 100, 1000
_ADVERSARY_STREAM = 3
# Taking aim costs about two milliseconds, which the learners that need no network would feel if it were as frequent.
_STEPS_BETWEEN_AIMS, _STEPS_FOR_QUICK_LEARNERS = 4096, 32_768


def adversaries_in(env: VecEnv) -> dict[int, list[Range]]:
    """For each environment that has a parameter adversary, the ranges that it picks from."""
    found = env.env_method("_ranges_of_adversary") if env.has_attr("_ranges_of_adversary") else []
    return {index: ranges for index, ranges in enumerate(found) if ranges}


class SharedAdversaryCallback(BaseCallback):
    """
    Lets all the :class:`DomainRandomization` wrappers that have an ``adversary`` learn from one history of episodes.

    It works with any algorithm and VecEnv, and the model's seed repeats it. It logs under ``adversary/``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.eval_freq = 1
        self._history: np.ndarray | None = None

    def _on_training_start(self) -> None:
        adversaries = adversaries_in(self.training_env)
        names = {tuple(each.name for each in ranges) for ranges in adversaries.values()}
        if len(names) != 1:
            raise ValueError(
                "SharedAdversaryCallback needs every environment wrapped in DomainRandomization, with the same ranges "
                "and an adversary above 0."
            )
        self._indices, self._ranges = list(adversaries), next(iter(adversaries.values()))
        is_quick = getattr(self.model.policy, "optimizer", None) is None and not hasattr(self.model, "replay_buffer")
        n_steps = _STEPS_FOR_QUICK_LEARNERS if is_quick else _STEPS_BETWEEN_AIMS
        self.eval_freq = max(n_steps // self.training_env.num_envs, 1)
        if self._history is None or self.model.num_timesteps == 0:
            self._history = np.zeros((0, len(self._ranges) + 1))
            self._generator = spawn_generator(self.model.seed, _ADVERSARY_STREAM)

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            self._take_aim()
        return True

    def _take_aim(self) -> None:
        env = self.training_env
        new: Any = env.env_method("_take_episodes", indices=self._indices)
        self._history = np.concatenate([self._history, *new])[-_REMEMBERED:]
        if len(self._history) < _FIRST_EPISODES:
            return
        aims = np.zeros((N_AIMS + 1, len(self._ranges) + 1))
        find_aims_once(self._history, aims, np.zeros((N_NEIGHBOURS, 2)), generator_address(self._generator))
        env.env_method("_aim_at", aims, indices=self._indices)
        *positions, worst_return = aims[:N_AIMS].mean(axis=0).tolist()
        self.logger.record("adversary/return", worst_return)
        for each, position in zip(self._ranges, positions, strict=True):
            self.logger.record(f"adversary/aim/{each.name}", each.at(position), exclude=("stdout", "log"))
