"""Return against the level of a perturbation."""

import csv
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from scipy import stats
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.robustness.plots import plot_curves
from sb3_robust.rollout.evaluation_warning import TIME_LIMIT_ATTRIBUTE

DEFAULT_CAP = 1000
# Episodes played side by side, since a prediction costs the same for a small batch as for one observation.
_LANES = 20

EnvSource = str | Callable[[], gym.Env]
Perturb = Callable[[gym.Env, Any], gym.Env]


@dataclass(frozen=True)
class RobustnessCurve:
    """
    :ivar levels: ``[L]``.
    :ivar returns: ``[L, n]``: the return of each episode.
    :ivar n_capped: ``[L]``: how many episodes the cap cut short.
    :ivar confidence: That of the intervals :attr:`lows` to :attr:`highs`, which are Student's.
    :ivar perturbation: Its name.
    """

    levels: np.ndarray
    returns: np.ndarray
    n_capped: np.ndarray
    confidence: float = 0.95
    perturbation: str = "perturbation"

    @property
    def means(self) -> np.ndarray:
        return self.returns.mean(axis=1)

    @property
    def lows(self) -> np.ndarray:
        return self.means - self._half_widths()

    @property
    def highs(self) -> np.ndarray:
        return self.means + self._half_widths()

    def _half_widths(self) -> np.ndarray:
        n = self.returns.shape[1]
        if n < 2:
            return np.full(len(self.levels), np.nan)
        return stats.t.ppf((1 + self.confidence) / 2, n - 1) * self.returns.std(axis=1, ddof=1) / np.sqrt(n)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each level."""
        counts = np.full(len(self.levels), self.returns.shape[1])
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["level", "mean", "low", "high", "n_episodes", "n_capped"])
            writer.writerows(zip(self.levels, self.means, self.lows, self.highs, counts, self.n_capped, strict=True))

    def plot(self, ax: Any = None, label: str = "") -> Any:
        """Draw the curve, and return the Matplotlib axes. See :func:`plot_curves` for several."""
        return plot_curves({label: self}, ax)


def make_env(source: EnvSource) -> gym.Env:
    if isinstance(source, str):
        return gym.make(source)
    if not callable(source):
        raise TypeError("env must be an id, or a function that makes a new environment: each level needs its own.")
    return source()


def checked_levels(levels: Iterable[float]) -> np.ndarray:
    array = validation.finite_array("levels", list(levels))
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"levels must be a list of one or more numbers, not {levels!r}.")
    return array


def robustness_curve(
    model: Any,
    env: EnvSource,
    perturbation: Perturb,
    levels: Iterable[float],
    n_eval_episodes: int = 100,
    seed: int = 0,
    *,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    confidence: float = 0.95,
    progress_bar: bool = False,
) -> RobustnessCurve:
    """
    Play the same seeded episodes at every level of a perturbation.

    :param model: Any SB3 model. If it is attached to a VecNormalize, observations are normalised by it.
    :param env: An id, or a function that makes a new environment.
    :param perturbation: Any ``(env, level) -> env``, such as :class:`ActionSlip`.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 1000.
        Episodes that it cuts short are counted in ``n_capped``, with a warning.
    """
    checked = checked_levels(levels)
    n_episodes = validation.whole_number("n_eval_episodes", n_eval_episodes)
    confidence = validation.fraction("confidence", confidence)
    if max_episode_steps is not None:
        max_episode_steps = validation.whole_number("max_episode_steps", max_episode_steps)
    seeds = np.random.SeedSequence(validation.whole_number("seed", seed, 0)).generate_state(n_episodes).tolist()
    for level in checked.tolist():  # A bad level is reported before any episode is played.
        perturbation(make_env(env), level).close()

    returns, n_capped = np.zeros((len(checked), n_episodes)), np.zeros(len(checked), dtype=np.int64)
    with tqdm(total=returns.size, unit="episode", disable=not progress_bar) as bar:
        for row, level in enumerate(checked.tolist()):
            with ExitStack() as stack:
                envs = [stack.enter_context(perturbation(make_env(env), level)) for _ in seeds[:_LANES]]
                if len({id(each.unwrapped) for each in envs}) < len(envs):
                    raise ValueError("env must make a new environment on each call, but returns the same one.")
                cap = max_episode_steps or (np.inf if envs[0].has_wrapper_attr(TIME_LIMIT_ATTRIBUTE) else DEFAULT_CAP)
                for first in range(0, n_episodes, _LANES):
                    wave = slice(first, first + _LANES)
                    returns[row, wave], cut_short = _play(model, envs, seeds[wave], cap, deterministic)
                    n_capped[row] += cut_short
                    bar.update(len(seeds[wave]))
    if n_capped.any():
        warnings.warn(
            f"{n_capped.sum()} of {returns.size} episodes were cut short at the cap of {cap} steps, and count with "
            "their return so far. See n_capped, and max_episode_steps.",
            stacklevel=2,
        )
    name = getattr(getattr(perturbation, "func", perturbation), "__name__", "<")
    return RobustnessCurve(checked, returns, n_capped, confidence, "perturbation" if "<" in name else name)


def _play(model: Any, envs: list[gym.Env], seeds: list[int], cap: float, deterministic: bool) -> tuple[Any, int]:
    """The return of one episode for each seed, and how many reached the cap."""
    normalizer = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
    space = envs[0].observation_space
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=False)]
    returns, playing = np.zeros(len(seeds)), set(range(len(seeds)))
    buffer: Any = create_empty_array(space, len(seeds))
    memory, n_steps = None, 0
    while playing and n_steps < cap:
        batch = concatenate(space, observations, buffer)
        actions, memory = model.predict(
            normalizer.normalize_obs(batch) if normalizer else batch,
            state=memory,
            episode_start=np.full(len(seeds), n_steps == 0),
            deterministic=deterministic,
        )
        for lane in sorted(playing):
            observations[lane], reward, terminated, truncated, _ = envs[lane].step(actions[lane])
            returns[lane] += float(reward)
            if terminated or truncated:
                playing.remove(lane)
        n_steps += 1
    return returns, len(playing)
