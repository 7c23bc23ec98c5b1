"""Several policies on the same points and episodes: which is best, and whether that is beyond the noise."""

import os
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from sb3_robust.common.files import csv_of_frame, write_bytes
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.robustness.grid_plots import draw_points
from sb3_robust.robustness.idle import idle_names
from sb3_robust.robustness.intervals import half_width, paired_gain
from sb3_robust.robustness.plots import new_figure
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring, Success
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, Shifts, read_shifts
from sb3_robust.robustness.sources import EnvSource, Perturb, env_maker
from sb3_robust.robustness.summaries import (
    by_point,
    idle_in_all,
    limits_in_words,
    point_in_words,
    with_interval,
    with_points,
)
from sb3_robust.robustness.uniform import samples_of, values_in
from sb3_robust.robustness.worst_case import lowest_points, measure_worst, most_episodes, pick_worst

Samples = dict[str, dict[str, list[np.ndarray]]]


@dataclass(frozen=True)
class Comparison:
    """
    What :func:`compare` returns. ``print`` gives the table and the verdict.

    :ivar table: A row for each name. ``worst`` is the worst return, with its 95% interval from ``worst_low`` to
        ``worst_high``. ``mean`` is the mean over the ranges, and ``nominal`` the return with nothing shifted.
        ``regret`` is the most by which it falls short, at any point, of the best name there.
    :ivar runs: The same figures for each model, with the columns ``name``, ``run`` and ``worst_point``.
    :ivar by_point: A row for each model and point. ``is_on_grid`` is False for the worst points of the searches.
    :ivar best: The name with the highest worst return, or None if every policy diverged somewhere.
    :ivar is_lead_shown: Whether that name's lead over each of the others is beyond the noise.
    :ivar idle: The ranges or perturbations that changed nothing in any episode of any model.
    :ivar gains: What each name gains over the first in the ``worst`` and the ``mean`` return, with paired intervals.
    """

    table: pd.DataFrame = field(repr=False)
    runs: pd.DataFrame = field(repr=False)
    by_point: pd.DataFrame = field(repr=False)
    best: str | None
    is_lead_shown: bool
    idle: list[str]
    gains: pd.DataFrame = field(repr=False)
    _shifts: Shifts = field(repr=False)

    def _verdict(self) -> str:
        if self.best is None:
            return "No policy is best: each has episodes with no finite return."
        worst = self.table["worst"].dropna().sort_values(ascending=False, kind="stable")
        text = f"{self.best} has the highest worst return, {worst.iloc[0]:.4g}"
        if len(worst) == 1:
            return f"{text}."
        text += f", against {worst.iloc[1]:.4g} for {worst.index[1]}. Its lead is "
        text += "beyond the noise." if self.is_lead_shown else "within the noise, so it is not shown to be the best."
        if self.table.loc[self.best, "n_models"] == 1:
            text += " That is the noise of episodes: to allow for training seeds, pass a list of models."
        return text

    def _worst_run(self, name: str) -> tuple[Point, float]:
        run = self.runs[self.runs["name"] == name].sort_values("worst", na_position="first").iloc[0]
        return tuple(run["worst_point"].items()), run["worst"]

    def _on_grid(self, name: str) -> pd.DataFrame:
        """The mean over a name's models at each point. With several, the interval is over those."""
        rows = self.by_point[(self.by_point["name"] == name) & self.by_point["is_on_grid"]]
        table = rows[rows["run"] == 0].reset_index(drop=True)
        means = rows["mean"].to_numpy().reshape(-1, len(table))
        if len(means) > 1:
            mean, margins = means.mean(axis=0), [half_width(column) for column in means.T]
            table = table.assign(mean=mean, low=mean - margins, high=mean + margins)
        return table

    def __str__(self) -> str:
        shown = self.table[["mean", "nominal", "regret"]].map("{:.4g}".format).rename_axis(None)
        intervals = self.table[["worst", "worst_low", "worst_high"]].itertuples(index=False)
        shown.insert(0, "worst (95% interval)", [with_interval(*row) for row in intervals])
        lines = [shown.assign(models=self.table["n_models"]).to_string(), ""]
        for name in self.table.index:
            place = point_in_words(self._worst_run(name)[0], self._shifts.ranges, self._on_grid(name))
            lines.append(f"{name} does worst at {place}.")
        lines += limits_in_words(self.runs["n_capped"].sum(), self.runs["n_diverged"].sum(), self.idle)
        return "\n".join([*lines, "", textwrap.fill(self._verdict(), 100)])

    def plot(self, figure: Figure | None = None) -> Figure:
        """
        Draw where each policy fails: a line for each, or with two ranges a heat map for each.

        :param figure: By default, a new pyplot figure.
        :return: The Matplotlib figure.
        """
        tables = {name: self._on_grid(name) for name in self.table.index}
        return draw_points(new_figure(figure), self._shifts, tables, {name: self._worst_run(name) for name in tables})

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write :attr:`table`.

        :param path: The CSV file.
        """
        write_bytes(Path(path), csv_of_frame(self.table.reset_index()))


def _over_models(runs: pd.DataFrame) -> dict[str, float]:
    """All models play the same episodes, so the noise of those does not shrink with the number of models."""
    means = runs[["worst", "worst_low", "worst_high", "mean", "nominal"]].mean(skipna=False)
    of_seeds = half_width(runs["worst"]) if len(runs) > 1 else 0.0
    means["worst_low"] = means["worst"] - np.hypot(of_seeds, means["worst"] - means["worst_low"])
    means["worst_high"] = means["worst"] + np.hypot(of_seeds, means["worst_high"] - means["worst"])
    return means.to_dict()


def _gains_over(first: str, samples: Samples) -> pd.DataFrame:
    rows = {}
    for name, own in samples.items():
        if name != first:
            rows[name] = [
                figure for kind in own for figure in paired_gain(np.array(own[kind]), np.array(samples[first][kind]))
            ]
    columns = ["worst", "worst_low", "worst_high", "mean", "mean_low", "mean_high"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("name")


def _is_lead_shown(table: pd.DataFrame, best: str, samples: Samples) -> bool:
    others = _gains_over(best, samples).loc[table.drop(best).dropna(subset="worst").index]
    return bool((others["worst_high"] < -1e-9 * abs(table.loc[best, "worst"])).all())


def comparison_of(scorers: Mapping[tuple[str, int], Scorer]) -> Comparison:
    """:param scorers: For each name and run. They share their shifts."""
    shifts = next(iter(scorers.values())).shifts
    finalists = {key: lowest_points(scorer)[0] for key, scorer in scorers.items()}
    worst_points = [pick_worst(scorer, finalists[key]) for key, scorer in scorers.items()]
    points = list(dict.fromkeys(shifts.points + worst_points))

    runs = []
    tables = []
    samples: Samples = {name: {"worst": [], "mean": []} for name, _ in scorers}
    for (name, run), scorer in scorers.items():
        table = with_points(points, by_point(scorer.score(points)))
        table.insert(0, "name", name)
        table.insert(1, "run", run)
        table["is_on_grid"] = table.index < len(shifts.points)
        tables.append(table)
        worst = measure_worst(scorer, list(dict.fromkeys(finalists[name, run] + worst_points)))
        figures = {"worst": worst.mean, "worst_low": worst.low, "worst_high": worst.high}
        samples[name]["worst"].append(np.resize(values_in(worst.episodes, "total"), 5 * scorer.scoring.n_episodes))
        samples[name]["mean"].append(samples_of(scorer))
        figures["mean"] = float(samples[name]["mean"][-1].mean())
        figures["nominal"] = scorer.mean(NOMINAL_POINT)
        n_capped, n_diverged = scorer.count_limits()
        limits = {"worst_point": dict(worst.point), "n_capped": n_capped, "n_diverged": n_diverged}
        runs.append({"name": name, "run": run, **figures, **limits, "idle": idle_names(scorer)})

    by_run = pd.DataFrame(runs)
    by_name = pd.DataFrame({name: _over_models(rows) for name, rows in by_run.groupby("name", sort=False)}).T
    # A row for each model or name, and a column for each point.
    of_runs = pd.DataFrame([table["mean"].to_numpy() for table in tables])
    of_names = of_runs.groupby(by_run["name"], sort=False).agg(lambda means: means.mean(skipna=False))
    by_run.insert(7, "regret", (of_names.max() - of_runs).max(axis=1, skipna=False).clip(lower=0))
    by_name["regret"] = (of_names.max() - of_names).max(axis=1, skipna=False)
    by_name["n_models"] = by_run["name"].value_counts()
    best = by_name["worst"].idxmax() if by_name["worst"].notna().any() else None
    is_shown = best is not None and _is_lead_shown(by_name, best, samples)
    all_points = pd.concat(tables, ignore_index=True)
    return Comparison(
        by_name.rename_axis("name"),
        by_run,
        all_points,
        best,
        is_shown,
        idle_in_all(by_run),
        _gains_over(next(iter(samples)), samples),
        shifts,
    )


def _models_of(given: Any) -> list[Any]:
    """A list of numbers, or of rows of them, is one policy by position."""
    is_several = isinstance(given, list | tuple) and not any(
        isinstance(each, int | float | np.number | list) for each in given
    )
    return list(given) if is_several else [given]


def compare(
    policies: Mapping[str, Any],
    env: EnvSource,
    ranges: RangesByName | None = None,
    *,
    perturbation: Perturb | Mapping[Perturb, Iterable[float]] | None = None,
    levels: Iterable[float] | None = None,
    points: int | None = None,
    n_eval_episodes: int | None = None,
    relative: bool = False,
    search: bool = True,
    success: Success = None,
    seed: int = 0,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    n_jobs: int = 1,
    progress_bar: bool = False,
    already_wrapped: bool = False,
) -> Comparison:
    """
    Score several policies at the same points and on the same seeded episodes, and say whose worst case is best.

    Each also meets the worst points that were found for the others.

    :param policies: From names to policies, in any form that :func:`robustness_curve` takes. A list of them is one
        method on several seeds.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param ranges: As for :class:`DomainRandomization`.
    :param perturbation: In place of ``ranges``: any ``(env, level) -> env``, or a dict from several to their levels.
    :param levels: Those of the perturbation.
    :param points: The size of the grid, as for :func:`robustness_grid`.
    :param n_eval_episodes: At each point. By default 20 with ranges, and 100 with levels.
    :param relative: Whether a parameter's range multiplies its value.
    :param search: Whether to search on from each model's lowest points.
    :param success: The least return that counts as a success, a key of the last info, or a function of that info. By
        default the key "is_success" or "success" decides.
    :param seed: Of the episodes.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param deterministic: Is passed to each model's ``predict``.
    :param n_jobs: The number of processes. -1 is one for each core.
    :param progress_bar: Whether to show one.
    :param already_wrapped: As for :func:`robustness_curve`.
    :return: The table, the rows behind it, and the verdict.
    """
    if not isinstance(policies, Mapping) or not policies or not all(map(_models_of, policies.values())):
        raise ValueError('policies must be a dict from names to policies, like {"rule": rule, "PPO": [first, second]}.')
    shifts = read_shifts(env_maker(env), perturbation, levels, ranges, relative, points)
    n_episodes = shifts.default_episodes if n_eval_episodes is None else n_eval_episodes
    scoring = Scoring(n_episodes, seed, max_episode_steps, deterministic, success, already_wrapped, search)
    named = {str(name): _models_of(given) for name, given in policies.items()}
    if len(named) < len(policies):
        raise ValueError(f"Two of the names {list(policies)} print alike. Give each policy a name of its own.")
    return compare_under(named, shifts, scoring, n_jobs, progress_bar)


def compare_under(
    named: Mapping[str, list[Any]], shifts: Shifts, scoring: Scoring, n_jobs: int, progress_bar: bool
) -> Comparison:
    n_episodes = most_episodes(shifts, scoring) * sum(map(len, named.values()))
    with ExitStack() as stack:
        bar, scorers = stack.enter_context(tqdm(total=n_episodes, unit="episode", disable=not progress_bar)), {}
        for name, models in named.items():
            for run, model in enumerate(models):
                try:
                    scorers[name, run] = stack.enter_context(Scorer(model, shifts, scoring, n_jobs, bar))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{name} cannot be scored. {error}") from None
        comparison = comparison_of(scorers)
        bar.total = bar.n
    return comparison
