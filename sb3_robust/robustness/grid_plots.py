"""Draws the returns of one or more policies over the points of some shifts."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_robust.perturbations.ranges import Range
from sb3_robust.robustness.plots import add_legend
from sb3_robust.robustness.replays import Replay
from sb3_robust.robustness.shifts import Point, Shifts
from sb3_robust.robustness.summaries import column_of

_PANELS_A_ROW = 3
_MOST_SLICES = 11
_WORST = {"marker": "X", "color": "tab:red", "markeredgecolor": "white", "markersize": 13, "linestyle": ""}

Tables = Mapping[str, pd.DataFrame]
"""From a policy's name to a row for each point: a column for each name, and ``mean``, ``low`` and ``high``."""


def _panels(figure: Figure, count: int) -> list[Axes]:
    n_columns = 2 if count == 4 else min(count, _PANELS_A_ROW)
    n_rows = math.ceil(count / n_columns)
    width, height = (6, 4.5) if count == 1 else (4.4, 3.4)
    figure.set(figwidth=width * n_columns, figheight=height * n_rows, layout_engine="constrained")
    return [figure.add_subplot(n_rows, n_columns, place + 1) for place in range(count)]


def _draw_lines(ax: Axes, shifts: Shifts, name: str, tables: Tables, marks: list[tuple[float, float]]) -> None:
    """:param marks: The worst points, as this name's value and the return."""
    column = column_of(name)
    for label, table in tables.items():
        table = table.dropna(subset=column).sort_values(column)
        [line] = ax.plot(table[column], table["mean"], marker="o", gid=label)
        ax.fill_between(table[column], table["low"], table["high"], color=line.get_color(), alpha=0.15)
    for each in shifts.ranges:
        if each.name == name and each.low <= each.nominal <= each.high:
            ax.axvline(each.nominal, color="0.4", linestyle=":", gid="nominal")
        if each.name == name and each.is_log:
            ax.set_xscale("log")
    if marks:
        ax.plot(*np.transpose(marks), gid="worst", **_WORST)  # type: ignore[arg-type]
    ax.set_xlabel(shifts.label(name), parse_math=False)
    ax.set_ylabel("mean return, with 95% interval")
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
    means = pd.concat(tables.values())["mean"]
    panels = _panels(figure, len(tables))
    for ax, (name, table) in zip(panels, tables.items(), strict=True):
        _draw_heat_map(ax, shifts, varying[0], varying[1], table, worst[name][0])
        # The colours span at least 2% of the returns' size, so that a tiny difference does not look like a cliff.
        ax.images[0].set_clim(min(means.min(), means.max() - 0.02 * abs(means.max())), means.max())
        ax.set_title(name, parse_math=False)
    figure.colorbar(panels[0].images[0], ax=panels, label="mean return")
    figure.legend(handles=list(panels[0].lines), loc="outside upper center", ncols=2, frameon=False)


def draw_points(figure: Figure, shifts: Shifts, tables: Tables, worst: Mapping[str, tuple[Point, float]]) -> Figure:
    """
    Lines for levels or for one range, and heat maps for two.

    :param worst: For each name, the worst point and the return there, to be marked.
    """
    varying = [shifts.ranges[place] for place in shifts.varying] or shifts.ranges[:1]
    if len(varying) == 2:
        _draw_heat_maps(figure, shifts, varying, tables, worst)
        return figure
    names = [*shifts.perturbations, *(each.name for each in varying)]
    for ax, name in zip(_panels(figure, len(names)), names, strict=True):
        marks = [(dict(point)[name], mean) for point, mean in worst.values() if name in dict(point)]
        _draw_lines(ax, shifts, name, tables, marks)
    add_legend(figure.axes[0])
    return figure


def _draw_effects(ax: Axes, names: list[str], effects: Tables) -> None:
    height = 0.8 / len(effects)
    for place, table in enumerate(effects.values()):
        shown = table.loc[names]
        rows = np.arange(len(names)) - 0.4 + (place + 0.5) * height
        ax.barh(rows, shown["effect"], height, color=f"C{place}")
        ax.hlines(rows, shown["low"], shown["high"], color="black", linewidth=1)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.invert_yaxis()
    ax.set_xlabel("gain in return from low end to high end")
    ax.set_title("Effect over the ranges", fontsize="medium")
    ax.grid(True, axis="x", alpha=0.3)


def draw_effects_and_slices(figure: Figure, shifts: Shifts, replays: Mapping[str, Replay]) -> Figure:
    """For more than two ranges. Each policy's lines go through its own worst point."""
    varying = [shifts.ranges[place].name for place in shifts.varying]
    effects = {label: replay.effects for label, replay in replays.items()}
    sizes = pd.concat([table.loc[varying, "effect"].abs().fillna(np.inf) for table in effects.values()], axis=1)
    names = list(sizes.max(axis=1).nlargest(_MOST_SLICES).index)
    first, *panels = _panels(figure, 1 + len(names))
    _draw_effects(first, names, effects)
    slices = {label: replay.slices(names) for label, replay in replays.items()}
    for ax, name in zip(panels, names, strict=True):
        tables = {label: own[name] for label, own in slices.items()}
        marks = []
        for label, table in tables.items():
            value = dict(replays[label].worst_point)[name]
            marks.append((value, table.loc[table[column_of(name)] == value, "mean"].iloc[0]))
        if ax is not panels[0]:
            ax.sharey(panels[0])
        _draw_lines(ax, shifts, name, tables, marks)
        ax.set_title("Through the worst point", fontsize="medium")
    add_legend(panels[0])
    if len(varying) > len(names):
        figure.suptitle(f"The {len(names)} of {len(varying)} ranges that matter most")
    return figure
