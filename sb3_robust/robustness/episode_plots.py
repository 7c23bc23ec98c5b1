"""Draws observations, actions and rewards over time, for episodes that ``recording.py`` has kept."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_robust.robustness.plots import add_legend, new_figure

_MOST_SHOWN = {"observation": 4, "action": 2}
_LINE_STYLES = ("-", "--", "-.", ":")

Named = Iterable[int | str] | Mapping[int | str, str] | None
"""Indices, keys or columns of ``record``. A dict gives each a label."""


def _columns_in(steps: pd.DataFrame, kind: str) -> list[str]:
    return [name for name in steps.select_dtypes(["number", "bool"]) if name.partition("_")[0] == kind]


def _named_columns(named: Iterable[int | str], columns: list[str], kind: str) -> dict[str, str]:
    """From each column to its label."""
    labels = {}
    for given in [named] if isinstance(named, int | str) else named:
        prefix = str(given) if given in columns else f"{kind}_{given}"
        found = [name for name in columns if f"{name}_".startswith(f"{prefix}_")]
        if not found and isinstance(given, int) and given in range(len(columns)):
            found = [columns[given]]
        if not found:
            raise ValueError(f"There is no {kind} {given!r} to draw. There are {columns[:20]}.")
        for name in found:
            if isinstance(named, Mapping):
                labels[name] = named[given]
            else:
                labels[name] = name.replace("_", " ", 1)
    return labels


def _most_changed(columns: list[str], steps: pd.DataFrame, nominal: pd.DataFrame, count: int) -> list[str]:
    """In their own order. Each is measured in its own deviation, so that its unit plays no part."""
    if len(columns) <= count:
        return columns
    own = steps.reindex(columns=columns).astype(float)
    other = nominal.reindex(columns=columns).astype(float)
    distances = np.sqrt(((own - other) ** 2).mean()) / pd.concat([own, other]).std()
    chosen = distances.fillna(0.0).nlargest(count).index
    return [name for name in columns if name in chosen]


def _panels_for(kind: str, named: Named, worst: pd.DataFrame, nominal: pd.DataFrame) -> dict[str, str]:
    columns = _columns_in(worst if len(worst) else nominal, kind)
    if named is None:
        named = _most_changed(columns, worst, nominal, _MOST_SHOWN[kind])
    return _named_columns(named, columns, kind)


def draw_episodes(
    figure: Figure | None,
    episodes: Mapping[str, pd.DataFrame],
    worst_and_nominal: tuple[pd.DataFrame, pd.DataFrame],
    observations: Named,
    actions: Named,
    title: str,
) -> Figure:
    """:param worst_and_nominal: Two episodes. Where they differ most is drawn, unless the user names what to draw."""
    panels = _panels_for("observation", observations, *worst_and_nominal)
    panels |= _panels_for("action", actions, *worst_and_nominal)
    panels["reward"] = "reward"
    figure = new_figure(figure)
    figure.set(figwidth=8, figheight=1.2 + 1.35 * len(panels), layout_engine="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for ax, (column, label) in zip(axes, panels.items(), strict=True):
        for place, (name, steps) in enumerate(episodes.items()):
            values = steps.reindex(columns=[column])[column].astype(float)
            label_of_line = f"{name}: return {steps['reward'].sum():.4g}"
            style = _LINE_STYLES[place % len(_LINE_STYLES)]
            [line] = ax.plot(steps["step"], values, style, gid=label_of_line, linewidth=1.3)
            if len(steps) and steps["terminated"].iloc[-1]:
                ax.scatter(steps["step"].iloc[-1], values.iloc[-1], marker="X", color=line.get_color(), zorder=3)
        ax.set_ylabel(label, parse_math=False)
        ax.grid(True, alpha=0.3)
    axes[-1].set_xlabel("step (a cross marks a termination)")
    add_legend(axes[-1])
    figure.align_ylabels()
    figure.suptitle(title, parse_math=False, wrap=True, fontsize="medium")
    return figure
