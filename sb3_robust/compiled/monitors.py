"""Brings SB3's Monitors and their files up to date with steps that were made compiled."""

import sys
import time
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_robust.kernels.jit import kernel

# Monitor adds rewards with sum(), which compensates for rounding from Python 3.12 on.
_SUM_COMPENSATES = sys.version_info >= (3, 12)
_FEW_STEPS = 512


@kernel
def _sum_episodes(rewards: np.ndarray, env: int, last_steps: np.ndarray, returns: np.ndarray) -> None:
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


def _add_episodes(monitor: Monitor, rewards: np.ndarray, env: int, last_steps: np.ndarray) -> tuple[Any, Any]:
    returns = np.zeros(len(last_steps))
    lengths = last_steps + 1
    unfinished = 0
    if len(last_steps):
        lengths[1:] = last_steps[1:] - last_steps[:-1]
        _sum_episodes(rewards, env, last_steps, returns)
        first_episode = monitor.rewards + rewards[: last_steps[0] + 1, env].tolist()
        returns[0] = sum(first_episode)
        lengths[0] = len(first_episode)
        # Equal returns share one Python float, which halves what Monitor's lists cost.
        distinct = np.unique(returns)
        monitor.episode_returns.extend(distinct.astype(object)[distinct.searchsorted(returns)].tolist())
        monitor.episode_lengths.extend(lengths.tolist())
        monitor.episode_times.extend([time.time() - monitor.t_start] * len(last_steps))
        monitor.rewards = []
        unfinished = last_steps[-1] + 1
    monitor.rewards.extend(rewards[unfinished:, env].tolist())
    monitor.total_steps += len(rewards)
    return returns, lengths


def _add_few_steps(
    monitors: list[Monitor | None], rewards: np.ndarray, endings: np.ndarray
) -> tuple[list[float], list[int]]:
    """The return and the length of each ending. On short lists, Python is quicker than the calls of NumPy are."""
    by_env = rewards.T.tolist()
    firsts = [0] * len(monitors)
    returns = []
    lengths = []
    now = time.time()
    for step, env in endings.tolist():
        monitor = monitors[env]
        if monitor:
            episode = monitor.rewards + by_env[env][firsts[env] : step + 1]
        else:
            episode = []
        firsts[env] = step + 1
        returns.append(sum(episode))
        lengths.append(len(episode))
        if monitor:
            monitor.rewards = []
            monitor.episode_returns.append(returns[-1])
            monitor.episode_lengths.append(lengths[-1])
            monitor.episode_times.append(now - monitor.t_start)
    for monitor, own, first in zip(monitors, by_env, firsts, strict=True):
        if monitor:
            monitor.rewards += own[first:]
            monitor.total_steps += len(own)
    return returns, lengths


def _add_many_steps(
    monitors: list[Monitor | None], rewards: np.ndarray, endings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same as :func:`_add_few_steps`."""
    last_steps, envs = endings.T
    returns = np.zeros(len(envs))
    lengths = np.zeros(len(envs), dtype=np.int64)
    if len(monitors) > 1:
        order = np.argsort(envs, kind="stable")
    else:
        order = np.arange(len(envs))
    firsts = np.searchsorted(envs[order], np.arange(len(monitors) + 1))
    for env, monitor in enumerate(monitors):
        if monitor:
            own = order[firsts[env] : firsts[env + 1]]
            returns[own], lengths[own] = _add_episodes(monitor, rewards, env, last_steps[own])
    return returns, lengths


def update_monitors(
    monitors: list[Monitor | None], rewards: np.ndarray, endings: np.ndarray, n_recent: int
) -> list[dict[str, float]]:
    """
    Return the ``info["episode"]`` of the most recent episodes.

    :param rewards: ``[step, env]``.
    :param endings: The step and the environment of each episode that has ended.
    """
    add_steps = _add_few_steps if len(rewards) <= _FEW_STEPS else _add_many_steps
    returns, lengths = map(np.asarray, add_steps(monitors, rewards, endings))
    envs = endings[:, 1]

    writers = [monitor.results_writer for monitor in monitors if monitor and monitor.results_writer]
    monitored = np.flatnonzero(lengths)
    wanted = monitored if writers else monitored[-n_recent:]
    episodes = []
    for env, total, length in zip(*(each[wanted].tolist() for each in (envs, returns, lengths)), strict=True):
        monitor = monitors[env]
        assert monitor is not None
        # Stamped one by one, since SB3 orders the rows of Monitor files by their times.
        episodes.append({"r": round(total, 6), "l": length, "t": round(time.time() - monitor.t_start, 6)})
        if monitor.results_writer:
            monitor.results_writer.logger.writerow(episodes[-1])
    for writer in writers:
        writer.file_handler.flush()
    return episodes[-n_recent:]
