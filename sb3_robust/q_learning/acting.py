"""How robust Q-learning acts: epsilon-greedily, among the legal actions."""

import numpy as np

from sb3_robust.base.online import update_interface
from sb3_robust.kernels.greedy import epsilon_greedy
from sb3_robust.kernels.jit import implements
from sb3_robust.q_learning.arrays import TableArrays, refresh_state


@implements(update_interface.act, TableArrays)
def _act(arrays: TableArrays, state: int, epsilon: float, stream: np.ndarray) -> int:
    row = np.uint64(state)
    return epsilon_greedy(arrays.q_table, row, arrays.legal, row, arrays.greedy_actions[row], epsilon, stream)


@implements(update_interface.set_mask, TableArrays)
def _set_mask(arrays: TableArrays, state: int, masks: np.ndarray, env: int) -> None:
    has_changed = update_interface.remember_mask(arrays.legal, arrays.mask_memory, state, masks, env)  # type: ignore[arg-type]
    if has_changed:
        refresh_state(arrays, state)
