"""Several policies on the same points and episodes: which is best, and whether that is beyond the noise."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.common.files import csv_of_frame, write_bytes
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.robustness.episode_plots import Named, draw_episodes
from sb3_robust.robustness.grid_plots import draw_effects_and_slices, draw_points
from sb3_robust.robustness.idle import idle_names
from sb3_robust.robustness.intervals import Estimate, half_width, mean_of, paired_gain
from sb3_robust.robustness.outcomes import (
    COLUMNS,
    SUCCESS_RATE,
    check_keys_are_held,
    mostly_fails,
    outcomes_in_cells,
    outcomes_of,
)
from sb3_robust.robustness.plots import new_figure
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.replays import Replay
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Costs, Scoring, Success, checked_costs
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, Shifts, read_shifts
from sb3_robust.robustness.sources import EnvSource, Perturb, env_maker
from sb3_robust.robustness.summaries import (
    TOO_WIDE,
    by_point,
    idle_in_all,
    limits_in_words,
    point_in_words,
    with_interval,
    with_points,
    wrapped,
)
from sb3_robust.robustness.uniform import samples_of, values_in
from sb3_robust.robustness.worst_case import (
    Worst,
    fresh_episodes,
    lowest_points,
    measure_worst,
    most_episodes,
    pick_worst,
    rank,
)

_TABLE_WIDTH = 160
Samples = dict[str, dict[str, list[np.ndarray]]]
"""For each name, and for "worst" and "mean", the samples of each model."""
Scorers = Mapping[tuple[str, int], Scorer]
"""For each name and run. They share their shifts."""


@dataclass(frozen=True)
class Comparison:
    """
    What :func:`compare` returns. ``print`` gives the table and the verdict.

    :ivar table: A row for each name. ``worst`` is the worst return, with its 95% interval from ``worst_low`` to
        ``worst_high``. ``mean`` is the mean over the ranges, with its interval, and ``nominal``
        the return with nothing shifted.
        ``regret`` is the most by which it falls short, at any point, of the best name there.
    :ivar runs: The same figures for each model, with the columns ``name``, ``run`` and ``worst_point``.
    :ivar by_point: A row for each model and point. ``is_on_grid`` is False for the worst points of the searches.
    :ivar best: The name with the highest worst return, or None if every policy diverged somewhere.
    :ivar is_lead_shown: Whether that name's lead over each of the others is beyond the noise.
    :ivar idle: The ranges or perturbations that changed nothing in any episode of any model.
    :ivar gains: What each name gains over the first in the ``worst`` and the ``mean`` return, with paired intervals.
    :ivar outcomes: For each name, the rows of a grid's ``outcomes``: the success rate and the costs.
    """

    table: pd.DataFrame = field(repr=False)
    runs: pd.DataFrame = field(repr=False)
    by_point: pd.DataFrame = field(repr=False)
    best: str | None
    is_lead_shown: bool
    idle: list[str]
    gains: pd.DataFrame = field(repr=False)
    outcomes: pd.DataFrame = field(repr=False)
    _failure: str = field(repr=False)
    _shifts: Shifts = field(repr=False)
    _replays: dict[str, Replay] = field(repr=False)
    """For each name, that of its model with the lowest worst return."""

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
            mean = means.mean(axis=0)
            margins = [half_width(column) for column in means.T]
            table = table.assign(mean=mean, low=mean - margins, high=mean + margins)
        return table

    def _worst_in_words(self, name: str) -> str:
        return point_in_words(self._worst_run(name)[0], self._shifts.ranges, self._on_grid(name))

    def _figures_in_cells(self, name: str) -> dict[str, str]:
        row = self.table.loc[name]
        cells = {"worst return": with_interval(*row[["worst", "worst_low", "worst_high"]])}
        cells["mean return"] = with_interval(*row[["mean", "mean_low", "mean_high"]])
        if len(self.gains):
            for figure in ("worst", "mean"):
                columns = [figure, f"{figure}_low", f"{figure}_high"]
                is_first = name not in self.gains.index
                if is_first:
                    gain = ""
                else:
                    gain = with_interval(*self.gains.loc[name, columns])
                cells[f"{figure} gain over {self.table.index[0]}"] = gain
        if len(self.outcomes):
            for label, (at_worst, overall) in outcomes_in_cells(self.outcomes.loc[name]).iterrows():
                cells[f"{label}, worst point"] = at_worst
                cells[f"{label}, overall"] = overall
        cells["nominal return"] = f"{row['nominal']:.4g}"
        cells["regret"] = f"{row['regret']:.4g}"
        cells["models"] = f"{row['n_models']:.0f}"
        return cells

    def __str__(self) -> str:
        table = pd.DataFrame({name: self._figures_in_cells(name) for name in self.table.index})
        table.columns.name = "(95% intervals)"
        lines = [wrapped(self._verdict()), "", table.to_string(line_width=_TABLE_WIDTH), ""]
        lines += [wrapped(f"{name} does worst at {self._worst_in_words(name)}.") for name in self.table.index]
        if self._failure:
            lines.append(wrapped(self._failure))
        lines += limits_in_words(self.runs["n_capped"].sum(), self.runs["n_diverged"].sum(), self.idle)
        return "\n".join(lines)

    def plot(self, figure: Figure | None = None) -> Figure:
        """
        Draw where each policy fails, as a grid does. Of several models, the effects and slices are those of the worst.

        :param figure: By default, a new pyplot figure.
        :return: The Matplotlib figure.
        """
        if len(self._shifts.varying) > 2:
            return draw_effects_and_slices(new_figure(figure), self._shifts, self._replays)
        tables = {name: self._on_grid(name) for name in self.table.index}
        return draw_points(new_figure(figure), self._shifts, tables, {name: self._worst_run(name) for name in tables})

    def plot_worst(
        self,
        figure: Figure | None = None,
        *,
        name: str | None = None,
        observations: Named = None,
        actions: Named = None,
    ) -> Figure:
        """
        Draw one policy's lowest episode at its worst point over time, and the same episode under each of the others.

        :param figure: By default, a new pyplot figure.
        :param name: That policy. By default the one with the lowest worst return.
        :param observations: The indices or keys of those to draw, or a dict from them to labels. By default the four
            that differ most from the nominal episode.
        :param actions: Likewise. By default two.
        :return: The Matplotlib figure.
        """
        if name is None:
            name = self.table["worst"].fillna(-np.inf).idxmin()
        chosen = self._replays[validation.one_of("name", name, self._replays)]
        episodes = {each: own.steps(chosen.worst_point, chosen.worst_episode) for each, own in self._replays.items()}
        nominal = chosen.steps(NOMINAL_POINT, chosen.worst_episode)
        title = f"The lowest episode of {name}, at {self._worst_in_words(name)}"
        return draw_episodes(figure, episodes, (episodes[name], nominal), observations, actions, title)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write :attr:`table`.

        :param path: The CSV file.
        """
        write_bytes(Path(path), csv_of_frame(self.table.reset_index()))


def _over_models(runs: pd.DataFrame) -> pd.Series:
    """All models play the same episodes, so the noise of those does not shrink with the number of models."""
    means = runs[COLUMNS].mean(skipna=False)
    for figure in ("worst", "mean"):
        of_seeds = half_width(runs[figure]) if len(runs) > 1 else 0.0
        means[f"{figure}_low"] = means[figure] - np.hypot(of_seeds, means[figure] - means[f"{figure}_low"])
        means[f"{figure}_high"] = means[figure] + np.hypot(of_seeds, means[f"{figure}_high"] - means[figure])
    return means


def _gains_over(first: str, samples: Samples) -> pd.DataFrame:
    rows = {}
    for name, own in samples.items():
        if name != first:
            worst = paired_gain(np.array(own["worst"]), np.array(samples[first]["worst"]))
            mean = paired_gain(np.array(own["mean"]), np.array(samples[first]["mean"]))
            rows[name] = [*worst, *mean]
    return pd.DataFrame.from_dict(rows, orient="index", columns=COLUMNS).rename_axis("name")


def _is_lead_shown(table: pd.DataFrame, best: str, samples: Samples) -> bool:
    others = _gains_over(best, samples).loc[table.drop(best).dropna(subset="worst").index]
    return bool((others["worst_high"] < -1e-9 * abs(table.loc[best, "worst"])).all())


def _outcomes_by_name(scorers: Scorers, worst: Mapping[tuple[str, int], Worst]) -> pd.DataFrame:
    has_successes = any(scorer.has_successes() for scorer in scorers.values())
    highest_costs = pd.DataFrame([scorer.highest_costs() for scorer in scorers.values()]).max().to_dict()
    tables = {key: outcomes_of(scorer, worst[key], has_successes, highest_costs) for key, scorer in scorers.items()}
    by_run = pd.concat(tables, names=["name", "run"])
    if by_run.empty:
        return by_run.droplevel("run")
    groups = by_run.groupby(["name", "outcome"], sort=False)
    outcomes = groups.apply(_over_models)
    is_never_negative = groups.min().min(axis=1) >= 0
    outcomes[is_never_negative] = outcomes[is_never_negative].clip(lower=0)
    is_rate = outcomes.index.get_level_values("outcome") == SUCCESS_RATE
    outcomes[is_rate] = outcomes[is_rate].clip(upper=1)
    return outcomes


def _failure_in_words(scorers: list[Scorer], worst_points: list[Point], table: pd.DataFrame) -> str:
    """:param table: The returns of one of them at each point."""
    if not any(scorer.has_successes() for scorer in scorers):
        return ""
    for point in worst_points:
        if all(mostly_fails(scorer, point) for scorer in scorers):
            if all(mostly_fails(scorer, NOMINAL_POINT) for scorer in scorers):
                return "Every policy already fails at the nominal point, so the ranges are not to blame."
            return f"No policy succeeds at {point_in_words(point, scorers[0].shifts.ranges, table)}. {TOO_WIDE}"
    return ""


def _table_by_point(name: str, run: int, scorer: Scorer, points: list[Point]) -> pd.DataFrame:
    table = with_points(points, by_point(scorer.score(points)))
    table.insert(0, "name", name)
    table.insert(1, "run", run)
    table["is_on_grid"] = table.index < len(scorer.shifts.points)
    return table


def _row_of_run(scorer: Scorer, worst: Worst, mean: Estimate) -> dict[str, object]:
    row: dict[str, object] = dict(zip(COLUMNS, [worst.mean, worst.low, worst.high, *mean], strict=True))
    row["nominal"] = scorer.mean(NOMINAL_POINT)
    row["worst_point"] = scorer.shifts.as_dict(worst.point)
    row["n_capped"], row["n_diverged"] = scorer.count_limits()
    row["idle"] = idle_names(scorer)
    return row


def _table_by_name(by_run: pd.DataFrame, tables: list[pd.DataFrame]) -> pd.DataFrame:
    """From each run's returns at each point. It also gives ``by_run`` its regrets."""
    groups = by_run.groupby("name", sort=False)
    by_name = pd.DataFrame({name: _over_models(rows) for name, rows in groups}).T.rename_axis("name")
    by_name["nominal"] = groups["nominal"].agg(lambda means: means.mean(skipna=False))
    # A row for each model or name, and a column for each point.
    of_runs = pd.DataFrame([table["mean"].to_numpy() for table in tables])
    of_names = of_runs.groupby(by_run["name"], sort=False).agg(lambda means: means.mean(skipna=False))
    regrets = (of_names.max() - of_runs).max(axis=1, skipna=False).clip(lower=0)
    by_run.insert(by_run.columns.get_loc("worst_point"), "regret", regrets)
    by_name["regret"] = (of_names.max() - of_names).max(axis=1, skipna=False)
    by_name["n_models"] = by_run["name"].value_counts()
    return by_name


def comparison_of(scorers: Scorers) -> Comparison:
    first_scorer = next(iter(scorers.values()))
    check_keys_are_held(list(scorers.values()))
    finalists = {key: lowest_points(scorer)[0] for key, scorer in scorers.items()}
    worst_points = [pick_worst(scorer, finalists[key]) for key, scorer in scorers.items()]
    points = list(dict.fromkeys(first_scorer.shifts.points + worst_points))

    runs = []
    tables = []
    worst = {}
    samples: Samples = {name: {"worst": [], "mean": []} for name, _ in scorers}
    for (name, run), scorer in scorers.items():
        tables.append(_table_by_point(name, run, scorer, points))
        worst[name, run] = measure_worst(scorer, list(dict.fromkeys(finalists[name, run] + worst_points)))
        at_worst = values_in(worst[name, run].episodes, "total")
        samples[name]["worst"].append(np.resize(at_worst, len(fresh_episodes(scorer.scoring))))
        samples[name]["mean"].append(samples_of(scorer))
        runs.append(
            {"name": name, "run": run, **_row_of_run(scorer, worst[name, run], mean_of(samples[name]["mean"][-1]))}
        )

    by_run = pd.DataFrame(runs)
    by_name = _table_by_name(by_run, tables)
    best = None
    if by_name["worst"].notna().any():
        best = by_name["worst"].idxmax()
    replays = {}
    for name in by_name.index:
        lowest = min((key for key in scorers if key[0] == name), key=lambda key: rank(worst[key].mean))
        replays[name] = Replay(scorers[lowest], worst[lowest])
    return Comparison(
        table=by_name,
        runs=by_run,
        by_point=pd.concat(tables, ignore_index=True),
        best=best,
        is_lead_shown=best is not None and _is_lead_shown(by_name, best, samples),
        idle=idle_in_all(by_run),
        gains=_gains_over(by_name.index[0], samples),
        outcomes=_outcomes_by_name(scorers, worst),
        _failure=_failure_in_words(list(scorers.values()), [each.point for each in worst.values()], tables[0]),
        _shifts=first_scorer.shifts,
        _replays=replays,
    )


def _models_of(given: Policy) -> list[Policy]:
    """A list of numbers, or of rows of them, is one policy by position."""
    if not isinstance(given, list | tuple) or any(isinstance(each, int | float | np.number | list) for each in given):
        return [given]
    return list(given)


def compare(
    policies: Mapping[str, Policy],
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
    costs: Costs = None,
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
    :param costs: Keys of the info, each of which is summed over an episode.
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
    if n_eval_episodes is None:
        n_episodes = shifts.default_episodes
    else:
        n_episodes = n_eval_episodes
    scoring = Scoring(
        n_episodes, seed, max_episode_steps, deterministic, success, already_wrapped, search, costs=checked_costs(costs)
    )
    named = {str(name): _models_of(given) for name, given in policies.items()}
    if len(named) < len(policies):
        raise ValueError(f"Two of the names {list(policies)} print alike. Give each policy a name of its own.")
    return compare_under(named, shifts, scoring, n_jobs, progress_bar)


def compare_under(
    named: Mapping[str, Sequence[Policy]], shifts: Shifts, scoring: Scoring, n_jobs: int, progress_bar: bool
) -> Comparison:
    n_episodes = most_episodes(shifts, scoring) * sum(map(len, named.values()))
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=n_episodes, unit="episode", disable=not progress_bar))
        scorers = {}
        for name, models in named.items():
            for run, model in enumerate(models):
                try:
                    scorers[name, run] = stack.enter_context(Scorer(model, shifts, scoring, n_jobs, bar))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{name} cannot be scored. {error}") from None
        comparison = comparison_of(scorers)
        bar.total = bar.n
    return comparison
