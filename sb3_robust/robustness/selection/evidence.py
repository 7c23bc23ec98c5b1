"""The evidence as people read it: means over the seeds, in a printed table, a CSV file and a plot."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_robust.robustness.grid_plots import draw_points
from sb3_robust.robustness.intervals import half_width
from sb3_robust.robustness.selection.criteria import CRITERIA, point_columns
from sb3_robust.robustness.selection.study import Study
from sb3_robust.robustness.selection.verdict import Variants
from sb3_robust.robustness.summaries import idle_in_all, limits_in_words, with_points


def _over_seeds(evidence: pd.DataFrame, columns: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The means, and the half widths of their 95% intervals, with a row for each candidate."""
    by_candidate = evidence.groupby("candidate", sort=False)[columns]
    return by_candidate.agg(lambda scores: scores.mean(skipna=False)), by_candidate.agg(half_width)


def _shown_columns(study: Study) -> list[str]:
    return [*CRITERIA, "unshifted"] if study.shifts.ranges else point_columns(study.shifts)


def table_in_words(study: Study, evidence: pd.DataFrame) -> str:
    columns = _shown_columns(study) + [name for name in ["success_rate"] if name in evidence]
    means, margins = _over_seeds(evidence, columns)
    # One seed gives no interval.
    cells = means.map("{:.4g}".format) + margins.map(lambda each: "" if np.isnan(each) else f" +- {round(each, 9):.3g}")
    limits = limits_in_words(int(evidence["n_capped"].sum()), int(evidence["n_diverged"].sum()), idle_in_all(evidence))
    return "\n".join([cells.rename_axis(None).to_string(col_space=16), *limits])


def summary(study: Study, evidence: pd.DataFrame, variants: Variants) -> pd.DataFrame:
    """What ``sweep.csv`` holds: a row for each candidate or, with levels, for each candidate and level."""
    means, margins = _over_seeds(evidence, _shown_columns(study))
    summaries = []
    for label, rows in evidence.groupby("candidate", sort=False):
        variant = variants[label]
        sizes = {name: variant.settings.get(name, "") for name in ("contamination", "radius")}
        intervals = {
            column: (mean, mean - margins.loc[label, column], mean + margins.loc[label, column])
            for column, mean in means.loc[label].items()
        }
        if study.shifts.ranges:
            row: dict[str, Any] = {"training": variant.training, "set": variant.name, **sizes}
            for column, interval in intervals.items():
                row |= dict(zip((column, f"{column}_low", f"{column}_high"), interval, strict=True))
            summaries.append(row | {"n_seeds": len(rows), "n_capped": int(rows["n_capped"].sum())})
            continue
        for column, [(shift, level)] in zip(intervals, study.shifts.points, strict=True):
            contamination = float(sizes["contamination"]) if "contamination" in variant.settings else ""
            row = {"set": variant.name, "contamination": contamination, "shift": shift, "level": level}
            row |= dict(zip(("mean", "low", "high"), intervals[column], strict=True))
            n_capped = int(np.nansum(rows.get(f"n_capped at {column}", 0)))
            counts = {"median": rows[column].median(), "n_seeds": len(rows), "n_capped": n_capped}
            summaries.append(row | counts | {"radius": sizes["radius"]})
    return pd.DataFrame(summaries)


def draw_evidence(figure: Figure, study: Study, evidence: pd.DataFrame) -> Figure:
    """With levels, a curve for each candidate. With ranges, each candidate's criteria side by side."""
    means, margins = _over_seeds(evidence, _shown_columns(study))
    if not study.shifts.ranges:
        tables = {}
        for label in means.index:
            mean, margin = means.loc[label].to_numpy(), margins.loc[label].to_numpy()
            figures = pd.DataFrame({"mean": mean, "low": mean - margin, "high": mean + margin})
            tables[label] = with_points(study.shifts.points, figures)
        return draw_points(figure, study.shifts, tables, {})
    figure.set(figwidth=8, figheight=1.5 + 0.35 * len(means), layout_engine="constrained")
    ax, rows = figure.subplots(), np.arange(len(means))
    for name, offset in zip(CRITERIA, np.linspace(-0.1, 0.1, len(CRITERIA)), strict=True):
        ax.errorbar(means[name], rows + offset, xerr=margins[name], fmt="o", label=name)
    ax.set_yticks(rows, means.index, parse_math=False)
    ax.invert_yaxis()
    ax.set_xlabel("return over the ranges, with its 95% interval over seeds")
    ax.grid(True, alpha=0.3)
    ax.legend()
    return figure
