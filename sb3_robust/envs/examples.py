"""Two simulators, registered as ``sb3_robust/Inventory-v0`` and ``sb3_robust/Reservoir-v0``."""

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
    state[0], state[1] = rng.uniform(0.4, 0.6), 0.0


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


def _changed(defaults: dict[str, float], changes: dict[str, float]) -> dict[str, float]:
    if unknown := changes.keys() - defaults.keys() - {"render_mode"}:
        raise TypeError(f"There is no parameter {min(unknown)!r}. There are: {', '.join(defaults)}.")
    return {name: changes.get(name, value) for name, value in defaults.items()}
