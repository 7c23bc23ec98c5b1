"""
The update of robust Q-learning: Wang and Zou, "Online Robust Reinforcement Learning with Model Uncertainty" (2021).

The equations here are those of the paper's uncertainty set, "global". Each module of ``sets`` has its own.
"""

import numpy as np

from sb3_robust.base.online import update_interface
from sb3_robust.kernels.jit import implements
from sb3_robust.kernels.sets import interface as sets
from sb3_robust.q_learning.arrays import TableArrays, record_transition, refresh_live_state
from sb3_robust.q_learning.step_sizes import step_size


@implements(update_interface.update, TableArrays)
def update(
    arrays: TableArrays,
    state: int,
    action: int,
    reward: float,
    reached: int,
    terminated: bool,
    alpha: float,
    beta: float,
    stream: np.ndarray,
) -> tuple[float, float]:
    """Learn from one transition. Return the TD error, which is NaN if learning has diverged, and the step size."""
    pair = (np.uint64(state), np.uint64(action))  # Unsigned indices skip the test for negative ones.
    n_visits = arrays.visits[pair]
    record_transition(arrays, state, action, reward, reached, terminated, n_visits == 0)

    # V(s') = max_a Q(s', a), or 0 after termination
    next_value = 0.0 if terminated else arrays.values[np.uint64(reached)]

    # W = min_s V(s) over the states acted from, and at most 0 once an episode has terminated
    worst_value = sets.adversary_value(arrays.uncertainty, arrays.values, arrays.legal, state, action)

    # target = r + gamma * ((1 - R) * V(s') + R * W)
    target = sets.target(arrays.uncertainty, reward, next_value, worst_value)

    # delta = target - Q(s, a)
    delta = target - arrays.q_table[pair]
    if not np.isfinite(delta):
        return np.nan, alpha

    # alpha = (1 + n / visit_horizon) ** -visit_decay, unless the user has given a learning rate
    alpha = step_size(arrays.visit_steps, n_visits, alpha)

    # Q(s, a) += alpha * delta
    arrays.q_table[pair] += alpha * delta

    arrays.visits[pair] = n_visits + 1
    refresh_live_state(arrays, state)
    return delta, alpha
