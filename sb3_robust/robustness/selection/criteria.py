"""What a trained model is scored by. Each criterion is a column of the evidence, and higher is better."""

import numpy as np

from sb3_robust.robustness.idle import idle_names
from sb3_robust.robustness.outcomes import SUCCESS_RATE, outcomes_of
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring, cost_column
from sb3_robust.robustness.shifts import NOMINAL_POINT, Shifts
from sb3_robust.robustness.summaries import by_point
from sb3_robust.robustness.uniform import samples_of
from sb3_robust.robustness.worst_case import find_worst

RETURNS = ("worst", "mean")
CRITERIA = (*RETURNS, SUCCESS_RATE)


def criterion_in_words(criterion: str) -> str:
    if criterion == SUCCESS_RATE:
        return "success rate"
    return f"{criterion} return"


def outcome_columns(scoring: Scoring) -> list[str]:
    """The evidence's columns for successes and costs, over the whole and at the worst point."""
    names = [SUCCESS_RATE, *map(cost_column, scoring.costs)]
    return [column for name in names for column in (name, f"worst {name}")]


def _returns_and_outcomes(scorer: Scorer) -> dict[str, float]:
    shifts = scorer.shifts
    scoring = scorer.scoring
    worst = None
    if shifts.ranges:
        worst = find_worst(scorer)
        row = {"worst": worst.mean, "mean": float(samples_of(scorer).mean())}
    else:
        means = [scorer.mean(point) for point in shifts.points]
        row = {"worst": float(np.min(means)), "mean": shifts.mean_over_points(means)}
    row["unshifted"] = scorer.mean(NOMINAL_POINT)
    has_successes = scoring.success is not None or (scoring.plays_tables and scorer.has_successes())
    if has_successes or scoring.costs:
        worst = worst or find_worst(scorer)
        for name, figures in outcomes_of(scorer, worst, has_successes, {}).iterrows():
            column = name if name == SUCCESS_RATE else cost_column(name)
            row[column] = figures["mean"]
            row[f"worst {column}"] = figures["worst"]
    return row


def point_columns(shifts: Shifts) -> list[str]:
    """The evidence's columns for the mean return at each point."""
    if shifts.ranges:
        return [f"point {place}" for place in range(len(shifts.points))]
    return [f"{name} {level!r}" for [(name, level)] in shifts.points]


def score_policy(policy: Policy, shifts: Shifts, scoring: Scoring) -> dict[str, object]:
    """One row of the evidence."""
    with Scorer(policy, shifts, scoring) as scorer:
        row: dict[str, object] = dict(_returns_and_outcomes(scorer))
        row["n_capped"], row["n_diverged"] = scorer.count_limits()
        row["idle"] = idle_names(scorer)
        summary = by_point(scorer.score(shifts.points))
    for column, mean, n_capped in zip(point_columns(shifts), summary["mean"], summary["n_capped"], strict=True):
        row[column] = mean
        if n_capped:
            row[f"n_capped at {column}"] = n_capped
    return row
