"""The flags ``--shift`` and ``--range``, which report and sweep share."""

import argparse
from collections.abc import Callable
from contextlib import closing

import gymnasium as gym

from sb3_robust.common import validation
from sb3_robust.perturbations.names import PERTURBATIONS, perturbation_named
from sb3_robust.perturbations.parameters import default_parameter
from sb3_robust.perturbations.ranges import Range, read_ranges
from sb3_robust.planning import FiniteMDP
from sb3_robust.robustness.evaluation import MAX_EPISODES
from sb3_robust.robustness.selection.levels import Shift
from sb3_robust.robustness.sources import check_shift


def _name_and_rest(text: str) -> tuple[str, str]:
    name, _, rest = text.partition("=")
    return name if "." in name else name.replace("-", "_"), rest  # A part of a MuJoCo model may have a hyphen.


def _parse_shift(text: str) -> tuple[str, list[float]]:
    name, levels = _name_and_rest(text)
    try:
        return name, list(dict.fromkeys(float(level) for level in levels.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a shift like action_slip=0,0.1,0.2, not {text!r}") from None


def _parse_range(text: str) -> tuple[str, tuple[float | str, ...]]:
    name, rest = _name_and_rest(text)
    try:
        low, high, *scale = rest.split(":")
        return name, (float(low), float(high), *scale)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write a range like length=0.25:2 or length=0.25:2:log, not {text!r}"
        ) from None


def add_shift_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure under").add_argument
    add(
        "--shift",
        type=_parse_shift,
        nargs="+",
        action="extend",
        metavar="NAME=LEVELS",
        help=f"such as action_slip=0,0.1,0.2. NAME is {', '.join(PERTURBATIONS)}, or a parameter of the environment "
        "to scale (default: action slip, and a second shift where one suits the environment)",
    )
    add(
        "--range",
        type=_parse_range,
        nargs="+",
        action="extend",
        metavar="NAME=LOW:HIGH",
        help="such as length=0.125:4:log, once for each name. It may end in :log or :int. The numbers are absolute",
    )
    add("--relative", action="store_true", help="a parameter's range multiplies its value")
    add(
        "--points", type=int, help="levels of one or two ranges (default: 11, 7), or Sobol points of more (default: 32)"
    )
    add("--eval-episodes", type=int, help="episodes at each level (default: 100) or point (default: 20)")


def n_episodes_of(arguments: argparse.Namespace, default: int) -> int:
    given = default if arguments.eval_episodes is None else arguments.eval_episodes
    return validation.whole_number("--eval-episodes", given, 1, MAX_EPISODES)


def _default_shifts(env: gym.Env) -> list[tuple[str, list[float]]]:
    slips = ("action_slip", [0.0, 0.1, 0.2, 0.3, 0.4])
    try:
        FiniteMDP.from_env(env)
    except ValueError:
        parameter = default_parameter(env.unwrapped)
        return [slips, (parameter, [0.5, 0.75, 1.0, 1.5, 2.0])] if parameter else [slips]
    return [slips, ("random_jump", [0.0, 0.05, 0.1, 0.2])]


def shifts_of(arguments: argparse.Namespace, make_env: Callable[[], gym.Env]) -> list[Shift]:
    """The given shifts, once they are seen to apply. With no shift and no range, the default ones."""
    with make_env() as env:
        given = arguments.shift or ([] if arguments.range else _default_shifts(env))
        if len(dict(given)) < len(given):
            raise ValueError("A shift is named twice. List all its levels once, like action_slip=0,0.1,0.2.")
        shifts = [Shift(name, perturbation_named(name, env), levels) for name, levels in given]
    for shift in shifts:
        check_shift(make_env, shift.perturbation, shift.levels)
    return shifts


def ranges_of(arguments: argparse.Namespace, make_env: Callable[[], gym.Env]) -> list[Range]:
    if not arguments.range:
        if arguments.relative or arguments.points is not None:
            raise ValueError("--relative and --points go with --range. A --shift of a parameter always multiplies it.")
        return []
    if len(dict(arguments.range)) < len(arguments.range):
        raise ValueError("A range is named twice. Give --range once for each name.")
    with closing(make_env()) as env:
        return read_ranges(dict(arguments.range), env, arguments.relative)
