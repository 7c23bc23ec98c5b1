"""
The compiled side of a ball, for the learner and for the planner:

    Q(s, a) = min over q in the ball of sum_i q_i * (r_i + gamma * V(s'_i))

One sample gives no unbiased target for that. So the learner counts each pair's outcomes, and steps toward the backup of
their frequencies.
"""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import implements, inline
from sb3_robust.kernels.sets import interface, outcomes
from sb3_robust.kernels.sets.balls.shared import Extras, call_ball
from sb3_robust.kernels.sets.interface import Model
from sb3_robust.kernels.sets.outcomes import COUNT, ENDED, MEAN_REWARD, REACHED, OutcomeIndex

MAX_REWARDS = 16
"""For each next state and ending. Further rewards are merged into the nearest."""
# The rows of SeenBall.work.
_P, _Z, _Q = range(3)


class SeenBall(NamedTuple):
    """A ball around the frequencies that a learner has counted."""

    gamma: float
    function: int
    radii: np.ndarray
    """One, or one for each pair."""
    n_actions: int
    seen: OutcomeIndex
    work: np.ndarray
    """Rows for p, z and q."""
    extras: Extras


class KnownBall(NamedTuple):
    """A ball around a table's probabilities."""

    gamma: float
    function: int
    radii: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    worst: np.ndarray
    """q, for each entry of the table."""
    returns: np.ndarray
    search_errors: np.ndarray
    extras: Extras


@inline
def _worst_mean(
    ball: SeenBall | KnownBall, pair: int | np.int64, p: np.ndarray, z: np.ndarray, q: np.ndarray
) -> tuple[float, float]:
    """The least ``q . z``, and the error of the search."""
    if len(p) == 1:
        q[0] = 1.0
        return z[0], 0.0
    radius = ball.radii[0]
    if len(ball.radii) > 1:
        radius = ball.radii[pair]
    error = call_ball(ball.function, (p, z, radius, q, ball.extras))
    mean = 0.0
    for outcome in range(len(p)):
        mean += q[outcome] * z[outcome]
    return mean, error


@implements(interface.record_outcome, SeenBall)
def _record_outcome(ball: SeenBall, state: int, action: int, reward: float, reached: int, ended: bool) -> None:
    seen = ball.seen
    pair = state * ball.n_actions + action
    row = seen.latest[pair]
    nearest = -1
    least_gap = np.inf
    n_rewards = 0
    while row >= 0 and least_gap > 0:
        if seen.keys[row, REACHED] == reached and seen.keys[row, ENDED] == ended:
            gap = abs(seen.rewards[row, MEAN_REWARD] - reward)
            n_rewards += 1
            if gap < least_gap:
                nearest = row
                least_gap = gap
        row = seen.earlier[row]
    if least_gap > 0 and n_rewards < MAX_REWARDS:
        nearest = outcomes.add_row(seen, pair, state, action, reached, ended)
    outcomes.count_reward(seen, nearest, reward)


@implements(interface.room_left, SeenBall)
def _room_left(ball: SeenBall) -> int:
    return outcomes.n_spare(ball.seen)


@implements(interface.adversary_value, SeenBall)
def _adversary_value(ball: SeenBall, values: np.ndarray, legal: np.ndarray | None, state: int, action: int) -> float:
    seen = ball.seen
    work = ball.work
    pair = state * ball.n_actions + action
    row = seen.latest[pair]
    n = 0
    total = 0.0
    while row >= 0:
        work[_P, n] = seen.rewards[row, COUNT]
        work[_Z, n] = outcomes.return_of(seen, row, ball.gamma, values)
        ball.extras.next_states[n] = seen.keys[row, REACHED]
        total += seen.rewards[row, COUNT]
        n += 1
        row = seen.earlier[row]
    for outcome in range(n):
        work[_P, outcome] /= total
    mean, _ = _worst_mean(ball, pair, work[_P, :n], work[_Z, :n], work[_Q, :n])
    return mean


@implements(interface.target, SeenBall)
def _target(ball: SeenBall, reward: float, next_value: float, adversary: float) -> float:
    return adversary


@implements(interface.backup, KnownBall)
def _backup(ball: KnownBall, model: Model, values: np.ndarray, pair: np.uint64, diverted: float) -> float:
    table = model.table
    extras = ball.extras
    first = table.offsets[pair]
    end = table.offsets[pair + np.uint64(1)]
    for entry in range(first, end):
        ball.returns[entry - first] = table.rewards[entry] + ball.gamma * values[model.successors[entry]]
        extras.next_states[entry - first] = table.next_states[entry]
        if len(ball.lower):
            extras.lower[entry - first] = ball.lower[entry]
            extras.upper[entry - first] = ball.upper[entry]
    p = table.probabilities[first:end]
    q = ball.worst[first:end]
    z = ball.returns[: end - first]
    mean, search_error = _worst_mean(ball, np.int64(pair), p, z, q)
    ball.search_errors[pair] = search_error
    return mean
