"""Compares ways of training, and sizes of R, over a grid of ranges."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.common import validation
from sb3_robust.common.files import write_csv
from sb3_robust.perturbations.parameters.probe import without_probes
from sb3_robust.perturbations.randomization import DomainRandomization
from sb3_robust.perturbations.ranges import Range, fixed_at
from sb3_robust.robustness.evaluation import DEFAULT_CAP, Evaluation, half_widths
from sb3_robust.robustness.grids import GridPlayer, Point, describe_point, named_point
from sb3_robust.robustness.selection.evidence import UNSHIFTED, Evidence, Score, Scores, with_margin
from sb3_robust.robustness.selection.procedure import Comparison, Runs
from sb3_robust.robustness.selection.variants import (
    ADVERSARY,
    NOMINAL,
    ORDINARY,
    RANDOMIZED,
    TRAININGS,
    WORST_POINT,
    Variant,
)

_ADVERSARY_SHARE = 0.5
_RANDOMIZED_ALONE = Variant(training=RANDOMIZED)
# A point's score is kept under its index, and the worst return, from fresh episodes, under this one.
_WORST = -1
_FIGURES = ("worst", "mean", "unshifted")


def checked_trainings(trainings: Iterable[str] | None) -> list[str]:
    if trainings is None:
        return list(TRAININGS)
    given = [trainings] if isinstance(trainings, str) else list(trainings)
    if not given:
        raise ValueError(f"trainings is empty. Name one or more of {', '.join(TRAININGS)}.")
    for each in given:
        validation.one_of("Each of trainings", each, TRAININGS)
    return [each for each in TRAININGS if each in given]


@dataclass(frozen=True)
class RangeComparison(Comparison):
    ranges: list[Range]
    points: list[Point]
    trainings: list[str]
    criterion: str
    n_episodes: int
    ordinary: str

    @cached_property
    def name(self) -> str:
        """It changes with the grid, so that a kept score is never taken for another grid's."""
        grid = [(each.name, each.is_relative) for each in self.ranges], self.points
        return f"ranges {hashlib.sha256(repr(grid).encode()).hexdigest()[:10]}"

    def keys(self) -> list[tuple[str, float]]:
        return [(self.name, index) for index in (*range(len(self.points)), _WORST)]

    def _score_shifted(
        self, model: PolicyPredictor, make_env: Callable[[], gym.Env], evaluation: Evaluation, known: Scores
    ) -> Scores:
        grid = GridPlayer(make_env, self.ranges, evaluation).play(model, self.points)
        scores = [*(Score(mean, 0) for mean in grid.table["mean"].tolist()), Score(grid.worst_return, grid.n_capped)]
        return dict(zip(self.keys(), scores, strict=True))

    def first_variants(self, sizes: list[Variant]) -> list[Variant]:
        trainings = [each for each in self.trainings if each != WORST_POINT]
        return list(dict.fromkeys([ORDINARY, *(each._replace(training=way) for way in trainings for each in sizes)]))

    def later_variants(self, sizes: list[Variant], runs: Runs) -> list[Variant]:
        means = np.mean([[run[key].mean for key in self.keys()[:-1]] for run in runs[ORDINARY]], axis=0)
        point = self.points[int(means.argmin())]
        return [each._replace(training=WORST_POINT, point=point) for each in sizes if WORST_POINT in self.trainings]

    def most_variants(self, sizes: list[Variant]) -> tuple[int, int]:
        return len(self.first_variants(sizes)) + (len(sizes) if WORST_POINT in self.trainings else 0), 3

    def baselines(self, runs: Runs) -> list[Variant]:
        return [ORDINARY, _RANDOMIZED_ALONE]

    def randomization(self, variant: Variant) -> dict[str, Any] | None:
        """The keywords of DomainRandomization that a variant trains under."""
        if variant.training == NOMINAL:
            return None
        ranges: dict[str, tuple[Any, ...]] = {
            each.name: (each.low, each.high) if each.scale == "linear" else (each.low, each.high, each.scale)
            for each in self.ranges
        }
        if variant.point is not None:
            ranges = {name: (value, value) for name, value in named_point(self.ranges, variant.point).items()}
        relative = {"relative": True} if any(each.is_relative for each in self.ranges) else {}
        adversary = {"adversary": _ADVERSARY_SHARE} if variant.training == ADVERSARY else {}
        return {"ranges": ranges, **relative, **adversary}

    def training_env(self, variant: Variant, env: gym.Env) -> gym.Env:
        if variant.point is not None:  # The same as randomizing over a point, and compiled in more environments.
            return fixed_at(env, self.ranges, variant.point)
        with without_probes():
            return DomainRandomization(env, **keywords) if (keywords := self.randomization(variant)) else env

    def evidence(self, runs: Runs) -> "RangeEvidence":
        return RangeEvidence(self, runs)


class RangeEvidence(Evidence):
    def __init__(self, comparison: RangeComparison, runs: Runs) -> None:
        super().__init__(runs, comparison.criterion, comparison.ordinary)
        self._comparison = comparison

    def figures(self, variant: Variant) -> np.ndarray:
        """A row each for the worst, the mean and the unshifted return, with a column for each seed."""
        *points, worst = (self._means(variant, key) for key in self._comparison.keys())  # noqa: SIM118
        return np.array([worst, np.mean(points, axis=0), self._means(variant, UNSHIFTED)])

    def _n_capped(self, variant: Variant) -> int:
        return sum(run[self._comparison.name, _WORST].n_capped for run in self.runs[variant])

    def scores(self, variant: Variant) -> np.ndarray:
        return self.figures(variant)[_FIGURES.index(self.criterion)]

    def _scale(self, variant: Variant) -> float:
        return float(np.abs(self.figures(variant)[:2].mean(axis=1)).max())

    def candidates(self) -> list[Variant]:
        return [each for each in self.runs if each != ORDINARY and each.training in self._comparison.trainings]

    def baselines(self) -> list[Variant]:
        """One who can train only in the nominal environment is not told to randomize."""
        may_randomize = self._comparison.trainings != [NOMINAL] and _RANDOMIZED_ALONE in self.runs
        return [ORDINARY, _RANDOMIZED_ALONE] if may_randomize else [ORDINARY]

    def _training_in_words(self, variant: Variant) -> str:
        if variant.point is not None:
            return f"at the worst point ({describe_point(named_point(self._comparison.ranges, variant.point))})"
        if variant.training == NOMINAL:
            return "in the nominal environment"
        return "under DomainRandomization" + (
            f" with adversary={_ADVERSARY_SHARE}" if variant.training == ADVERSARY else ""
        )

    def _returns_in_words(self, variant: Variant) -> str:
        worst, mean, _ = self.figures(variant).mean(axis=1)
        return f"a worst return of {worst:.4g} and a mean of {mean:.4g}"

    def _explain(self, winner: Variant, leader: Variant | None) -> str:
        is_open = leader is not None and leader != winner and self._is_open(leader, winner)
        opening = "These seeds are too few to tell. For now, use" if is_open else "Use"
        text = (
            f"{opening} {self._settings_in_words(winner)}, trained {self._training_in_words(winner)}. "
            f"Over the ranges it has {self._returns_in_words(winner)}."
        )
        for baseline, name in ((ORDINARY, "Plain training"), (_RANDOMIZED_ALONE, "Randomization alone")):
            if baseline != winner and baseline in self.runs:
                text += f" {name} has {self._returns_in_words(baseline)}."
        if not self.candidates():
            return f"{text} No other way of training was asked for."
        if leader is None:
            return f"{text} No candidate keeps within the cost allowed in the nominal environment."
        if leader == winner:
            return f"{text} Its gain in the {self.criterion} return is beyond the noise of the seeds."
        finding = "More seeds may show a gain" if is_open else "More robustness buys nothing"
        return (
            f"{text} {finding}: the best candidate ({self.label(leader)}) has {self._returns_in_words(leader)}, which "
            f"is no gain in the {self.criterion} beyond the noise of {self.gain(leader, winner)[1]:.3g}."
        )

    def _summary(self, variant: Variant) -> tuple[np.ndarray, np.ndarray]:
        """The means of the figures over the seeds, and the half widths of their intervals."""
        return self.figures(variant).mean(axis=1), half_widths(self.figures(variant), 0.95)

    def table(self) -> str:
        width = 2 + max(map(len, map(self.label, self.runs)))
        lines = ["", " " * width + "".join(f"{name + ' return':>20}" for name in _FIGURES)]
        for variant in self.runs:
            cells = map(with_margin, *self._summary(variant))
            lines.append(f"{self.label(variant):{width}}" + "".join(f"{cell:>20}" for cell in cells))
        if n_capped := sum(map(self._n_capped, self.runs)):
            lines.append(f"{n_capped:,} episodes were cut short at {DEFAULT_CAP} steps. Set max_episode_steps.")
        return "\n".join(lines)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        figures = [f"{name}{end}" for name in _FIGURES for end in ("", "_low", "_high")]
        rows = []
        for variant, seeds in self.runs.items():
            means, margins = self._summary(variant)
            sizes = [variant.settings.get(name, "") for name in ("contamination", "radius")]
            cells = np.column_stack([means, means - margins, means + margins]).ravel()
            rows.append((variant.training, variant.name, *sizes, *cells, len(seeds), self._n_capped(variant)))
        write_csv(path, ("training", "set", "contamination", "radius", *figures, "n_seeds", "n_capped"), rows)

    def plot(self, figure: Figure) -> Figure:
        """Each variant's worst and mean return, side by side."""
        figure.set(figwidth=8, figheight=1.5 + 0.35 * len(self.runs), layout_engine="constrained")
        ax, rows = figure.subplots(), np.arange(len(self.runs))
        means, margins = np.transpose([self._summary(variant) for variant in self.runs], (1, 2, 0))
        for figure_index, (name, marker) in enumerate((("worst", "X"), ("mean", "o"))):
            offset = 0.2 * figure_index - 0.1
            ax.errorbar(means[figure_index], rows + offset, xerr=margins[figure_index], fmt=marker, label=name)
        ax.set_yticks(rows, [*map(self.label, self.runs)], parse_math=False)
        ax.invert_yaxis()
        ax.set_xlabel("return over the ranges, with its 95% interval over seeds")
        ax.grid(True, alpha=0.3)
        ax.legend()
        return figure
