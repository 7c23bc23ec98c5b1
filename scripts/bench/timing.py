"""Times two pieces of work side by side. It needs only NumPy and Gymnasium, as the other libraries' environment has."""

import os
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np

# Sets up some work, untimed, and gives a function that does it and returns the number of steps made.
Work = Callable[[], Callable[[], int]]


def cpu_seconds() -> float:
    """Of this process and its finished children. Other work on the machine disturbs it less than it does the clock."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _seconds_per_step(work: Work, clock: Callable[[], float]) -> float:
    run = work()
    began = clock()
    n_steps = run()
    return (clock() - began) / n_steps


def compare(
    work: Work, baseline: Work, n_rounds: int, clock: Callable[[], float] = cpu_seconds
) -> tuple[float, float, float]:
    """The medians of each one's seconds per step, and of how many times faster ``work`` is, over alternating rounds."""
    rounds = [(_seconds_per_step(work, clock), _seconds_per_step(baseline, clock)) for _ in range(n_rounds)]
    ours, theirs = np.transpose(rounds)
    return float(np.median(ours)), float(np.median(theirs)), float(np.median(theirs / ours))


def textbook(env_id: str, n_steps: int) -> Work:
    """Epsilon-greedy Q-learning in NumPy, on the environment with no wrapper at all."""

    def set_up() -> Callable[[], int]:
        env = gym.make(env_id).unwrapped
        limit = gym.spec(env_id).max_episode_steps
        generator = np.random.default_rng(1)
        q_table = np.zeros((env.observation_space.n, env.action_space.n))  # type: ignore[attr-defined]

        def run() -> int:
            (state, _) = env.reset(seed=0)
            age = 0
            for step in range(n_steps):
                if generator.random() < max(0.1, 1 - 1.8 * step / n_steps):
                    action = int(generator.integers(q_table.shape[1]))
                else:
                    action = int(np.argmax(q_table[state]))
                reached, reward, terminated, _, _ = env.step(action)
                target = float(reward) + (0.0 if terminated else 0.99 * np.max(q_table[reached]))
                q_table[state, action] += 0.1 * (target - q_table[state, action])
                state = reached
                age = age + 1
                if terminated or age == limit:
                    (state, _) = env.reset()
                    age = 0
            return n_steps

        return run

    return set_up
