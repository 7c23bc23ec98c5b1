"""Ranks the actions of a state, and chooses among them."""

import numpy as np

from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.streams import next_word

TIED = -1


@inline
def rank(scores: np.ndarray, row: int | np.uint64) -> tuple[float, float, int]:
    """The best and the worst score of a row, and the leading action or ``TIED``."""
    best = worst = scores[row, 0]
    runner_up, leader = -np.inf, 0
    for action in range(1, scores.shape[1]):
        score = scores[row, action]
        leader = action if score > best else leader
        best, runner_up, worst = max(best, score), max(runner_up, min(best, score)), min(worst, score)
    return best, worst, TIED if runner_up == best else leader


@inline
def epsilon_greedy(scores: np.ndarray, row: int | np.uint64, leader: int, epsilon: float, stream: np.ndarray) -> int:
    """A uniform action with probability ``epsilon``, and otherwise one of the best at random."""
    word = next_word(stream)
    coin, pick = np.int64(word >> np.uint64(32)), np.int64(word & np.uint64(0xFFFFFFFF))
    n_actions = scores.shape[1]
    if coin < epsilon * 2.0**32:
        return (pick * n_actions) >> 32
    if leader != TIED:
        return leader
    best, n_tied = rank(scores, row)[0], 0
    for action in range(n_actions):
        n_tied += scores[row, action] == best
    n_to_pass = (pick * n_tied) >> 32
    for action in range(n_actions):
        n_to_pass -= scores[row, action] == best
        if n_to_pass < 0:
            return action
    return 0  # Only scores of NaN come here, and the update reports those.
