"""Faults of the actuators behind continuous actions."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_robust.envs.perturbation import Perturbation, ResetResult, StepResult
from sb3_robust.perturbations.vectors import is_float_box, level_by_dimension


class _ActuatorFault(Perturbation):
    action_space: Any

    def __init__(self, env: gym.Env, **level: ArrayLike) -> None:
        super().__init__(env, **level)
        if not is_float_box(env.action_space):
            raise ValueError(
                f"{type(self).__name__} needs a Box of floats as actions, not {env.action_space}. "
                "Try ActionSlip or StuckAction."
            )
        self.set_level(*level.values())

    def entries(self) -> list[str]:
        return [str(index) for index in range(self.action_space.low.size)]

    def _play(self, action: np.ndarray, faulty: np.ndarray, is_affected: np.ndarray) -> StepResult:
        """A dimension that has no fault is not clipped either."""
        if not is_affected.any():
            return self.env.step(action)
        space = self.action_space
        return self.env.step(np.where(is_affected, faulty.clip(space.low, space.high), action).astype(space.dtype))


class ActionNoise(_ActuatorFault):
    """
    Adds Gaussian noise to each action, and clips it to the space.

    :param env: An environment with a Box of actions.
    :param scale: The standard deviation, in the action's own units: one for all dimensions, or one for each.
    """

    def __init__(self, env: gym.Env, scale: ArrayLike) -> None:
        super().__init__(env, scale=scale)

    def set_level(self, level: ArrayLike) -> None:
        self.scale = level_by_dimension("scale", level, self.action_space, lowest=0.0)

    def set_entries(self, places: list[int], level: float) -> None:
        self.scale.flat[places] = level

    def step(self, action: np.ndarray) -> StepResult:
        noise = self.scale * self.generator.standard_normal(self.scale.shape)
        return self._play(action, action + noise, self.scale > 0)


class ActionGain(_ActuatorFault):
    """
    Multiplies each action by a factor, as a weak or a strong motor does, and clips it to the space.

    :param env: An environment with a Box of actions.
    :param gain: The factor, so 1 is no fault: one for all dimensions, or one for each.
    """

    neutral_level = 1.0

    def __init__(self, env: gym.Env, gain: ArrayLike) -> None:
        super().__init__(env, gain=gain)

    def set_level(self, level: ArrayLike) -> None:
        self.gain = level_by_dimension("gain", level, self.action_space)

    def set_entries(self, places: list[int], level: float) -> None:
        self.gain.flat[places] = level

    def step(self, action: np.ndarray) -> StepResult:
        return self._play(action, self.gain * action, self.gain != 1)


class ActionLag(_ActuatorFault):
    """
    A first-order lag, as of a motor that takes time to spin up. It starts each episode at the first action.

    :param env: An environment with a Box of actions.
    :param time_constant: The number of steps in which the actuator makes 63% of a change, so 0 is no fault: one for
        all dimensions, or one for each.
    """

    def __init__(self, env: gym.Env, time_constant: ArrayLike) -> None:
        super().__init__(env, time_constant=time_constant)
        self.earlier: deque[np.ndarray] = deque(maxlen=1)

    def set_level(self, level: ArrayLike) -> None:
        self.time_constant = level_by_dimension("time_constant", level, self.action_space, lowest=0.0)

    def set_entries(self, places: list[int], level: float) -> None:
        self.time_constant.flat[places] = level

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        self.earlier.clear()
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> StepResult:
        played = np.array(action, dtype=np.float64).reshape(self.action_space.shape)
        if self.earlier:
            with np.errstate(divide="ignore"):
                kept_share = np.exp(-1 / self.time_constant)
            played += kept_share * (self.earlier[0] - played)
        self.earlier.append(played.astype(self.action_space.dtype))
        return self.env.step(self.earlier[0].copy())
