"""RobustPPO beside SB3's PPO with the same sizes and no randomization, on one thread."""

import subprocess
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from bench.timing import Work, compare
from measure_ppo import problem_named
from sb3_robust import RobustPPO
from sb3_robust.robustness import robustness_grid

N_STEPS = 400_000


def _learning(make_model: Callable[[], PPO], n_steps: int) -> Work:
    """Steps after the first rollout, which loads the kernels."""

    def set_up() -> Callable[[], int]:
        model = make_model()
        before = model.learn(1).num_timesteps
        return lambda: model.learn(n_steps, reset_num_timesteps=False).num_timesteps - before

    return set_up


def _one_call(name: str, n_jobs: int = 1) -> RobustPPO:
    problem = problem_named(name)
    return RobustPPO("MlpPolicy", problem.make, ranges=problem.ranges, n_jobs=n_jobs, seed=0)


def _plain(algorithm: type[PPO], name: str, n_envs: int) -> PPO:
    env = make_vec_env(problem_named(name).make, n_envs, seed=0)
    model = algorithm("MlpPolicy", env, n_steps=4096 // n_envs, batch_size=512, n_epochs=4, seed=0, device="cpu")
    if isinstance(model, RobustPPO):
        model.contamination = 0.0
    return model


def _scoring(model: PPO, make_env: Callable[[], gym.Env], n_episodes: int) -> Work:
    def score() -> int:
        ranges = problem_named("drone").ranges
        return len(robustness_grid(model, make_env, ranges, 8, n_episodes, search=False).table) * n_episodes

    return lambda: score


def comparisons(shrink: int) -> Iterator[tuple[str, Work, str, Work, float | None]]:
    th.set_num_threads(1)
    n_steps = N_STEPS // shrink
    ours = _learning(partial(_plain, RobustPPO, "pole", 128), n_steps)
    yield "CartPole-v1, 128 environments", ours, "PPO", _learning(partial(_plain, PPO, "pole", 128), n_steps // 8), 10
    rows: list[tuple[str, int, int, float | None]] = [("drone", 128, n_steps // 4, None)]
    if find_spec("mujoco"):
        rows += [("quadrotor", 16, n_steps // 10, 2), ("hopper", 16, n_steps // 20, 1.6)]
    for name, n_envs, own_steps, target in rows:
        ours = _learning(partial(_one_call, name), own_steps)
        theirs = _learning(partial(_plain, PPO, name, n_envs), own_steps)
        yield f"the one call, {name}, {n_envs} environments", ours, "PPO", theirs, target

    model = _one_call("drone").learn(n_steps)
    n_episodes = max(20 // shrink, 2)
    make_drone = problem_named("drone").make
    compiled = _scoring(model, make_drone, n_episodes)
    # A wrapper that the compiled path does not know.
    in_python = _scoring(model, lambda: gym.Wrapper(make_drone()), n_episodes)
    yield "an episode of a grid, drone", compiled, "in Python", in_python, None


def with_two_jobs(shrink: int, n_rounds: int) -> tuple[float, float, float]:
    """By the clock."""
    two, one = (_learning(partial(_one_call, "hopper", n_jobs), N_STEPS // 10 // shrink) for n_jobs in (2, 1))
    return compare(two, one, n_rounds, time.perf_counter)


def against_rejax(python: str, shrink: int, n_rounds: int) -> tuple[float, float, float] | None:
    """None unless that Python has it. Each round of rejax is timed in its own process, after it has compiled."""
    command = [python, str(Path(__file__).with_name("rejax_ppo.py")), str(N_STEPS // shrink)]
    if subprocess.run([python, "-c", "import rejax"], capture_output=True, check=False).returncode:
        return None
    work = _learning(partial(_plain, RobustPPO, "pole", 128), N_STEPS // shrink)
    rounds = [(compare(work, work, 1)[0], float(subprocess.check_output(command))) for _ in range(n_rounds)]
    ours, theirs = np.transpose(rounds)
    return float(np.median(ours)), float(np.median(theirs)), float(np.median(theirs / ours))


def print_memory(shrink: int) -> None:
    print("\n| steps of RobustPPO on the drone | peak of `learn`, MB |\n|--:|--:|")
    for n_steps in (N_STEPS // shrink, 4 * N_STEPS // shrink):
        model = _one_call("drone").learn(1)
        tracemalloc.start()
        model.learn(n_steps, reset_num_timesteps=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"| {n_steps:,} | {peak_bytes / 1e6:.1f} |", flush=True)
