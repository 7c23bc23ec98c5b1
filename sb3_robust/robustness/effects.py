"""Which range is to blame: what the return gains along each, over the ranges as a whole and through one point."""

import pandas as pd

from sb3_robust.robustness.intervals import Estimate, mean_of
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.shifts import Point
from sb3_robust.robustness.summaries import by_point, with_points
from sb3_robust.robustness.uniform import means_at
from sb3_robust.robustness.worst_case import fresh_episodes

_LEVELS_OF_A_SLICE = 7


def _effect_of(scorer: Scorer, place: int) -> Estimate:
    """Both ends meet the same episodes, so their luck cancels."""
    shifts = scorer.shifts
    if place not in shifts.varying:
        return Estimate(0.0, 0.0, 0.0)
    at_low_end = means_at(scorer, [shifts.moved(point, place, 0) for point in shifts.uniform_points])
    at_high_end = means_at(scorer, [shifts.moved(point, place, 1) for point in shifts.uniform_points])
    return mean_of(at_high_end - at_low_end)


def effects_of(scorer: Scorer) -> pd.DataFrame:
    """A row for each range, the largest effect first. One at which episodes diverge has NaN, and comes before all."""
    ranges = scorer.shifts.ranges
    estimates = scorer.for_each(range(len(ranges)), _effect_of)
    names = pd.Index([each.name for each in ranges], name="range")
    table = pd.DataFrame(estimates, index=names).rename(columns={"mean": "effect"})
    return table.sort_values("effect", key=abs, ascending=False, na_position="first", kind="stable")


def slice_through(scorer: Scorer, point: Point, place: int) -> pd.DataFrame:
    """A row for each of some points that differ from that one in the range at this place alone."""
    shifts = scorer.shifts
    values = sorted({*shifts.ranges[place].levels(_LEVELS_OF_A_SLICE), point[place][1]})
    points = [shifts.with_value(point, place, value) for value in values]
    numbers = fresh_episodes(scorer.scoring)[: scorer.scoring.n_episodes]
    return with_points(points, by_point(scorer.score(points, numbers)))
