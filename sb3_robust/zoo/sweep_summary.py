"""A sweep's table and plot. Intervals are over seeds."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sb3_robust.robustness import RobustnessCurve, plot_curves
from sb3_robust.zoo.registration import ALGORITHMS
from sb3_robust.zoo.shifts import Shift
from sb3_robust.zoo.sweep_run import Run

_COLUMNS = ("set", "contamination", "shift", "level", "mean", "low", "high", "median", "n_seeds", "n_capped")


def _curves_by_variant(finished: list[tuple[Run, Any]], shift: Shift) -> dict[tuple[str, float], RobustnessCurve]:
    curves = {}
    for variant in dict.fromkeys(run.variant for run, _ in finished):
        own = [scores[shift.name] for run, scores in finished if run.variant == variant]
        returns, n_capped = (np.array([each[key] for each in own]).T for key in ("returns", "n_capped"))
        curves[variant] = RobustnessCurve(
            np.array(shift.levels), returns, n_capped.sum(axis=1), perturbation=shift.label
        )
    return curves


def _cell(mean: float, margin: float) -> str:
    """One seed gives no interval."""
    return f"{mean:.4g}" if np.isnan(margin) else f"{mean:.4g} +- {round(margin, 9):.3g}"


def summarise(finished: list[tuple[Run, Any]], output: Path) -> None:
    """Write ``sweep.csv`` and ``sweep.png``, and print the table."""
    first, rows = finished[0][0], []
    ordinary = "R = 0" if first.algo in ALGORITHMS else first.algo
    figure = Figure(figsize=(5.5 * len(first.shifts), 4), layout="constrained")
    figure.suptitle(f"{first.algo} on {first.env_id}", parse_math=False)
    for ax, shift in zip(figure.subplots(1, len(first.shifts), squeeze=False)[0], first.shifts, strict=True):
        curves = _curves_by_variant(finished, shift)
        named = {f"{name} {level:g}" if level else ordinary: curve for (name, level), curve in curves.items()}
        plot_curves(named, ax)
        print(f"\n{shift.label:16}" + "".join(f"{level:>20g}" for level in shift.levels))
        for variant, (label, curve) in zip(curves, named.items(), strict=True):
            cells = map(_cell, curve.means, curve.highs - curve.means)
            print(f"{label:16}" + "".join(f"{cell:>20}" for cell in cells))
            columns = (curve.levels, curve.means, curve.lows, curve.highs, np.median(curve.returns, axis=1))
            for *figures, n_capped in zip(*columns, curve.n_capped, strict=True):
                rows.append((*variant, shift.name, *figures, curve.returns.shape[1], n_capped))
    with open(output / "sweep.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_COLUMNS, *rows])
    figure.savefig(output / "sweep.png", dpi=120)
    print(f"\nMean return over seeds, with its 95% interval. Written to {output / 'sweep.csv'} and sweep.png.")
