"""
Ranks the legal actions of a state, and chooses among them.

``legal`` is a table of masks with the rows of ``scores``, or None. With None, the tests are compiled away.
"""

from typing import Any

import numpy as np

from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.streams import next_word

TIED = -1


@inline
def is_legal(legal: np.ndarray | None, row: int | np.uint64, action: int) -> bool:
    if legal is None:
        return True
    return legal[row, action]


@inline
def count_legal(legal: np.ndarray | None, row: int | np.uint64, n_actions: int) -> int:
    if legal is None:
        return n_actions
    count = 0
    for action in range(n_actions):
        count += legal[row, action]
    return count


@inline
def nth_legal(legal: np.ndarray | None, row: int | np.uint64, n_to_pass: Any) -> int:
    if legal is None:
        return n_to_pass
    for action in range(legal.shape[1]):
        n_to_pass -= legal[row, action]
        if n_to_pass < 0:
            return action
    return 0


@inline
def copy_mask(masks: np.ndarray, env: int, legal: np.ndarray, row: int) -> bool:
    """Write an environment's mask into a row. Return whether that changed it."""
    changed = False
    for action in range(legal.shape[1]):
        changed |= legal[row, action] != masks[env, action]
        legal[row, action] = masks[env, action]
    return changed


@inline
def rank(
    scores: np.ndarray, row: int | np.uint64, legal: np.ndarray | None, mask_row: int | np.uint64
) -> tuple[float, float, int]:
    """The best and the worst score of a row, and the best action or ``TIED``."""
    best = scores[row, 0]
    worst = scores[row, 0]
    if not is_legal(legal, mask_row, 0):
        best = -np.inf
        worst = np.inf
    runner_up = -np.inf
    greedy_action = 0
    for action in range(1, scores.shape[1]):
        if is_legal(legal, mask_row, action):
            score = scores[row, action]
            if score > best:
                greedy_action = action
            runner_up = max(runner_up, min(best, score))
            best = max(best, score)
            worst = min(worst, score)
    if runner_up == best:
        greedy_action = TIED
    return best, worst, greedy_action


@inline
def epsilon_greedy(
    scores: np.ndarray,
    row: int | np.uint64,
    legal: np.ndarray | None,
    mask_row: int | np.uint64,
    greedy_action: int,
    epsilon: float,
    stream: np.ndarray,
) -> int:
    """A uniform legal action with probability ``epsilon``, and otherwise one of the best at random."""
    # One random word gives two draws of 32 bits: whether to explore, and which action to pick.
    word = next_word(stream)
    coin = np.int64(word >> np.uint64(32))
    pick = np.int64(word & np.uint64(0xFFFFFFFF))
    n_actions = scores.shape[1]
    if coin < epsilon * 2.0**32:
        n_legal = count_legal(legal, mask_row, n_actions)
        return nth_legal(legal, mask_row, (pick * n_legal) >> 32)
    if greedy_action != TIED:
        return greedy_action
    best, _, _ = rank(scores, row, legal, mask_row)
    n_tied = 0
    for action in range(n_actions):
        n_tied += is_legal(legal, mask_row, action) & (scores[row, action] == best)
    n_to_pass = (pick * n_tied) >> 32
    for action in range(n_actions):
        n_to_pass -= is_legal(legal, mask_row, action) & (scores[row, action] == best)
        if n_to_pass < 0:
            return action
    return nth_legal(legal, mask_row, 0)  # Only scores of NaN come here, and the update reports those.
