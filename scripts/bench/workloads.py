"""The work that the benchmark times."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from scipy import sparse
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from bench.timing import Work
from sb3_robust import RobustQLearning
from sb3_robust.planning import FiniteMDP, solve
from sb3_robust.robustness import ActionSlip, robustness_curve
from sb3_robust.robustness.sources import EnvSource, env_maker


def learning(algorithm: Any, env: EnvSource, n_steps: int, warm_up: Any = 5000, **settings: Any) -> Work:
    """A whole call of ``learn``, after a short one has loaded the kernels."""

    def make() -> Any:
        policy = next(iter(algorithm.policy_aliases))
        return algorithm(policy, env_maker(env)(), seed=0, **settings)

    def set_up() -> Callable[[], int]:
        make().learn(min(n_steps, warm_up))
        model = make()
        return lambda: model.learn(n_steps).num_timesteps

    return set_up


def stepping(env_id: str, n_steps: int) -> Work:
    """Monitor and DummyVecEnv with no learning, and actions drawn beforehand."""

    def set_up() -> Callable[[], int]:
        env: Any = DummyVecEnv([lambda: Monitor(gym.make(env_id))])
        actions = list(np.random.default_rng(1).integers(env.action_space.n, size=(n_steps, 1)))
        env.seed(0)
        env.reset()

        def run() -> int:
            for action in actions:
                env.step(action)
            return n_steps

        return run

    return set_up


def episodes(make_env: Callable[[], gym.Env], n_episodes: int) -> Work:
    """A bare environment with its resets, and actions drawn beforehand. An episode has 200 steps."""

    def set_up() -> Callable[[], int]:
        env = make_env()
        env.action_space.seed(0)
        actions = [env.action_space.sample() for _ in range(200)]
        env.reset(seed=0)

        def run() -> int:
            for _ in range(n_episodes):
                env.reset()
                for action in actions:
                    env.step(action)
            return n_episodes * len(actions)

        return run

    return set_up


def curve(model: Any, env_id: str, n_episodes: int) -> Work:
    """On CartPole, whose returns count the steps."""

    def run() -> int:
        return int(robustness_curve(model, env_id, ActionSlip, [0, 0.2, 0.4], n_episodes).returns.sum())

    run()
    return lambda: run


def watched(rollout: str, n_envs: int, n_calls: int, n_steps: int, period: int | None) -> Work:
    """Calls of ``learn`` on Taxi that leave the compiled loop little or nothing to do."""

    def set_up() -> Callable[[], int]:
        model = RobustQLearning("TabularPolicy", make_vec_env("Taxi-v4", n_envs), rollout=rollout, seed=0)
        callback = period and EveryNTimesteps(period, ConvertCallback(None))

        def run() -> int:
            for _ in range(n_calls):
                model.learn(n_steps, callback or None, log_interval=None, reset_num_timesteps=False)
            return model.num_timesteps

        return run

    return set_up


def random_mdp(n_states: int, n_actions: int = 4, n_outcomes: int = 3) -> FiniteMDP:
    generator = np.random.default_rng(0)
    n_pairs = n_states * n_actions
    probabilities = generator.dirichlet(np.ones(n_outcomes), n_pairs).ravel()
    reached = generator.integers(n_states, size=n_pairs * n_outcomes)
    offsets = np.arange(n_pairs + 1) * n_outcomes
    transitions = sparse.csr_array((probabilities, reached, offsets), shape=(n_pairs, n_states))
    return FiniteMDP.from_arrays(transitions, generator.normal(size=(n_states, n_actions)), max_episode_steps=1000)


def lake_solvers(size: int, gamma: float = 0.99, tolerance: float = 1e-10) -> tuple[Work, Work]:
    """``solve``, and value iteration in scipy.sparse to the same error. Each starts from its own ready table."""
    lake: Any = gym.make("FrozenLake-v1", desc=generate_random_map(size, p=0.9, seed=0)).unwrapped
    mdp = FiniteMDP.from_env(lake)
    n_states = size * size
    entries = [(a * n_states + s, *outcome) for s, row in lake.P.items() for a in row for outcome in row[a]]
    pairs, probabilities, reached, rewards, terminated = map(np.array, zip(*entries, strict=True))
    # Rows go action by action, which makes the maximum a quick one over long vectors.
    moves = sparse.csr_array((gamma * probabilities * ~terminated, (pairs, reached)), shape=(4 * n_states, n_states))
    moves.eliminate_zeros()
    mean_rewards = np.bincount(pairs, probabilities * rewards)

    def iterate() -> np.ndarray:
        values = np.zeros(n_states)
        change = np.inf
        while gamma * change / (1 - gamma) > tolerance:
            values, before = (mean_rewards + moves @ values).reshape(4, n_states).max(axis=0), values
            change = np.abs(values - before).max()
        return values

    def ours() -> np.ndarray:
        return solve(mdp, gamma, 0.0, tolerance=tolerance).values

    np.testing.assert_allclose(ours(), iterate(), rtol=0, atol=2 * tolerance)
    return once(ours), once(iterate)


def once(function: Callable[[], Any]) -> Work:
    def run() -> int:
        function()
        return 1

    return lambda: run


def python_process(*arguments: str) -> Work:
    """A new interpreter, from its start to its end."""
    return once(lambda: subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL))
