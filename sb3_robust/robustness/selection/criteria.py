"""What a trained model is scored by. Each criterion is a column of the evidence, and higher is better."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_robust.robustness.idle import idle_names
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.shifts import NOMINAL_POINT, Shifts
from sb3_robust.robustness.summaries import by_point
from sb3_robust.robustness.uniform import samples_of
from sb3_robust.robustness.worst_case import lowest_points, measure_worst


def _worst(scorer: Scorer) -> float:
    if not scorer.shifts.ranges:
        return float(np.min([scorer.mean(point) for point in scorer.shifts.points]))
    finalists, _ = lowest_points(scorer)
    return measure_worst(scorer, finalists).mean


def _mean(scorer: Scorer) -> float:
    if scorer.shifts.ranges:
        return float(samples_of(scorer).mean())
    return scorer.shifts.mean_over_points(scorer.mean(point) for point in scorer.shifts.points)


CRITERIA: dict[str, Callable[[Scorer], float]] = {"worst": _worst, "mean": _mean}


def point_columns(shifts: Shifts) -> list[str]:
    """The evidence's columns for the mean return at each point."""
    if shifts.ranges:
        return [f"point {place}" for place in range(len(shifts.points))]
    return [f"{name} {level!r}" for [(name, level)] in shifts.points]


def score_policy(policy: Any, shifts: Shifts, scoring: Scoring) -> dict[str, Any]:
    """One row of the evidence."""
    with Scorer(policy, shifts, scoring) as scorer:
        row: dict[str, Any] = {name: criterion(scorer) for name, criterion in CRITERIA.items()}
        row["unshifted"] = scorer.mean(NOMINAL_POINT)
        if scorer.has_successes() and scoring.success is not None:
            row["success_rate"] = float(samples_of(scorer, "is_success").mean())
        row["n_capped"], row["n_diverged"] = scorer.count_limits()
        row["idle"] = idle_names(scorer)
        summary = by_point(scorer.score(shifts.points))
    for column, mean, n_capped in zip(point_columns(shifts), summary["mean"], summary["n_capped"], strict=True):
        row[column] = mean
        if n_capped:
            row[f"n_capped at {column}"] = n_capped
    return row
