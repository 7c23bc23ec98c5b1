"""A shifted MuJoCo model moves as one whose XML file was edited, or the shift is refused."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium import spaces

from sb3_robust.robustness import DomainRandomization, ParameterShift, Push, list_parameters, robustness_grid

ROBOT = """<mujoco><option timestep="0.004" gravity="0 0 -9.81"/><worldbody>
<geom name="floor" type="plane" size="5 5 1" friction="0.8"/>
<body name="trunk" pos="0 0 0.12"><freejoint/>
  <inertial pos="0 0 0" mass="2" diaginertia="0.02 0.03 0.04" euler="0 0 40"/>
  <geom name="belly" type="box" size="0.2 0.1 0.05" friction="0.8"/>
  <geom size="0.04" pos="-0.3 0 -0.06" friction="0.8"/>
  <site name="hub"/>
  <body name="leg" pos="0.25 0 0">
    <joint name="hip" axis="0 1 0" armature="0.01" frictionloss="0" stiffness="0" damping="0.1"/>
    <geom name="foot" type="capsule" fromto="0 0 0 0.1 0 -0.08" size="0.03" mass="0.4" friction="0.8"/></body>
  <body name="head" pos="0 0 0.2"><joint name="neck" type="ball" armature="0.02"/>
    <geom size="0.05" contype="0" conaffinity="0"/></body>
</body></worldbody><actuator>
<orientation name="look" joint="neck" kp="0.5"/><position name="servo" joint="hip" kp="3" kv="0.2"/>
<velocity name="spin" joint="hip" kv="0.3"/><motor name="rotor" site="hub" gear="0 0 6 0 0 0.4"/>
</actuator></mujoco>"""


class Robot(gym.Env):
    """It keeps its model under ``sim``, and may build that anew at each reset."""

    def __init__(self, xml=ROBOT, rebuilds=False):
        self._xml, self._rebuilds = xml, rebuilds
        self._build()
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.sim.model.nq,), np.float64)
        self.action_space = spaces.Box(-1, 1, (self.sim.model.nu,))

    def _build(self):
        model = mujoco.MjModel.from_xml_string(self._xml)
        self.sim = SimpleNamespace(model=model, data=mujoco.MjData(model))

    def reset(self, *, seed=None, options=None):
        if self._rebuilds:
            self._build()
        mujoco.mj_resetData(self.sim.model, self.sim.data)
        self.sim.data.qvel[0] = 1
        return self.sim.data.qpos.copy(), {}

    def step(self, action):
        self.sim.data.ctrl[:] = action
        mujoco.mj_step(self.sim.model, self.sim.data, 5)
        return self.sim.data.qpos.copy(), 1.0, self.sim.data.time > 0.3, False, {}


def trajectory(env):
    env.action_space.seed(0)
    env.reset(seed=0)
    return np.array([env.step(env.action_space.sample())[0] for _ in range(25)])


@pytest.mark.parametrize("rebuilds", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "before", "after"),
    [
        ("body_mass.leg", 1.5, 'mass="0.4"', 'mass="1.5"'),
        ("body_ipos.trunk.x", 0.15, '<inertial pos="0 0 0"', '<inertial pos="0.15 0 0"'),
        ("body_ipos.trunk.z", 0.2, '<inertial pos="0 0 0"', '<inertial pos="0 0 0.2"'),
        ("geom_friction.*", 0.1, 'friction="0.8"', 'friction="0.1"'),
        ("geom_friction.floor", 2, '5 5 1" friction="0.8"', '5 5 1" friction="2"'),
        ("dof_damping.hip", 1, 'damping="0.1"', 'damping="1"'),
        ("dof_armature.hip", 0.2, 'armature="0.01"', 'armature="0.2"'),
        ("dof_armature.neck", 0.002, 'armature="0.02"', 'armature="0.002"'),
        ("dof_frictionloss.hip", 0.5, 'frictionloss="0"', 'frictionloss="0.5"'),
        ("jnt_stiffness.hip", 9, 'stiffness="0"', 'stiffness="9"'),
        ("actuator_kp.servo", 7, 'kp="3"', 'kp="7"'),
        ("actuator_kp.look", 2, 'kp="0.5"', 'kp="2"'),
        ("actuator_kv.servo", 1, 'kv="0.2"', 'kv="1"'),
        ("actuator_kv.spin", 1, 'kv="0.3"', 'kv="1"'),
        ("actuator_gear.rotor", 15, "0 0 6 0 0 0.4", "0 0 15 0 0 1"),
        ("timestep", 0.002, "0.004", "0.002"),
        ("gravity", -3, "-9.81", "-3"),
    ],
)
def test_each_parameter_moves_the_robot_as_an_edited_file_does(name, value, before, after, rebuilds):
    expected = trajectory(Robot(ROBOT.replace(before, after)))
    shifted = ParameterShift(Robot(rebuilds=rebuilds), parameter=name, value=value)
    np.testing.assert_allclose([trajectory(shifted), trajectory(shifted)], [expected] * 2, atol=1e-8)
    assert np.abs(trajectory(Robot()) - expected).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "value", "before", "after"),
    [
        ("body_mass.foot", 15, 'name="foot_geom"', 'name="foot_geom" mass="15"'),
        ("geom_friction.foot_geom", 1.1, 'friction="2.0"', 'friction="1.1"'),
        ("actuator_gear.1", 50, 'gear="200.0" joint="leg_joint"', 'gear="50" joint="leg_joint"'),
    ],
)
def test_gymnasiums_hopper_does_so_too(name, value, before, after):
    Path("edited.xml").write_text(Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text().replace(before, after))
    expected = trajectory(gym.make("Hopper-v5", xml_file=str(Path("edited.xml").resolve())))
    shifted = ParameterShift(gym.make("Hopper-v5"), parameter=name, value=value)
    np.testing.assert_allclose(trajectory(shifted), expected, atol=1e-9)


PAIRED = ROBOT.replace(
    "<actuator>", '<contact><pair name="sole" geom1="floor" geom2="foot" friction="0.7 0.7"/></contact><actuator>'
)


def test_a_pair_has_a_friction_of_its_own():
    expected = trajectory(Robot(PAIRED.replace("0.7 0.7", "0.1 0.1").replace('friction="0.8"', 'friction="0.1"')))
    np.testing.assert_allclose(trajectory(ParameterShift(Robot(PAIRED), None, "*_friction.*", value=0.1)), expected)
    assert np.abs(trajectory(Robot(PAIRED.replace('friction="0.8"', 'friction="0.1"'))) - expected).max() > 1e-3


def test_a_shared_model_that_cannot_be_replaced_is_refused_before_shifts_compound():
    model = mujoco.MjModel.from_xml_string(ROBOT)

    def sharing():
        robot = Robot()
        robot.sim.model = model
        robot.masses = model.body_mass
        return robot

    with pytest.raises(ValueError, match="share one MjModel"):
        robustness_grid(lambda _: np.ones(6), sharing, {"body_mass.leg": (1, 2, "relative")}, 2, 1)


PUCK = """<mujoco><option gravity="0 0 0"/>
<worldbody><body name="puck"><freejoint/><geom size="0.1" mass="2"/></body></worldbody></mujoco>"""


@pytest.mark.parametrize(
    ("xml", "ranges", "cause"),
    [
        (ROBOT, {"geom_friction.floor": (0.5, 2)}, "larger friction.*geom_friction.foot"),
        (ROBOT, {"geom_friction.f[o]*": (0.5, 2)}, "geom_friction.floor is 0.8"),
        (ROBOT, {"geom_friction.4": (0.5, 2)}, "no contact"),
        (PAIRED, {"geom_friction.*": (0.5, 2, "shared")}, "pair_friction.sole"),
        (PAIRED.replace('friction="0.8"', 'contype="0"'), {"geom_friction.*": (0.5, 2)}, "pair_friction.sole"),
        (ROBOT, {"jnt_stiffness.hip": (0.5, 2, "relative")}, "is 0"),
        (ROBOT, {"jnt_stiffness.*": (0.5, 2, "relative")}, "only parameters that are 0"),
        (ROBOT, {"gravity": (5, 15)}, "wrong sign"),
        (ROBOT, {"actuator_kp.rotor": (1, 2)}, "no parameter"),
        (ROBOT, {"body_mas.*": (1, 2)}, "matches no parameter"),
        (ROBOT, {"body_mass.*": (1, 2), "*.leg": (1, 2)}, "in two of the ranges"),
        (PUCK, {"body_ipos.puck.x": (0, 0.1)}, 'simple="false"'),
    ],
)
def test_a_shift_that_would_not_act_over_its_whole_range_is_refused(xml, ranges, cause):
    with pytest.raises(ValueError, match=cause):
        DomainRandomization(Robot(xml), ranges)


def test_patterns_shared_draws_and_relative_ranges_stand_side_by_side():
    ranges = {
        "body_mass.*": (0.8, 1.2, "relative"),
        "body_mass.head": (3, 4),
        "geom_friction.*": (0.3, 0.6, "shared"),
        "actuator_kp.*": (0.5, 2, "shared", "relative", "log"),
    }
    env, nominal = DomainRandomization(Robot(), ranges), list_parameters(Robot())
    for seed in range(2):
        drawn, now = env.reset(seed=seed)[1]["parameters"], list_parameters(env)
        assert list(drawn) == ["body_mass.trunk", "body_mass.leg", "body_mass.head", "geom_friction.*", "actuator_kp.*"]
        expected = {name: nominal[name] * drawn[name] for name in ("body_mass.trunk", "body_mass.leg")}
        expected |= {name: nominal[name] * drawn["actuator_kp.*"] for name in ("actuator_kp.look", "actuator_kp.servo")}
        expected |= {f"geom_friction.{name}": drawn["geom_friction.*"] for name in ("floor", "belly", "2", "foot")}
        assert now == nominal | expected | {"body_mass.head": drawn["body_mass.head"]}


def test_a_push_is_a_level_force_of_its_size_for_one_step():
    env = Push(Robot(PUCK), 50, probability=0.25)
    env.reset(seed=0)
    speeds = [env.unwrapped.sim.data.qvel[:3].copy() for _ in range(400) if env.step(np.zeros(0))]
    kicks = np.diff(speeds, axis=0)
    pushed = kicks[np.linalg.norm(kicks, axis=1) > 1e-9]
    np.testing.assert_allclose(np.linalg.norm(pushed[:, :2], axis=1), 50 / 2 * 5 * 0.002)
    assert 70 < len(pushed) < 130 and not pushed[:, 2].any() and np.abs(pushed.mean(axis=0)).max() < 0.06
    with pytest.raises(ValueError, match="trunk, leg, head"):
        Push(Robot(), 1, body="world")


def test_a_simulation_that_diverges_scores_nan():
    grid = robustness_grid(lambda _: np.ones(6), Robot, {"actuator_kp.servo": (3, 1e9)}, 2, 1, max_episode_steps=20)
    assert np.isnan(grid.worst_return) and grid.worst_point == {"actuator_kp.servo": 1e9} and grid.table["mean"][0] > 1


def test_a_divergence_does_not_spoil_later_episodes_where_reset_only_sets_the_state():
    class SetsItsState(Robot):
        def reset(self, *, seed=None, options=None):
            data = self.sim.data
            data.qpos[:], data.qvel[:], data.qacc_warmstart[:], data.time = self.sim.model.qpos0, 0, 0, 0
            return data.qpos.copy(), {}

    # The first level is too stiff for the time step, and the second is not.
    ranges = {"dof_armature.hip": (0.01, 1000), "actuator_kp.servo": (1e7, 1e7)}
    grid = robustness_grid(lambda _: np.ones(6), SetsItsState, ranges, 2, 1, max_episode_steps=20)
    assert grid.table["mean"].isna().tolist() == [True, False]


LIMITED = ROBOT.replace('kp="3"', 'kp="3" forcerange="-0.8 0.8"')


@pytest.mark.parametrize(
    ("xml", "ranges", "before", "after"),
    [
        (LIMITED, {"actuator_forcelimit.servo": (0.25, 0.25, "relative")}, "-0.8 0.8", "-0.2 0.2"),
        (ROBOT, {"density": (50, 50)}, "<option ", '<option density="50" '),
        (ROBOT, {"viscosity": (2, 2)}, "<option ", '<option viscosity="2" '),
        (ROBOT, {"wind.y": (9, 9), "density": (5, 5)}, "<option ", '<option wind="0 9 0" density="5" '),
        (ROBOT, {"dof_damping.hip": (0.3, 0.3, "added")}, 'damping="0.1"', 'damping="0.4"'),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_force_limits_the_medium_and_added_ranges_are_an_edit_of_the_file(xml, ranges, before, after):
    expected = trajectory(Robot(xml.replace(before, after)))
    np.testing.assert_allclose(trajectory(DomainRandomization(Robot(xml), ranges)), expected, atol=1e-9)
    assert not np.allclose(trajectory(Robot(xml)), expected, atol=1e-5)
