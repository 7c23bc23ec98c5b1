"""The three Q-learning experiments: train where the state sometimes jumps, and test where it does not."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

from paper.seeds import QUICK_SEEDS, QUICK_SHORTENING, UNIFORM_BEHAVIOUR, draw_band, for_seeds
from sb3_robust import RobustQLearning
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import RandomJump, robustness_curve

JUMPS_AND_CONTAMINATIONS = ((0.05, 0.2), (0.1, 0.1), (0.1, 0.2))
TEST_STEPS = 100
N_CHECKPOINTS = 10
# The positions at which CartPole's episode ends, and velocities that it reaches before then.
POLE_LIMITS = np.array([2.4, 2.0, 0.2, 2.0])


class Experiment(NamedTuple):
    env_id: str
    gamma: float
    learning_rate: float
    n_steps: int
    n_seeds: int


EXPERIMENTS = (
    Experiment("FrozenLake-v1", 0.96, 0.8, 100_000, 200),
    Experiment("Taxi-v4", 0.8, 0.3, 200_000, 30),
    Experiment("CartPole-v1", 0.95, 0.2, 50_000, 30),
)


class PoleJump(gym.Wrapper):
    """What RandomJump does to a table."""

    def __init__(self, env: gym.Env, probability: float) -> None:
        super().__init__(env)
        self.probability = probability

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated and self.np_random.random() < self.probability:
            core: Any = self.unwrapped
            core.state = self.np_random.uniform(-POLE_LIMITS, POLE_LIMITS)
            observation = core.state.astype(np.float32)
        return observation, reward, terminated, truncated, info


class Discounted(gym.Wrapper):
    def __init__(self, env: gym.Env, gamma: float) -> None:
        super().__init__(env)
        self.gamma = gamma

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        weight = self.gamma ** (self.get_wrapper_attr("_elapsed_steps") - 1)
        return observation, weight * float(reward), *rest


@functools.cache
def _tables(env_id: str, jump: float) -> tuple[FiniteMDP, FiniteMDP]:
    true = FiniteMDP.from_env(env_id)
    return true, RandomJump.on_mdp(true, jump)


def _training_env(experiment: Experiment, jump: float, seed: int) -> tuple[gym.Env, Any, Callable[[Any], float]]:
    """The training environment, the policy's keywords and the test."""
    env_id = experiment.env_id
    gamma = experiment.gamma
    if env_id != "CartPole-v1":
        true, jumping = _tables(env_id, jump)
        return jumping.to_env(), None, lambda model: episode_return(true, model, TEST_STEPS, gamma)
    make_true = functools.partial(gym.make, env_id, max_episode_steps=TEST_STEPS)
    return (
        PoleJump(gym.make(env_id), jump),
        {"bins": 6, "low": -POLE_LIMITS, "high": POLE_LIMITS},
        lambda model: robustness_curve(model, make_true, Discounted, [gamma], 20, seed, already_wrapped=True).means[0],
    )


def _scores(seed: int, experiment: Experiment, jump: float, settings: dict[str, Any]) -> list[float]:
    env, policy_kwargs, test = _training_env(experiment, jump, seed)
    settings = {"gamma": experiment.gamma, "learning_rate": experiment.learning_rate, **UNIFORM_BEHAVIOUR, **settings}
    model = RobustQLearning("TabularPolicy", env, policy_kwargs=policy_kwargs, seed=seed, **settings)
    scores = []

    def record(*_scopes: Any) -> bool:
        scores.append(test(model))
        return True

    checkpoints = EveryNTimesteps(experiment.n_steps // N_CHECKPOINTS, ConvertCallback(record))
    model.learn(experiment.n_steps, checkpoints, log_interval=None)
    return scores


def _learners(gamma: float, contamination: float) -> dict[str, dict[str, Any]]:
    return {
        "ordinary": {"contamination": 0.0},
        "robust (global)": {"contamination": contamination},
        "ordinary at gamma (1 - R)": {"contamination": 0.0, "gamma": gamma * (1 - contamination)},
        "action set": {"contamination": contamination, "uncertainty_set": "action"},
    }


def _with_interval(samples: np.ndarray) -> str:
    return f"{samples.mean():.3f} ± {stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples):.3f}"


def run(quick: bool, output: Path) -> Iterator[str]:
    yield "\nFinal discounted return, mean ± 95% interval. After the first, columns are paired differences from it.\n"
    yield "| environment | p | R | " + " | ".join(_learners(0, 0)) + " |\n" + "|---" * 7 + "|"
    figure = Figure(figsize=(12, 9), layout="constrained")
    figure.suptitle("Return on the true MDP: mean over seeds, and 5th to 95th percentile")
    for experiment, row in zip(EXPERIMENTS, figure.subplots(3, 3, sharey="row"), strict=True):
        if quick:
            experiment = experiment._replace(n_steps=experiment.n_steps // QUICK_SHORTENING, n_seeds=QUICK_SEEDS)
        steps = np.arange(1, N_CHECKPOINTS + 1) * experiment.n_steps // N_CHECKPOINTS / 1000
        for (jump, contamination), ax in zip(JUMPS_AND_CONTAMINATIONS, row, strict=True):
            finals = []
            for name, settings in _learners(experiment.gamma, contamination).items():
                scores = for_seeds(experiment.n_seeds, _scores, experiment, jump, settings)
                draw_band(ax, steps, scores, name, np.mean)
                finals.append(scores[:, -1])
            ax.set(title=f"{experiment.env_id}, p = {jump}, R = {contamination}", xlabel="thousand training steps")
            cells = map(_with_interval, [finals[0], *(final - finals[0] for final in finals[1:])])
            yield f"| {experiment.env_id} | {jump} | {contamination} | {' | '.join(cells)} |"
        row[0].set_ylabel("discounted return")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(output / "paper_returns.png", dpi=80)
