"""How robust TDC acts: epsilon-greedily in control, and by the behaviour policy in evaluation."""

import numpy as np

from sb3_robust.base.online import update_interface
from sb3_robust.kernels.greedy import count_legal, epsilon_greedy, is_legal, rank
from sb3_robust.kernels.jit import implements, inline
from sb3_robust.kernels.streams import next_uniform
from sb3_robust.tdc.anchors import refresh_leaf
from sb3_robust.tdc.arrays import BEHAVIOR, TARGET, LinearArrays, is_control
from sb3_robust.tdc.weights import fill_scores


@implements(update_interface.act, LinearArrays)
def _act(arrays: LinearArrays, state: int, epsilon: float, stream: np.ndarray) -> int:
    if is_control(arrays):
        fill_scores(arrays.weights.theta, arrays.indices, arrays.features, state, arrays.scores)
        _, _, greedy_action = rank(arrays.scores, 0, arrays.legal, state)
        return epsilon_greedy(arrays.scores, 0, arrays.legal, state, greedy_action, epsilon, stream)

    _keep_policies_legal(arrays.policies, arrays.is_uniform, arrays.legal, state)
    if len(arrays.epsilon):
        arrays.epsilon[0] = epsilon
    remaining = next_uniform(stream)
    chosen = 0
    # The loop never ends early, which leaves the processor no branch to mispredict.
    for action in range(arrays.policies.shape[2]):
        probability = _behavior_probability(arrays, state, action)
        if (remaining >= 0) & (probability > 0):
            chosen = action
        remaining -= probability
    return chosen


@inline
def _behavior_probability(arrays: LinearArrays, state: int, action: int) -> float:
    probability = arrays.policies[BEHAVIOR, state, action]
    if len(arrays.epsilon) == 0 or not is_legal(arrays.legal, state, action):
        return probability
    epsilon = arrays.epsilon[0]
    n_legal = count_legal(arrays.legal, state, arrays.policies.shape[2])
    return (1 - epsilon) * probability + epsilon / n_legal


@inline
def importance_weight(arrays: LinearArrays, state: int, action: int) -> float:
    if is_control(arrays):
        return 1.0
    return arrays.policies[TARGET, state, action] / _behavior_probability(arrays, state, action)


@inline
def step_damping(arrays: LinearArrays) -> float:
    """The inverse of the largest importance weight that random actions cause, so that none makes a step too long."""
    if len(arrays.epsilon) == 0:
        return 1.0
    n_actions = arrays.policies.shape[2]
    return 1 - arrays.epsilon[0] * (1 - 1 / n_actions)


@implements(update_interface.set_mask, LinearArrays)
def _set_mask(arrays: LinearArrays, state: int, masks: np.ndarray, env: int) -> None:
    has_changed = update_interface.remember_mask(arrays.legal, arrays.mask_memory, state, masks, env)  # type: ignore[arg-type]
    if has_changed and len(arrays.anchors.tree):
        refresh_leaf(arrays, state)


@inline
def _keep_policies_legal(policies: np.ndarray, is_uniform: np.ndarray, legal: np.ndarray | None, state: int) -> None:
    """Spread a uniform policy over the state's legal actions, and refuse any other that does not keep to them."""
    if legal is not None:
        share = 1 / count_legal(legal, state, legal.shape[1])
        for action in range(legal.shape[1]):
            for which in range(2):
                if is_uniform[which]:
                    policies[which, state, action] = share * legal[state, action]
                elif policies[which, state, action] > 0 and not legal[state, action]:
                    raise ValueError("target_policy or behavior_policy takes an illegal action. It must keep to masks.")
            if policies[TARGET, state, action] > 0 and policies[BEHAVIOR, state, action] == 0:
                raise ValueError("behavior_policy must cover target_policy, but never takes one of its legal actions.")
