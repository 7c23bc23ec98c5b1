"""Measure RobustQLearning and RobustTDC with no settings given. docs/results/algorithms.md holds the results."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.envs import Simulator
from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.robustness import ActionSlip, robustness_curve

# The defaults were chosen on seeds below 20.
FIRST_SEED = 100


def scatter(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    for dimension in range(len(state)):
        state[dimension] = rng.uniform(-1, 1)


def compare_signs(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> Any:
    return 1.0 * (action == (state[1] * state[-2] > 0)), True


def steer(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> Any:
    """The state is a puck's position and then its velocity. An action pushes along one axis, one way or the other."""
    n_axes = len(state) // 2
    distance = 0.0
    state[n_axes + action // 2] += 0.4 * (action % 2) - 0.2
    for axis in range(n_axes):
        state[n_axes + axis] = min(max(0.9 * state[n_axes + axis], -1.0), 1.0)
        state[axis] = min(max(state[axis] + 0.2 * state[n_axes + axis], -1.0), 1.0)
        distance += abs(state[axis]) / n_axes
    return 1 - distance, False


def serve(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> Any:
    """The state is the lengths of some queues. An action serves one, and waiting costs more in the later ones."""
    state[action] = max(state[action] - 1, 0.0)
    cost = 0.0
    for queue in range(len(state)):
        state[queue] = min(state[queue] + (rng.random() < 0.1), 10.0)
        cost += (queue + 1) * state[queue] / 100
    return -cost, False


def empty(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    state[:] = 0


def queues() -> gym.Env:
    return Simulator(empty, serve, spaces.Box(0, 10, (8,)), spaces.Discrete(8), None, 100)


def signs(n_dimensions: int) -> gym.Env:
    return Simulator(scatter, compare_signs, spaces.Box(-1, 1, (n_dimensions,)), spaces.Discrete(2), None, 1)


def puck(n_dimensions: int) -> gym.Env:
    return Simulator(scatter, steer, spaces.Box(-1, 1, (n_dimensions,)), spaces.Discrete(n_dimensions), None, 100)


BOXES: dict[str, Callable[[], gym.Env]] = {
    **{name: partial(gym.make, name) for name in ("CartPole-v1", "MountainCar-v0", "Acrobot-v1")},
    "Reservoir-v0": partial(gym.make, "sb3_robust/Reservoir-v0"),
    "two signs among 12 readings": partial(signs, 12),
    "a puck, 4 dimensions": partial(puck, 4),
    "a puck, 6 dimensions": partial(puck, 6),
    "a puck, 12 dimensions": partial(puck, 12),
    # The defaults were not chosen on these.
    "eight queues": queues,
    "LunarLander-v3": partial(gym.make, "LunarLander-v3"),
}
TABLES = ("CliffWalkingSlippery-v1", "FrozenLake8x8-v1", "FrozenLake-v1", "Taxi-v4")


def mean_returns(make_env: Callable[[], gym.Env], n_steps: int, seed: int) -> np.ndarray:
    """Of the greedy policy, and of random actions."""
    model = RobustTDC("LinearPolicy", make_env(), seed=seed).learn(n_steps, log_interval=None)
    return robustness_curve(model, make_env, ActionSlip, [0, 1], n_eval_episodes=100, seed=seed).means


def shortfall(algorithm: Any, env_id: str, n_steps: int, seed: int) -> float:
    """Of the greedy policy's exact robust value from the optimum, in percent."""
    policy = next(iter(algorithm.policy_aliases))
    model = algorithm(policy, gym.make(env_id, max_episode_steps=200), seed=seed).learn(n_steps, log_interval=None)
    mdp = FiniteMDP.from_env(env_id)
    settings = {"gamma": model.gamma, **model.set_settings}
    best = solve(mdp, **settings).start_value
    return 100 * (best - evaluate(mdp, model, **settings).start_value) / abs(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--only", nargs="+", choices=[*BOXES, *TABLES], default=[*BOXES, *TABLES], metavar="PROBLEM")
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)

    print("| problem | mean return | worst seed | random actions |\n|---|--:|--:|--:|")
    for name in [name for name in arguments.only if name in BOXES]:
        learned, random = np.array([mean_returns(BOXES[name], arguments.steps, seed) for seed in seeds]).T
        print(f"| {name} | {learned.mean():.3g} | {learned.min():.3g} | {random.mean():.3g} |", flush=True)

    print("\n| problem | `RobustQLearning` | worst seed | `RobustTDC` | worst seed |\n|---|--:|--:|--:|--:|")
    for env_id in [name for name in arguments.only if name in TABLES]:
        cells = []
        for algorithm in (RobustQLearning, RobustTDC):
            gaps = [shortfall(algorithm, env_id, arguments.steps, seed) for seed in seeds]
            cells += [f"{abs(np.mean(gaps)):.1f}%", f"{abs(max(gaps)):.1f}%"]
        print(f"| {env_id} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
