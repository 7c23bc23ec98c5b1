"""What is feared, as points to score at. The level of a perturbation is a point with one name."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import gymnasium as gym
import numpy as np
from scipy.stats import qmc

from sb3_robust.common import validation
from sb3_robust.envs.independence import are_independent
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.ranges import Range, RangesByName, read_ranges
from sb3_robust.perturbations.setting import Setting
from sb3_robust.robustness.sources import Perturb, check_shift, checked_levels, name_of_perturbation, with_shift

MAX_POINTS = 10_000
_DEFAULT_LEVELS = {0: 1, 1: 11, 2: 7}
_DEFAULT_SOBOL_POINTS = 32
_MOST_CORNERS = 64

Point = tuple[tuple[str, float], ...]
"""A value for each range, or one perturbation's name and its level."""
NOMINAL_POINT: Point = ()


class PointOfRanges(dict[str, float]):
    """Values that mean something only with the words of their ranges, as when they multiply a parameter."""

    def __init__(self, point: Point = (), ranges: Iterable[Range] = ()) -> None:
        super().__init__(point)
        self.words = {each.name: each.words for each in ranges}


@dataclass(frozen=True)
class Shifts:
    """Checked ranges or checked perturbations, with the points of their grid."""

    make_env: Callable[[], gym.Env]
    points: list[Point]
    ranges: list[Range] = field(default_factory=list)
    perturbations: dict[str, Perturb] = field(default_factory=dict)
    n_uniform_points: int = 64

    def shifted(self, env: gym.Env, point: Point) -> gym.Env:
        if point == NOMINAL_POINT:
            return env
        if self.ranges:
            return Setting(env, self.ranges).move_to([value for _, value in point])
        [(name, level)] = point
        return with_shift(env, self.perturbations[name], level)

    @property
    def varying(self) -> list[int]:
        """The places of the ranges that are not fixed at one value."""
        return [place for place, each in enumerate(self.ranges) if each.low < each.high]

    def with_value(self, point: Point, place: int, value: float) -> Point:
        """:param value: Of the range at that place."""
        values = [own for _, own in point]
        values[place] = value
        return point_of(self.ranges, values)

    def as_dict(self, point: Point) -> dict[str, float]:
        """For users. ``record`` takes it."""
        if any(each.is_relative or each.is_added or "shared" in each.words for each in self.ranges):
            return PointOfRanges(point, self.ranges)
        return dict(point)

    def with_ranges(self, ranges: list[Range], points: int | None) -> "Shifts":
        """Other ends for the same ranges."""
        shifts = replace(self, ranges=ranges, points=grid_points(ranges, points))
        if self.is_independence_known:
            vars(shifts)["are_envs_independent"] = self.are_envs_independent
        return shifts

    def moved(self, point: Point, place: int, position: float) -> Point:
        """:param position: Of the range at that place, from 0 to 1."""
        return self.with_value(point, place, self.ranges[place].at(min(max(position, 0.0), 1.0)))

    def make_at(self, point: Point) -> gym.Env:
        return self.shifted(self.make_env(), point)

    @cached_property
    def are_envs_independent(self) -> bool:
        """Whether they may be played side by side, and moved from point to point."""
        return are_independent(partial(self.make_at, self.points[0]), partial(self.make_at, self.points[-1]))

    @property
    def is_independence_known(self) -> bool:
        return "are_envs_independent" in vars(self)

    @cached_property
    def uniform_points(self) -> list[Point]:
        """Spread evenly over the ranges, as randomization draws them."""
        points = []
        for positions in qmc.Sobol(len(self.ranges), seed=2).random(self.n_uniform_points).tolist():
            values = [each.at(position) for each, position in zip(self.ranges, positions, strict=True)]
            points.append(point_of(self.ranges, values))
        return points

    @property
    def default_episodes(self) -> int:
        return 20 if self.ranges else 100

    def mean_over_points(self, means: Iterable[float]) -> float:
        """From a mean for each point. Every perturbation counts alike, however many levels it has."""
        by_name: dict[str, list[float]] = {}
        for point, mean in zip(self.points, means, strict=True):
            by_name.setdefault(point[0][0], []).append(mean)
        return float(np.mean([np.mean(each) for each in by_name.values()]))

    def label(self, name: str) -> str:
        """For an axis or a heading: it says where a number multiplies a parameter."""
        perturbation = self.perturbations.get(name)
        multiplies = getattr(perturbation, "func", None) is ParameterShift
        is_relative = any(each.is_relative for each in self.ranges if each.name == name)
        if any(each.is_added for each in self.ranges if each.name == name):
            return f"{name} added"
        return f"{name} scale" if multiplies or is_relative else name


def point_of(ranges: list[Range], values: Iterable[float]) -> Point:
    pairs = zip(ranges, values, strict=True)
    return tuple((each.name, int(value) if each.is_whole else value) for each, value in pairs)


def _corners(ranges: list[Range]) -> list[tuple[float, ...]]:
    ends = [each.levels(2) for each in ranges]
    if math.prod(map(len, ends)) <= _MOST_CORNERS:
        return list(itertools.product(*ends))
    is_high = qmc.Sobol(len(ranges), seed=1).random(_MOST_CORNERS) > 0.5
    return [tuple(each.at(float(high)) for each, high in zip(ranges, row, strict=True)) for row in is_high]


def grid_points(ranges: list[Range], points: int | None) -> list[Point]:
    """Every combination of the levels of one or two ranges. For more, corners and some Sobol points."""
    n_axes = sum(each.low < each.high for each in ranges)
    count = _DEFAULT_LEVELS.get(n_axes, _DEFAULT_SOBOL_POINTS)
    if points is not None:
        count = validation.whole_number("points", points, 2 if n_axes <= 2 else 0, MAX_POINTS)
    if n_axes <= 2:
        axes = [each.levels(count) for each in ranges]
        n_points = math.prod(map(len, axes))
        if n_points > MAX_POINTS:
            raise ValueError(f"The grid would have {n_points:,} points, where the limit is {MAX_POINTS:,}. Use fewer.")
        rows = list(itertools.product(*axes))
    else:
        rows = _corners(ranges)
        for positions in qmc.Sobol(len(ranges), seed=0).random_base2(max(count - 1, 0).bit_length())[:count].tolist():
            rows.append(tuple(each.at(position) for each, position in zip(ranges, positions, strict=True)))
    return list(dict.fromkeys(point_of(ranges, row) for row in rows))


def over_ranges(make_env: Callable[[], gym.Env], ranges: RangesByName, relative: bool, points: int | None) -> Shifts:
    with make_env() as env:
        checked = read_ranges(ranges, env, relative)
    return Shifts(make_env, grid_points(checked, points), checked)


def at_levels(make_env: Callable[[], gym.Env], named: Mapping[str, tuple[Perturb, Iterable[float]]]) -> Shifts:
    """:param named: From each name to a perturbation and its levels."""
    points: list[Point] = []
    for name, (perturbation, given) in named.items():
        levels = checked_levels(given).tolist()
        check_shift(make_env, perturbation, levels)
        points += [((name, level),) for level in levels]
    perturbations = {name: perturbation for name, (perturbation, _) in named.items()}
    return Shifts(make_env, list(dict.fromkeys(points)), perturbations=perturbations)


def read_shifts(
    make_env: Callable[[], gym.Env],
    perturbation: Perturb | Mapping[Perturb, Iterable[float]] | None,
    levels: Iterable[float] | None,
    ranges: RangesByName | None,
    relative: bool,
    points: int | None,
) -> Shifts:
    """From the arguments of ``choose`` and ``compare``."""
    if ranges is not None:
        if perturbation is not None or levels is not None:
            raise ValueError('Pass ranges or a perturbation, not both. "action_slip" and the like can be ranges.')
        return over_ranges(make_env, ranges, relative, points)
    if relative or points is not None:
        raise ValueError("relative and points go with ranges. Pass ranges, or leave them out.")
    if perturbation is None or isinstance(perturbation, Mapping) == (levels is not None):
        raise ValueError("Pass ranges, or a perturbation and its levels, or a dict from perturbations to their levels.")
    named: dict[str, tuple[Perturb, Iterable[float]]] = {}
    if isinstance(perturbation, Mapping):
        given = list(perturbation.items())
    else:
        given = [(perturbation, [] if levels is None else levels)]
    for each, own_levels in given:
        if isinstance(each, str) and levels is None:
            raise TypeError(f"A perturbation is a wrapper, not a name like {each!r}. For ranges, write ranges={{...}}.")
        name = name_of_perturbation(each)
        named[f"{name} {len(named) + 1}" if name in named else name] = (each, own_levels)
    return at_levels(make_env, named)
