"""Ranges of parameters and of perturbations' levels, as users write them."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.perturbations.draws import LOG, WHOLE, value_at
from sb3_robust.perturbations.hardware import entries_in, place_for
from sb3_robust.perturbations.names import PERTURBATIONS, wrapper_named
from sb3_robust.perturbations.parameters import find_parameter, find_parameters, is_pattern, list_parameters
from sb3_robust.perturbations.parameters.base import Parameter

RangesByName = Mapping[str, Sequence[float | str]]
"""From a name or a pattern to ``(low, high)``, followed by any of the words below."""
_WORDS = ("log", "linear", "int", "float", "relative", "added", "shared")


class Range(NamedTuple):
    """One range, checked against an environment."""

    name: str
    low: float
    high: float
    words: tuple[str, ...]
    """Those after its ends, with "int" and "relative" wherever they apply."""
    nominal: float = math.nan
    """The value at which nothing is shifted, or NaN if its parameters differ in that."""
    parameters: tuple[str, ...] = ()
    """The names of those that it sets."""
    wrapper: type[Perturbation] | None = None
    """In place of those, the perturbation whose level it is."""
    entries: tuple[int, ...] = ()
    """The sensors or motors of that perturbation which get the level, or none for all."""

    @property
    def is_log(self) -> bool:
        return "log" in self.words

    @property
    def is_whole(self) -> bool:
        return "int" in self.words

    @property
    def is_relative(self) -> bool:
        return "relative" in self.words

    @property
    def is_added(self) -> bool:
        return "added" in self.words

    def terms_for(self, parameter: Parameter) -> tuple[float, float]:
        """What a value of the range is multiplied by, and what is then added, to give the parameter's."""
        if self.is_added:
            return 1.0, parameter.unshifted
        if self.is_relative:
            return (float(parameter.nominal), 0.0)
        return (1.0, 0.0)

    @property
    def scale(self) -> int:
        """As kernels know it."""
        return LOG * self.is_log + WHOLE * self.is_whole

    def at(self, position: float) -> float:
        """The value at a place from 0 to 1. The ends are exact."""
        ends: dict[float, float] = {0: self.low, 1: self.high}
        return ends.get(position, value_at(self.low, self.high, self.scale, position))

    def position_of(self, value: float) -> float:
        """The place from 0 to 1 at which :meth:`at` gives the value."""
        if self.low == self.high:
            return 0.0
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def levels(self, count: int) -> list[float]:
        """Evenly spaced in its scale, with both ends and no repeats."""
        if self.is_whole:
            spaced = np.geomspace if self.is_log else np.linspace
            return np.unique(spaced(self.low, self.high, count).round()).tolist()
        inner = [float(f"{self.at(position):.12g}") for position in np.linspace(0, 1, count)[1:-1]]
        if self.low < self.high:
            return list(dict.fromkeys([self.low, *inner, self.high]))
        return [self.low]

    def as_written(self, fixed: float | None = None) -> tuple[float | str, ...]:
        """As users write it, or fixed at one value."""
        if fixed is None:
            return (self.low, self.high, *self.words)
        return (fixed, fixed, *self.words)


def read_written(name: str, given: object) -> Range:
    if not isinstance(given, list | tuple | np.ndarray) or len(given) < 2:
        raise ValueError(
            f'The range of {name} must be (low, high), then any of "log", "int", "relative", "added" and "shared", not '
            f"{given!r:.60}. (x, x) fixes a value."
        )
    ends = [int(end) if isinstance(end, bool) else end for end in given[:2]]
    low, high = (validation.number(f"Each end of the range of {name}", end) for end in ends)
    words = tuple(validation.one_of(f"A word after the range of {name}", word, _WORDS) for word in given[2:])
    for one, other in (("log", "linear"), ("int", "float"), ("relative", "added")):
        if one in words and other in words:
            raise ValueError(f'The range of {name} cannot be both "{one}" and "{other}".')
    if low > high:
        raise ValueError(f"The range of {name} is reversed. Write the lower end first: ({high:g}, {low:g}).")
    if not math.isfinite(high - low):
        raise ValueError(f"The range of {name} is too wide to draw from. Narrow it.")
    if "log" in words and low <= 0:
        raise ValueError(f'The range of {name} is "log", so it must lie above 0, but starts at {low:g}.')
    return Range(name, low, high, words)


def _with_word(each: Range, word: str, applies: bool) -> Range:
    others = tuple(own for own in each.words if own != word)
    return each._replace(words=(*others, word) if applies else others)


def _with_wholeness(each: Range, is_always_whole: bool, is_count: bool) -> Range:
    each = _with_word(each, "int", each.is_whole or is_always_whole)
    has_whole_ends = each.low.is_integer() and each.high.is_integer()
    if each.is_whole and not has_whole_ends:
        raise ValueError(
            f"The range of {each.name} holds whole numbers, so its ends must be whole, not {each.low:g} and "
            f"{each.high:g}."
        )
    is_settled = each.is_whole or "float" in each.words or "linear" in each.words
    if is_count and has_whole_ends and each.low < each.high and not is_settled:
        raise ValueError(
            f'{each.name} is a whole number, and so are the ends of its range. Add "int" to draw whole numbers, or '
            '"float" to draw any.'
        )
    return each


def _setting(written: Range, name: str, parameters: list[Parameter], multiplies: bool) -> Range:
    """The range that sets these parameters. A switch is never multiplied."""
    has_switch = any(each.is_switch for each in parameters)
    is_relative = multiplies and not has_switch
    nominals = {each.unshifted / each.nominal if is_relative else each.unshifted for each in parameters}
    nominal = nominals.pop() if len(nominals) == 1 else math.nan
    if written.is_added:
        nominal = 0.0
    checked = written._replace(name=name, nominal=nominal, parameters=tuple(each.name for each in parameters))
    is_count = not is_relative and any(isinstance(each.nominal, Integral) for each in parameters)
    return _with_wholeness(_with_word(checked, "relative", is_relative), has_switch, is_count)


def _range_of_level(written: Range, env: gym.Env, wrapper: type[Perturbation]) -> Range:
    if written.is_relative or written.is_added:
        raise ValueError(
            f'The range of {written.name} is a perturbation\'s level, which cannot be "relative" or "added".'
        )
    checked = _with_wholeness(written, wrapper.has_whole_levels, False)
    try:
        for level in (checked.low, checked.high):
            place_for(env, wrapper, level)
    except ValueError as error:
        raise ValueError(f"The range of {written.name} is impossible. {error}") from None
    return checked._replace(nominal=wrapper.neutral_level, wrapper=wrapper)


def _wrapper_of_entries(name: object, env: gym.Env) -> type[Perturbation] | None:
    """For a name like "observation_noise.3", unless the environment has parameters of that name."""
    fault, dot, _ = str(name).partition(".")
    if not dot or fault not in PERTURBATIONS or any(each.startswith(f"{fault}.") for each in list_parameters(env)):
        return None
    return PERTURBATIONS[fault]


def _ranges_of_entries(checked: Range, env: gym.Env, named: set[str]) -> list[Range]:
    """One for a sensor, a motor or a key of a Dict, or one for each entry that a pattern matches."""
    assert checked.wrapper is not None
    fault = checked.name.partition(".")[0]
    names = [f"{fault}.{entry}" for entry in entries_in(env, checked.wrapper)]
    if is_pattern(checked.name):
        matches = [each for each in names if fnmatch.fnmatchcase(each, checked.name)]
        places = [
            names.index(each)
            for each in matches
            if each not in named and each.rpartition(".")[0] not in named - {fault}
        ]
    else:
        matches = [each for each in names if f"{each}.".startswith(f"{checked.name}.")]
        places = [names.index(each) for each in matches]
    if not matches:
        if names:
            listed = f"It has: {', '.join(names[:20])}{', and more' * (len(names) > 20)}."
        else:
            listed = f"Write {fault} alone."
        raise ValueError(f"{checked.name} names no sensor or motor that {fault} acts on. {listed}")
    if is_pattern(checked.name) and ("shared" not in checked.words or not places):
        return [checked._replace(name=names[place], entries=(place,)) for place in places]
    return [checked._replace(entries=tuple(places))]


def _ranges_of(written: Range, env: gym.Env, relative: bool, named: set[str]) -> list[Range]:
    """:param named: The parameters that have a range under their own name, which a pattern leaves alone."""
    name = written.name
    wrapper = _wrapper_of_entries(name, env)
    if wrapper is not None:
        return _ranges_of_entries(_range_of_level(written, env, wrapper), env, named)
    wrapper = None if is_pattern(name) else wrapper_named(name, env)
    if wrapper is not None:
        return [_range_of_level(written, env, wrapper)]
    multiplies = written.is_relative or (relative and not written.is_added)
    parameters = find_parameters(env.unwrapped, name, multiplies)
    if is_pattern(name):
        parameters = [each for each in parameters if each.name not in named]
        if "shared" not in written.words or not parameters:
            return [_setting(written, each.name, [each], multiplies) for each in parameters]
    return [_setting(written, name, parameters, multiplies)]


def _check_values(groups: Sequence[Sequence[Range]], core: gym.Env) -> None:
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
            factor, offset = each.terms_for(parameters[name])
            values[name] = [factor * each.low + offset, factor * each.high + offset]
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
    groups = [_ranges_of(read_written(name, given), env, bool(relative), named) for name, given in ranges.items()]
    _check_values(groups, env.unwrapped)
    return [each for group in groups for each in group]
