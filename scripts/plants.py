"""Four control problems from their textbook equations, as Simulators, with the ranges that they are measured over."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_robust.envs import Simulator
from sb3_robust.perturbations.ranges import RangesByName

Vector = np.ndarray
Generator = np.random.Generator


class Plant(NamedTuple):
    make: Callable[[], gym.Env]
    ranges: RangesByName
    n_steps: int = 1_000_000


def _readings(count: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (count,))


# The heater: first order with dead time. It shows the error and the set-point, which jumps now and then.
# Hidden behind those are the set-point again, the temperature, and the last eight commands.


def heater_reset(state: Vector, parameters: Vector, rng: Generator) -> None:
    set_point = rng.uniform(-0.4, 0.4)
    state[0] = -set_point
    state[1] = set_point
    state[2] = set_point


def heater_step(state: Vector, action: Vector, parameters: Vector, rng: Generator) -> tuple[float, bool]:
    gain, lag, dead_time, load = parameters
    commands = state[4:]
    for age in range(len(commands) - 1, 0, -1):
        commands[age] = commands[age - 1]
    commands[0] = action[0]
    state[3] += (gain * commands[int(dead_time)] + load - state[3]) / lag
    if rng.random() < 0.015:
        state[2] = rng.uniform(-0.4, 0.4)
    error = state[3] - state[2]
    state[0] = error + 0.005 * rng.standard_normal()
    state[1] = state[2]
    return -abs(error), False


def heater() -> Simulator:
    nominal = {"gain": 1.5, "lag": 10.0, "dead_time": 2, "load": 0.0}
    return Simulator(heater_reset, heater_step, _readings(2), spaces.Box(-1, 1, (1,)), nominal, 200, state_size=12)


# The reactor: an exothermic stirred tank, to be held at its unstable point of 350 K by the jacket's temperature.
# It shows both temperatures. Hidden are the true temperature, the concentration and the jacket's temperature.


def reactor_reset(state: Vector, parameters: Vector, rng: Generator) -> None:
    state[2] = rng.uniform(348, 352)
    state[3] = rng.uniform(0.49, 0.51)
    state[4] = 300
    state[0] = state[2]
    state[1] = state[4]


def reactor_step(state: Vector, action: Vector, parameters: Vector, rng: Generator) -> tuple[float, bool]:
    cooling, activity, feed_temperature, feed_strength, noise = parameters
    temperature, concentration, jacket = state[2:]
    for _ in range(10):
        reaction = 7.2e10 * activity * math.exp(-8750 / temperature) * concentration
        heating = feed_temperature - temperature + 209.2 * reaction + 2.092 * cooling * (jacket - temperature)
        concentration += 0.005 * (feed_strength - concentration - reaction)
        temperature += 0.005 * heating
        jacket += 0.1 * (action[0] - jacket)
        if temperature > 380:
            return -1000.0, True
    state[0] = temperature + noise * rng.standard_normal()
    state[1] = jacket
    state[2] = temperature
    state[3] = concentration
    state[4] = jacket
    return -abs(temperature - 350), False


def reactor() -> Simulator:
    nominal = {"cooling": 1.0, "activity": 1.0, "feed_temperature": 350.0, "feed_strength": 1.0, "noise": 0.0}
    jacket = spaces.Box(270, 330, (1,))
    return Simulator(reactor_reset, reactor_step, _readings(2), jacket, nominal, 120, state_size=5)


# The gantry crane brings its load to the origin. It shows the trolley's place and speed, and the rope's angle and its
# rate. Hidden are the last three commands.


def crane_reset(state: Vector, parameters: Vector, rng: Generator) -> None:
    state[0] = rng.uniform(-1.5, 1.5)
    state[2] = rng.uniform(-0.1, 0.1)


def crane_step(state: Vector, action: Vector, parameters: Vector, rng: Generator) -> tuple[float, bool]:
    load, rope, drag, slope, delay = parameters
    command = action[0] if delay < 1 else state[3 + int(delay)]
    state[6] = state[5]
    state[5] = state[4]
    state[4] = action[0]
    for _ in range(2):
        sine = math.sin(state[2])
        cosine = math.cos(state[2])
        force = 10 * command + slope - drag * state[1] + load * sine * (rope * state[3] ** 2 + 9.8 * cosine)
        acceleration = force / (2 + load * sine**2)
        state[1] += 0.025 * acceleration
        state[3] -= 0.025 * (acceleration * cosine + 9.8 * sine) / rope
        state[0] += 0.025 * state[1]
        state[2] += 0.025 * state[3]
    if abs(state[0]) > 2.5 or abs(state[2]) > 0.6:
        return 0.0, True
    return math.exp(-4 * abs(state[0]) - 8 * abs(state[2])), False


def crane() -> Simulator:
    nominal = {"load": 1.0, "rope": 1.0, "drag": 1.0, "slope": 0.0, "delay": 0}
    return Simulator(crane_reset, crane_step, _readings(4), spaces.Box(-1, 1, (1,)), nominal, 200, state_size=7)


# Lane keeping, with the linear bicycle model. It shows the offset, the heading and the yaw rate. Hidden are the
# sideways slip and the wheel's angle.


def lane_reset(state: Vector, parameters: Vector, rng: Generator) -> None:
    state[0] = rng.uniform(-0.8, 0.8)
    state[1] = rng.uniform(-0.03, 0.03)


def lane_step(state: Vector, action: Vector, parameters: Vector, rng: Generator) -> tuple[float, bool]:
    speed, front, rear, bend, lag = parameters
    for _ in range(5):
        _, heading, yaw_rate, slip, wheel = state
        front_force = 8e4 * front * (wheel - (slip + 1.2 * yaw_rate) / speed)
        rear_force = -9e4 * rear * (slip - 1.5 * yaw_rate) / speed
        state[0] += 0.01 * (slip + speed * heading)
        state[1] += 0.01 * (yaw_rate - speed * bend)
        state[2] += 0.01 * (1.2 * front_force - 1.5 * rear_force) / 2600
        state[3] += 0.01 * ((front_force + rear_force) / 1500 - speed * yaw_rate)
        state[4] += 0.01 * (0.1 * action[0] - wheel) / lag
    if abs(state[0]) > 1.8:
        return 0.0, True
    return math.exp(-5 * abs(state[0])), False


def lane() -> Simulator:
    nominal = {"speed": 20.0, "front": 1.0, "rear": 1.0, "bend": 0.0, "lag": 0.1}
    return Simulator(lane_reset, lane_step, _readings(3), spaces.Box(-1, 1, (1,)), nominal, 200, state_size=5)


PLANTS = {
    "drone": Plant(
        partial(gym.make, "sb3_robust/Drone-v0"),
        {
            "mass": (0.7, 1.4),
            "left_gain": (0.85, 1.1),
            "right_gain": (0.85, 1.1),
            "wind": (-1.5, 1.5),
            "delay": (0, 2, "int"),
        },
    ),
    "heater": Plant(heater, {"gain": (0.8, 2.5), "lag": (5, 20), "dead_time": (0, 7, "int"), "load": (-0.3, 0.3)}),
    "reactor": Plant(
        reactor,
        {
            "cooling": (0.9, 1.1),
            "activity": (0.92, 1.08),
            "feed_temperature": (346, 354),
            "feed_strength": (0.95, 1.05),
            "noise": (0, 0.2),
        },
    ),
    "crane": Plant(
        crane, {"load": (0.2, 4), "rope": (0.4, 2), "drag": (0, 3), "slope": (-2, 2), "delay": (0, 3, "int")}
    ),
    "lane": Plant(
        lane,
        {"speed": (10, 32), "front": (0.5, 1.2), "rear": (0.6, 1.2), "bend": (-0.004, 0.004), "lag": (0.05, 0.3)},
    ),
}
