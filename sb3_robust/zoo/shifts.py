"""Perturbations as the commands name them, and the world of a zoo config that they are applied to."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from rl_zoo3.utils import get_wrapper_class

from sb3_robust.planning import FiniteMDP
from sb3_robust.robustness import ActionSlip, ObservationNoise, ParameterShift, RandomJump, WorstJump, robustness_curve
from sb3_robust.robustness.curves import Perturb
from sb3_robust.robustness.parameters import known_parameters

_PERTURBATIONS: dict[str, Perturb] = {
    "action_slip": ActionSlip,
    "random_jump": RandomJump,
    "worst_jump": WorstJump,
    "observation_noise": ObservationNoise,
}


class Shift(NamedTuple):
    name: str
    levels: list[float]

    @property
    def perturbation(self) -> Perturb:
        return _PERTURBATIONS.get(self.name) or partial(ParameterShift, parameter=self.name)

    @property
    def label(self) -> str:
        return self.name if self.name in _PERTURBATIONS else f"{self.name} scale"


def _parse_shift(text: str) -> Shift:
    name, _, levels = text.partition("=")
    try:
        return Shift(name.replace("-", "_"), [float(level) for level in levels.split(",")])
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a shift like action_slip=0,0.1,0.2, not {text!r}") from None


def add_shift_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shift",
        type=_parse_shift,
        nargs="+",
        action="extend",
        metavar="NAME=LEVELS",
        help=f"such as action_slip=0,0.1,0.2. NAME is {', '.join(_PERTURBATIONS)}, or a parameter of the environment "
        "to scale (default: action slip, and a second shift where one suits the environment)",
    )
    parser.add_argument("--eval-episodes", type=int, default=100, help="episodes at each level (default: 100)")


def choose_shifts(given: list[Shift] | None, make_env: Callable[[], gym.Env]) -> list[Shift]:
    """The given shifts, once they are seen to apply, or the default ones."""
    shifts = given or [Shift("action_slip", [0.0, 0.1, 0.2, 0.3, 0.4])]
    if not given:
        with make_env() as env:
            if table_of(env):
                shifts.append(Shift("random_jump", [0.0, 0.05, 0.1, 0.2]))
            elif parameters := known_parameters(env.unwrapped):
                shifts.append(Shift(parameters[0], [0.5, 0.75, 1.0, 1.5, 2.0]))
    if len({shift.name for shift in shifts}) < len(shifts):
        raise ValueError("A shift is named twice. List all its levels once, like action_slip=0,0.1,0.2.")
    for shift in shifts:
        for level in shift.levels:
            shift.perturbation(make_env(), level).close()
    return shifts


def table_of(env: gym.Env) -> FiniteMDP | None:
    try:
        return FiniteMDP.from_env(env)
    except ValueError:
        return None


def unshifted_env_maker(env_id: str, entry: dict[str, Any]) -> Callable[[], gym.Env]:
    """Makes the environment of a config's entry, without the perturbations that it trains under."""
    if unsupported := [key for key in ("frame_stack", "vec_env_wrapper") if entry.get(key)]:
        raise ValueError(f"Curves cannot be measured through {unsupported[0]}. Use an env_wrapper in its place.")
    wrappers = entry.get("env_wrapper") or []
    kept = [each for each in (wrappers if isinstance(wrappers, list) else [wrappers]) if not _is_perturbation(each)]
    wrap: Any = get_wrapper_class({"env_wrapper": kept})

    def make_env() -> gym.Env:
        bare = gym.make(env_id, **entry.get("env_kwargs", {}))
        return _with_bare_rewards(bare, wrap) if kept else bare

    return make_env


def _with_bare_rewards(env: gym.Env, wrap: Callable[[gym.Env], gym.Env]) -> gym.Env:
    """The zoo scores a run by the environment's own rewards, whatever the wrappers make of them."""
    earned = 0.0

    def note(reward: Any) -> Any:
        nonlocal earned
        earned += float(reward)
        return reward

    def pay(_shaped: Any) -> float:
        nonlocal earned
        total, earned = earned, 0.0
        return total

    return gym.wrappers.TransformReward(wrap(gym.wrappers.TransformReward(env, note)), pay)


def policy_to_score(model: Any) -> Any:
    """A critic stands for its target, which may act at random. Any other model stands for its best actions."""
    return model if getattr(model, "target_policy", None) is None else model.target_policy


def curve_of(model: Any, make_env: Callable[[], gym.Env], shift: Shift, *episodes: int, **options: Any) -> Any:
    deterministic = policy_to_score(model) is model
    return robustness_curve(
        model, make_env, shift.perturbation, shift.levels, *episodes, deterministic=deterministic, **options
    )


def _is_perturbation(wrapper: Any) -> bool:
    name = next(iter(wrapper)) if isinstance(wrapper, dict) else wrapper
    return (name if isinstance(name, str) else name.__module__).startswith("sb3_robust.robustness.")
