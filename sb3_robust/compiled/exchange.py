"""What passes between a network and all of its environments on one step, whether those are compiled or in Python."""

from typing import NamedTuple

import numpy as np

from sb3_robust.compiled.faults import Faults
from sb3_robust.compiled.interface import ELAPSED, TIME_LIMIT
from sb3_robust.kernels.jit import inline

GOES_ON, TERMINATED, TRUNCATED = range(3)


class Exchange(NamedTuple):
    """Each array has a row for each environment. As in a VecEnv, an episode that ends is followed by a reset."""

    actions: np.ndarray
    """In the environment's units. A discrete action is its index alone."""
    observations: np.ndarray
    last_observations: np.ndarray
    """Where an episode has ended, the one that it ended on."""
    rewards: np.ndarray
    endings: np.ndarray
    positions: np.ndarray
    """``[env, range]``: the standard position of the episode's draw."""

    @staticmethod
    def between(actuators: Faults, sensors: Faults, n_ranges: int) -> "Exchange":
        n_envs = len(sensors.vectors)
        return Exchange(
            actions=actuators.vectors,
            observations=sensors.vectors,
            last_observations=np.zeros_like(sensors.vectors),
            rewards=np.zeros(n_envs),
            endings=np.zeros(n_envs, np.int8),
            positions=np.zeros((n_envs, n_ranges)),
        )


@inline
def count_step_on_clock(exchange: Exchange, clocks: np.ndarray, env: int) -> bool:
    """Apply the time limit. Return whether the episode has ended, and then keep its last observation."""
    clocks[env, ELAPSED] += 1
    if exchange.endings[env] == GOES_ON and clocks[env, ELAPSED] >= clocks[env, TIME_LIMIT]:
        exchange.endings[env] = TRUNCATED
    if exchange.endings[env] == GOES_ON:
        return False
    for entry in range(exchange.observations.shape[1]):
        exchange.last_observations[env, entry] = exchange.observations[env, entry]
    clocks[env, ELAPSED] = 0
    return True
