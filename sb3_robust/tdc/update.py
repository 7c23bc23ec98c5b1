"""The update of robust TDC: Wang and Zou, "Online Robust Reinforcement Learning with Model Uncertainty" (2021)."""

import numpy as np

from sb3_robust.base.online import update_interface
from sb3_robust.kernels.jit import implements
from sb3_robust.tdc.acting import importance_weight, step_damping
from sb3_robust.tdc.anchors import record_visit, worst_value
from sb3_robust.tdc.arrays import LinearArrays
from sb3_robust.tdc.values import features_of, next_value, weights_times
from sb3_robust.tdc.weight_changes import has_diverged, project_weights, step_omega, step_theta


@implements(update_interface.update, LinearArrays)
def update(
    arrays: LinearArrays,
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
    gamma = arrays.gamma
    contamination = arrays.state_contamination  # R. The set "action" has 0 here, and its R within V(s').
    # w = target(a | s) / behaviour(a | s), which is 1 in control
    importance = importance_weight(arrays, state, action)
    damping = step_damping(arrays)
    alpha *= damping
    beta *= damping
    record_visit(arrays, state, terminated, stream)

    phi = features_of(arrays, state, action)
    # theta . phi and omega . phi
    value, expected_error = weights_times(arrays, phi)
    # V(s'), which is 0 after termination
    following = next_value(arrays, reached, terminated)
    # W = -log(sum_j exp(-rho * V(j))) / rho, or min_j V(j), over the anchors j
    worst = worst_value(arrays)

    # delta = r + gamma * ((1 - R) * V(s') + R * W) - theta . phi
    delta = reward + gamma * ((1 - contamination) * following.value + contamination * worst.value) - value

    # theta += alpha * w * (delta * phi - gamma * (omega . phi) * ((1 - R) * grad V(s') + R * grad W))
    td_step = alpha * importance * delta
    correction = -alpha * importance * gamma * expected_error
    theta_terms = ((td_step, phi), (correction * (1 - contamination), following), (correction * contamination, worst))

    # omega += beta * ((w * delta - omega . phi) * phi - regularization * omega)
    omega_step = beta * (importance * delta - expected_error)
    omega_decay = beta * arrays.regularization

    if has_diverged(td_step, correction, omega_step):
        return np.nan, alpha
    # Beyond the paper, the other actions' weights move by ``sharing`` times each term, and only phi's entries decay.
    step_theta(arrays, theta_terms)
    step_omega(arrays, phi, omega_step, omega_decay)
    project_weights(arrays)
    return delta, alpha
