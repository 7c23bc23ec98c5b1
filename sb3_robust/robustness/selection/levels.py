"""Compares variants at the levels of some shifts."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.common.files import write_csv
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.parameters.probe import without_probes
from sb3_robust.robustness.curves import RobustnessCurve
from sb3_robust.robustness.evaluation import DEFAULT_CAP, Evaluation
from sb3_robust.robustness.plots import plot_curves
from sb3_robust.robustness.selection.evidence import UNSHIFTED, Evidence, Scores, with_margin
from sb3_robust.robustness.selection.procedure import Comparison, Runs, score_levels
from sb3_robust.robustness.selection.variants import NO_SET, ORDINARY, Variant
from sb3_robust.robustness.sources import Perturb

_COLUMNS = ("set", "contamination", "shift", "level", "mean", "low", "high", "median", "n_seeds", "n_capped", "radius")


class Shift(NamedTuple):
    name: str
    perturbation: Perturb
    levels: list[float]

    @property
    def label(self) -> str:
        is_scale = getattr(self.perturbation, "func", self.perturbation) is ParameterShift
        return f"{self.name} scale" if is_scale else self.name


class LevelEvidence(Evidence):
    def __init__(self, shifts: list[Shift], runs: Runs, criterion: str = "mean", ordinary: str = NO_SET) -> None:
        super().__init__(runs, criterion, ordinary)
        self.shifts = shifts

    def curve(self, variant: Variant, shift: Shift) -> RobustnessCurve:
        """With a seed in place of an episode."""
        scores = np.array([[run[shift.name, level] for run in self.runs[variant]] for level in shift.levels])
        n_capped = scores[..., 1].sum(axis=1).astype(np.int64)
        return RobustnessCurve(np.array(shift.levels), scores[..., 0], n_capped, perturbation=shift.label)

    def _worst(self, variant: Variant) -> np.ndarray:
        return np.min([self.curve(variant, shift).returns.min(axis=0) for shift in self.shifts], axis=0)

    def _mean(self, variant: Variant) -> np.ndarray:
        """Every shift counts alike."""
        return np.mean([self.curve(variant, shift).returns.mean(axis=0) for shift in self.shifts], axis=0)

    def scores(self, variant: Variant) -> np.ndarray:
        return self._worst(variant) if self.criterion == "worst" else self._mean(variant)

    def _scale(self, variant: Variant) -> float:
        return max(np.abs(self.curve(variant, shift).means).max() for shift in self.shifts)

    def baselines(self) -> list[Variant]:
        return [ORDINARY]

    def candidates(self) -> list[Variant]:
        """An algorithm with no R has only the way of training to choose."""
        return [each for each in self.runs if (each.size if self._ordinary == NO_SET else each.trained_under)]

    def _explain_leader(self, winner: Variant, leader: Variant) -> str:
        _, noise = self.gain(leader)
        where = "at its worst level" if self.criterion == "worst" else "over the levels"
        scores = (
            f"{self.label(leader)} scores {self.scores(leader).mean():.4g} {where}, against "
            f"{self.scores(ORDINARY).mean():.4g} for {self._ordinary}"
        )
        if noise == np.inf:
            return f"{scores}. One seed cannot tell that from noise, so train on more."
        if winner != leader:
            is_open = self._is_open(leader, winner)
            finding = "These seeds are too few to tell" if is_open else "Robustness buys nothing here"
            return (
                f"Use {self._settings_in_words(winner)}{' for now' if is_open else ''}. {finding}: the best candidate, "
                f"{scores}, which is no gain beyond the noise of {noise:.3g}."
            )
        use = self.label(leader) if leader.trained_under else self._settings_in_words(leader)
        text = f"Use {use}. {scores} (noise: {noise:.3g})."
        if self.criterion == "worst":
            own, ordinary = (self._mean(each).mean() for each in (leader, ORDINARY))
            text += f" Its mean over the levels is {own:.4g}, against {ordinary:.4g}."
        cost = self.cost(leader)
        return f"{text} With no shift it {'costs' if cost >= 0 else 'gains'} {abs(cost):.4g}."

    def _explain(self, winner: Variant, leader: Variant | None) -> str:
        if leader is None:
            reason = " within the cost allowed" if self.candidates() else ": no level of the first shift hurts"
            text = f"Use {self._settings_in_words(ORDINARY)}. Robustness buys nothing here{reason}."
        else:
            text = self._explain_leader(winner, leader)
        for baseline in (each for each in self.runs if each.trained_under and each != leader):
            gain, noise = self.gain(baseline, winner)
            compared = "about the same" if abs(gain) <= noise else "better" if gain > 0 else "worse"
            text += f" {self.label(baseline)} scores {self.scores(baseline).mean():.4g}, which is {compared}."
        return text

    def table(self) -> str:
        lines, width = [], 2 + max(14, *map(len, [*map(self.label, self.runs), *(each.label for each in self.shifts)]))
        for shift in self.shifts:
            lines += ["", f"{shift.label:{width}}" + "".join(f"{level:>20g}" for level in shift.levels)]
            for variant in self.runs:
                curve = self.curve(variant, shift)
                cells = map(with_margin, curve.means, curve.highs - curve.means)
                lines.append(f"{self.label(variant):{width}}" + "".join(f"{cell:>20}" for cell in cells))
            if n_capped := sum(self.curve(variant, shift).n_capped.sum() for variant in self.runs):
                lines.append(f"{n_capped:,} episodes were cut short at {DEFAULT_CAP} steps. Set max_episode_steps.")
        return "\n".join(lines)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        rows = []
        for shift in self.shifts:
            for variant in self.runs:
                curve, settings = self.curve(variant, shift), variant.settings
                columns = (curve.levels, curve.means, curve.lows, curve.highs, np.median(curve.returns, axis=1))
                contamination = float(settings["contamination"]) if "contamination" in settings else ""
                start = (variant.name, contamination, shift.name)
                for *figures, n_capped in zip(*columns, curve.n_capped, strict=True):
                    rows.append((*start, *figures, curve.returns.shape[1], n_capped, settings.get("radius", "")))
        write_csv(path, _COLUMNS, rows)

    def plot(self, figure: Figure) -> Figure:
        """One panel for each shift."""
        figure.set(figwidth=6 * len(self.shifts), figheight=4.5, layout_engine="constrained")
        for ax, shift in zip(figure.subplots(1, len(self.shifts), squeeze=False)[0], self.shifts, strict=True):
            plot_curves({self.label(variant): self.curve(variant, shift) for variant in self.runs}, ax)
        return figure


@dataclass(frozen=True)
class LevelComparison(Comparison):
    shifts: list[Shift]
    criterion: str
    n_episodes: int
    ordinary: str
    trains_under_shift: bool = True

    def keys(self) -> list[tuple[str, float]]:
        return [(shift.name, level) for shift in self.shifts for level in shift.levels]

    def _score_shifted(
        self, model: PolicyPredictor, make_env: Callable[[], gym.Env], evaluation: Evaluation, known: Scores
    ) -> Scores:
        scores: Scores = {}
        for name, perturbation, levels in self.shifts:
            if left := [level for level in levels if (name, level) not in known]:
                found = score_levels(model, make_env, perturbation, left, evaluation)
                scores.update({(name, level): each for level, each in zip(left, found, strict=True)})
        return scores

    def first_variants(self, sizes: list[Variant]) -> list[Variant]:
        return sizes

    def later_variants(self, sizes: list[Variant], runs: Runs) -> list[Variant]:
        """What users would try first: the ordinary learner, trained at the first shift's level that hurts it most."""
        name, _, levels = self.shifts[0]
        means = {key: np.mean([run[key].mean for run in runs[ORDINARY]]) for key in [UNSHIFTED, *self.keys()]}
        worst = min(((name, level) for level in levels), key=means.__getitem__)
        hurts = means[worst] < means[UNSHIFTED] and not np.isclose(means[worst], means[UNSHIFTED])
        return [Variant(trained_under=worst)] if hurts and self.trains_under_shift else []

    def most_variants(self, sizes: list[Variant]) -> tuple[int, int]:
        n_later = int(self.trains_under_shift and ORDINARY in sizes)
        return len(sizes) + n_later, min(len(sizes), 2) + n_later

    def baselines(self, runs: Runs) -> list[Variant]:
        return [each for each in runs if not each.size]

    def training_env(self, variant: Variant, env: gym.Env) -> gym.Env:
        with without_probes():
            return self.shifts[0].perturbation(env, variant.trained_under[1]) if variant.trained_under else env

    def evidence(self, runs: Runs) -> LevelEvidence:
        return LevelEvidence(self.shifts, runs, self.criterion, self.ordinary)
