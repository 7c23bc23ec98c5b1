"""Draws robustness curves, and what the other plots share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# So that curves which coincide can still be told apart.
_MARKERS = "os^Dv<>"


def plot_curves(curves: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """
    Draw several curves with their confidence bands.

    :param curves: From each name in the legend to a :class:`RobustnessCurve`.
    :param ax: By default, the axes of a new pyplot figure.
    :return: The Matplotlib axes.
    """
    if not curves:
        raise ValueError("There is nothing to plot. Pass a dict from names to curves.")
    if ax is None:
        figure = new_figure()
        figure.set(figwidth=6, figheight=4, layout_engine="constrained")
        ax = figure.subplots()
    for name, curve in curves.items():
        order = np.argsort(curve.levels)
        marker = _MARKERS[len(ax.lines) % len(_MARKERS)]
        (line,) = ax.plot(curve.levels[order], curve.means[order], marker=marker, fillstyle="none", gid=str(name))
        ax.fill_between(curve.levels[order], curve.lows[order], curve.highs[order], color=line.get_color(), alpha=0.15)
        ax.vlines(curve.levels, curve.lows, curve.highs, color=line.get_color(), linewidth=1)
    ax.set_xlabel(f"{curve.perturbation} level", parse_math=False)
    ax.set_ylabel(f"mean return, with {curve.confidence:.0%} interval")
    ax.grid(True, alpha=0.3)
    add_legend(ax)
    return ax


def add_legend(ax: Axes) -> None:
    """Name the lines by their ``gid``. As a label, a name that starts with _ is hidden, and one with $ is typeset."""
    named = [line for line in ax.lines if line.get_gid()]
    if named:
        for text, line in zip(ax.legend(named, ["-"] * len(named)).get_texts(), named, strict=True):
            text.set(text=line.get_gid(), parse_math=False)


def new_figure(figure: Figure | None = None) -> Figure:
    """pyplot is imported late, since it picks a backend."""
    from matplotlib import pyplot

    return pyplot.figure() if figure is None else figure
