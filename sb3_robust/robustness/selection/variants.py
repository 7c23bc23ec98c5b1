"""The ways to train that are compared."""

from typing import Any, NamedTuple

from sb3_robust.kernels.sets import GlobalSet, name_of, sized
from sb3_robust.robustness.shifts import NOMINAL_POINT, Point

TRAININGS = NOMINAL, RANDOMIZED, ADVERSARY, WORST_POINT = ("nominal", "randomized", "adversary", "worst_point")
UNDER_SHIFT = "under_shift"
"""At the level of a perturbation that hurts most."""
_IN_WORDS = {RANDOMIZED: "randomized", ADVERSARY: "with the adversary", WORST_POINT: "at the worst point"}
NO_SET = "R = 0"


class Variant(NamedTuple):
    """A set and its size, and the environment to train in. With no set, it is the ordinary learner."""

    uncertainty_set: Any = None
    size: float = 0.0
    training: str = NOMINAL
    point: Point = NOMINAL_POINT
    """Where it trains, if that is at one point."""

    @property
    def settings(self) -> dict[str, Any]:
        if self.size:
            return sized(self.uncertainty_set, self.size)
        return sized(GlobalSet.name, 0)

    @property
    def name(self) -> str:
        if self.training == UNDER_SHIFT:
            return "trained_under_{}_{:g}".format(*self.point[0])
        return name_of(self.uncertainty_set) if self.size else "none"

    def label(self, ordinary: str) -> str:
        """:param ordinary: What to call the learner with no set."""
        if self.training == UNDER_SHIFT:
            return "{} under {} {:g}".format(ordinary, *self.point[0])
        learner = f"{self.name} {self.size:g}" if self.size else ordinary
        if self.training == NOMINAL:
            return learner
        return f"{learner}, {_IN_WORDS[self.training]}"


ORDINARY = Variant()
RANDOMIZED_ALONE = Variant(training=RANDOMIZED)
