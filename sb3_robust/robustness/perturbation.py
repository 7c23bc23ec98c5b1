"""What the perturbations share."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.table import Table
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.planning import FiniteMDP

_PERTURBATION_STREAM = 2


class Perturbation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """A wrapper whose draws are seeded by ``reset(seed=...)``, and leave the environment's own stream alone."""

    def __init__(self, env: gym.Env, **arguments: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gym.Wrapper.__init__(self, env)
        # Stacked perturbations must not draw the same numbers.
        self._depth: int = env.get_wrapper_attr("_depth") + 1 if env.has_wrapper_attr("_depth") else 0
        self._generator = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator = spawn_generator(seed, _PERTURBATION_STREAM, self._depth)
        return self.env.reset(seed=seed, options=options)


def check_table_size(n_outcomes: int) -> None:
    validation.check_size("The perturbed table", n_outcomes, "Use the wrapper, and sample episodes.")


def with_outcomes(mdp: FiniteMDP, *groups: tuple[Any, ...]) -> FiniteMDP:
    """``mdp`` with other outcomes. A group is (pairs, probabilities, next states, rewards, terminated), broadcast."""
    columns = zip(*([array.ravel() for array in np.broadcast_arrays(*group)] for group in groups), strict=True)
    pairs, probabilities, *rest = map(np.concatenate, columns)
    kept = np.flatnonzero(probabilities > 0)
    kept = kept[np.argsort(pairs[kept], kind="stable")]
    offsets = np.searchsorted(pairs[kept], np.arange(mdp.n_states * mdp.n_actions + 1))
    next_states, rewards, terminated = (column[kept] for column in rest)
    table = Table(mdp.n_actions, offsets, probabilities[kept], next_states, rewards, terminated, mdp.start_distribution)
    return FiniteMDP(table, mdp.max_episode_steps)
