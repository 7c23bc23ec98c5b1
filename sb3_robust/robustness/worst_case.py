"""Finds a policy's worst point, and measures it there on episodes that chose nothing."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import MAX_EPISODES, Scoring
from sb3_robust.robustness.shifts import N_UNIFORM_POINTS, Point, Shifts
from sb3_robust.robustness.summaries import by_point
from sb3_robust.robustness.uniform import episodes_at_each_point

# So many of the grid's lowest points are played again. The chosen one then gets as many episodes as they had together.
_N_FINALISTS = 5
# The search may try so many points, and so many more for each range. The lowest three starts get these shares.
_BUDGET, _BUDGET_A_RANGE, _SHARES = 40, 16, (0.5, 0.25, 0.25)
_SMALLEST_STEP = 1 / 512
# An event that was never seen in n episodes may still, at 97.5%, be expected so often in n.
_UNSEEN_EVENTS = -math.log(0.025)


class Worst(NamedTuple):
    point: Point
    mean: float
    low: float
    high: float
    episodes: pd.DataFrame
    """Those that it was measured on."""


def _budget(shifts: Shifts) -> int:
    return _BUDGET + _BUDGET_A_RANGE * len(shifts.varying) if shifts.varying else 0


def most_episodes(shifts: Shifts, scoring: Scoring) -> int:
    """Of a grid with its worst point. Too many are refused."""
    n_points = len(shifts.points) + min(_N_FINALISTS, len(shifts.points)) + _N_FINALISTS
    n_points += _budget(shifts) + len(_SHARES) if scoring.search and shifts.ranges else 0
    n_points += 2 * (1 + _N_FINALISTS) * len(shifts.varying)  # To see whether a range is idle.
    n_episodes = scoring.n_episodes
    total = n_points * n_episodes
    if shifts.ranges:
        total += N_UNIFORM_POINTS * episodes_at_each_point(scoring)
    if total > MAX_EPISODES:
        raise ValueError(
            f"Scoring would play {total:,} episodes, where the limit is {MAX_EPISODES:,}. Use fewer points or episodes."
        )
    return total


def rank(mean: float) -> float:
    """A point at which episodes diverge is the worst."""
    return -math.inf if math.isnan(mean) else mean


def _descend(scorer: Scorer, start_and_budget: tuple[Point, int]) -> list[Point]:
    """Change one range at a time: to each end, and then by a step that halves. Return all that was tried."""
    shifts, (lowest, budget) = scorer.shifts, start_and_budget
    varying = shifts.varying
    # Where the grid has every combination of levels, only the space between them is left.
    first_step = 0.5 / (len(shifts.points) ** (1 / len(varying)) - 1) if len(varying) <= 2 else 0.25
    tried, step, n_fruitless = {lowest: scorer.mean(lowest)}, 1.0, 0
    while step >= _SMALLEST_STEP and n_fruitless < 3:
        before = lowest
        for place in varying:
            position = shifts.ranges[place].position_of(lowest[place][1])
            for change in (-step, step):
                if len(tried) > budget or math.isnan(tried[lowest]):
                    return list(tried)
                point = shifts.moved(lowest, place, position + change)
                tried[point] = scorer.mean(point)
                if rank(tried[point]) < tried[lowest]:
                    lowest = point
        n_fruitless = n_fruitless + 1 if lowest == before else 0
        step = min(step / 2, first_step)
    return list(tried)


def lowest_points(scorer: Scorer) -> tuple[list[Point], list[Point]]:
    """The finalists for the worst point, and all the points that the search tried beside the grid's."""
    shifts = scorer.shifts
    scorer.score(shifts.points)
    finalists = sorted(shifts.points, key=lambda point: rank(scorer.mean(point)))[:_N_FINALISTS]
    if not (scorer.scoring.search and shifts.varying) or math.isnan(scorer.mean(finalists[0])):
        return finalists, []
    starts = [(point, int(share * _budget(shifts))) for point, share in zip(finalists, _SHARES, strict=False)]
    paths = scorer.for_each(starts, _descend)
    finalists += [min(path, key=lambda point: rank(scorer.mean(point))) for path in paths]
    tried = dict.fromkeys(point for path in paths for point in path)
    return list(dict.fromkeys(finalists)), [point for point in tried if point not in shifts.points]


def pick_worst(scorer: Scorer, finalists: list[Point]) -> Point:
    """The lowest of many means is partly bad luck, so the finalists play new episodes too."""
    n = scorer.scoring.n_episodes
    means = by_point(scorer.score(finalists, range(n, 2 * n)))["mean"] + [scorer.mean(each) for each in finalists]
    return finalists[int(np.argmin(means.map(rank)))]


def measure_worst(scorer: Scorer, finalists: list[Point]) -> Worst:
    """Its interval allows for the lowest return of any episode so far, though this point's own met nothing like it."""
    point, n = pick_worst(scorer, finalists), scorer.scoring.n_episodes
    episodes = scorer.score([point], range(2 * n, (2 + _N_FINALISTS) * n))
    mean, low, high = by_point(episodes).loc[0, ["mean", "low", "high"]]
    if math.isnan(scorer.mean(point)) or scorer.score([point], range(n, 2 * n))["total"].isna().any():
        return Worst(point, math.nan, math.nan, math.nan, episodes)
    if episodes["exact"].isna().all():
        low = mean - math.hypot(mean - low, _UNSEEN_EVENTS * (mean - scorer.lowest_return()) / len(episodes))
    return Worst(point, float(mean), float(low), float(high), episodes)
