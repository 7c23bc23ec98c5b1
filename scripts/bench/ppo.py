"""RobustPPO beside SB3's PPO, with the same settings and the same environments, on one thread."""

import tracemalloc
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import gymnasium as gym
import torch as th
from stable_baselines3 import PPO

from bench.timing import Work
from measure_ppo import DRONE, HOPPER, POLE, WAYS, Way, build, ranges_of
from sb3_robust.robustness import robustness_grid

N_STEPS = 400_000
_RANDOMIZED, _NOMINAL = Way(PPO, 0.0, {}), Way(PPO, None, {})


def _learning(env_id: str, way: Way, n_steps: int) -> Work:
    """Steps after the first rollout, which loads the kernels."""

    def set_up() -> Callable[[], int]:
        model = build(env_id, way, seed=0)
        before = model.learn(1).num_timesteps
        return lambda: model.learn(n_steps, reset_num_timesteps=False).num_timesteps - before

    return set_up


def _scoring(model: PPO, make_env: Callable[[], gym.Env], n_episodes: int) -> Work:
    def score() -> int:
        return len(robustness_grid(model, make_env, ranges_of(DRONE), 8, n_episodes, search=False).table) * n_episodes

    return lambda: score


def comparisons(shrink: int) -> Iterator[tuple[str, Work, str, Work, float | None]]:
    th.set_num_threads(1)
    n_steps = N_STEPS // shrink
    lines: list[tuple[str, str, Way, float | None]] = [
        (DRONE, "all three", _RANDOMIZED, 5),
        (DRONE, "randomized", _RANDOMIZED, 5),
        (POLE, "nominal, action 0.2", _NOMINAL, 5),
    ]
    for env_id, name, theirs, target in lines:
        ours = _learning(env_id, WAYS[env_id][name], n_steps)
        yield f"RobustPPO, {env_id}, {name}", ours, "PPO", _learning(env_id, theirs, n_steps // 4), target
    if find_spec("mujoco"):
        ours, plain = (_learning(HOPPER, way, n_steps // 20) for way in (WAYS[HOPPER]["all three"], _RANDOMIZED))
        yield f"RobustPPO, {HOPPER}, all three", ours, "PPO", plain, None

    model = build(DRONE, WAYS[DRONE]["all three"], seed=0).learn(n_steps)
    n_episodes = max(20 // shrink, 2)
    compiled = _scoring(model, lambda: gym.make(DRONE), n_episodes)
    # A wrapper that the compiled path does not know.
    stepwise = _scoring(model, lambda: gym.Wrapper(gym.make(DRONE)), n_episodes)
    yield f"an episode of a grid, {DRONE}", compiled, "stepwise", stepwise, None


def print_memory(shrink: int) -> None:
    print("\n| steps of RobustPPO on the drone | peak of `learn`, MB |\n|--:|--:|")
    for n_steps in (N_STEPS // shrink, 4 * N_STEPS // shrink):
        model = build(DRONE, WAYS[DRONE]["all three"], seed=0).learn(1)
        tracemalloc.start()
        model.learn(n_steps, reset_num_timesteps=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"| {n_steps:,} | {peak_bytes / 1e6:.1f} |", flush=True)
