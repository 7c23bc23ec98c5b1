"""What curves and grids share: how episodes are played, and the figures that follow from them."""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from scipy import stats
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.common import validation
from sb3_robust.envs.wrappers import time_limit_of
from sb3_robust.planning import Solution
from sb3_robust.robustness.episodes import Episode, play_episodes
from sb3_robust.robustness.viewing import check_spaces, warn_of_hidden_wrappers

DEFAULT_CAP = 1000
MAX_EPISODES = 10_000_000


@dataclass(frozen=True)
class Evaluation:
    """The checked settings of a curve or a grid."""

    n_episodes: int
    seed: int
    cap: int | None
    deterministic: bool
    success: float | None

    @staticmethod
    def of(n_episodes: int, seed: int, cap: int | None, deterministic: bool, success: float | None) -> "Evaluation":
        return Evaluation(
            validation.whole_number("n_eval_episodes", n_episodes, 1, MAX_EPISODES),
            validation.whole_number("seed", seed, 0),
            None if cap is None else validation.whole_number("max_episode_steps", cap),
            deterministic,
            None if success is None else validation.number("success", success),
        )

    def seeds(self, count: int) -> list[int]:
        """Of the episodes. A longer list begins with the shorter one."""
        return np.random.SeedSequence(self.seed).generate_state(count).tolist()

    def play(
        self, model: PolicyPredictor, make_env: Callable[[], gym.Env], seeds: list[int], count: Callable[[int], object]
    ) -> list[Episode]:
        with closing(make_env()) as env:
            cap = self.cap or (np.inf if time_limit_of(env) else DEFAULT_CAP)
            return play_episodes(model, env, make_env, seeds, cap, self.deterministic, count)

    def last_step(self, env: gym.Env) -> int:
        """The limit under which an exact return is that of the episodes played."""
        return self.cap or time_limit_of(env) or DEFAULT_CAP

    def success_rate(self, episodes: list[Episode]) -> float:
        """Some environments give ``is_success`` only when it is true."""
        if self.success is not None:
            return float(np.mean([episode.total >= self.success for episode in episodes]))
        flags = np.array([episode.is_success for episode in episodes])
        return np.nan if np.isnan(flags).all() else float(np.mean(flags == 1))

    def warn_of_capped(self, n_capped: int, n_episodes: int) -> None:
        if n_capped:
            warnings.warn(
                f"{n_capped} of {n_episodes} episodes were cut short at the cap of {self.cap or DEFAULT_CAP} steps, "
                "and count with their return so far. See n_capped, and max_episode_steps.",
                stacklevel=4,
            )


def check_model(model: PolicyPredictor, bare: gym.Env, shifted: gym.Env) -> None:
    warn_of_hidden_wrappers(model)
    if not (isinstance(model, Solution) and model.labels.states):  # That one is looked up by its labels.
        check_spaces(model, bare, shifted)


def half_widths(samples: np.ndarray, confidence: float) -> np.ndarray:
    """Of Student's interval for the mean of each row. One sample gives NaN."""
    n = samples.shape[1]
    if n < 2:
        return np.full(len(samples), np.nan)
    return stats.t.ppf((1 + confidence) / 2, n - 1) * samples.std(axis=1, ddof=1) / np.sqrt(n)


def rests_on_rare_episodes(returns: np.ndarray) -> bool:
    """
    Whether the returns are all alike, or are skewed as if fewer than five of them made all the spread.

    Student's interval is then too narrow: with one failure in 100 episodes, a 95% one covers 63% of the time.
    """
    if len(returns) < 2:
        return False
    deviations = returns - returns.mean()
    if np.abs(deviations).max() <= 1e-9 * np.abs(returns).max():
        return True
    deviations /= deviations.std()
    return bool(5 * np.mean(deviations**3) ** 2 > len(returns))
