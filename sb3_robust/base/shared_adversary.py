"""One parameter adversary for all the environments of a VecEnv, in whatever processes they run."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.envs.vec_envs import has_method
from sb3_robust.kernels.pointers import generator_address
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.perturbations.adversary import N_HARD_POINTS, N_NEIGHBOURS, find_hard_points_once
from sb3_robust.perturbations.draws import Draws
from sb3_robust.perturbations.randomization import ends_of
from sb3_robust.perturbations.ranges import Range

_FIRST_EPISODES = 100
_REMEMBERED = 1000
_ADVERSARY_STREAM = 3
# An update costs about two milliseconds, which the learners that need no network would feel if it were as frequent.
STEPS_BETWEEN_HARD_POINTS = 4096
_STEPS_FOR_QUICK_LEARNERS = 32_768


def adversaries_in(env: VecEnv) -> dict[int, list[Range]]:
    """For each environment that has a parameter adversary, the ranges that it picks from."""
    if has_method(env, "_ranges_of_adversary"):
        found = env.env_method("_ranges_of_adversary")
    else:
        found = []
    return {index: ranges for index, ranges in enumerate(found) if ranges}


class SharedAdversary:
    """The history that the environments share, and the hard points that it gives them."""

    def __init__(self, adversaries: dict[int, list[Range]], seed: int | None) -> None:
        self._generator = spawn_generator(seed, _ADVERSARY_STREAM)
        self._start(adversaries)

    def _start(self, adversaries: dict[int, list[Range]]) -> None:
        self._indices = list(adversaries)
        self._ranges = next(iter(adversaries.values()))
        self._history = np.zeros((0, len(self._ranges) + 1))

    def _follow_new_ranges(self, env: VecEnv, loaded: Draws | None) -> None:
        """A place in the history means another value under other ranges, so the history starts again."""
        if loaded and np.array_equal(loaded.ranges[0], ends_of(self._ranges)):
            return
        adversaries = adversaries_in(env)
        ranges = next(iter(adversaries.values()))
        if [each[:4] for each in ranges] != [each[:4] for each in self._ranges]:
            self._start(adversaries)

    @staticmethod
    def of(env: VecEnv, seed: int | None) -> "SharedAdversary | None":
        """None unless some environments have a parameter adversary, and all of those have the same ranges."""
        adversaries = adversaries_in(env)
        names = {tuple(each.name for each in ranges) for ranges in adversaries.values()}
        if len(names) == 1:
            return SharedAdversary(adversaries, seed)
        return None

    def update(self, env: VecEnv, logger: Logger, loaded: Draws | None = None) -> None:
        """:param loaded: The draws of all the environments, while compiled code holds them."""
        self._follow_new_ranges(env, loaded)
        new: Any = [loaded.take_episodes()] if loaded else env.env_method("_take_episodes", indices=self._indices)
        self._history = np.concatenate([self._history, *new])[-_REMEMBERED:]
        if len(self._history) < _FIRST_EPISODES:
            return
        hard_points = np.zeros((N_HARD_POINTS + 1, len(self._ranges) + 1))
        find_hard_points_once(
            self._history, hard_points, np.zeros((N_NEIGHBOURS, 2)), generator_address(self._generator)
        )
        if loaded:
            loaded.set_hard_points(hard_points)
        else:
            env.env_method("_share_hard_points", hard_points, indices=self._indices)
        *positions, worst_return = hard_points[:N_HARD_POINTS].mean(axis=0).tolist()
        logger.record("adversary/return", worst_return)
        for each, position in zip(self._ranges, positions, strict=True):
            logger.record(f"adversary/aim/{each.name}", each.at(position), exclude=("stdout", "log"))


class SharedAdversaryCallback(BaseCallback):
    """
    Lets all the :class:`DomainRandomization` wrappers that have an ``adversary`` learn from one history of episodes.

    It works with any algorithm and VecEnv, and the model's seed repeats it. It logs under ``adversary/``.
    ``RobustPPO`` does this by itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self.eval_freq = 1
        self._adversary: SharedAdversary | None = None

    def _on_training_start(self) -> None:
        if self._adversary is None or self.model.num_timesteps == 0:
            self._adversary = SharedAdversary.of(self.training_env, self.model.seed)
        if self._adversary is None:
            raise ValueError(
                "SharedAdversaryCallback needs every environment wrapped in DomainRandomization, with the same ranges "
                "and an adversary above 0."
            )
        is_quick = getattr(self.model.policy, "optimizer", None) is None and not hasattr(self.model, "replay_buffer")
        if is_quick:
            n_steps = _STEPS_FOR_QUICK_LEARNERS
        else:
            n_steps = STEPS_BETWEEN_HARD_POINTS
        updates_itself = hasattr(self.model, "_shared_adversary")
        if updates_itself:
            self.eval_freq = 0
        else:
            self.eval_freq = max(n_steps // self.training_env.num_envs, 1)

    def _on_step(self) -> bool:
        if self._adversary and self.eval_freq and self.n_calls % self.eval_freq == 0:
            self._adversary.update(self.training_env, self.logger)
        return True
