"""Return against the level of a perturbation."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from stable_baselines3.common.type_aliases import PolicyPredictor
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.common.files import write_csv
from sb3_robust.envs.table_env import TABLE_ENVS
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.robustness.episodes import Episode
from sb3_robust.robustness.evaluation import (
    Evaluation,
    check_model,
    half_widths,
    rests_on_rare_episodes,
)
from sb3_robust.robustness.exact import exact_return
from sb3_robust.robustness.plots import plot_curves
from sb3_robust.robustness.policy_forms import as_model
from sb3_robust.robustness.sources import (
    EnvSource,
    Perturb,
    check_shift,
    checked_levels,
    make_env,
    name_of_perturbation,
    shifted_env,
)

_COLUMNS = ("level", "mean", "low", "high", "n_episodes", "n_capped", "quantile_5", "success_rate")


@dataclass(frozen=True)
class RobustnessCurve:
    """
    What :func:`robustness_curve` returns. ``print`` gives its means. Each array has a row for each level.

    :ivar levels: Those of the perturbation.
    :ivar returns: The return of each episode.
    :ivar n_capped: How many episodes the cap cut short.
    :ivar confidence: That of the intervals from :attr:`lows` to :attr:`highs`, which are Student's.
    :ivar perturbation: Its name.
    :ivar success_rates: The share of episodes that succeeded, or NaN where nothing says what a success is.
    """

    levels: np.ndarray
    returns: np.ndarray
    n_capped: np.ndarray
    confidence: float = 0.95
    perturbation: str = "perturbation"
    success_rates: np.ndarray | float = field(default=np.nan, kw_only=True)

    def __str__(self) -> str:
        rows = zip(self.levels, self.means, self.lows, self.highs, strict=True)
        lines = [f"  {level:g}: {mean:.4g} ({low:.4g} to {high:.4g})" for level, mean, low, high in rows]
        title = f"Mean return at each level of {self.perturbation}, with its {100 * self.confidence:g}% interval"
        return "\n".join([title, *lines])

    @property
    def means(self) -> np.ndarray:
        """:return: The mean return at each level."""
        return self.returns.mean(axis=1)

    @property
    def lows(self) -> np.ndarray:
        """:return: The lower end of each mean's interval."""
        return self.means - half_widths(self.returns, self.confidence)

    @property
    def highs(self) -> np.ndarray:
        """:return: The upper end of each mean's interval."""
        return self.means + half_widths(self.returns, self.confidence)

    @property
    def quantiles_5(self) -> np.ndarray:
        """:return: At each level, the return that one episode in twenty falls below."""
        return np.quantile(self.returns, 0.05, axis=1)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write a row for each level.

        :param path: The CSV file.
        """
        columns = (self.levels, self.means, self.lows, self.highs, self.returns.shape[1], self.n_capped)
        write_csv(
            path, _COLUMNS, zip(*np.broadcast_arrays(*columns, self.quantiles_5, self.success_rates), strict=True)
        )

    def plot(self, ax: Axes | None = None, label: str = "") -> Axes:
        """
        Draw the curve. See :func:`plot_curves` for several.

        :param ax: By default, the axes of a new pyplot figure.
        :param label: The curve's name in the legend.
        :return: The Matplotlib axes.
        """
        return plot_curves({label: self}, ax)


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
    success: float | None = None,
) -> RobustnessCurve:
    """
    Play the same seeded episodes at every level of a perturbation.

    :param model: Any SB3 model. It sees observations through the VecNormalize and the frame stack that it is
        attached to, and is given the masks if it takes any. Where the environment has a transition table, it may also
        be a deterministic policy in any form that ``evaluate`` takes.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param perturbation: Any ``(env, level) -> env``, such as :class:`ActionSlip`.
    :param levels: The levels to play at.
    :param n_eval_episodes: The number of episodes at each level.
    :param seed: Of the episodes.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 1000.
        Episodes that it cuts short are counted in ``n_capped``, with a warning.
    :param deterministic: Is passed to the model's ``predict``.
    :param confidence: Of each mean's interval. One that rests on a few rare episodes, or on none, is warned of.
    :param progress_bar: Whether to show one.
    :param success: The least return that counts as a success. By default, ``info["is_success"]`` decides.
    :return: The returns, with their means and intervals.
    """
    evaluation = Evaluation.of(n_eval_episodes, seed, max_episode_steps, deterministic, success)
    confidence, checked = validation.fraction("confidence", confidence), checked_levels(levels).tolist()
    check_shift(env, perturbation, checked)
    model = as_model(model, env)
    curve = play_curve(model, env, perturbation, checked, evaluation, confidence, progress_bar)

    def is_exact(level: float, mean: float) -> bool:
        with shifted_env(env, perturbation, level) as shifted:
            exact = exact_return(model, shifted, evaluation.last_step(shifted)) if deterministic else None
        return exact is not None and bool(np.isclose(exact, mean))

    rows = zip(checked, curve.returns, strict=True)
    if doubtful := [level for level, row in rows if rests_on_rare_episodes(row) and not is_exact(level, row.mean())]:
        unseen = 1 - 0.05 ** (1 / evaluation.n_episodes)  # It is missed one time in twenty.
        warnings.warn(
            f"The interval may be too narrow at level {', '.join(f'{level:g}' for level in doubtful)}: the episodes' "
            f"returns are all alike, or a few rare ones make all their spread. A failure in {100 * unseen:.2g}% of "
            "episodes can go unseen. If such failures matter, raise n_eval_episodes.",
            stacklevel=2,
        )
    return curve


def play_curve(
    model: PolicyPredictor,
    env: EnvSource,
    perturbation: Perturb,
    levels: list[float],
    evaluation: Evaluation,
    confidence: float = 0.95,
    progress_bar: bool = False,
) -> RobustnessCurve:
    """For a shift that has been checked, and for callers that use the means alone."""
    with make_env(env) as bare, shifted_env(env, perturbation, levels[0]) as shifted:
        check_model(model, bare, shifted)
    seeds = evaluation.seeds(evaluation.n_episodes)
    with tqdm(total=len(levels) * len(seeds), unit="episode", disable=not progress_bar) as bar:
        played = [
            evaluation.play(model, partial(shifted_env, env, perturbation, level), seeds, bar.update)
            for level in levels
        ]
    returns = np.array([[episode.total for episode in row] for row in played])
    n_capped = np.array([sum(episode.was_capped for episode in row) for row in played])
    evaluation.warn_of_capped(n_capped.sum(), returns.size)
    if np.ptp(levels) > 0 and _is_idle(shifted, played):
        warnings.warn(
            "The shift changes nothing: every episode ended alike at every level. Does the environment use this "
            "parameter, and is any switch that it depends on set?",
            stacklevel=3,
        )
    rates = np.array([evaluation.success_rate(row) for row in played])
    name = name_of_perturbation(perturbation)
    return RobustnessCurve(np.array(levels), returns, n_capped, confidence, name, success_rates=rates)


def _is_idle(env: gym.Env, played: list[list[Episode]]) -> bool:
    """In a finite environment, equal episodes are too common to show anything."""
    if isinstance(env.unwrapped, TABLE_ENVS) or not any(isinstance(each, ParameterShift) for each in layers_of(env)):
        return False
    return len({tuple((episode.total, episode.ending) for episode in row) for row in played}) == 1
