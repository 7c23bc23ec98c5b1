"""Makes the environments that a model is scored in, and checks the shifts before anything is played."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.perturbations.hardware import with_fault
from sb3_robust.perturbations.making import maker_of
from sb3_robust.perturbations.names import PERTURBATIONS
from sb3_robust.perturbations.parameters import settable_values
from sb3_robust.perturbations.parameters.attributes import Attribute
from sb3_robust.perturbations.setting import free_from_draws
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP

EnvSource = str | FiniteMDP | gym.Env | Callable[[], gym.Env]
Perturb = Callable[[gym.Env, Any], gym.Env]


def env_maker(source: EnvSource) -> Callable[[], gym.Env]:
    if isinstance(source, FiniteMDP):
        return source.to_env
    maker = None
    if isinstance(source, str | gym.Env) or callable(source):
        maker = maker_of(source)
    if maker is None:
        raise TypeError(
            f"Each point needs an environment of its own, and this {type(source).__name__} cannot be made again. Pass "
            "an id, or a class or function that makes a new environment: MyEnv or lambda: MyEnv(...), and not MyEnv()."
        )
    return maker


def checked_levels(levels: Iterable[float]) -> np.ndarray:
    array = validation.finite_array("levels", list(levels) if isinstance(levels, Iterable) else levels)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"levels must be a list of one or more numbers, not {levels!r}.")
    return array


def with_shift(env: gym.Env, perturbation: Perturb, level: float) -> gym.Env:
    """One of this package's faults goes next to the hardware, and takes the place of any draw of its level."""
    names = [name for name, wrapper in PERTURBATIONS.items() if wrapper is perturbation]
    if not names:
        return perturbation(env, level)
    free_from_draws(env, names)
    return with_fault(env, PERTURBATIONS[names[0]], level)[0]


def check_shift(source: Callable[[], gym.Env], perturbation: Perturb, levels: Iterable[float]) -> None:
    """Refuse a level that does not apply, and a shift that reaches other environments, where it would compound."""
    if not callable(perturbation):
        raise TypeError(
            f"perturbation must be a wrapper such as ActionSlip, not {perturbation!r}. To scale a parameter, pass "
            'functools.partial(ParameterShift, parameter="its name").'
        )
    with source() as other:
        for level in levels:
            env = source()
            before = settable_values(other.unwrapped)
            with_shift(env, perturbation, level).close()
            after = settable_values(other.unwrapped)
            changed = [name for name, value in before.items() if repr(after.get(name, value)) != repr(value)]
            if changed:
                for name in changed:
                    Attribute(other.unwrapped, name).write_in_place(before[name])
                raise ValueError(
                    f"Shifting one environment also changes {changed[0]} in the others, so the levels would compound. "
                    "Give each environment its own copy of what they share, or use ParameterShift, which copies it."
                )


def name_of_perturbation(perturbation: Perturb) -> str:
    """A partial of ParameterShift goes by its parameter."""
    name = getattr(getattr(perturbation, "func", perturbation), "__name__", "<")
    return getattr(perturbation, "keywords", {}).get("parameter") or ("perturbation" if "<" in name else name)
