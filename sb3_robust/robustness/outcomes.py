"""How often episodes succeed, and what they cost, at the worst point and over the ranges as a whole."""

from collections.abc import Iterable, Sequence

import pandas as pd

from sb3_robust.robustness.intervals import Estimate, cost_of, rate_of
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import cost_column
from sb3_robust.robustness.shifts import Point
from sb3_robust.robustness.summaries import with_interval
from sb3_robust.robustness.uniform import samples_of, values_in
from sb3_robust.robustness.worst_case import Worst

SUCCESS_RATE = "success_rate"
COLUMNS = ["worst", "worst_low", "worst_high", "mean", "mean_low", "mean_high"]
_MOST_KEYS_IN_WORDS = 12


def unknown_keys(scorers: Sequence[Scorer]) -> list[str]:
    """Those of ``success`` and ``costs`` that no info has held in any episode so far."""
    scoring = scorers[0].scoring
    seen = {key for scorer in scorers for key in scorer.highest_costs()}
    unknown = [key for key in scoring.costs if key not in seen]
    has_told = any(scorer.has_successes() for scorer in scorers)
    if isinstance(scoring.success, str) and not has_told:
        unknown.insert(0, scoring.success)
    return unknown


def check_keys_are_held(scorers: Sequence[Scorer]) -> None:
    """It may play the whole grid, since a key may show only where things go wrong."""
    if not scorers[0].scoring.reads_infos:
        return
    points = scorers[0].shifts.points
    for some in (points[:1], points):
        for scorer in scorers:
            scorer.score(some)
            if not unknown_keys(scorers):
                return
    raise ValueError(unknown_keys_in_words(unknown_keys(scorers), scorers[0].keys_of_infos()))


def unknown_keys_in_words(unknown: Iterable[str], known: list[str]) -> str:
    held = "The infos are empty."
    if known:
        held = f"The infos hold {known[:_MOST_KEYS_IN_WORDS]}."
    return (
        f"No info of any episode holds the key {', '.join(map(repr, unknown))}, which success or costs names. {held} "
        "Check its spelling, or have the environment give it at every step."
    )


def outcomes_of(scorer: Scorer, worst: Worst, has_successes: bool, highest_costs: dict[str, float]) -> pd.DataFrame:
    """A row for the success rate and one for each cost, with ``COLUMNS``."""
    rows = {}
    if has_successes:
        at_worst = rate_of(values_in(worst.episodes, "is_success"))
        rows[SUCCESS_RATE] = [*at_worst, *rate_of(samples_of(scorer, "is_success"))]
    for key in scorer.scoring.costs:
        highest = highest_costs.get(key, 0.0)
        at_worst = cost_of(values_in(worst.episodes, cost_column(key)), highest)
        name = cost_column(key) if key == SUCCESS_RATE else key
        rows[name] = [*at_worst, *cost_of(samples_of(scorer, cost_column(key)), highest)]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=COLUMNS, dtype=float).rename_axis("outcome")


def mostly_fails(scorer: Scorer, point: Point) -> bool:
    return scorer.success_rate(point) < 0.5


def _cell(name: str, estimate: Estimate) -> str:
    if name == SUCCESS_RATE:
        return "{:.0%} ({:.0%} to {:.0%})".format(*estimate)
    return with_interval(*estimate, digits=3)


def outcomes_in_cells(outcomes: pd.DataFrame) -> pd.DataFrame:
    """As text, with a column for the worst point and one for the whole."""
    rows = {}
    for name, figures in zip(outcomes.index, outcomes[COLUMNS].to_numpy().tolist(), strict=True):
        if name == SUCCESS_RATE:
            label = "success rate"
        else:
            label = f"{name} in an episode"
        rows[label] = [_cell(name, Estimate(*figures[:3])), _cell(name, Estimate(*figures[3:]))]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=["at the worst point", "over the ranges"])
