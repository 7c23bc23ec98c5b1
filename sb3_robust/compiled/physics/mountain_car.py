"""MountainCar: Moore (1990)."""

import math
from operator import attrgetter

import numpy as np
from gymnasium.envs.classic_control import MountainCarEnv

from sb3_robust.compiled.physics.copies import Physics
from sb3_robust.kernels.jit import kernel

_NAMES = ("force", "gravity", "max_speed", "min_position", "max_position", "goal_position", "goal_velocity")


@kernel
def _set_parameter(parameters: np.ndarray, name: int, value: float) -> None:
    parameters[name] = value


@kernel
def _reset(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = -0.6 + (-0.4 + 0.6) * rng.random()


@kernel
def _step(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    force, gravity, top_speed, wall, far_end, goal, goal_speed = parameters
    speed = state[1] + ((action - 1) * force + math.cos(3 * state[0]) * -gravity)
    speed = min(max(speed, -top_speed), top_speed)
    state[0] = min(max(state[0] + speed, wall), far_end)
    state[1] = 0.0 if state[0] == wall and speed < 0 else speed
    return -1.0, state[0] >= goal and state[1] >= goal_speed


MOUNTAIN_CAR = Physics(
    MountainCarEnv, _reset, _step, attrgetter(*_NAMES), _NAMES, _set_parameter, n_dimensions=2, n_actions=3, n_states=2
)
