"""Two plain Gymnasium environments that had no part in choosing RobustPPO's defaults."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from plants import Plant


class Levitator(gym.Env):
    """A magnet holds a ball 10 mm below it. The gap is read in metres, and the action is a current in amperes."""

    observation_space = spaces.Box(0, 0.05, (1,), np.float64)
    action_space = spaces.Box(0, 2, (1,))

    def __init__(self, grams: float = 20.0, strength: float = 1.0, coil_lag: float = 0.004) -> None:
        self._pull = 9.81e-4 * strength * 20 / grams
        self._share = 1 - np.exp(-0.001 / coil_lag)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._gap = self.np_random.uniform(0.009, 0.011)
        self._speed = 0.0
        self._current = 1.0
        self._n_steps = 0
        return np.array([self._gap]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        for _ in range(4):
            self._current += self._share * (float(action[0]) - self._current)
            self._speed += 0.001 * (9.81 - self._pull * (self._current / self._gap) ** 2)
            self._gap += 0.001 * self._speed
        self._n_steps += 1
        is_lost = not 0.004 < self._gap < 0.018
        if is_lost:
            reward = 0.0
        else:
            reward = float(np.exp(-abs(self._gap - 0.01) / 0.001))
        return np.array([min(max(self._gap, 0), 0.05)]), reward, is_lost, self._n_steps == 200, {}


class Room(gym.Env):
    """A radiator is off, low or high, and the room should be at 21 degrees. Each switch costs a little."""

    observation_space = spaces.Box(-50, 80, (1,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, outside: float = 5.0, power: float = 1.0, radiator_lag: float = 6.0, leak: float = 0.02) -> None:
        self._settings = (outside, power, radiator_lag, leak)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._temperature = self.np_random.uniform(18, 23)
        self._heat = 0.3
        self._last_action = 0
        self._n_steps = 0
        return np.array([self._temperature]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        outside, power, radiator_lag, leak = self._settings
        self._heat += (0.5 * power * int(action) - self._heat) / radiator_lag
        self._temperature += self._heat + leak * (outside - self._temperature)
        cost = abs(self._temperature - 21) + 0.05 * (action != self._last_action)
        self._last_action = action
        self._n_steps += 1
        reading = self._temperature + 0.03 * self.np_random.standard_normal()
        return np.array([reading]), -float(cost), False, self._n_steps == 200, {}


TRIALS = {
    "levitator": Plant(Levitator, {"grams": (14, 28), "strength": (0.85, 1.15), "coil_lag": (0.002, 0.008)}),
    "room": Plant(Room, {"outside": (-5, 15), "power": (0.9, 1.6), "radiator_lag": (2, 15), "leak": (0.01, 0.03)}),
}
