"""Draws the returns of one or more policies over the points of some shifts."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_robust.perturbations.ranges import Range
from sb3_robust.robustness.plots import add_legend
from sb3_robust.robustness.shifts import Point, Shifts
from sb3_robust.robustness.summaries import column_of, ranges_that_matter

_N_BINS, _PANELS_A_ROW, _MOST_PANELS = 5, 3, 6
_WORST = {"marker": "X", "color": "tab:red", "markeredgecolor": "white", "markersize": 13, "linestyle": ""}

Tables = Mapping[str, pd.DataFrame]
"""From a policy's name to a row for each point: a column for each name, and ``mean``, ``low`` and ``high``."""


def _panels(figure: Figure, count: int) -> list[Axes]:
    n_columns, n_rows = min(count, _PANELS_A_ROW), math.ceil(count / _PANELS_A_ROW)
    width, height = (6, 4.5) if count == 1 else (4.4, 3.8)
    figure.set(figwidth=width * n_columns, figheight=height * n_rows, layout_engine="constrained")
    return [figure.add_subplot(n_rows, n_columns, place + 1) for place in range(count)]


def _lowest_along(each: Range, table: pd.DataFrame) -> pd.DataFrame:
    """The lowest point of each stretch of the range. The ends hold the corners, and so are stretches of their own."""
    values = table[column_of(each.name)]
    stretches = np.searchsorted(each.levels(_N_BINS + 1), values) + (values == each.high)
    return table.loc[table["mean"].fillna(-np.inf).groupby(stretches).idxmin()]


def _draw_lines(ax: Axes, column: str, tables: Tables, each: Range | None, has_others: bool) -> None:
    for name, table in tables.items():
        table = table.dropna(subset=column).sort_values(column)
        shown = _lowest_along(each, table) if each and has_others else table
        [line] = ax.plot(shown[column], shown["mean"], marker="o", gid=name)
        if has_others:
            ax.plot(table[column], table["mean"], ".", color=line.get_color(), alpha=0.25)
        else:
            ax.fill_between(table[column], table["low"], table["high"], color=line.get_color(), alpha=0.15)
    if each and each.low <= each.nominal <= each.high:
        ax.axvline(each.nominal, color="0.4", linestyle=":", gid="nominal")
    ax.set_xscale("log" if each and each.is_log else "linear")
    ax.set_ylabel("mean return, and its lowest" if has_others else "mean return, with 95% interval")
    ax.grid(True, alpha=0.3)


def _cell_of(each: Range, levels: np.ndarray, value: float) -> float:
    """Where a value lies along an axis that has a cell for each level."""
    scale = np.log if each.is_log else np.asarray
    return float(np.interp(scale(value), scale(levels), np.arange(len(levels))))


def _draw_heat_map(ax: Axes, shifts: Shifts, across: Range, up: Range, table: pd.DataFrame, worst: Point) -> None:
    means = table.pivot(index=column_of(up.name), columns=column_of(across.name), values="mean")
    axes = ((across, means.columns.to_numpy(float)), (up, means.index.to_numpy(float)))
    ax.imshow(means, origin="lower", aspect="auto")
    for axis, (each, levels) in zip((ax.xaxis, ax.yaxis), axes, strict=True):
        shown = np.arange(0, len(levels), math.ceil(len(levels) / 7))
        axis.set_ticks(shown, [f"{level:.3g}" for level in levels[shown]])
        axis.set_label_text(shifts.label(each.name), parse_math=False)
    if all(each.low <= each.nominal <= each.high for each, _ in axes):
        nominal = [_cell_of(each, levels, each.nominal) for each, levels in axes]
        ax.plot(*nominal, "o", color="white", markeredgecolor="black", markersize=11, label="nominal")
    cell = [_cell_of(each, levels, dict(worst)[each.name]) for each, levels in axes]
    ax.plot(*cell, label="worst", **_WORST)  # type: ignore[arg-type]


def _draw_heat_maps(
    figure: Figure, shifts: Shifts, varying: list[Range], tables: Tables, worst: Mapping[str, tuple[Point, float]]
) -> None:
    means, panels = pd.concat(tables.values())["mean"], _panels(figure, len(tables))
    for ax, (name, table) in zip(panels, tables.items(), strict=True):
        _draw_heat_map(ax, shifts, varying[0], varying[1], table, worst[name][0])
        # The colours span at least 2% of the returns' size, so that a tiny difference does not look like a cliff.
        ax.images[0].set_clim(min(means.min(), means.max() - 0.02 * abs(means.max())), means.max())
        ax.set_title(name, parse_math=False)
    figure.colorbar(panels[0].images[0], ax=panels, label="mean return")
    figure.legend(handles=list(panels[0].lines), loc="outside upper center", ncols=2, frameon=False)


def draw_points(figure: Figure, shifts: Shifts, tables: Tables, worst: Mapping[str, tuple[Point, float]]) -> Figure:
    """
    Lines for levels or for one range, heat maps for two, and for more the lowest return along those that matter most.

    :param worst: For each name, the worst point and the return there, to be marked.
    """
    varying = [each for each in shifts.ranges if each.low < each.high] or shifts.ranges[:1]
    if len(varying) == 2:
        _draw_heat_maps(figure, shifts, varying, tables, worst)
        return figure
    shown: dict[str, Range | None] = dict.fromkeys(shifts.perturbations)
    shown |= {each.name: each for each in ranges_that_matter(varying, list(tables.values()), _MOST_PANELS)}
    for ax, (name, each) in zip(_panels(figure, len(shown)), shown.items(), strict=True):
        _draw_lines(ax, column_of(name), tables, each, len(varying) > 2)
        marks = [(dict(point)[name], mean) for point, mean in worst.values() if name in dict(point)]
        if marks:
            ax.plot(*np.transpose(marks), gid="worst", **_WORST)  # type: ignore[arg-type]
        ax.set_xlabel(shifts.label(name), parse_math=False)
    add_legend(figure.axes[0])
    if len(varying) > _MOST_PANELS:
        figure.suptitle(f"The {_MOST_PANELS} of {len(varying)} ranges that matter most")
    return figure
