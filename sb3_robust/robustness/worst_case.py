"""Finds a policy's worst point, and measures it there on episodes that chose nothing."""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.robustness.scorer import MAX_EPISODES, Scorer, Scoring
from sb3_robust.robustness.shifts import Point, Shifts, point_of
from sb3_robust.robustness.summaries import by_point

# So many of the grid's lowest points are played again. The chosen one then gets as many episodes as they had together.
_N_FINALISTS = 5
# The search may try so many points, and so many more for each range. The lowest three starts get these shares.
_BUDGET, _BUDGET_A_RANGE, _SHARES = 40, 16, (0.5, 0.25, 0.25)
_SMALLEST_STEP = 1 / 512
# An event that was never seen in n episodes may still, at 97.5%, be expected so often in n.
_UNSEEN_EVENTS = -math.log(0.025)

Outcomes = dict[tuple[Point, range], object]


class Worst(NamedTuple):
    point: Point
    mean: float
    low: float
    high: float


def _varying(shifts: Shifts) -> list[int]:
    return [place for place, each in enumerate(shifts.ranges) if each.low < each.high]


def _budget(shifts: Shifts) -> int:
    return _BUDGET + _BUDGET_A_RANGE * len(_varying(shifts)) if _varying(shifts) else 0


def most_episodes(shifts: Shifts, scoring: Scoring) -> int:
    """Of a grid with its worst point. Too many are refused."""
    n_points = len(shifts.points) + min(_N_FINALISTS, len(shifts.points)) + _N_FINALISTS
    n_points += _budget(shifts) + len(_SHARES) if scoring.search and shifts.ranges else 0
    n_points += 2 * (1 + _N_FINALISTS) * len(_varying(shifts))  # To see whether a range is idle.
    n_episodes = scoring.n_episodes
    if n_points * n_episodes > MAX_EPISODES:
        raise ValueError(
            f"Scoring would play {n_points * n_episodes:,} episodes, where the limit is {MAX_EPISODES:,}. Use fewer "
            "points or episodes."
        )
    return n_points * n_episodes


def _rank(mean: float) -> float:
    """A point at which episodes diverge is the worst."""
    return -math.inf if math.isnan(mean) else mean


def _moved(shifts: Shifts, point: Point, place: int, position: float) -> Point:
    values = [value for _, value in point]
    values[place] = shifts.ranges[place].at(min(max(position, 0.0), 1.0))
    return point_of(shifts.ranges, values)


def _descend(scorer: Scorer, start_and_budget: tuple[Point, int]) -> list[Point]:
    """Change one range at a time: to each end, and then by a step that halves. Return all that was tried."""
    shifts, (lowest, budget) = scorer.shifts, start_and_budget
    varying = _varying(shifts)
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
                point = _moved(shifts, lowest, place, position + change)
                tried[point] = scorer.mean(point)
                if _rank(tried[point]) < tried[lowest]:
                    lowest = point
        n_fruitless = n_fruitless + 1 if lowest == before else 0
        step = min(step / 2, first_step)
    return list(tried)


def lowest_points(scorer: Scorer) -> tuple[list[Point], list[Point]]:
    """The finalists for the worst point, and all the points that the search tried beside the grid's."""
    shifts = scorer.shifts
    scorer.score(shifts.points)
    finalists = sorted(shifts.points, key=lambda point: _rank(scorer.mean(point)))[:_N_FINALISTS]
    if not (scorer.scoring.search and _varying(shifts)) or math.isnan(scorer.mean(finalists[0])):
        return finalists, []
    starts = [(point, int(share * _budget(shifts))) for point, share in zip(finalists, _SHARES, strict=False)]
    paths = scorer.for_each(starts, _descend)
    finalists += [min(path, key=lambda point: _rank(scorer.mean(point))) for path in paths]
    tried = dict.fromkeys(point for path in paths for point in path)
    return list(dict.fromkeys(finalists)), [point for point in tried if point not in shifts.points]


def pick_worst(scorer: Scorer, finalists: list[Point]) -> Point:
    """The lowest of many means is partly bad luck, so the finalists play new episodes too."""
    n = scorer.scoring.n_episodes
    means = by_point(scorer.score(finalists, range(n, 2 * n)))["mean"] + [scorer.mean(each) for each in finalists]
    return finalists[int(np.argmin(means.map(_rank)))]


def measure_worst(scorer: Scorer, finalists: list[Point]) -> Worst:
    """Its interval allows for the lowest return of any episode so far, though this point's own met nothing like it."""
    point, n = pick_worst(scorer, finalists), scorer.scoring.n_episodes
    episodes = scorer.score([point], range(2 * n, (2 + _N_FINALISTS) * n))
    mean, low, high = by_point(episodes).loc[0, ["mean", "low", "high"]]
    if math.isnan(scorer.mean(point)) or scorer.score([point], range(n, 2 * n))["total"].isna().any():
        return Worst(point, math.nan, math.nan, math.nan)
    if episodes["exact"].isna().all():
        low = mean - math.hypot(mean - low, _UNSEEN_EVENTS * (mean - scorer.lowest_return()) / len(episodes))
    return Worst(point, float(mean), float(low), float(high))


def _is_idle_range(scorer: Scorer, place: int, outcomes: Outcomes, probes: list[tuple[Point, range]]) -> bool:
    """:param probes: Where to play its ends, unless two points that differ in nothing else already went otherwise."""
    by_others: dict[object, object] = {}
    for (point, numbers), outcome in outcomes.items():
        others = point[:place] + point[place + 1 :]
        if by_others.setdefault((others, numbers), outcome) != outcome:
            return False
    for point, numbers in probes:
        for end in (0, 1):
            if scorer.outcome(_moved(scorer.shifts, point, place, end), numbers) != outcomes[point, numbers]:
                return False
    return True


def idle_names(scorer: Scorer) -> list[str]:
    """The ranges or perturbations that changed no episode."""
    shifts, idle = scorer.shifts, []
    outcomes = {played: scorer.outcome(*played) for played in scorer.played()}
    first = range(scorer.scoring.n_episodes)
    for name in shifts.perturbations:
        found = [scorer.outcome(point, first) for point in shifts.points if point[0][0] == name]
        if len(found) > 1 and len(set(found)) == 1:
            idle.append(name)
    # A range that acts only late shows at the best point, and one that acts seldom shows among the most episodes.
    best = max(shifts.points, key=lambda point: _rank(scorer.mean(point)))
    probes = [(best, first), max(outcomes, key=lambda played: len(played[1]))]
    for place in _varying(shifts):
        if _is_idle_range(scorer, place, outcomes, probes):
            idle.append(shifts.ranges[place].name)
    return idle
