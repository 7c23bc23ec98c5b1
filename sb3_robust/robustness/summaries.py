"""The figures that follow from scored episodes, and from the scores of several seeds."""

import textwrap

import numpy as np
import pandas as pd

from sb3_robust.perturbations.ranges import Range
from sb3_robust.robustness.intervals import half_width
from sb3_robust.robustness.scoring import cost_column
from sb3_robust.robustness.shifts import Point

_OWN_COLUMNS = (
    "mean",
    "low",
    "high",
    "quantile_5",
    "success_rate",
    "n_capped",
    "n_diverged",
    "name",
    "run",
    "is_on_grid",
)
_MOST_IN_WORDS = 6
_WIDTH = 120
TOO_WIDE = "The ranges may be too wide: they may hold points that nothing can handle."


def _summary(episodes: pd.DataFrame, confidence: float) -> dict[str, float]:
    returns = episodes["total"].to_numpy()
    successes = episodes["is_success"].to_numpy()
    mean = episodes["exact"].iloc[0]
    margin = 0.0
    if np.isnan(mean):
        mean = returns.mean()
        margin = half_width(returns, confidence)
    summary = {
        "mean": mean,
        "low": mean - margin,
        "high": mean + margin,
        "quantile_5": np.quantile(returns, 0.05),
        # Some environments give is_success only when it is true.
        "success_rate": np.nan if np.isnan(successes).all() else np.mean(successes == 1),
        "n_capped": int(episodes["was_capped"].sum()),
        "n_diverged": int(np.isnan(returns).sum()),
    }
    return summary | {name: episodes[name].mean() for name in episodes if name.startswith(cost_column(""))}


def by_point(episodes: pd.DataFrame, confidence: float = 0.95) -> pd.DataFrame:
    """A row for each point of ``Scorer.score``'s result. One NaN return makes its mean NaN."""
    return pd.DataFrame([_summary(rows, confidence) for _, rows in episodes.groupby("point")])


def column_of(name: str) -> str:
    """A lake's parameter success_rate must not take the place of a table's own."""
    return f"{name}_parameter" if name in _OWN_COLUMNS else name


def with_points(points: list[Point], summary: pd.DataFrame) -> pd.DataFrame:
    """The summary, after a column for each name of the points."""
    return pd.concat([pd.DataFrame(map(dict, points)).rename(columns=column_of), summary], axis=1)


def ranges_that_matter(ranges: list[Range], tables: list[pd.DataFrame], count: int) -> list[Range]:
    """So many of the ranges, in their own order: those that the mean return follows most closely."""

    def influence(each: Range) -> float:
        values = [table[column_of(each.name)] for table in tables]
        ranks = [table["mean"].fillna(-np.inf).rank() for table in tables]
        return sum(abs(value.rank().cov(rank)) for value, rank in zip(values, ranks, strict=True))

    if len(ranges) <= count:
        chosen = ranges
    else:
        chosen = sorted(ranges, key=influence, reverse=True)[:count]
    return [each for each in ranges if each in chosen]


def point_in_words(point: Point, ranges: list[Range], table: pd.DataFrame) -> str:
    """Of many ranges, only those that matter most in the table are named."""
    shown = [each.name for each in ranges_that_matter(ranges, [table], _MOST_IN_WORDS)]
    text = ", ".join(f"{name} {value:.4g}" for name, value in point if name in shown or not ranges)
    if len(shown) < len(ranges):
        return f"{text} (and {len(ranges) - len(shown)} ranges that matter less)"
    return text


def with_interval(mean: float, low: float, high: float, digits: int = 4) -> str:
    if np.isnan(low) or low == high:
        return f"{mean:.{digits}g}"
    return f"{mean:.{digits}g} ({low:.{digits}g} to {high:.{digits}g})"


def idle_in_all(runs: pd.DataFrame) -> list[str]:
    """The names that every row has in its column ``idle``."""
    return [name for name in runs["idle"].iloc[0] if all(name in idle for idle in runs["idle"])]


def limits_in_words(n_capped: int, n_diverged: int, idle: list[str]) -> list[str]:
    lines = []
    if idle:
        more = ""
        if len(idle) > _MOST_IN_WORDS:
            more = f", and {len(idle) - _MOST_IN_WORDS} more"
        lines.append(f"Shifts that changed nothing in any episode: {', '.join(idle[:_MOST_IN_WORDS])}{more}.")
    if n_capped:
        lines.append(f"{n_capped:,} episodes were cut short, and count as they stood. Raise max_episode_steps.")
    if n_diverged:
        lines.append(f"{n_diverged:,} episodes diverged or had no finite return. They score NaN, which is the worst.")
    return lines


def wrapped(sentences: str) -> str:
    return textwrap.fill(sentences, _WIDTH, break_on_hyphens=False, break_long_words=False)
