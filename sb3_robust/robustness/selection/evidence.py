"""The evidence as people read it: means over the seeds, in a printed table, a CSV file and a plot."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_robust.robustness.grid_plots import draw_points
from sb3_robust.robustness.intervals import half_width, mean_of
from sb3_robust.robustness.outcomes import SUCCESS_RATE
from sb3_robust.robustness.selection.criteria import RETURNS, outcome_columns, point_columns
from sb3_robust.robustness.selection.study import Study
from sb3_robust.robustness.selection.verdict import BASELINE, Variants
from sb3_robust.robustness.summaries import idle_in_all, limits_in_words, with_points


def _over_seeds(evidence: pd.DataFrame, columns: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The means, and the half widths of their 95% intervals, with a row for each candidate."""
    by_candidate = evidence.groupby("candidate", sort=False)[columns]
    return by_candidate.agg(lambda scores: scores.mean(skipna=False)), by_candidate.agg(half_width)


def _return_columns(study: Study) -> list[str]:
    if study.shifts.ranges:
        return [*RETURNS, "unshifted"]
    return point_columns(study.shifts)


def _outcomes_in(study: Study, evidence: pd.DataFrame) -> list[str]:
    return [name for name in outcome_columns(study.scoring) if name in evidence]


def _cells(study: Study, evidence: pd.DataFrame) -> pd.DataFrame:
    means, margins = _over_seeds(evidence, _return_columns(study) + _outcomes_in(study, evidence))
    # One seed gives no interval.
    return means.map("{:.4g}".format) + margins.map(lambda each: "" if np.isnan(each) else f" +- {round(each, 9):.3g}")


def _with_limits(cells: pd.DataFrame, evidence: pd.DataFrame) -> str:
    limits = limits_in_words(int(evidence["n_capped"].sum()), int(evidence["n_diverged"].sum()), idle_in_all(evidence))
    return "\n".join([cells.rename_axis(None).to_string(col_space=14), *limits])


def table_in_words(study: Study, evidence: pd.DataFrame) -> str:
    return _with_limits(_cells(study, evidence), evidence)


def both_rounds_in_words(study: Study, first: pd.DataFrame, fresh: pd.DataFrame) -> str:
    """One table: the finalists on their fresh seeds, and then the other candidates."""
    cells = _cells(study, fresh).assign(seeds="fresh")
    others = _cells(study, first).assign(seeds="first").drop(cells.index, errors="ignore")
    return _with_limits(pd.concat([cells, others]), pd.concat([first, fresh]))


def _with_intervals(rows: pd.DataFrame, columns: list[str]) -> dict[str, float]:
    figures = {}
    for column in columns:
        figures[column], figures[f"{column}_low"], figures[f"{column}_high"] = mean_of(rows[column].to_numpy(float))
    return figures


def _rows_for_levels(study: Study, rows: pd.DataFrame, name: str, sizes: dict[str, Any]) -> list[dict[str, Any]]:
    contamination: float | str
    if sizes["contamination"] == "":
        contamination = ""
    else:
        contamination = float(sizes["contamination"])
    summaries = []
    for column, [(shift, level)] in zip(point_columns(study.shifts), study.shifts.points, strict=True):
        row = {"set": name, "contamination": contamination, "shift": shift, "level": level}
        row |= mean_of(rows[column].to_numpy(float))._asdict()
        row["median"] = rows[column].median()
        row["n_seeds"] = len(rows)
        row["n_capped"] = int(np.nansum(rows.get(f"n_capped at {column}", 0)))
        summaries.append(row | {"radius": sizes["radius"]})
    return summaries


def summary(study: Study, evidence: pd.DataFrame, variants: Variants) -> pd.DataFrame:
    """What ``sweep.csv`` holds: a row for each candidate or, with levels, for each candidate and level."""
    summaries = []
    for label, rows in evidence.groupby("candidate", sort=False):
        variant = variants.get(label)
        name = BASELINE if variant is None else variant.name
        settings = {} if variant is None else variant.settings
        sizes = {size: settings.get(size, "") for size in ("contamination", "radius")}
        outcomes = _with_intervals(rows, _outcomes_in(study, evidence))
        if study.shifts.ranges:
            row = {"training": BASELINE if variant is None else variant.training, "set": name, **sizes}
            row |= _with_intervals(rows, _return_columns(study))
            summaries.append(row | {"n_seeds": len(rows), "n_capped": int(rows["n_capped"].sum())} | outcomes)
        else:
            summaries += [row | outcomes for row in _rows_for_levels(study, rows, name, sizes)]
    return pd.DataFrame(summaries)


def _draw_side_by_side(ax: Axes, evidence: pd.DataFrame, columns: dict[str, str], label: str) -> None:
    """:param columns: From each to its name in the legend."""
    means, margins = _over_seeds(evidence, list(columns))
    rows = np.arange(len(means))
    for (column, name), offset in zip(columns.items(), (-0.1, 0.1), strict=True):
        ax.errorbar(means[column], rows + offset, xerr=margins[column], fmt="o", label=name)
    ax.set_yticks(rows, means.index, parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"{label}, with its 95% interval over seeds")
    ax.grid(True, alpha=0.3)
    ax.legend()


def draw_evidence(figure: Figure, study: Study, evidence: pd.DataFrame) -> Figure:
    """With levels, a curve for each candidate. With ranges, each candidate's criteria side by side."""
    if not study.shifts.ranges:
        means, margins = _over_seeds(evidence, _return_columns(study))
        tables = {}
        for label in means.index:
            mean = means.loc[label].to_numpy()
            margin = margins.loc[label].to_numpy()
            figures = pd.DataFrame({"mean": mean, "low": mean - margin, "high": mean + margin})
            tables[label] = with_points(study.shifts.points, figures)
        return draw_points(figure, study.shifts, tables, {})
    n_panels = 2 if SUCCESS_RATE in evidence else 1
    height = 1.5 + 0.35 * evidence["candidate"].nunique()
    figure.set(figwidth=4 + 4 * n_panels, figheight=height, layout_engine="constrained")
    [axes] = figure.subplots(1, n_panels, sharey=True, squeeze=False)
    _draw_side_by_side(axes[0], evidence, {"worst": "worst", "mean": "mean"}, "return over the ranges")
    if SUCCESS_RATE in evidence:
        columns = {f"worst {SUCCESS_RATE}": "at the worst point", SUCCESS_RATE: "over the ranges"}
        _draw_side_by_side(axes[1], evidence, columns, "success rate")
    return figure
