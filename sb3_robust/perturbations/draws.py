"""How DomainRandomization draws. The wrapper and the compiled rollouts all call these functions."""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.pointers import generator_at
from sb3_robust.perturbations.adversary import N_HARD_POINTS, N_NEIGHBOURS, find_hard_points

# A range's scale is the sum of those that apply.
LOG = 1
WHOLE = 2
_LOW, _HIGH, _SCALE = range(3)
# Of the episodes that have ended, of the current one's steps, and of all steps since the hard points were found. Then
# the number of episodes at that time, or SHARED if a SharedAdversary finds them. And how many that has taken.
N_EPISODES, N_STEPS, _STEPS_SINCE_UPDATE, UPDATED_AT, N_TAKEN = range(5)
SHARED = -1
REMEMBERED = 100
# A lone wrapper updates it after so many episodes, whenever they have grown by half, and then every so many steps.
_FIRST_EPISODES = 5
_STEPS_BETWEEN_HARD_POINTS = 20_000
_LOWEST_RETURN = -1e30


class Draws(NamedTuple):
    """Each array has a row for each environment. A position is a place within a range, from 0 to 1."""

    ranges: np.ndarray
    """``[env, name]``: the low end, the high end, and the scale."""
    adversary: np.ndarray
    values: np.ndarray
    """``[env, name]``: the current draw."""
    episode: np.ndarray
    """The current draw's positions, and last the episode's return so far."""
    history: np.ndarray
    """A ring of the latest ``episode`` rows."""
    hard_points: np.ndarray
    """What ``find_hard_points`` fills."""
    neighbours: np.ndarray
    """Scratch for it."""
    counts: np.ndarray

    @staticmethod
    def start(ranges: np.ndarray, adversary: np.ndarray) -> "Draws":
        n_envs, n_names = ranges.shape[:2]
        return Draws(
            ranges,
            adversary,
            np.zeros((n_envs, n_names)),
            np.zeros((n_envs, n_names + 1)),
            np.zeros((n_envs, REMEMBERED, n_names + 1)),
            np.zeros((n_envs, N_HARD_POINTS + 1, n_names + 1)),
            np.zeros((n_envs, N_NEIGHBOURS, 2)),
            np.zeros((n_envs, 5), dtype=np.int64),
        )

    def take_episodes(self) -> np.ndarray:
        """The rows of the history that are new since the last call."""
        n_episodes = self.counts[:, N_EPISODES, np.newaxis]
        ages = (n_episodes - 1 - np.arange(REMEMBERED)) % REMEMBERED
        is_new = ages < n_episodes - self.counts[:, N_TAKEN, np.newaxis]
        self.counts[:, N_TAKEN] = self.counts[:, N_EPISODES]
        return self.history[is_new]

    def set_hard_points(self, hard_points: np.ndarray) -> None:
        self.hard_points[:] = hard_points
        self.counts[:, UPDATED_AT] = SHARED


@inline
def value_at(low: float, high: float, scale: float, position: float) -> float:
    is_whole = int(scale) & WHOLE
    top = high + 1 if is_whole else high  # Rounding down then gives the high end its share.
    if int(scale) & LOG:
        value = math.exp(math.log(low) + position * (math.log(top) - math.log(low)))
    else:
        value = low + position * (top - low)
    return min(max(math.floor(value) if is_whole else value, low), high)


@inline
def standard_position(draws: Draws, env: int, name: int) -> float:
    """Where the current draw lies in a range, centred, and scaled to unit variance under uniform draws."""
    low = draws.ranges[env, name, _LOW]
    high = draws.ranges[env, name, _HIGH]
    position = draws.episode[env, name] if low < high else 0.5
    if draws.ranges[env, name, _SCALE] == WHOLE:
        position = (draws.values[env, name] - low + 0.5) / (high - low + 1)
    return (position - 0.5) * math.sqrt(12)


@inline
def count_step(draws: Draws, env: int, reward: float) -> None:
    draws.episode[env, -1] += reward
    draws.counts[env, N_STEPS] += 1


def count_steps(draws: Draws, total_reward: float, n_steps: int) -> None:
    """For a wrapper whose steps were made without it."""
    draws.episode[0, -1] += total_reward
    draws.counts[0, N_STEPS] += n_steps


@inline
def _remember(draws: Draws, env: int) -> None:
    episode = draws.episode[env]
    counts = draws.counts[env]
    if not abs(episode[-1]) < -_LOWEST_RETURN:  # An episode that diverged is the worst.
        episode[-1] = _LOWEST_RETURN
    for entry in range(len(episode)):
        draws.history[env, counts[N_EPISODES] % REMEMBERED, entry] = episode[entry]
    counts[N_EPISODES] += 1
    counts[_STEPS_SINCE_UPDATE] += counts[N_STEPS]


@inline
def _is_time_to_update(counts: np.ndarray) -> bool:
    if counts[UPDATED_AT] == SHARED or counts[N_EPISODES] < _FIRST_EPISODES:
        return False
    has_grown = counts[UPDATED_AT] < REMEMBERED and 2 * counts[N_EPISODES] >= 3 * counts[UPDATED_AT]
    is_all_new = counts[N_EPISODES] - counts[UPDATED_AT] >= 20 * REMEMBERED
    return has_grown or is_all_new or counts[_STEPS_SINCE_UPDATE] >= _STEPS_BETWEEN_HARD_POINTS


@inline
def draw_next(draws: Draws, env: int, generator: np.random.Generator) -> None:
    """Remember the episode that is over, and fill ``values`` for the next."""
    episode = draws.episode[env]
    counts = draws.counts[env]
    ranges = draws.ranges[env]
    if counts[N_STEPS] > 0:
        _remember(draws, env)
    counts[N_STEPS] = 0
    episode[-1] = 0.0
    chosen = -1
    if draws.adversary[env] > 0:
        if _is_time_to_update(counts):
            history = draws.history[env, : min(counts[N_EPISODES], REMEMBERED)]
            find_hard_points(history, draws.hard_points[env], draws.neighbours[env], generator)
            counts[UPDATED_AT] = counts[N_EPISODES]
            counts[_STEPS_SINCE_UPDATE] = 0
        if counts[UPDATED_AT] != 0 and generator.random() < draws.adversary[env]:
            chosen = int(generator.random() * N_HARD_POINTS)
    for name in range(len(ranges)):
        if chosen < 0:
            episode[name] = generator.random()
        else:
            episode[name] = draws.hard_points[env, chosen, name]
        draws.values[env, name] = value_at(ranges[name, _LOW], ranges[name, _HIGH], ranges[name, _SCALE], episode[name])


@kernel
def draw_once(draws: Draws, generator: int) -> None:
    """For the wrapper. Python's own exp might round otherwise than the compiled rollout's."""
    draw_next(draws, 0, generator_at(generator))
