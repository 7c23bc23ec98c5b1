"""Return over a grid of ranges, and its worst point."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import qmc
from stable_baselines3.common.type_aliases import PolicyPredictor
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.common.files import write_csv
from sb3_robust.perturbations.ranges import Range, RangesByName, fixed_at, read_ranges
from sb3_robust.robustness.evaluation import MAX_EPISODES, Evaluation, check_model, half_widths
from sb3_robust.robustness.exact import exact_return, policy_to_score
from sb3_robust.robustness.grid_plots import draw_grid
from sb3_robust.robustness.packing import PackedModel
from sb3_robust.robustness.policy_forms import as_model
from sb3_robust.robustness.sources import EnvSource, env_maker, shifted_env
from sb3_robust.robustness.workers import perform_all

MAX_POINTS = 10_000
_DEFAULT_LEVELS, _DEFAULT_SOBOL_POINTS = {0: 1, 1: 11, 2: 7}, 32
# So many of the lowest points are played again. The chosen one then gets as many episodes as they had together.
_N_FINALISTS = 5
_COLUMNS = ("mean", "low", "high", "quantile_5", "success_rate")

Point = tuple[float, ...]


def _column_of(name: str) -> str:
    """A lake's parameter success_rate must not take the place of the grid's own."""
    return f"{name}_parameter" if name in _COLUMNS else name


def describe_point(point: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in point.items())


@dataclass(frozen=True)
class RobustnessGrid:
    """
    What :func:`robustness_grid` returns. ``print`` gives it in words. A grid can miss a worse point between its own.

    :ivar table: A row for each point: a column for each name, then ``mean`` with its 95% interval from ``low`` to
        ``high``, the return ``quantile_5`` that one episode in twenty falls below, and ``success_rate``. A name
        that is one of these gets the ending ``_parameter``.
    :ivar worst_point: ``{name: value}``, in the units of the ranges.
    :ivar worst_return: The mean return there, on fresh episodes. The lowest ``mean`` of the table is biased downward.
    :ivar worst_interval: The 95% interval of ``worst_return``.
    :ivar mean_return: The mean over the points.
    :ivar n_capped: How many episodes the cap cut short.
    """

    table: pd.DataFrame = field(repr=False)
    worst_point: dict[str, float]
    worst_return: float
    worst_interval: tuple[float, float]
    mean_return: float
    n_capped: int
    _ranges: list[Range] = field(repr=False)

    def __str__(self) -> str:
        text = (
            f"Worst return over {len(self.table):,} points: {self.worst_return:.4g} on fresh episodes (95% interval "
            f"{self.worst_interval[0]:.4g} to {self.worst_interval[1]:.4g}), at {describe_point(self.worst_point)}\n"
            f"Mean return over them: {self.mean_return:.4g}"
        )
        if self.worst_return > self.mean_return and not math.isclose(self.worst_return, self.mean_return):
            text += "\nThe worst lies above the mean by chance: the points differ less than episodes do. Play more."
        return text

    def plot(self, figure: Figure | None = None) -> Figure:
        """
        Draw a line for one name, a heat map for two, and for more the worst return along each.

        :param figure: By default, a new pyplot figure.
        :return: The Matplotlib figure.
        """
        if figure is None:
            from matplotlib import pyplot

            figure = pyplot.figure()
        ranges = [each._replace(name=_column_of(each.name)) for each in self._ranges]
        return draw_grid(figure, ranges, self.table, {_column_of(name): at for name, at in self.worst_point.items()})

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write :attr:`table`.

        :param path: The CSV file.
        """
        write_csv(path, list(self.table), self.table.itertuples(index=False))


def grid_points(ranges: Sequence[Range], points: int | None) -> list[Point]:
    """Every combination of the levels of one or two ranges. For more, the corners and some Sobol points."""

    n_axes = sum(each.low < each.high for each in ranges)
    default = _DEFAULT_LEVELS.get(n_axes, _DEFAULT_SOBOL_POINTS)
    count = (
        default if points is None else validation.whole_number("points", points, 2 if n_axes <= 2 else 0, MAX_POINTS)
    )
    axes, n_inner = (
        ([each.levels(count) for each in ranges], 0) if n_axes <= 2 else ([each.levels(2) for each in ranges], count)
    )
    if (n_points := math.prod(map(len, axes)) + n_inner) > MAX_POINTS:
        raise ValueError(
            f"The grid would have {n_points:,} points, where the limit is {MAX_POINTS:,}. Use fewer points, or fix "
            "some of the ranges with (x, x): each range doubles the corners."
        )
    positions = qmc.Sobol(len(ranges), seed=0).random_base2(max(n_inner - 1, 0).bit_length())[:n_inner]
    inner = (tuple(each.at(place) for each, place in zip(ranges, row, strict=True)) for row in positions.tolist())
    return list(dict.fromkeys([*itertools.product(*axes), *inner]))


def named_point(ranges: Sequence[Range], point: Point) -> dict[str, float]:
    return {each.name: int(value) if each.scale == "int" else value for each, value in zip(ranges, point, strict=True)}


class _Result(NamedTuple):
    """Of one point."""

    mean: float
    low: float
    high: float
    quantile_5: float
    success_rate: float
    n_capped: int
    is_exact: bool


@dataclass(frozen=True)
class GridPlayer:
    """Plays a model at points of some ranges that have been checked."""

    make_env: Callable[[], gym.Env]
    ranges: list[Range]
    evaluation: Evaluation

    def _env_at(self, point: Point) -> gym.Env:
        return shifted_env(self.make_env, lambda env, values: fixed_at(env, self.ranges, values), point)

    def _play_point(
        self, model: PolicyPredictor, point: Point, seeds: list[int], count: Callable[[int], object]
    ) -> _Result:
        evaluation = self.evaluation
        episodes = evaluation.play(model, partial(self._env_at, point), seeds, count)
        returns, exact = np.array([episode.total for episode in episodes]), None
        if evaluation.deterministic == (policy_to_score(model) is model):
            with self._env_at(point) as env:
                exact = exact_return(model, env, evaluation.last_step(env))
        mean, margin = (returns.mean(), half_widths(returns[np.newaxis], 0.95)[0]) if exact is None else (exact, 0.0)
        others = np.quantile(returns, 0.05), evaluation.success_rate(episodes)
        n_capped = sum(episode.was_capped for episode in episodes)
        return _Result(float(mean), float(mean - margin), float(mean + margin), *others, n_capped, exact is not None)

    def _play_packed(self, packed: PackedModel, points: list[Point], seeds: list[int]) -> list[_Result]:
        model = packed.unpack(self.make_env)
        return [self._play_point(model, point, seeds, lambda _: None) for point in points]

    def _play_points(
        self, model: PolicyPredictor, points: list[Point], seeds: list[int], n_jobs: int, bar: tqdm
    ) -> list[_Result]:
        if n_jobs == 1 or len(points) == 1:
            return [self._play_point(model, point, seeds, bar.update) for point in points]
        size, packed = math.ceil(len(points) / (4 * n_jobs)), PackedModel.of(model)
        batches = [points[first : first + size] for first in range(0, len(points), size)]
        results: dict[Point, _Result] = {}
        for outcome in perform_all([partial(self._play_packed, packed, each, seeds) for each in batches], n_jobs, None):
            if outcome.error is not None:
                raise ValueError(f"A point of the grid failed with {outcome.error} With n_jobs=1 you see where.")
            results.update(zip(batches[outcome.job], outcome.result, strict=True))
            bar.update(len(outcome.result) * len(seeds))
        return [results[point] for point in points]

    def play(
        self, model: PolicyPredictor, points: list[Point], n_jobs: int = 1, progress_bar: bool = False
    ) -> RobustnessGrid:
        n, n_finalists = self.evaluation.n_episodes, min(_N_FINALISTS, len(points))
        if (n_episodes := n * (len(points) + n_finalists + _N_FINALISTS)) > MAX_EPISODES:
            raise ValueError(
                f"The grid would play {n_episodes:,} episodes, where the limit is {MAX_EPISODES:,}. Use fewer points "
                "or episodes."
            )
        with self.make_env() as bare, self._env_at(points[0]) as shifted:
            check_model(model, bare, shifted)
        seeds = self.evaluation.seeds(n * (2 + _N_FINALISTS))
        with tqdm(total=n_episodes, unit="episode", disable=not progress_bar) as bar:
            results = self._play_points(model, points, seeds[:n], n_jobs, bar)
            lowest = sorted(range(len(points)), key=lambda index: results[index].mean)[:n_finalists]
            worst, at_worst = lowest[0], results[lowest[0]]
            if all(result.is_exact for result in results):
                bar.total = bar.n
            else:
                again = self._play_points(model, [points[index] for index in lowest], seeds[n : 2 * n], n_jobs, bar)
                worst = lowest[
                    int(np.argmin([results[i].mean + each.mean for i, each in zip(lowest, again, strict=True)]))
                ]
                at_worst = self._play_point(model, points[worst], seeds[2 * n :], bar.update)
        n_capped = sum(result.n_capped for result in results)
        self.evaluation.warn_of_capped(n_capped, n * len(points))
        named = [named_point(self.ranges, point) for point in points]
        table = pd.concat(
            [pd.DataFrame(named).rename(columns=_column_of), pd.DataFrame(results)[list(_COLUMNS)]], axis=1
        )
        interval, mean = (at_worst.low, at_worst.high), float(table["mean"].mean())
        return RobustnessGrid(table, named[worst], at_worst.mean, interval, mean, n_capped, self.ranges)


def robustness_grid(
    model: Any,
    env: EnvSource,
    ranges: RangesByName,
    points: int | None = None,
    n_eval_episodes: int = 20,
    *,
    relative: bool = False,
    success: float | None = None,
    seed: int = 0,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    n_jobs: int = 1,
    progress_bar: bool = False,
) -> RobustnessGrid:
    """
    Play the same seeded episodes at each point of a grid over some ranges, and find the worst point.

    The five lowest points are played again to choose among them, and the chosen one is reported on five times as many
    episodes that chose nothing. Where the environment has a transition table, the means are exact.

    :param model: Any SB3 model or policy, as for :func:`robustness_curve`.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param ranges: As for :class:`DomainRandomization`.
    :param points: For one or two ranges, the levels of each: by default 11 and 7. For more, the number of Sobol points
        beside the corners: by default 32. A grid has at most 10,000 points and 10,000,000 episodes.
    :param n_eval_episodes: The number of episodes at each point.
    :param relative: Whether a parameter's range multiplies its value.
    :param success: The least return that counts as a success. By default, ``info["is_success"]`` decides.
    :param seed: Of the episodes.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 1000.
    :param deterministic: Is passed to the model's ``predict``.
    :param n_jobs: The number of processes. -1 is one for each core.
    :param progress_bar: Whether to show one.
    :return: The table of returns, and the worst point.
    """
    evaluation, make_env = (
        Evaluation.of(n_eval_episodes, seed, max_episode_steps, deterministic, success),
        env_maker(env),
    )
    with make_env() as bare:
        checked = read_ranges(ranges, bare, relative)
    n_jobs = joblib.effective_n_jobs(validation.whole_number("n_jobs", n_jobs, -1))
    model = as_model(model, make_env)
    return GridPlayer(make_env, checked, evaluation).play(model, grid_points(checked, points), n_jobs, progress_bar)
