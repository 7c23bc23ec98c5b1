"""Three simulators, registered as ``sb3_robust/Inventory-v0``, ``Reservoir-v0`` and ``Drone-v0``."""

import math

import numpy as np
from gymnasium import spaces

from sb3_robust.envs.simulator import Simulator


def _empty_shelf(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = 0


def _trade(state: np.ndarray, order: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    demand, price, unit_cost, order_cost, holding_cost, shortage_cost, capacity = parameters
    stock = min(state[0] + order, capacity)
    wanted = rng.poisson(demand)
    sold = min(stock, wanted)
    state[0] = stock - sold
    costs = unit_cost * order + order_cost * (order > 0) + holding_cost * state[0] + shortage_cost * (wanted - sold)
    return price * sold - costs, False


def _orders_that_fit(state: np.ndarray, parameters: np.ndarray, mask: np.ndarray) -> None:
    for order in range(len(mask)):
        mask[order] = order == 0 or state[0] + order <= parameters[6]


def inventory(capacity: int = 20, **changes: float) -> Simulator:
    """Each period: order what fits, meet a Poisson demand, and pay for what is left over or short."""
    costs = {"price": 5.0, "unit_cost": 2.0, "order_cost": 3.0, "holding_cost": 1.0, "shortage_cost": 2.0}
    parameters = _changed({"demand": 5.0, **costs, "capacity": capacity}, changes)
    levels = spaces.Discrete(capacity + 1)
    return Simulator(_empty_shelf, _trade, levels, spaces.Discrete(capacity + 1), parameters, 100, _orders_that_fit)


def _half_full(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = rng.uniform(0.4, 0.6)
    state[1] = 0.0


def _release(state: np.ndarray, gate: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    inflow, volatility, gate_flow, flood_cost = parameters
    state[1] = min(max(0.8 * state[1] + 0.6 * rng.standard_normal(), -3.0), 3.0)
    released = min(gate * gate_flow, state[0])
    # Power grows with the head of water. The turbine takes two gates' worth, and the rest is spilt.
    power = state[0] * min(released / gate_flow, 2.0)
    level = state[0] - released + inflow * math.exp(volatility * state[1])
    state[0] = min(level, 1.0)
    return (-flood_cost, True) if level > 1 else (power, False)


def reservoir(**changes: float) -> Simulator:
    """A dam's level, and how wet the season is. A high level gives more power, and a flood ends the episode."""
    parameters = _changed({"inflow": 0.04, "volatility": 0.3, "gate_flow": 0.025, "flood_cost": 20.0}, changes)
    observations = spaces.Box(np.array([0, -3], np.float32), np.array([1, 3], np.float32))
    return Simulator(_half_full, _release, observations, spaces.Discrete(5), parameters, 200)


# The drone's state: x, y and the tilt, their three rates, and hidden behind those the last two commands.
_X, _Y, _TILT, _X_RATE, _Y_RATE, _TILT_RATE, _LAST_COMMAND = range(7)
_SECONDS = 0.04
_GRAVITY = 9.8


def _near_the_origin(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    for entry in range(_LAST_COMMAND):
        state[entry] = rng.uniform(-1, 1) * (0.5 if entry <= _Y else 0.1)


def _fly(state: np.ndarray, action: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    mass, left_gain, right_gain, wind, delay = parameters
    lift = 0.0
    torque = 0.0
    for rotor in range(2):
        last = _LAST_COMMAND + rotor
        earlier = _LAST_COMMAND + 2 + rotor
        if delay < 1:
            command = action[rotor]
        else:
            command = state[last] if delay < 2 else state[earlier]
        state[earlier] = state[last]
        state[last] = action[rotor]
        thrust = _GRAVITY / 2 * (right_gain if rotor else left_gain) * (1 + 0.9 * command)
        lift += thrust
        torque += thrust if rotor else -thrust
    state[_X_RATE] += _SECONDS * ((wind - lift * math.sin(state[_TILT])) / mass - 0.3 * state[_X_RATE])
    state[_Y_RATE] += _SECONDS * (lift * math.cos(state[_TILT]) / mass - _GRAVITY - 0.3 * state[_Y_RATE])
    state[_TILT_RATE] += _SECONDS * (2.5 * torque / mass - 0.5 * state[_TILT_RATE])
    for entry in (_X, _Y, _TILT):
        state[entry] += _SECONDS * state[entry + _X_RATE]
    if max(abs(state[_X]), abs(state[_Y])) > 2 or abs(state[_TILT]) > 1.2:
        return 0.0, True
    return math.exp(-2 * math.hypot(state[_X], state[_Y])), False


def drone(**changes: float) -> Simulator:
    """Two rotors in a vertical plane. Each of 200 steps pays up to 1, at the origin, and a crash ends the episode."""
    parameters = _changed({"mass": 1.0, "left_gain": 1.0, "right_gain": 1.0, "wind": 0.0, "delay": 0.0}, changes)
    observations = spaces.Box(-np.inf, np.inf, (6,))
    commands = spaces.Box(-1, 1, (2,))
    return Simulator(_near_the_origin, _fly, observations, commands, parameters, 200, state_size=10)


def _changed(defaults: dict[str, float], changes: dict[str, float]) -> dict[str, float]:
    if unknown := changes.keys() - defaults.keys() - {"render_mode"}:
        raise TypeError(f"There is no parameter {min(unknown)!r}. There are: {', '.join(defaults)}.")
    return defaults | {name: float(changes[name]) for name in changes.keys() & defaults.keys()}
