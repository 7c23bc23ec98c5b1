"""Return over a grid of ranges, and its worst point."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from sb3_robust.common.files import csv_of_frame, write_bytes
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.robustness.episode_plots import Named, draw_episodes
from sb3_robust.robustness.grid_plots import draw_effects_and_slices, draw_points
from sb3_robust.robustness.idle import idle_names
from sb3_robust.robustness.intervals import mean_of
from sb3_robust.robustness.outcomes import check_keys_are_held, mostly_fails, outcomes_in_cells, outcomes_of
from sb3_robust.robustness.plots import new_figure
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.replays import Replay
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Costs, Scoring, Success, checked_costs
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point, Shifts, over_ranges
from sb3_robust.robustness.sources import EnvSource, env_maker
from sb3_robust.robustness.summaries import (
    by_point,
    limits_in_words,
    point_in_words,
    with_interval,
    with_points,
    wrapped,
)
from sb3_robust.robustness.uniform import samples_of
from sb3_robust.robustness.worst_case import lowest_points, measure_worst, most_episodes


@dataclass(frozen=True)
class RobustnessGrid:
    """
    What :func:`robustness_grid` returns. ``print`` gives it in words. Its worst point is found, and not proven.

    :ivar table: A row for each point of the grid: a column for each name, then ``mean`` with its 95% interval from
        ``low`` to ``high``, the return ``quantile_5`` that one episode in twenty falls below,
        ``success_rate``, and ``cost KEY`` for each cost. A name that is one of these gets the ending ``_parameter``.
    :ivar worst_point: ``{name: value}``, in the units of the ranges. The search may have found it off the grid.
    :ivar worst_return: The mean return there, on fresh episodes. The lowest ``mean`` of the table is biased downward.
    :ivar worst_interval: The 95% interval of ``worst_return``. It allows for the lowest episode at any point.
    :ivar mean_return: The mean over uniform draws from the ranges, as randomization makes them.
    :ivar mean_interval: Its 95% interval.
    :ivar outcomes: A row for the ``success_rate``, if anything tells of successes, and one for each of the ``costs``.
        ``worst`` is the figure at the worst point and ``mean`` that over the ranges, each with its interval.
    :ivar n_capped: How many episodes the cap cut short.
    :ivar n_diverged: How many episodes diverged or had no finite return. A point with one has the mean NaN.
    :ivar idle: The names whose ranges changed nothing in any episode.
    :ivar n_searched: How many points the search tried beside those of the grid.
    """

    table: pd.DataFrame = field(repr=False)
    worst_point: dict[str, float]
    worst_return: float
    worst_interval: tuple[float, float]
    mean_return: float
    n_capped: int
    n_diverged: int
    idle: list[str]
    n_searched: int
    mean_interval: tuple[float, float]
    outcomes: pd.DataFrame = field(repr=False)
    _failure: str = field(repr=False)
    _shifts: Shifts = field(repr=False)
    _replay: Replay = field(repr=False)

    @property
    def effects(self) -> pd.DataFrame:
        """
        Which range is to blame. The episodes for this are played when it is first asked for.

        :return: A row for each range, the largest first. ``effect`` is what the return gains from the range's low end
            to its high end, as a mean over the other ranges, with its 95% interval from ``low`` to ``high``.
        """
        return self._replay.effects

    def _worst_in_words(self) -> str:
        return point_in_words(self._replay.worst_point, self._shifts.ranges, self.table)

    def __str__(self) -> str:
        searched = ""
        if self.n_searched:
            searched = f" and {self.n_searched:,} more of a search"
        worst = with_interval(self.worst_return, *self.worst_interval)
        sentences = [
            f"Worst return over {len(self.table):,} points{searched}, with its 95% interval: {worst}, "
            f"at {self._worst_in_words()}",
            f"Mean return over the ranges, with its interval: {with_interval(self.mean_return, *self.mean_interval)}",
        ]
        lines = [wrapped(each) for each in sentences]
        if len(self.outcomes):
            lines += ["", outcomes_in_cells(self.outcomes).to_string(col_space=24), ""]
        if self._failure:
            lines.append(wrapped(self._failure))
        if self.worst_return > self.mean_return and not math.isclose(self.worst_return, self.mean_return):
            lines.append("The worst lies above the mean by chance: the points differ less than episodes do. Play more.")
        return "\n".join(lines + limits_in_words(self.n_capped, self.n_diverged, self.idle)).rstrip()

    def plot(self, figure: Figure | None = None) -> Figure:
        """
        Draw a line for one range and a heat map for two. For more, draw the :attr:`effects`, and the return along each
        range through the worst point.

        :param figure: By default, a new pyplot figure.
        :return: The Matplotlib figure.
        """
        if len(self._shifts.varying) > 2:
            return draw_effects_and_slices(new_figure(figure), self._shifts, {"": self._replay})
        worst = {"": (self._replay.worst_point, self.worst_return)}
        return draw_points(new_figure(figure), self._shifts, {"": self.table}, worst)

    def record_worst(self) -> pd.DataFrame:
        """
        Play the lowest episode at the worst point again.

        :return: Its steps, as :func:`record` gives them.
        """
        return self._replay.steps(self._replay.worst_point, self._replay.worst_episode)

    def plot_worst(self, figure: Figure | None = None, *, observations: Named = None, actions: Named = None) -> Figure:
        """
        Draw the lowest episode at the worst point over time, and the episode of the same seed with nothing shifted.

        :param figure: By default, a new pyplot figure.
        :param observations: The indices or keys of those to draw, or a dict from them to labels. By default the four
            that differ most from the nominal episode.
        :param actions: Likewise. By default two.
        :return: The Matplotlib figure.
        """
        worst = self.record_worst()
        nominal = self._replay.steps(NOMINAL_POINT, self._replay.worst_episode)
        episodes = {"worst point": worst, "nominal": nominal}
        title = f"The lowest episode at {self._worst_in_words()}"
        return draw_episodes(figure, episodes, (worst, nominal), observations, actions, title)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write :attr:`table`.

        :param path: The CSV file.
        """
        write_bytes(Path(path), csv_of_frame(self.table))


def _failure_in_words(scorer: Scorer, worst: Point) -> str:
    if not scorer.has_successes() or not mostly_fails(scorer, worst):
        return ""
    if mostly_fails(scorer, NOMINAL_POINT):
        return "The policy already fails at the nominal point, so the ranges are not to blame."
    return "Most episodes fail at the worst point. If other policies fail there too, the ranges may be too wide."


def grid_of(scorer: Scorer) -> RobustnessGrid:
    shifts = scorer.shifts
    check_keys_are_held([scorer])
    finalists, searched = lowest_points(scorer)
    worst = measure_worst(scorer, finalists)
    summary = by_point(scorer.score(shifts.points))
    mean = mean_of(samples_of(scorer))
    outcomes = outcomes_of(scorer, worst, scorer.has_successes(), scorer.highest_costs())
    n_capped, n_diverged = scorer.count_limits()
    return RobustnessGrid(
        table=with_points(shifts.points, summary.drop(columns=["n_capped", "n_diverged"])),
        worst_point=shifts.as_dict(worst.point),
        worst_return=worst.mean,
        worst_interval=(worst.low, worst.high),
        mean_return=mean.mean,
        n_capped=n_capped,
        n_diverged=n_diverged,
        idle=idle_names(scorer),
        n_searched=len(searched),
        mean_interval=(mean.low, mean.high),
        outcomes=outcomes,
        _failure=_failure_in_words(scorer, worst.point),
        _shifts=shifts,
        _replay=Replay(scorer, worst),
    )


def robustness_grid(
    model: Policy,
    env: EnvSource,
    ranges: RangesByName,
    points: int | None = None,
    n_eval_episodes: int = 20,
    *,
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
) -> RobustnessGrid:
    """
    Play the same seeded episodes at each point of a grid over some ranges, and search on for the worst point.

    The lowest points are played again to choose among them, and the chosen one is reported on five times as many
    episodes that chose nothing. Where the environment has a transition table, the means are exact.

    :param model: Any SB3 model or policy, as for :func:`robustness_curve`.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param ranges: As for :class:`DomainRandomization`.
    :param points: For one or two ranges, the levels of each: by default 11 and 7. For more, the number of Sobol points
        beside at most 64 corners: by default 32. A grid has at most 10,000 points and 10,000,000 episodes.
    :param n_eval_episodes: The number of episodes at each point.
    :param relative: Whether a parameter's range multiplies its value.
    :param search: Whether to search on from the lowest points, at up to 40 more points and 16 for each range.
    :param success: The least return that counts as a success, a key of the last info, or a function of that info. By
        default the key "is_success" or "success" decides.
    :param costs: Keys of the info, each of which is summed over an episode.
    :param seed: Of the episodes.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param deterministic: Is passed to the model's ``predict``.
    :param n_jobs: The number of processes. -1 is one for each core.
    :param progress_bar: Whether to show one.
    :param already_wrapped: As for :func:`robustness_curve`.
    :return: The table of returns, and the worst point.
    """
    scoring = Scoring(
        n_eval_episodes,
        seed,
        max_episode_steps,
        deterministic,
        success,
        already_wrapped,
        search,
        costs=checked_costs(costs),
    )
    shifts = over_ranges(env_maker(env), ranges, relative, points)
    bar = tqdm(total=most_episodes(shifts, scoring), unit="episode", disable=not progress_bar)
    with bar, Scorer(model, shifts, scoring, n_jobs, bar) as scorer:
        grid = grid_of(scorer)
        bar.total = bar.n
    return grid
