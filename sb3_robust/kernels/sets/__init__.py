"""
The uncertainty sets. Each is one module, which the learners and the planner share.

In a *contamination set* an adversary decides a step with probability R. A *ball* holds the distributions within a
radius of the nominal one, for each state and action.
"""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.kernels.sets.action import ActionSet
from sb3_robust.kernels.sets.adjacent import AdjacentSet
from sb3_robust.kernels.sets.balls import BALLS
from sb3_robust.kernels.sets.balls.custom import custom_ball
from sb3_robust.kernels.sets.balls.shared import BallKind
from sb3_robust.kernels.sets.balls.uncertainty_set import Ball
from sb3_robust.kernels.sets.global_ import GlobalSet
from sb3_robust.kernels.sets.interface import ContaminationSet, UncertaintySet

CONTAMINATION_SETS: dict[str, type[ContaminationSet]] = {
    each.name: each for each in (GlobalSet, AdjacentSet, ActionSet)
}
SETS = (*CONTAMINATION_SETS, *BALLS)
SetLike = str | Callable[..., object]
"""A set's name, a user's function, or the path to import one by, such as ``my_package.my_ball``."""


def class_of(uncertainty_set: SetLike) -> type[UncertaintySet]:
    is_import_path = isinstance(uncertainty_set, str) and "." in uncertainty_set.strip(".")
    if callable(uncertainty_set) or is_import_path:
        return Ball
    name = validation.one_of("uncertainty_set", uncertainty_set, SETS)
    return CONTAMINATION_SETS.get(name, Ball)


def name_of(uncertainty_set: SetLike) -> str:
    return str(getattr(uncertainty_set, "__name__", uncertainty_set))


def sized(uncertainty_set: SetLike, size: ArrayLike | None) -> dict[str, Any]:
    """The settings that give a set this size."""
    return {"uncertainty_set": uncertainty_set, class_of(uncertainty_set).size_name: size}


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """``settings`` with the ``overrides``. A switch to or from a ball drops what belonged to the old set alone."""
    kept = dict(settings)
    old = settings.get("uncertainty_set", GlobalSet.name)
    new = overrides.get("uncertainty_set")
    if new is not None and name_of(new) != name_of(old):
        kept.pop("set_kwargs", None)
        if class_of(new).size_name != class_of(old).size_name:
            kept.pop(class_of(old).size_name, None)
    return {**kept, **overrides}


def check_is_taken(uncertainty_set: SetLike, algorithm: str, taken: Sequence[str]) -> None:
    """Refuse a set that is not among the names ``taken``. A user's own ball goes wherever the built-in balls do."""
    set_class = class_of(uncertainty_set)
    name = name_of(uncertainty_set)
    if set_class not in map(class_of, taken):
        raise ValueError(
            f"{algorithm} cannot take uncertainty_set={name!r}. It takes {' or '.join(map(repr, taken))}. "
            "RobustQLearning and the planner's solve take every set, as they know the outcomes of each state."
        )


def make_set(
    uncertainty_set: SetLike,
    contamination: float | None = None,
    radius: ArrayLike | None = None,
    set_kwargs: object = None,
) -> UncertaintySet:
    """The checked set."""
    set_class = class_of(uncertainty_set)
    name = name_of(uncertainty_set)
    if set_kwargs is None:
        set_kwargs = {}
    if not isinstance(set_kwargs, Mapping):
        raise TypeError(f"set_kwargs must be a dict, not {set_kwargs!r:.60}.")
    if set_class is not Ball:
        if radius is not None:
            raise ValueError(
                f"uncertainty_set={name!r} takes a contamination, not a radius. Remove radius, or choose a ball: "
                f"{', '.join(BALLS)}."
            )
        validation.reject_unknown(f"set_kwargs for {name!r}", set_kwargs, ())
        return CONTAMINATION_SETS[name](contamination)
    if contamination is not None:
        raise ValueError(f"uncertainty_set={name!r} is a ball, whose size is a radius. Leave contamination at None.")
    return Ball(_ball_kind(uncertainty_set), radius, set_kwargs)


def _ball_kind(uncertainty_set: SetLike) -> BallKind:
    if callable(uncertainty_set):
        return custom_ball(uncertainty_set)
    if uncertainty_set in BALLS:
        return BALLS[uncertainty_set]
    try:
        function = pkgutil.resolve_name(uncertainty_set)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"uncertainty_set={name_of(uncertainty_set)!r} cannot be imported: {error}") from None
    return custom_ball(function)


def check_smoothing(smoothing: float | None, uncertainty: UncertaintySet) -> float | None:
    smoothing = validation.positive_or_none("smoothing", smoothing)
    if smoothing is not None and not uncertainty.jumps:
        raise ValueError(f'smoothing softens the minimum of uncertainty_set="{GlobalSet.name}" only. Set it to None.')
    return smoothing
