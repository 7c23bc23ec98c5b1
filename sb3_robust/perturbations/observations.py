"""Faults of the sensors: what the agent sees is noisy, biased or late."""

from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.common.masks import MASK_KEY
from sb3_robust.envs.perturbation import Perturbation, ResetResult, StepResult
from sb3_robust.perturbations.vectors import is_float_box, level_by_dimension

Level = ArrayLike | Mapping[str, ArrayLike]


class _SensorFault(Perturbation):
    def _sense(self, observation: Any) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        observation, info = super().reset(seed=seed, options=options)
        return self._sense(observation), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._sense(observation), reward, terminated, truncated, info


def _by_part(name: str, level: Level, space: spaces.Space, lowest: float) -> Any:
    """An array for a Box of floats, a dict of such levels for a Dict, and None for a part that is left alone."""
    if isinstance(space, spaces.Dict):
        if isinstance(level, Mapping):
            given = level
        else:
            given = {key: level for key in space if key != MASK_KEY}
        validation.reject_unknown(name, given, list(space))
        parts = {key: _by_part(name, given[key], space[key], lowest) for key in space if key in given}
        if isinstance(level, Mapping) and (others := [key for key, part in parts.items() if part is None]):
            raise ValueError(f"{name} names the part {others[0]!r}, which is no Box of floats. Leave it out.")
        return {key: part for key, part in parts.items() if part is not None} or None
    return level_by_dimension(name, level, space, lowest) if is_float_box(space) else None  # type: ignore[arg-type]


def _by_prefix(levels: np.ndarray | dict[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    if not isinstance(levels, dict):
        return {prefix: levels}
    found: dict[str, np.ndarray] = {}
    for key, part in levels.items():
        found |= _by_prefix(part, f"{prefix}{key}.")
    return found


class _AddedError(_SensorFault):
    def _levels(self, name: str, level: Level, lowest: float = -np.inf) -> Any:
        if (levels := _by_part(name, level, self.observation_space, lowest)) is None:
            raise ValueError(
                f"{type(self).__name__} needs a Box of floats, or a Dict that has one, not {self.observation_space}. "
                "Try ActionSlip or RandomJump."
            )
        return levels

    def _parts(self) -> dict[str, np.ndarray]:
        """The levels of each Box, by the start of its entries' names."""
        raise NotImplementedError

    def entries(self) -> list[str]:
        return [f"{prefix}{index}" for prefix, levels in self._parts().items() for index in range(levels.size)]

    def set_entries(self, places: list[int], level: float) -> None:
        first = 0
        for levels in self._parts().values():
            levels.flat[[place - first for place in places if 0 <= place - first < levels.size]] = level
            first += levels.size

    def _error(self, level: np.ndarray) -> np.ndarray:
        return level

    def _add(self, observation: Any, level: Any, space: Any) -> Any:
        if isinstance(level, dict):
            return {**observation, **{key: self._add(observation[key], level[key], space[key]) for key in level}}
        wrong = observation + self._error(level)
        if not level.any():
            return observation
        # Some environments leave their own space, and clipping would then be a far larger fault than this one.
        is_inside = (space.low <= observation) & (observation <= space.high)
        return np.where(is_inside, wrong.clip(space.low, space.high), wrong).astype(space.dtype)


class ObservationNoise(_AddedError):
    """
    Adds Gaussian noise to each observation. A reading that lay within the space is kept there.

    :param env: An environment that observes a Box of floats, or a Dict with such parts.
    :param scale: The standard deviation, in the observation's own units: one for all dimensions, or one for each. For
        a Dict it may be a dict of these, and a part that it leaves out gets no noise.
    """

    def __init__(self, env: gym.Env, scale: Level) -> None:
        super().__init__(env, scale=scale)
        self.set_level(scale)

    def set_level(self, level: Level) -> None:
        self.scale = self._levels("scale", level, 0.0)

    def _parts(self) -> dict[str, np.ndarray]:
        return _by_prefix(self.scale)

    def _error(self, level: np.ndarray) -> np.ndarray:
        return level * self.generator.standard_normal(level.shape)

    def _sense(self, observation: Any) -> Any:
        # A callback may have assigned a plain number.
        scale: Level
        if isinstance(self.scale, dict):
            scale = self.scale
        else:
            scale = np.broadcast_to(self.scale, np.shape(observation))
        return self._add(observation, scale, self.observation_space)


class ObservationBias(_AddedError):
    """
    Adds a constant to each observation, as a badly calibrated sensor does. A reading within the space stays so.

    :param env: An environment that observes a Box of floats, or a Dict with such parts.
    :param bias: In the observation's own units: one for all dimensions, or one for each. For a Dict it may be a dict of
        these, and a part that it leaves out gets no bias.
    """

    def __init__(self, env: gym.Env, bias: Level) -> None:
        super().__init__(env, bias=bias)
        self.set_level(bias)

    def set_level(self, level: Level) -> None:
        self.bias = self._levels("bias", level)

    def _parts(self) -> dict[str, np.ndarray]:
        return _by_prefix(self.bias)

    def _sense(self, observation: Any) -> Any:
        return self._add(observation, self.bias, self.observation_space)


class DelayedObservation(_SensorFault):
    """
    Each observation arrives some steps late. Until then the agent sees the episode's first. Masks are not delayed.

    :param env: Any environment.
    :param delay: The number of steps.
    """

    has_whole_levels = True

    def __init__(self, env: gym.Env, delay: int) -> None:
        super().__init__(env, delay=delay)
        self.set_level(delay)

    def set_level(self, level: int) -> None:
        self.delay = validation.whole_number("delay, a number of steps,", level, 0, 1e9)
        self.earlier: deque[Any] = deque(maxlen=self.delay + 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        self.earlier.clear()
        return super().reset(seed=seed, options=options)

    def _sense(self, observation: Any) -> Any:
        self.earlier.append(deepcopy(observation))  # An environment may write the next one into the same array.
        late = deepcopy(self.earlier[0])
        if isinstance(late, dict) and MASK_KEY in late:
            late[MASK_KEY] = observation[MASK_KEY]
        return late
