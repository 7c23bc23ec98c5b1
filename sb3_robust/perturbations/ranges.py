"""Ranges of parameters and of perturbations' levels, as users write them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.perturbations.draws import SCALES, value_at
from sb3_robust.perturbations.names import wrapper_named
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.parameters import find_parameter
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.probe import warn_if_idle, without_probes

RangesByName = Mapping[str, Sequence[float | str]]
"""From a name to ``(low, high)``, ``(low, high, "log")`` or ``(low, high, "int")``."""


class Range(NamedTuple):
    """One range, checked against an environment."""

    name: str
    low: float
    high: float
    scale: str
    wrapper: type[Perturbation] | None
    """The perturbation whose level it is, or None for a parameter."""
    is_relative: bool
    nominal: float
    """The value at which nothing is shifted."""

    def at(self, position: float) -> float:
        """The value at a place from 0 to 1. The ends are exact."""
        ends: dict[float, float] = {0: self.low, 1: self.high}
        return ends.get(position, value_at(self.low, self.high, SCALES.index(self.scale), position))

    def levels(self, count: int) -> list[float]:
        """Evenly spaced in its scale, with both ends and no repeats."""
        if self.scale == "int":
            return np.unique(np.linspace(self.low, self.high, count).round()).tolist()
        if self.low == self.high:
            return [self.low]
        inner = [float(f"{self.at(position):.12g}") for position in np.linspace(0, 1, count)[1:-1]]
        return list(dict.fromkeys([self.low, *inner, self.high]))


def _read_numbers(name: str, given: object) -> tuple[float, float, str]:
    if not isinstance(given, list | tuple | np.ndarray) or len(given) not in (2, 3):
        raise ValueError(
            f'The range of {name} must be (low, high), (low, high, "log") or (low, high, "int"), not {given!r:.60}. '
            "(x, x) fixes a value."
        )
    low, high = (validation.number(f"Each end of the range of {name}", _unless_flag(end)) for end in given[:2])
    scale = validation.one_of(f"The scale of the range of {name}", given[2], SCALES) if len(given) == 3 else "linear"
    if low > high:
        raise ValueError(f"The range of {name} is reversed. Write the lower end first: ({high:g}, {low:g}).")
    if not math.isfinite(high - low):
        raise ValueError(f"The range of {name} is too wide to draw from. Narrow it.")
    if scale == "log" and low <= 0:
        raise ValueError(f'The range of {name} is "log", so it must lie above 0, but starts at {low:g}.')
    return low, high, scale


def _unless_flag(end: object) -> object:
    return int(end) if isinstance(end, bool) else end


def _check_parameter(parameter: Parameter, checked: Range, may_be_switched_on: bool) -> None:
    factor = parameter.nominal if checked.is_relative else 1
    if factor == 0:
        raise ValueError("It is 0, so multiplying it changes nothing. Give absolute ranges, without relative.")
    # A value that is not whole shows whether the environment needs one that is.
    values = [factor * checked.at(position) for position in (0, 1, 1 / math.pi)]
    for value in values:
        parameter.check(value)
    if not may_be_switched_on:
        warn_if_idle(parameter, dict.fromkeys(values))


def _read_range(name: str, given: object, env: gym.Env, relative: bool, has_switch: bool) -> Range:
    low, high, scale = _read_numbers(name, given)
    wrapper = wrapper_named(name, env)
    parameter = None if wrapper else find_parameter(env.unwrapped, name)
    if (wrapper and wrapper.has_whole_levels) or (parameter and parameter.is_switch):
        scale = "int"
    if scale == "int" and not (low.is_integer() and high.is_integer()):
        raise ValueError(
            f"The range of {name} holds whole numbers, so its ends must be whole, not {low:g} and {high:g}."
        )
    try:
        if wrapper:
            for level in (low, high):
                wrapper(env, level)  # type: ignore[call-arg]
            return Range(name, low, high, scale, wrapper, False, wrapper.neutral_level)
        assert parameter is not None
        is_relative = relative and not parameter.is_switch
        checked = Range(name, low, high, scale, None, is_relative, parameter.unshifted)
        if is_relative and parameter.nominal:
            checked = checked._replace(nominal=parameter.unshifted / parameter.nominal)
        _check_parameter(parameter, checked, has_switch and not parameter.is_switch)
    except ValueError as error:
        raise ValueError(f"The range of {name} is impossible. {error}") from None
    return checked


def read_ranges(ranges: RangesByName, env: gym.Env, relative: bool) -> list[Range]:
    """Check the ranges against an environment, which is left as it is."""
    if not isinstance(ranges, Mapping) or not ranges:
        raise ValueError(
            f'ranges must be a dict from names to ranges, like {{"length": (0.25, 2)}}, not {ranges!r:.60}.'
        )
    if not isinstance(relative, bool | np.bool_):
        raise ValueError(f"relative must be True or False, not {relative!r}.")
    parameters = [find_parameter(env.unwrapped, name) for name in ranges if wrapper_named(name, env) is None]
    has_switch = any(parameter.is_switch for parameter in parameters)
    return [_read_range(name, given, env, bool(relative), has_switch) for name, given in ranges.items()]


def fixed_at(env: gym.Env, ranges: Sequence[Range], point: Sequence[float]) -> gym.Env:
    """The environment at one value of each range."""
    values = list(zip(ranges, point, strict=True))
    with without_probes():
        for each, value in values:
            if each.wrapper is None:
                env = ParameterShift(env, parameter=each.name, **{"scale" if each.is_relative else "value": value})
    for each, value in values:
        if each.wrapper is not None:
            env = each.wrapper(env, value)  # type: ignore[call-arg]
    return env
