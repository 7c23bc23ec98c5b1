"""Finds a policy's worst point, and measures it there on episodes that chose nothing."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.robustness.intervals import UNSEEN_EVENTS
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import MAX_EPISODES, Scoring
from sb3_robust.robustness.shifts import Point, Shifts
from sb3_robust.robustness.summaries import by_point
from sb3_robust.robustness.uniform import episodes_at_each_point

# So many of the grid's lowest points are played again. The chosen one then gets as many episodes as they had together.
_N_FINALISTS = 5
# The search may try so many points, and so many more for each range. The lowest three starts get these shares.
_BUDGET = 40
_BUDGET_A_RANGE = 16
_SHARES = (0.5, 0.25, 0.25)
_SMALLEST_STEP = 1 / 512


class Worst(NamedTuple):
    point: Point
    mean: float
    low: float
    high: float
    episodes: pd.DataFrame
    """Those that it was measured on."""


def _budget(shifts: Shifts) -> int:
    if shifts.varying:
        return _BUDGET + _BUDGET_A_RANGE * len(shifts.varying)
    return 0


def most_episodes(shifts: Shifts, scoring: Scoring) -> int:
    """Of a grid with its worst point. Too many are refused."""
    n_points = len(shifts.points) + min(_N_FINALISTS, len(shifts.points)) + _N_FINALISTS
    if scoring.search and shifts.ranges:
        n_points += _budget(shifts) + len(_SHARES)
    n_points += 2 * (1 + _N_FINALISTS) * len(shifts.varying)  # To see whether a range is idle.
    n_episodes = scoring.n_episodes
    total = n_points * n_episodes
    if shifts.ranges:
        total += shifts.n_uniform_points * episodes_at_each_point(scoring)
    if total > MAX_EPISODES:
        raise ValueError(
            f"Scoring would play {total:,} episodes, where the limit is {MAX_EPISODES:,}. Use fewer points or episodes."
        )
    return total


def rank(mean: float) -> float:
    """A point at which episodes diverge is the worst."""
    return -math.inf if math.isnan(mean) else mean


def _rank_of_point(scorer: Scorer, point: Point) -> tuple[float, float]:
    """The lower, the worse."""
    success_rate = 0.0
    if scorer.scoring.ranks_by_success:
        success_rate = scorer.success_rate(point)
    return success_rate, rank(scorer.mean(point))


def _descend(scorer: Scorer, start_and_budget: tuple[Point, int]) -> list[Point]:
    """Change one range at a time: to each end, and then by a step that halves. Return all that was tried."""
    lowest, budget = start_and_budget
    shifts = scorer.shifts
    varying = shifts.varying
    first_step = 0.25
    if len(varying) <= 2:  # The grid has every combination of levels, so only the space between them is left.
        first_step = 0.5 / (len(shifts.points) ** (1 / len(varying)) - 1)
    tried = {lowest: _rank_of_point(scorer, lowest)}
    step = 1.0
    n_fruitless = 0
    while step >= _SMALLEST_STEP and n_fruitless < 3:
        before = lowest
        for place in varying:
            position = shifts.ranges[place].position_of(lowest[place][1])
            for change in (-step, step):
                if len(tried) > budget or math.isnan(scorer.mean(lowest)):
                    return list(tried)
                point = shifts.moved(lowest, place, position + change)
                tried[point] = _rank_of_point(scorer, point)
                if tried[point] < tried[lowest]:
                    lowest = point
        n_fruitless = n_fruitless + 1 if lowest == before else 0
        step = min(step / 2, first_step)
    return list(tried)


def lowest_on_grid(scorer: Scorer) -> list[Point]:
    scorer.score(scorer.shifts.points)
    return sorted(scorer.shifts.points, key=partial(_rank_of_point, scorer))[:_N_FINALISTS]


def lowest_points(scorer: Scorer) -> tuple[list[Point], list[Point]]:
    """The finalists for the worst point, and all the points that the search tried beside the grid's."""
    shifts = scorer.shifts
    finalists = lowest_on_grid(scorer)
    if not (scorer.scoring.search and shifts.varying) or math.isnan(scorer.mean(finalists[0])):
        return finalists, []
    starts = [(point, int(share * _budget(shifts))) for point, share in zip(finalists, _SHARES, strict=False)]
    paths = scorer.for_each(starts, _descend)
    finalists += [min(path, key=partial(_rank_of_point, scorer)) for path in paths]
    tried = dict.fromkeys(point for path in paths for point in path)
    return list(dict.fromkeys(finalists)), [point for point in tried if point not in shifts.points]


def pick_worst(scorer: Scorer, finalists: list[Point]) -> Point:
    """The lowest of many means is partly bad luck, so the finalists play new episodes too."""
    n_episodes = scorer.scoring.n_episodes
    again = by_point(scorer.score(finalists, range(n_episodes, 2 * n_episodes)))
    ranks = {}
    for point, mean, success_rate in zip(finalists, again["mean"], again["success_rate"].fillna(0.0), strict=True):
        first_rate, first_mean = _rank_of_point(scorer, point)
        ranks[point] = (first_rate + success_rate * scorer.scoring.ranks_by_success, first_mean + rank(mean))
    return min(ranks, key=ranks.__getitem__)


def fresh_episodes(scoring: Scoring) -> range:
    """The numbers of those that have had no part in finding the worst point."""
    return range(2 * scoring.n_episodes, (2 + _N_FINALISTS) * scoring.n_episodes)


def measure_worst(scorer: Scorer, finalists: list[Point]) -> Worst:
    """Its interval allows for the lowest return of any episode so far, though this point's own met nothing like it."""
    point = pick_worst(scorer, finalists)
    n_episodes = scorer.scoring.n_episodes
    episodes = scorer.score([point], fresh_episodes(scorer.scoring))
    mean, low, high = by_point(episodes).loc[0, ["mean", "low", "high"]]
    if scorer.score([point], range(n_episodes, 2 * n_episodes))["total"].isna().any() or math.isnan(scorer.mean(point)):
        return Worst(point, math.nan, math.nan, math.nan, episodes)
    if episodes["exact"].isna().all():
        low = mean - math.hypot(mean - low, UNSEEN_EVENTS * (mean - scorer.lowest_return()) / len(episodes))
    return Worst(point, float(mean), float(low), float(high), episodes)


def find_worst(scorer: Scorer) -> Worst:
    """Search for the worst point, and measure it."""
    finalists, _ = lowest_points(scorer)
    return measure_worst(scorer, finalists)


def worst_episode(worst: Worst, scoring: Scoring) -> int:
    """The number of the lowest one at the worst point."""
    return fresh_episodes(scoring)[int(np.argmin(worst.episodes["total"].map(rank)))]
