"""MuJoCo models as other people's environments hold them."""

from types import SimpleNamespace

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium import spaces

from sb3_robust.robustness import DomainRandomization, ParameterShift, Push

XML = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody>
<body name="marker" mocap="true" pos="0 0 9"/>
<body name="base"><freejoint name="free"/><geom size="0.1" mass="2"/>
<body name="arm" pos="0 0 1"><joint name="hinge" axis="0 0 1" damping="1"/><geom size="0.1" mass="2"/></body></body>
<body name="ball" pos="5 0 0"><freejoint/><geom size="0.1" mass="1"/></body></worldbody></mujoco>"""


def new_model():
    return mujoco.MjModel.from_xml_string(XML)


class Rig(gym.Env):
    """One second, in which it lifts the ball with a force of 2. It shows how far the ball has moved."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(1)

    def __init__(self, model=None):
        self.for_planning = mujoco.MjData(new_model())
        physics = SimpleNamespace(model=model or new_model())
        physics.data = mujoco.MjData(physics.model)
        self._deep = {"in": [SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(c=physics)))]}

    def physics(self):
        return self._deep["in"][0].a.b.c

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.physics().model, self.physics().data)
        return np.zeros(3), {}

    def step(self, action):
        physics = self.physics()
        physics.data.xfrc_applied[-1] = 0, 0, 2, 0, 0, 0
        mujoco.mj_step(physics.model, physics.data, 100)
        return physics.data.qpos[-7:-4] - [5, 0, 0], 0.0, True, False, {}


def motion(env):
    env.reset(seed=0)
    return env.step(0)[0]


def test_a_shift_goes_to_the_simulated_model_and_to_no_other_environments():
    shared = new_model()
    shifted = ParameterShift(Rig(shared), 4, "body_mass.ball")
    assert motion(shifted)[2] == pytest.approx(0.25, abs=0.01)
    assert motion(Rig(shared))[2] == pytest.approx(1, abs=0.02)
    assert shifted.unwrapped.for_planning.model.body("ball").mass == 1


def test_a_pattern_leaves_free_joints_alone():
    env = DomainRandomization(Rig(), {"dof_damping.*": (3, 3)})
    assert env.reset(seed=0)[1]["parameters"] == {"dof_damping.hinge": 3}


def test_a_range_of_pushes_keeps_the_body_and_adds_to_the_environments_force():
    moved = motion(DomainRandomization(Push(Rig(), 0.1, probability=1, body="ball"), {"push": (4, 4)}))
    assert [np.hypot(*moved[:2]), moved[2]] == pytest.approx([2, 1], abs=0.03)
    with pytest.raises(ValueError, match="Those are: base, arm, ball"):
        Push(Rig(), 1, body="marker")
