"""Perturbations between the agent and the world."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_robust.common import validation
from sb3_robust.common.scaling import per_dimension
from sb3_robust.common.spaces import Actions
from sb3_robust.planning import FiniteMDP
from sb3_robust.robustness.perturbation import Perturbation, check_table_size, with_outcomes


class ActionSlip(Perturbation):
    """With some probability, the action is replaced by a uniform one, which may be the same."""

    def __init__(self, env: gym.Env, probability: float) -> None:
        super().__init__(env, probability=probability)
        self.probability = validation.fraction("probability", probability)
        space = env.action_space
        self._actions = None if isinstance(space, spaces.Box) and space.is_bounded() else Actions(space)

    def step(self, action: Any) -> Any:
        if self._generator.random() < self.probability:
            space: Any = self.action_space
            if self._actions is None:
                action = self._generator.uniform(space.low, space.high).astype(space.dtype)
            else:
                action = self._actions.from_indices(self._generator.integers(self._actions.n, size=1))[0]
        return self.env.step(action)

    @staticmethod
    def on_mdp(mdp: FiniteMDP, probability: float) -> FiniteMDP:
        """The same perturbation, as a table."""
        probability = validation.fraction("probability", probability)
        table, n_actions = mdp._table, mdp.n_actions
        check_table_size(len(table.rewards) * n_actions)
        states, taken = np.divmod(table.pairs(), n_actions)
        chosen = np.arange(n_actions)[:, np.newaxis]
        shares = (1 - probability) * (chosen == taken) + probability / n_actions
        outcomes = (table.next_states, table.rewards, table.terminated)
        return with_outcomes(mdp, (states * n_actions + chosen, shares * table.probabilities, *outcomes))

    def _perturb_mdp(self, mdp: FiniteMDP) -> FiniteMDP:
        return self.on_mdp(mdp, self.probability)


class ObservationNoise(Perturbation):
    """
    Adds Gaussian noise to Box observations, and clips them to the space.

    :param scale: The standard deviation, in the observation's own units: one for all dimensions, or one for each.
    """

    def __init__(self, env: gym.Env, scale: Any) -> None:
        super().__init__(env, scale=scale)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise ValueError(f"ObservationNoise needs a Box of floats, not {space}. On a table, try RandomJump.")
        scales = [validation.number("scale", each, 0.0) for each in per_dimension("scale", scale, space.low.size)]
        self.scale = np.reshape(scales, space.shape)

    def _blur(self, observation: np.ndarray) -> np.ndarray:
        space: Any = self.observation_space
        noisy = observation + self.scale * self._generator.standard_normal(space.shape)
        return noisy.clip(space.low, space.high).astype(space.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return self._blur(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self._blur(observation), *rest
