"""Ranges of parameters and of perturbations' levels, as users write them."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.perturbations.draws import SCALES, value_at
from sb3_robust.perturbations.hardware import place_for
from sb3_robust.perturbations.names import wrapper_named
from sb3_robust.perturbations.parameters import find_parameter, find_parameters, is_pattern
from sb3_robust.perturbations.parameters.base import Parameter

RangesByName = Mapping[str, Sequence[float | str]]
"""From a name or a pattern to ``(low, high)``, followed by any of the words below."""
_WORDS = (*SCALES, "relative", "shared")


class Range(NamedTuple):
    """One range, checked against an environment."""

    name: str
    low: float
    high: float
    scale: str
    is_relative: bool
    nominal: float
    """The value at which nothing is shifted, or NaN if its parameters differ in that."""
    parameters: tuple[str, ...] = ()
    """The names of those that it sets."""
    wrapper: type[Perturbation] | None = None
    """In place of those, the perturbation whose level it is."""

    def at(self, position: float) -> float:
        """The value at a place from 0 to 1. The ends are exact."""
        ends: dict[float, float] = {0: self.low, 1: self.high}
        return ends.get(position, value_at(self.low, self.high, SCALES.index(self.scale), position))

    def position_of(self, value: float) -> float:
        """The place from 0 to 1 at which :meth:`at` gives the value."""
        if self.low == self.high:
            return 0.0
        if self.scale == "log":
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def levels(self, count: int) -> list[float]:
        """Evenly spaced in its scale, with both ends and no repeats."""
        if self.scale == "int":
            return np.unique(np.linspace(self.low, self.high, count).round()).tolist()
        if self.low == self.high:
            return [self.low]
        inner = [float(f"{self.at(position):.12g}") for position in np.linspace(0, 1, count)[1:-1]]
        return list(dict.fromkeys([self.low, *inner, self.high]))

    def as_written(self, fixed: float | None = None) -> tuple[float | str, ...]:
        """As users write it, or fixed at one value."""
        words = ["relative"] * self.is_relative + ["shared"] * is_pattern(self.name)
        if fixed is not None:
            return (fixed, fixed, *words)
        needs_no_scale = self.scale == "linear" and not (self.low.is_integer() and self.high.is_integer())
        return (self.low, self.high, *([] if needs_no_scale else [self.scale]), *words)


class _Written(NamedTuple):
    low: float
    high: float
    words: tuple[str, ...]


def _read_written(name: str, given: object) -> _Written:
    if not isinstance(given, list | tuple | np.ndarray) or len(given) < 2:
        raise ValueError(
            f'The range of {name} must be (low, high), then any of "log", "int", "relative" and "shared", not '
            f"{given!r:.60}. (x, x) fixes a value."
        )
    ends = [int(end) if isinstance(end, bool) else end for end in given[:2]]
    low, high = (validation.number(f"Each end of the range of {name}", end) for end in ends)
    words = tuple(validation.one_of(f"A word after the range of {name}", word, _WORDS) for word in given[2:])
    if len(set(words) & set(SCALES)) > 1:
        raise ValueError(f'The range of {name} can be only one of "linear", "log" and "int".')
    if low > high:
        raise ValueError(f"The range of {name} is reversed. Write the lower end first: ({high:g}, {low:g}).")
    if not math.isfinite(high - low):
        raise ValueError(f"The range of {name} is too wide to draw from. Narrow it.")
    if "log" in words and low <= 0:
        raise ValueError(f'The range of {name} is "log", so it must lie above 0, but starts at {low:g}.')
    return _Written(low, high, words)


def _scale_of(name: str, written: _Written, is_always_whole: bool, may_be_whole: bool) -> str:
    given = [word for word in written.words if word in SCALES]
    has_whole_ends = written.low.is_integer() and written.high.is_integer()
    if may_be_whole and has_whole_ends and written.low < written.high and not (given or is_always_whole):
        raise ValueError(
            f'{name} is a whole number, and so are the ends of its range. Add "int" to draw whole numbers, or "linear" '
            "to draw any."
        )
    if is_always_whole or given == ["int"]:
        if not has_whole_ends:
            raise ValueError(
                f"The range of {name} holds whole numbers, so its ends must be whole, not {written.low:g} and "
                f"{written.high:g}."
            )
        return "int"
    return given[0] if given else "linear"


def range_of(name: str, low: float, high: float, scale: str, multiplies: bool, parameters: list[Parameter]) -> Range:
    """One that sets these parameters. A switch is never multiplied."""
    is_relative = multiplies and not any(each.is_switch for each in parameters)
    nominals = {each.unshifted / each.nominal if is_relative else each.unshifted for each in parameters}
    nominal = nominals.pop() if len(nominals) == 1 else math.nan
    return Range(name, low, high, scale, is_relative, nominal, tuple(each.name for each in parameters))


def _ranges_of(name: str, written: _Written, env: gym.Env, relative: bool, named: set[str]) -> list[Range]:
    """:param named: The parameters that have a range under their own name, which a pattern leaves alone."""
    wrapper = None if is_pattern(name) else wrapper_named(name, env)
    if wrapper is not None:
        if "relative" in written.words:
            raise ValueError(f'The range of {name} is a perturbation\'s level, which cannot be "relative".')
        scale = _scale_of(name, written, wrapper.has_whole_levels, False)
        return [Range(name, written.low, written.high, scale, False, wrapper.neutral_level, wrapper=wrapper)]
    relative = relative or "relative" in written.words
    parameters = find_parameters(env.unwrapped, name, relative)
    groups = {name: parameters}
    if is_pattern(name):
        parameters = [each for each in parameters if each.name not in named]
        is_shared = "shared" in written.words and parameters
        groups = {name: parameters} if is_shared else {each.name: [each] for each in parameters}
    ranges = []
    for own_name, group in groups.items():
        is_count = not relative and any(isinstance(each.nominal, Integral) for each in group)
        scale = _scale_of(own_name, written, any(each.is_switch for each in group), is_count)
        ranges.append(range_of(own_name, written.low, written.high, scale, relative, group))
    return ranges


def check_values(groups: Sequence[Sequence[Range]], core: gym.Env) -> None:
    """
    Refuse a value that is impossible, or at which a parameter would change nothing.

    :param groups: The ranges that came from each name or pattern.
    """
    values: dict[str, list[float]] = {}
    parameters: dict[str, Parameter] = {}
    for each in (each for group in groups for each in group):
        for name in each.parameters:
            if name in parameters:
                raise ValueError(f"{name} is in two of the ranges. Narrow a pattern, or give it a range by its name.")
            parameters[name] = find_parameter(core, name)
            factor = parameters[name].nominal if each.is_relative else 1
            values[name] = [factor * each.low, factor * each.high]
            for value in values[name]:
                parameters[name].check(value)
    lowest = {name: min(ends) for name, ends in values.items()}
    for group in groups:
        # Within one pattern, parts may overrule each other: the group still acts.
        together = dict.fromkeys((name for each in group for name in each.parameters), -math.inf)
        for name in together:
            reason = parameters[name].why_idle(lowest[name], lowest | together)
            if reason and set(values[name]) != {parameters[name].nominal}:
                raise ValueError(f"At {lowest[name]:g}, {name} changes nothing: {reason}")


def read_ranges(ranges: RangesByName, env: gym.Env, relative: bool) -> list[Range]:
    """Check the ranges against an environment, which is left as it is."""
    if not isinstance(ranges, Mapping) or not ranges:
        raise ValueError(
            f'ranges must be a dict from names to ranges, like {{"length": (0.25, 2)}}, not {ranges!r:.60}.'
        )
    if not isinstance(relative, bool | np.bool_):
        raise ValueError(f"relative must be True or False, not {relative!r}.")
    named = {name for name in ranges if not is_pattern(name)}
    groups = [
        _ranges_of(name, _read_written(name, given), env, bool(relative), named) for name, given in ranges.items()
    ]
    checked = [each for group in groups for each in group]
    for each in checked:
        try:
            for level in (each.low, each.high) if each.wrapper else ():
                place_for(env, each.wrapper, level)
        except ValueError as error:
            raise ValueError(f"The range of {each.name} is impossible. {error}") from None
    check_values(groups, env.unwrapped)
    return checked
