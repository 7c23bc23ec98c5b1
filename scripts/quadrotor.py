"""A light MuJoCo robot in a plain Gymnasium environment, with the ranges that it is measured over."""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from sb3_robust.perturbations.ranges import RangesByName

_MASS = 1.325
_ROTORS = {"a": (-1, -1, -1), "b": (-1, 1, 1), "c": (1, 1, -1), "d": (1, -1, 1)}
"""For each, the signs of its place along x and y, and of its torque."""
_SITES = "".join(f'<site name="{name}" pos="{0.14 * x} {0.18 * y} 0"/>' for name, (x, y, _) in _ROTORS.items())
_MOTORS = "".join(
    f'<motor name="{name}" site="{name}" gear="0 0 1 0 0 {0.02 * turn}"/>' for name, (_, _, turn) in _ROTORS.items()
)
_XML = f"""<mujoco><option timestep="0.01"/><worldbody><body name="frame" pos="0 0 2" simple="false"><freejoint/>
<inertial pos="0 0 0" mass="{_MASS}" diaginertia="0.037 0.025 0.06"/>{_SITES}</body></worldbody>
<actuator>{_MOTORS}</actuator></mujoco>"""
_GOAL = np.array([0.0, 0.0, 2.0])
RANGES: RangesByName = {
    "body_mass.frame": (0.8, 1.1, "relative"),
    "body_ipos.frame.x": (-0.015, 0.015),
    "body_ipos.frame.y": (-0.015, 0.015),
    "actuator_gear.*": (0.85, 1.1, "relative"),
    "delayed_action": (0, 3),
    "observation_noise": (0, 0.03),
    "push": (0, 15),
}


class Quadrotor(gym.Env):
    """It should hover for 200 steps. In its own frame, it sees the way to the goal, which way is up, and its speeds."""

    observation_space = spaces.Box(-np.inf, np.inf, (12,), np.float64)
    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_string(_XML)
        self.data = mujoco.MjData(self.model)

    def _observe(self) -> np.ndarray:
        positions = self.data.qpos
        speeds = self.data.qvel
        flat = np.empty(9)
        mujoco.mju_quat2Mat(flat, positions[3:])
        rotation = flat.reshape(3, 3)
        return np.concatenate([(_GOAL - positions[:3]) @ rotation, rotation[2], speeds[:3] @ rotation, speeds[3:]])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:3] = _GOAL + self.np_random.uniform(-0.5, 0.5, 3)
        self.data.qvel[:] = self.np_random.uniform(-0.3, 0.3, 6)
        self._n_steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.data.ctrl[:] = _MASS * 9.81 / 4 * (1 + 0.7 * action)
        mujoco.mj_step(self.model, self.data, 2)
        self._n_steps += 1
        observation = self._observe()
        distance = np.linalg.norm(observation[:3])
        spin = np.linalg.norm(observation[9:])
        reward = 0.2 + 0.6 * np.exp(-2 * distance) + 0.2 * np.exp(-0.5 * spin)
        has_crashed = distance > 1.8 or observation[5] < 0.2
        return observation, float(reward), bool(has_crashed), self._n_steps == 200, {}
