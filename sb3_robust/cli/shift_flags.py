"""The flags ``--shift`` and ``--range``, which report and sweep share."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from sb3_robust.perturbations.names import PERTURBATIONS, wrapper_named
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.parameters import default_parameter, is_pattern
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.planning import FiniteMDP
from sb3_robust.robustness.scoring import Scoring, checked_costs
from sb3_robust.robustness.shifts import Shifts, at_levels, over_ranges


def _name_and_rest(text: str) -> tuple[str, str]:
    name, _, rest = text.partition("=")
    may_have_hyphens = "." in name or is_pattern(name)  # As the name of a part of a MuJoCo model may.
    first, dot, others = name.partition(".")
    if first.replace("-", "_") in PERTURBATIONS:
        return first.replace("-", "_") + dot + others, rest
    return (name if may_have_hyphens else name.replace("-", "_")), rest


def _parse_shift(text: str) -> tuple[str, list[float]]:
    name, levels = _name_and_rest(text)
    try:
        return name, list(dict.fromkeys(float(level) for level in levels.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a shift like action_slip=0,0.1,0.2, not {text!r}") from None


def parse_range(text: str) -> tuple[str, tuple[float | str, ...]]:
    name, rest = _name_and_rest(text)
    try:
        low, high, *words = rest.split(":")
        return name, (float(low), float(high), *words)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write a range like length=0.25:2 or length=0.25:2:log, not {text!r}"
        ) from None


def _parse_success(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def as_ranges(flags: list[tuple[str, tuple[float | str, ...]]]) -> RangesByName:
    if len(dict(flags)) < len(flags):
        raise ValueError("A range is named twice. Give --range once for each name.")
    return dict(flags)


def take_ranges_of(entry: Mapping[str, Any], arguments: argparse.Namespace) -> None:
    """Where the flags name nothing to measure under, a config's own ranges are meant."""
    if entry.get("ranges") and not (arguments.range or arguments.shift):
        arguments.range = list(entry["ranges"].items())


def add_shift_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure under").add_argument
    add(
        "--shift",
        type=_parse_shift,
        nargs="+",
        action="extend",
        metavar="NAME=LEVELS",
        help=f"such as action_slip=0,0.1,0.2. NAME is {', '.join(PERTURBATIONS)}, or a parameter of the environment "
        "to scale (default: the config's ranges, or else action slip and a second shift that suits the environment)",
    )
    add(
        "--range",
        type=parse_range,
        nargs="+",
        action="extend",
        metavar="NAME=LOW:HIGH",
        help="such as length=0.125:4:log or 'body_mass.*=0.8:1.2:relative'. Add any of :log, :int, :relative, "
        ":added, :shared",
    )
    add("--relative", action="store_true", help="a parameter's range multiplies its value")
    add(
        "--points", type=int, help="levels of one or two ranges (default: 11, 7), or Sobol points of more (default: 32)"
    )
    add("--eval-episodes", type=int, help="episodes at each level (default: 100) or point (default: 20)")
    add("--success", type=_parse_success, help="the least return that counts as one, or a key of the last info")
    add("--costs", nargs="+", metavar="KEY", help="keys of the info, each summed over an episode")
    add("--no-search", action="store_true", help="keep to the grid's own points when looking for the worst")
    add("--max-episode-steps", type=int, help="the cap on an episode (default: the time limit, or else 50,000)")
    add("--already-wrapped", action="store_true", help="the environment does the work of the model's own wrappers")


def scoring_of(arguments: argparse.Namespace, shifts: Shifts, **more: Any) -> Scoring:
    return Scoring(
        shifts.default_episodes if arguments.eval_episodes is None else arguments.eval_episodes,
        max_episode_steps=arguments.max_episode_steps,
        already_wrapped=arguments.already_wrapped,
        search=not arguments.no_search,
        success=arguments.success,
        costs=checked_costs(arguments.costs),
        **more,
    )


def _default_shifts(env: gym.Env) -> list[tuple[str, list[float]]]:
    slips = ("action_slip", [0.0, 0.1, 0.2, 0.3, 0.4])
    try:
        FiniteMDP.from_env(env)
    except ValueError:
        parameter = default_parameter(env.unwrapped)
        if parameter:
            return [slips, (parameter, [0.5, 0.75, 1.0, 1.5, 2.0])]
        return [slips]
    return [slips, ("random_jump", [0.0, 0.05, 0.1, 0.2])]


def _perturbation_named(name: str, env: gym.Env) -> Callable[..., gym.Env]:
    wrapper = None if is_pattern(name) else wrapper_named(name, env)
    return wrapper or partial(ParameterShift, parameter=name)


def shifts_of(arguments: argparse.Namespace, make_env: Callable[[], gym.Env]) -> list[Shifts]:
    """The levels and the ranges that are given, once they are seen to apply. With neither, the default levels."""
    if not arguments.range and (arguments.relative or arguments.points is not None):
        raise ValueError("--relative and --points go with --range. A --shift of a parameter always multiplies it.")
    with make_env() as env:
        given = arguments.shift or ([] if arguments.range else _default_shifts(env))
        named = {name: (_perturbation_named(name, env), levels) for name, levels in given}
    if len(named) < len(given):
        raise ValueError("A shift is named twice. List all its levels once, like action_slip=0,0.1,0.2.")
    shifts = [at_levels(make_env, named)] if named else []
    if arguments.range:
        shifts.append(over_ranges(make_env, as_ranges(arguments.range), arguments.relative, arguments.points))
    return shifts
