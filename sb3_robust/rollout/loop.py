"""The compiled loop: what ``DummyVecEnv.step`` and the learn loop do, step after step."""

import sys
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.envs.table import pick
from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.streams import next_uniform
from sb3_robust.rollout.learner import act, add_to_tally, has_room, update

# Columns of Envs.status.
STATE, ELAPSED, TIME_LIMIT, FIRST_PAIR, FIRST_START, END_START, ACTION = range(7)
# Columns of Envs.endings.
ENDING_STEP, ENDING_ENV, NEXT_START = range(3)
# Monitor adds rewards with sum(), which compensates for rounding from Python 3.12 on.
_SUM_COMPENSATES = sys.version_info >= (3, 12)


class Tables(NamedTuple):
    """The environments' tables, end to end."""

    n_actions: int
    offsets: np.ndarray
    cumulative: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    start_cumulative: np.ndarray
    start_states: np.ndarray


class Envs(NamedTuple):
    status: np.ndarray
    streams: np.ndarray
    rewards: np.ndarray
    """``[step, env]``, as Monitor sees them."""
    endings: np.ndarray


@inline
def _run_steps(
    arrays: Any,
    tables: Tables,
    envs: Envs,
    n_envs: int,
    rates: np.ndarray,
    n_steps: int,
    max_episodes: int,
    stream: np.ndarray,
    tally: np.ndarray,
) -> tuple[int, int, bool]:
    status = envs.status
    step = n_episodes = 0
    diverged = False
    while step < n_steps and n_episodes < max_episodes and not diverged and has_room(arrays, n_envs):
        epsilon, alpha, beta = rates[0, step], rates[1, step], rates[2, step]
        for env in range(n_envs):
            status[env, ACTION] = act(arrays, status[env, STATE], epsilon, stream)
        for env in range(n_envs):
            state, action = status[env, STATE], status[env, ACTION]
            pair = np.uint64(status[env, FIRST_PAIR] + state * tables.n_actions + action)
            first, end = tables.offsets[pair], tables.offsets[pair + np.uint64(1)]
            draw = next_uniform(envs.streams[env])
            entry = np.uint64(first if end - first == 1 else pick(tables.cumulative, first, end, draw))
            reached, terminated = tables.next_states[entry], tables.terminated[entry]
            envs.rewards[step, env] = tables.rewards[entry]
            if not diverged:
                reward = np.float64(np.float32(tables.rewards[entry]))  # As DummyVecEnv rounds it.
                error, step_size = update(arrays, state, action, reward, reached, terminated, alpha, beta, stream)
                diverged = np.isnan(error)
                if not diverged:
                    add_to_tally(tally, error, step_size)
            status[env, ELAPSED] += 1
            if terminated or status[env, ELAPSED] >= status[env, TIME_LIMIT]:
                draw = next_uniform(envs.streams[env])
                start = pick(tables.start_cumulative, status[env, FIRST_START], status[env, END_START], draw)
                reached, status[env, ELAPSED] = tables.start_states[start], 0
                ending = envs.endings[n_episodes]
                ending[ENDING_STEP], ending[ENDING_ENV], ending[NEXT_START] = step, env, reached
                n_episodes += 1
            status[env, STATE] = reached
        step += 1
    return step, n_episodes, diverged


@kernel
def run_steps(
    arrays: Any,
    tables: Tables,
    envs: Envs,
    rates: np.ndarray,
    n_steps: int,
    max_episodes: int,
    stream: np.ndarray,
    tally: np.ndarray,
) -> tuple[int, int, bool]:
    """Return the number of vector steps made, that of episodes ended, and whether learning diverged."""
    if len(envs.status) == 1:  # A copy of the loop for a constant count is markedly faster.
        return _run_steps(arrays, tables, envs, 1, rates, n_steps, max_episodes, stream, tally)
    return _run_steps(arrays, tables, envs, len(envs.status), rates, n_steps, max_episodes, stream, tally)


@kernel
def sum_episodes(rewards: np.ndarray, env: int, last_steps: np.ndarray, returns: np.ndarray) -> None:
    """The returns of the episodes between consecutive ``last_steps``, as Python's ``sum`` rounds them."""
    for episode in range(1, len(last_steps)):
        total = lost = 0.0
        for step in range(last_steps[episode - 1] + 1, last_steps[episode] + 1):
            reward = rewards[step, env]
            rounded = total + reward
            if _SUM_COMPENSATES:
                lost += (total - rounded) + reward if abs(total) >= abs(reward) else (reward - rounded) + total
            total = rounded
        returns[episode] = total + lost
