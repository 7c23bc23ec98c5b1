"""Times other libraries' tabular Q-learning and gymnax, and prints JSON. It may run in a Python of its own."""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np

from bench.timing import compare, textbook


class _Counted(gym.Wrapper):
    n_steps = 0

    def step(self, action: Any) -> Any:
        self.n_steps += 1
        return self.env.step(action)


def _bettermdptools(env_id: str, n_steps: int) -> Callable[[], int]:
    from bettermdptools.algorithms.rl import RL

    env = _Counted(gym.make(env_id, disable_env_checker=True))

    def run() -> int:
        RL(env).q_learning(n_episodes=n_steps // 50, seed=0)
        return env.n_steps

    return run


def _mushroom(env_id: str, n_steps: int) -> Callable[[], int]:
    from mushroom_rl.algorithms.value import QLearning
    from mushroom_rl.core import Core, Environment, MDPInfo
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils.parameters import Parameter
    from mushroom_rl.utils.spaces import Discrete

    env: Any = gym.make(env_id).unwrapped

    class Adapter(Environment):
        """MushroomRL's own is for the retired Gym."""

        def reset(self, state: Any = None) -> np.ndarray:
            return np.array([env.reset()[0]])

        def step(self, action: np.ndarray) -> Any:
            state, reward, terminated, _, info = env.step(action[0])
            return np.array([state]), reward, terminated, info

    spaces = Discrete(env.observation_space.n), Discrete(env.action_space.n)
    info = MDPInfo(*spaces, 0.99, gym.spec(env_id).max_episode_steps)
    core = Core(QLearning(info, EpsGreedy(Parameter(0.3)), Parameter(0.1)), Adapter(info))

    def run() -> int:
        core.learn(n_steps=n_steps, n_steps_per_fit=1, quiet=True)
        return n_steps

    return run


def _gymnax(n_steps: int) -> float:
    """The seconds of a step of one CartPole under ``scan``, with no learning."""
    import gymnax
    import jax

    env, parameters = gymnax.make("CartPole-v1")

    def step(state: Any, inputs: Any) -> Any:
        _, state, reward, *_ = env.step(inputs[0], state, inputs[1], parameters)
        return state, reward

    key = jax.random.key(0)
    start = env.reset(key, parameters)[1]
    inputs = (jax.random.split(key, n_steps), jax.random.randint(key, n_steps, 0, 2))
    run = jax.jit(lambda state, inputs: jax.lax.scan(step, state, inputs)[1].sum())
    return min(timeit.repeat(lambda: run(start, inputs).block_until_ready(), number=1, repeat=4)) / n_steps


def main(n_steps: int, n_rounds: int, env_ids: list[str]) -> None:
    rows = []
    for package, work in (("bettermdptools", _bettermdptools), ("mushroom-rl", _mushroom)):
        try:
            name = f"{package} {version(package)}"
        except PackageNotFoundError:
            continue
        for env_id in env_ids:
            times = compare(partial(work, env_id, n_steps), textbook(env_id, n_steps), n_rounds)
            rows.append((f"{name}, {env_id}", times))
    if find_spec("gymnax"):
        stepped = {f"gymnax {version('gymnax')}": _gymnax(n_steps)}
    else:
        stepped = {}
    print(json.dumps([rows, stepped]))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
