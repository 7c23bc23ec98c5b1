"""The ranges as a whole: a few episodes at each of many points that are spread evenly over them."""

import numpy as np
import pandas as pd

from sb3_robust.robustness.scorer import Request, Scorer
from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.shifts import Point

# The grid, the choice of the worst point and its measurement have had the episodes before, in units of n_episodes.
_FIRST_UNUSED = 7


def episodes_at_each_point(scoring: Scoring) -> int:
    return max(scoring.n_episodes // 5, 1)


def requests_at(points: list[Point], scoring: Scoring) -> list[Request]:
    """Each point has episodes of its own, so that their luck averages out."""
    count = episodes_at_each_point(scoring)
    firsts = range(_FIRST_UNUSED * scoring.n_episodes, 1 << 62, count)
    return [Request(point, range(first, first + count)) for point, first in zip(points, firsts, strict=False)]


def means_at(scorer: Scorer, points: list[Point], column: str = "total") -> np.ndarray:
    """Of a few episodes at each point. Those at the same place of two lists have the same seeds."""
    episodes = scorer.score_apart(requests_at(points, scorer.scoring), wants_episodes=column != "total")
    return np.array([values.mean() for values in _by_point(episodes, column)])


def samples_of(scorer: Scorer, column: str = "total") -> np.ndarray:
    """
    Independent samples whose mean is that over the ranges or the levels. Those of two policies are paired.

    :param column: Of ``Scorer.score``.
    """
    shifts = scorer.shifts
    if shifts.ranges:
        return means_at(scorer, shifts.uniform_points, column)
    by_point = np.broadcast_arrays(*_by_point(scorer.score(shifts.points), column))
    return np.array([shifts.mean_over_points(row) for row in np.transpose(by_point)])


def values_in(episodes: pd.DataFrame, column: str) -> np.ndarray:
    """One for each episode. An exact mean takes the place of the returns."""
    if column == "total":
        return episodes["exact"].fillna(episodes["total"]).to_numpy()
    if column == "is_success":
        return episodes["is_success"].fillna(0.0).to_numpy()  # Some environments tell only of a success.
    return episodes[column].to_numpy()


def _by_point(episodes: pd.DataFrame, column: str) -> list[np.ndarray]:
    firsts = np.flatnonzero(np.diff(episodes["point"])) + 1
    return np.split(values_in(episodes, column), firsts)
