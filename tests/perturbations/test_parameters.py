"""Listing, reading and setting parameters: a shift changes what was asked, and nothing else."""

import copy
import pickle
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from helpers import tabular
from sb3_robust.robustness import DomainRandomization, ParameterShift, list_parameters, robustness_curve


@dataclass(frozen=True)
class Motor:
    gain: float = 2.0


class Rig(gym.Env):
    """One step, which pays the gain for each stroke."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self, config=None):
        self.config = config or {"motor": Motor(), "strokes": 3, "name": "rig", "bias": SimpleNamespace(at=0.0)}
        self.motor, self.fuel, self.label = self.config["motor"], 1.0, "text"

    @property
    def power(self):
        return self.motor.gain

    def reset(self, *, seed=None, options=None):
        self.fuel = 1.0
        return 0, {}

    def step(self, action):
        pay = sum(self.motor.gain for _ in range(self.config["strokes"]))
        return 0, self.fuel * pay + self.config["bias"].at, True, False, {}


def pay(env):
    env.reset(seed=0)
    return env.step(0)[1]


def test_parameters_are_listed_by_their_paths():
    listed = {"fuel": 1, "config.strokes": 3, "motor.gain": 2, "config.motor.gain": 2, "config.bias.at": 0}
    assert list_parameters(Rig()) == listed
    assert list_parameters("MountainCar-v0") == {"force": 0.001, "gravity": 0.0025}
    assert list_parameters("sb3_robust/Reservoir-v0")["inflow"] == 0.04


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Taxi-v4", "LunarLander-v3", "Hopper-v5"]
)
def test_each_listed_parameter_can_be_shifted_and_no_other_moves(env_id):
    nominal = list_parameters(env_id)
    for name in list(nominal)[:: 1 + len(nominal) // 12]:
        needs_another = name.startswith(("wind", "turbulence", "rainy", "fickle", "geom_friction"))
        if isinstance(nominal[name], float) and nominal[name] and not needs_another:
            moved = {name: 0.5 * nominal[name]}
            assert list_parameters(ParameterShift(gym.make(env_id), 0.5, name)) == nominal | moved


@pytest.mark.parametrize("name", ["config.motor.gain", "motor.gain"])
def test_a_shift_reaches_every_use_of_an_object_and_no_other_environment(name):
    shared = Rig().config
    envs = [ParameterShift(Rig(shared), 0.5, name) for _ in range(3)]
    assert [*map(pay, envs), pay(Rig(shared))] == [3, 3, 3, 6]


def test_a_class_level_config_is_not_changed():
    class Shared(Rig):
        tuning = SimpleNamespace(boost=1.0)

        def step(self, action):
            return 0, self.tuning.boost, True, False, {}

    assert [pay(ParameterShift(Shared(), 2, "tuning.boost")) for _ in range(2)] == [2, 2]
    assert Shared.tuning.boost == 1


def test_a_users_shift_through_a_shared_object_is_refused_and_undone():
    shared = Rig().config

    def lift(env, level):
        env.unwrapped.config["bias"].at += level
        return env

    with pytest.raises(ValueError, match=r"also changes config\.bias\.at"):
        robustness_curve(tabular(Rig()), lambda: Rig(shared), lift, [0, 1])
    assert shared["bias"].at == 0


def test_an_object_that_cannot_be_copied_is_refused():
    env = Rig()
    env.limits = {"lock": threading.Lock(), "strokes": 3}
    with pytest.raises(ValueError, match="cannot be copied"):
        ParameterShift(env, 2, "limits.strokes")


def test_an_int_stays_one_where_the_result_is_whole():
    assert [pay(ParameterShift(Rig(), scale, "config.strokes")) for scale in (2, 1 / 3, 0.1 * 7 / 0.3)] == [12, 2, 14]
    assert pay(ParameterShift(Rig(), parameter="config.strokes", value=5.0)) == 10


@pytest.mark.parametrize(
    ("make_env", "name", "nearest"),
    [
        (Rig, "config.motor.gian", "config.motor.gain"),
        (Rig, "power", "fuel"),
        (lambda: gym.make("CartPole-v1"), "lenght", "Did you mean 'length'"),
        (lambda: gym.make("InvertedPendulum-v5"), "pole", r"Did you mean.*'body_mass\.pole'"),
    ],
)
def test_an_unknown_name_is_refused_with_the_nearest(make_env, name, nearest):
    with pytest.raises(ValueError, match=nearest):
        ParameterShift(make_env(), 2, name)


def test_acrobots_own_centres_of_mass_are_kept():
    env = gym.make("Acrobot-v1")
    env.unwrapped.LINK_COM_POS_1 = 0.3
    assert ParameterShift(env, 2).unwrapped.LINK_COM_POS_1 == 0.3
    core = ParameterShift(env, 2, "LINK_LENGTH_1").unwrapped
    assert (core.LINK_COM_POS_1, core.LINK_COM_POS_2) == (0.6, 0.5)


class LoadedPole(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.total_mass += 4
        self.toll = 0.5

    def reset(self, *, seed=None, options=None):
        self.gravity = 9.8
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.toll, *rest


def test_a_subclass_has_its_own_parameters_and_keeps_what_it_added():
    assert pay(ParameterShift(LoadedPole(), 0.5, "toll")) == 0.75
    assert ParameterShift(LoadedPole(), 2, "masscart").unwrapped.total_mass == pytest.approx(6.1)


def test_an_edited_transition_table_is_not_overwritten():
    for env_id, name, level in (("FrozenLake-v1", "success_rate", 2), ("Taxi-v4", "is_rainy", 1)):
        env = gym.make(env_id)
        env.unwrapped.P[1][0] = [(0.5, 0, 0, False), (0.5, 2, 9, False)]
        with pytest.raises(ValueError, match="has been edited"):
            ParameterShift(env, level, name)


def test_a_parameter_that_reset_overwrites_still_acts():
    assert pay(ParameterShift(Rig(), 2, "fuel")) == 12
    for env in (
        ParameterShift(LoadedPole(), value=2, parameter="gravity"),
        DomainRandomization(LoadedPole(), {"gravity": (2, 2)}),
    ):
        env.reset()
        assert env.unwrapped.gravity == 2


def trajectory(env):
    env.action_space.seed(0)
    env.reset(seed=0)
    return np.array([env.step(env.action_space.sample())[0] for _ in range(25)])


@pytest.mark.parametrize(
    ("env_id", "name"), [("LunarLander-v3", "gravity"), ("LunarLander-v3", "wind"), ("Hopper-v5", "body_mass.torso")]
)
def test_a_shift_survives_pickling_and_copying(env_id, name):
    shifted = ParameterShift(ParameterShift(gym.make(env_id), 0.5, name), 0.5, name)
    randomized = DomainRandomization(gym.make(env_id), {name: (0.5, 0.7)}, relative=True)
    for env in (shifted, randomized):
        expected = trajectory(env)
        assert not np.array_equal(expected, trajectory(gym.make(env_id)))
        for copied in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
            np.testing.assert_array_equal(trajectory(copied), expected)


class Yard(gym.Env):
    """Its car is moved through a list, reads the world that the environment changes, and lives beside a tensor."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self):
        self.world, self.weights, self.lock = SimpleNamespace(slope=0.0), th.zeros(3), threading.Lock()
        self.car = SimpleNamespace(world=self.world, speed=2.0, grip=1.0, place=0.0)
        self._bodies = [self.car]

    def reset(self, *, seed=None, options=None):
        self.world.slope, self.car.place = 5.0, 0.0
        return 0, {}

    def step(self, action):
        for body in self._bodies:
            body.place += body.speed * body.grip + body.world.slope
        return 0, self.car.place, True, False, {}


def test_a_shift_keeps_the_links_between_an_environments_objects_and_copies_them_once():
    assert pay(ParameterShift(Yard(), 3, "car.speed")) == 11
    env = DomainRandomization(Yard(), {"car.speed": (4, 4), "car.grip": (0.5, 0.5)})
    assert pay(env) == 7
    car = env.unwrapped.car
    assert pay(env) == 7 and env.unwrapped.car is car
    assert not [name for name in list_parameters(Yard()) if name.startswith("weights")]


def test_a_switch_among_the_ranges_may_switch_another_parameter_on():
    DomainRandomization(gym.make("Taxi-v4"), {"is_rainy": (1, 1), "rainy_probability": (0.5, 0.9)})
    with pytest.raises(ValueError, match="is_rainy is off"):
        DomainRandomization(gym.make("Taxi-v4"), {"fickle_passenger": (1, 1), "rainy_probability": (0.5, 0.9)})
    assert [ParameterShift(gym.make("LunarLander-v3"), scale, "wind").distance for scale in (0, 1)] == [0, 15]
