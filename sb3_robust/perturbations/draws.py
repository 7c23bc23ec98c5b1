"""How DomainRandomization draws. The wrapper and the compiled rollout both call these functions."""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.pointers import generator_at

SCALES = ("linear", "log", "int")
_LINEAR, _LOG, _INT = range(3)
_LOW, _HIGH, _SCALE = range(3)
N_EPISODES, N_STEPS = range(2)
# The adversary waits for so many episodes, remembers so many, and returns to the worst fifth of them.
_FIRST_EPISODES, _REMEMBERED, _WORST_ONE_IN = 20, 100, 5
_NOISE = 0.1


class Draws(NamedTuple):
    """Each array has a row for each environment. A position is a place within a range, from 0 to 1."""

    ranges: np.ndarray
    """``[env, name]``: the low end, the high end, and the index of the scale."""
    adversary: np.ndarray
    values: np.ndarray
    """``[env, name]``: the current draw."""
    episode: np.ndarray
    """The current draw's positions, and last the episode's return so far."""
    history: np.ndarray
    """A ring of the latest ``episode`` rows."""
    counts: np.ndarray
    """Of the episodes that have ended, and of the current one's steps."""

    @staticmethod
    def start(ranges: np.ndarray, adversary: np.ndarray) -> "Draws":
        n_envs, n_names = ranges.shape[:2]
        records = np.zeros((n_envs, n_names + 1)), np.zeros((n_envs, _REMEMBERED, n_names + 1))
        return Draws(ranges, adversary, np.zeros((n_envs, n_names)), *records, np.zeros((n_envs, 2), dtype=np.int64))


@inline
def value_at(low: float, high: float, scale: float, position: float) -> float:
    if scale == _INT:
        value = low + math.floor(position * (high - low + 1))
    elif scale == _LOG:
        value = math.exp(math.log(low) + position * (math.log(high) - math.log(low)))
    else:
        value = low + position * (high - low)
    return min(max(value, low), high)


@inline
def _nth_worst(history: np.ndarray, n_rows: int, rank: int) -> int:
    """The row whose return has so many others below it. Of equal returns, the earlier row is the lower."""
    for row in range(n_rows):
        n_below = 0
        for other in range(n_rows):
            n_below += (history[other, -1] < history[row, -1]) | (
                (history[other, -1] == history[row, -1]) & (other < row)
            )
        if n_below == rank:
            return row
    return 0


@inline
def count_step(draws: Draws, env: int, reward: float) -> None:
    draws.episode[env, -1] += reward
    draws.counts[env, N_STEPS] += 1


@inline
def draw_next(draws: Draws, env: int, generator: np.random.Generator) -> None:
    """Remember the episode that is over, and fill ``values`` for the next."""
    episode, history, counts, ranges = draws.episode[env], draws.history[env], draws.counts[env], draws.ranges[env]
    if counts[N_STEPS] > 0:
        for entry in range(len(episode)):
            history[counts[N_EPISODES] % _REMEMBERED, entry] = episode[entry]
        counts[N_EPISODES] += 1
    counts[N_STEPS], episode[-1], earlier = 0, 0.0, -1
    if counts[N_EPISODES] >= _FIRST_EPISODES and draws.adversary[env] > 0 and generator.random() < draws.adversary[env]:
        n_rows = min(counts[N_EPISODES], _REMEMBERED)
        earlier = _nth_worst(history, n_rows, int(generator.random() * (n_rows // _WORST_ONE_IN)))
    for name in range(len(ranges)):
        if earlier < 0:
            episode[name] = generator.random()
        else:
            episode[name] = min(max(history[earlier, name] + _NOISE * generator.standard_normal(), 0.0), 1.0)
        draws.values[env, name] = value_at(ranges[name, _LOW], ranges[name, _HIGH], ranges[name, _SCALE], episode[name])


@kernel
def draw_once(draws: Draws, generator: int) -> None:
    """For the wrapper. Python's own exp might round otherwise than the compiled rollout's."""
    draw_next(draws, 0, generator_at(generator))
