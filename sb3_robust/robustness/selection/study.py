"""What ``choose`` and ``sweep`` compare: which variants train in which round, and in what environment."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from sb3_robust.common import validation
from sb3_robust.perturbations.randomization import DomainRandomization
from sb3_robust.perturbations.setting import Setting
from sb3_robust.ppo.defaults import NOTHING_DRAWN
from sb3_robust.robustness.outcomes import SUCCESS_RATE
from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.selection.criteria import CRITERIA, point_columns
from sb3_robust.robustness.selection.variants import (
    ADVERSARY,
    NO_SET,
    NOMINAL,
    ORDINARY,
    RANDOMIZED,
    RANDOMIZED_ALONE,
    TRAININGS,
    UNDER_SHIFT,
    WORST_POINT,
    Variant,
)
from sb3_robust.robustness.shifts import Shifts
from sb3_robust.robustness.worst_case import most_episodes

ADVERSARY_SHARE = 0.5


def checked_trainings(trainings: Iterable[str] | None, shifts: Shifts, passes_ranges: bool) -> list[str]:
    """:param passes_ranges: As in a Study. A model that learns to tell the worlds apart gains nothing at one point."""
    if not shifts.ranges:
        if trainings is not None:
            raise ValueError("The ways of training go with ranges. Give ranges, or leave trainings out.")
        return [NOMINAL, UNDER_SHIFT]
    if trainings is None:
        if passes_ranges:
            return [NOMINAL, RANDOMIZED, ADVERSARY]
        return list(TRAININGS)
    if isinstance(trainings, str):
        given = [trainings]
    else:
        given = list(trainings)
    if not given:
        raise ValueError(f"trainings is empty. Name one or more of {', '.join(TRAININGS)}.")
    for each in given:
        validation.one_of("Each of trainings", each, TRAININGS)
    return [each for each in TRAININGS if each in given]


def checked_criterion(criterion: str | None, shifts: Shifts) -> str:
    if criterion is None:
        return "worst" if shifts.ranges else "mean"
    return validation.one_of("criterion", SUCCESS_RATE if criterion == "success" else criterion, CRITERIA)


@dataclass(frozen=True)
class Study:
    """
    :ivar sizes: The sets and sizes to try, with the ordinary learner if that is wanted.
    :ivar ordinary: What to call the learner with no set.
    :ivar passes_ranges: Whether the model takes the ranges itself, as RobustPPO does, in place of a wrapper.
    """

    shifts: Shifts
    scoring: Scoring
    sizes: list[Variant]
    trainings: list[str]
    criterion: str
    max_cost: float | None
    ordinary: str
    passes_ranges: bool = False

    def __post_init__(self) -> None:
        if self.max_cost is not None:
            validation.number("max_cost", self.max_cost, 0.0)
        if len({self.label(each) for each in self.sizes}) < len(self.sizes):
            raise ValueError("Two candidates have the same name and size. Give each function its own name.")
        most_episodes(self.shifts, self.scoring)  # It refuses too many.

    def label(self, variant: Variant) -> str:
        return variant.label(self.ordinary)

    def settings(self, variant: Variant) -> dict[str, Any]:
        """The algorithm's keywords."""
        return variant.settings if self.ordinary == NO_SET else {}

    def first_variants(self) -> list[Variant]:
        """Over ranges, plain training is always among them, since costs and the worst point are measured from it."""
        trainings = [each for each in self.trainings if each not in (WORST_POINT, UNDER_SHIFT)]
        variants = [each._replace(training=training) for training in trainings for each in self.sizes]
        return list(dict.fromkeys([ORDINARY, *variants] if self.shifts.ranges else variants))

    def later_variants(self, evidence: pd.DataFrame) -> list[Variant]:
        """Those that train where the ordinary learner has turned out to do worst."""
        plain = evidence[evidence["candidate"] == self.label(ORDINARY)]
        if plain.empty:
            return []
        means = dict(zip(self.shifts.points, plain[point_columns(self.shifts)].mean(), strict=True))
        first_name = self.shifts.points[0][0][0]
        points = [point for point in means if point[0][0] == first_name]
        worst = points[int(np.argmin([np.nan_to_num(means[point], nan=np.inf) for point in points]))]
        if WORST_POINT in self.trainings:
            return [each._replace(training=WORST_POINT, point=worst) for each in self.sizes]
        unshifted = plain["unshifted"].mean()
        hurts = means[worst] < unshifted and not np.isclose(means[worst], unshifted)
        if hurts and UNDER_SHIFT in self.trainings:
            return [Variant(training=UNDER_SHIFT, point=worst)]
        return []

    def baselines(self, variants: list[Variant]) -> list[Variant]:
        """What the best variant meets on fresh seeds, the plainest first."""
        if self.shifts.ranges:
            return [ORDINARY, RANDOMIZED_ALONE]
        return [ORDINARY, *(each for each in variants if each.training == UNDER_SHIFT)]

    def most_variants(self) -> int:
        """How many can be trained, on the first seeds and then on the fresh ones."""
        n_first = len(self.first_variants())
        if self.shifts.ranges:
            return n_first + len(self.sizes) * (WORST_POINT in self.trainings) + 3
        return n_first + min(n_first, 2) + 2 * (UNDER_SHIFT in self.trainings and ORDINARY in self.sizes)

    def was_asked_for(self, variant: Variant) -> bool:
        """With levels, training under the shift can be chosen only where there is no R to choose."""
        return variant.training in self.trainings and not (variant.training == UNDER_SHIFT and self.ordinary == NO_SET)

    def randomization(self, variant: Variant) -> dict[str, Any] | None:
        """The keywords of the DomainRandomization that a variant trains under."""
        if variant.training in (NOMINAL, UNDER_SHIFT):
            return None
        fixed = dict(variant.point)
        ranges = {each.name: each.as_written(fixed.get(each.name)) for each in self.shifts.ranges}
        if variant.training == ADVERSARY:
            return {"ranges": ranges, "adversary": ADVERSARY_SHARE}
        return {"ranges": ranges}

    def range_keywords(self, variant: Variant) -> dict[str, object]:
        """Those of a model that takes the ranges itself."""
        if not self.passes_ranges:
            return {}
        randomization = self.randomization(variant)
        if randomization is None:
            return {"ranges": NOTHING_DRAWN}
        return {"ranges": randomization["ranges"], "parameter_adversary": randomization.get("adversary", 0.0)}

    def training_env(self, variant: Variant, env: gym.Env) -> gym.Env:
        if self.passes_ranges and self.randomization(variant):
            return env
        if variant.training in (RANDOMIZED, ADVERSARY):
            return DomainRandomization(env, **self.randomization(variant) or {})
        # The Setting tells a privileged critic that nothing is drawn.
        return Setting(self.shifts.shifted(env, variant.point), [])
