"""The compiled loop: what ``DummyVecEnv.step`` and the learn loop do, step after step."""

from typing import NamedTuple

import numpy as np

from sb3_robust.base.online.update_interface import act, add_to_tally, has_room, see_mask, update
from sb3_robust.compiled import interface as compiled_envs
from sb3_robust.compiled.interface import ELAPSED, TIME_LIMIT
from sb3_robust.kernels.encoders import Locator
from sb3_robust.kernels.jit import inline, kernel

# Entries of Record.counts.
N_STEPS, N_EPISODES, HAS_DIVERGED = range(3)


class Record(NamedTuple):
    """What the loop has done. It is kept in arrays, so that it survives an error in a user's function."""

    counts: np.ndarray
    """Of the vector steps that are complete."""
    states: np.ndarray
    """What the learner knows each environment's observation by."""
    actions: np.ndarray
    rewards: np.ndarray
    """``[step, env]``, as Monitor sees them."""
    endings: np.ndarray
    """The step and the environment of each episode that has ended."""
    starts: np.ndarray
    """A ring of the latest first observations, each followed by its mask."""


class Schedule(NamedTuple):
    rates: np.ndarray
    """Epsilon, alpha and beta, for each step."""
    n_steps: int
    max_episodes: int


@inline
def _append_mask(masks: np.ndarray | None, env: int, start: np.ndarray) -> None:
    if masks is not None:
        for action in range(masks.shape[1]):
            start[len(start) - masks.shape[1] + action] = masks[env, action]


@inline
def _count(n_envs: int | None) -> int:
    if n_envs is None:
        return 1
    return n_envs


@kernel
def run_steps(
    arrays: tuple,
    envs: tuple,
    clocks: np.ndarray,
    masks: np.ndarray | None,
    locator: Locator,
    record: Record,
    schedule: Schedule,
    stream: np.ndarray,
    tally: np.ndarray,
    given_count: int | None,
) -> None:
    """
    :param given_count: The number of environments. None is 1, known at compile time, which makes a quick step quicker.
    """
    states = record.states
    rates = schedule.rates
    n_envs = _count(given_count)
    for env in range(n_envs):
        compiled_envs.read_mask(envs, env, masks)
    step = n_episodes = ring = 0
    while step < schedule.n_steps and n_episodes < schedule.max_episodes and has_room(arrays, n_envs):
        epsilon = rates[0, step]
        alpha = rates[1, step]
        beta = rates[2, step]
        for env in range(n_envs):
            see_mask(arrays, states[env], masks, env)
            record.actions[env] = act(arrays, states[env], epsilon, stream)
        for env in range(n_envs):
            state = states[env]
            action = record.actions[env]
            reward, terminated = compiled_envs.step(envs, env, action, masks)
            # Before any other write, after which the compiler would have to read the state from memory again.
            reached = compiled_envs.observe(envs, env, locator, state)
            record.rewards[step, env] = reward
            if not terminated:
                compiled_envs.read_mask(envs, env, masks)
                see_mask(arrays, reached, masks, env)
            reward = np.float64(np.float32(reward))  # As DummyVecEnv rounds it.
            error, step_size = update(arrays, state, action, reward, reached, terminated, alpha, beta, stream)
            if np.isnan(error):
                record.counts[HAS_DIVERGED] = True
                return
            add_to_tally(tally, error, step_size)
            clocks[env, ELAPSED] += 1
            if terminated or clocks[env, ELAPSED] >= clocks[env, TIME_LIMIT]:
                compiled_envs.reset(envs, env)
                reached = compiled_envs.observe(envs, env, locator, reached)
                clocks[env, ELAPSED] = 0
                compiled_envs.read_mask(envs, env, masks)
                compiled_envs.copy_point(envs, env, record.starts[ring])
                _append_mask(masks, env, record.starts[ring])
                record.endings[n_episodes, 0] = step
                record.endings[n_episodes, 1] = env
                n_episodes = n_episodes + 1
                ring = ring + 1 if ring + 1 < len(record.starts) else 0
            states[env] = reached
        step += 1
        record.counts[N_STEPS] = step
        record.counts[N_EPISODES] = n_episodes
