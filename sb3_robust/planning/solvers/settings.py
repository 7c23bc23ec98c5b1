"""Fills in the settings that the caller left out, and says what they leave out of a problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.kernels.sets import Ball, GlobalSet, SetLike, class_of, make_set, name_of, overridden
from sb3_robust.kernels.sets.balls import interval
from sb3_robust.kernels.sets.interface import UncertaintySet
from sb3_robust.planning.mdp.finite_mdp import (
    FiniteMDP,
    bounds_of,
    checked_mdp,
    implied_endings_of,
    labels_of,
    sweep_model_of,
    table_of,
)
from sb3_robust.planning.solvers.horizon import checked_horizon
from sb3_robust.planning.wording import listed, starting_from

DEFAULT_GAMMA = 0.99
SetSettings: TypeAlias = dict[str, Any]
"""The keywords of ``make_set``. Their values are a user's own, which ``make_set`` checks."""
NO_ADVERSARY: SetSettings = {"uncertainty_set": GlobalSet.name, "contamination": 0.0}


class Settings(NamedTuple):
    """What a Solution was made with."""

    gamma: float | None
    """None for the average reward."""
    horizon: float | None
    """Infinite where the caller has ruled out a last step."""
    set_settings: SetSettings
    """The keywords of ``make_set``, with the size filled in."""

    @property
    def n_steps(self) -> int | None:
        if self.horizon is None or self.horizon == math.inf:
            return None
        return int(self.horizon)

    def uncertainty(self) -> UncertaintySet:
        return make_set(**self.set_settings)

    def objective_in_words(self) -> str:
        if self.gamma is None:
            return "the average reward"
        if self.n_steps:
            return f"gamma {self.gamma:g}, horizon {self.n_steps}"
        return f"gamma {self.gamma:g}"

    def __str__(self) -> str:
        uncertainty = self.uncertainty()
        size = uncertainty.size_in_words
        if isinstance(uncertainty.size, float):
            size = f"{uncertainty.size_name} {uncertainty.size:g}"
        return f"{self.objective_in_words()}, the set {uncertainty.name} with {size}"


@dataclass(frozen=True, repr=False)
class Solved:
    """The base of a result that knows the settings it was made with."""

    _settings: Settings | None = field(default=None, kw_only=True, repr=False)


def settings_of(policy: object) -> Settings | None:
    """Those of a solution. Other policies have none."""
    if isinstance(policy, Solved):
        return policy._settings
    return None


def gamma_of(policy: object) -> float | None:
    """The discount that a solution, a plan or a model was made with."""
    return getattr(settings_of(policy) or policy, "gamma", None)


def required_gamma(policy: object, gamma: float | None) -> float:
    if gamma is None:
        gamma = gamma_of(policy)
    if gamma is None:
        raise TypeError("This policy has no discount of its own. Pass gamma.")
    return validation.fraction("gamma", gamma)


def _inherited_set(policy: object, given: SetSettings, has_bounds: bool) -> SetSettings:
    """The set that the policy was made with, unless what is ``given`` asks for another kind of problem."""
    own: SetSettings | None = getattr(settings_of(policy) or policy, "set_settings", None)
    if own is None:
        is_ordinary_model = gamma_of(policy) is not None
        if is_ordinary_model and not has_bounds:
            own = NO_ADVERSARY
        else:
            own = {}
    own_set = own.get("uncertainty_set", GlobalSet.name)
    asked = given.get("uncertainty_set")
    if asked is None:
        if "contamination" in given and class_of(own_set) is Ball:
            return {}
        return own
    if asked == interval.BALL.name and has_bounds:
        return {}  # The bounds leave no room for a radius.
    if name_of(asked) != name_of(own_set) and own.get("contamination") == 0:
        return {}  # Whoever names another set wants an adversary.
    return own


def chosen_set(
    mdp: FiniteMDP,
    policy: object,
    uncertainty_set: SetLike | None,
    contamination: float | None,
    radius: ArrayLike | None,
    set_kwargs: Mapping[str, ArrayLike] | None,
) -> SetSettings:
    """The keywords of ``make_set``. Those that are None come from the policy, the MDP's bounds or the defaults."""
    arguments = {
        "uncertainty_set": uncertainty_set,
        "contamination": contamination,
        "radius": radius,
        "set_kwargs": set_kwargs,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    has_bounds = bounds_of(checked_mdp(mdp)) is not None
    chosen = overridden(_inherited_set(policy, given, has_bounds), given)
    if has_bounds and "contamination" not in chosen:
        chosen.setdefault("uncertainty_set", interval.BALL.name)
    else:
        chosen.setdefault("uncertainty_set", GlobalSet.name)
    uncertainty = make_set(**chosen)
    return chosen | {uncertainty.size_name: uncertainty.size}


def chosen_objective(
    mdp: FiniteMDP, policy: object, gamma: float | None, horizon: float | None
) -> tuple[float, float | None]:
    """The discount and the horizon. Undiscounted, an episode's time limit is its horizon."""
    own = settings_of(policy)
    if horizon is None and own is not None and own.horizon == math.inf:
        horizon = math.inf
    if gamma is None:
        gamma = gamma_of(policy)
    if gamma is None:
        gamma = DEFAULT_GAMMA if horizon in (None, math.inf) else 1.0
    gamma = validation.fraction("gamma", gamma)
    if horizon is None and gamma == 1:
        horizon = mdp.max_episode_steps
    if horizon not in (None, math.inf):
        horizon = checked_horizon(horizon, mdp.n_states)
    return gamma, horizon


def notes_on(mdp: FiniteMDP, settings: Settings) -> list[str]:
    """What every printed result says: its start, the endings that were implied, and what played no part in it."""
    notes = [starting_from(labels_of(mdp), mdp.start_distribution)]
    endings = implied_endings_of(mdp)
    if endings:
        notes.append(f"Terminal states: {listed(endings)} (they have no rows, so episodes end there)")
    uncertainty = settings.uncertainty()
    limit = mdp.max_episode_steps
    table = table_of(mdp)
    if limit is not None and (settings.n_steps or math.inf) > limit:
        notes.append(f"The time limit of {limit:,} steps is not counted. A horizon of {limit} would count it.")
    if bounds_of(mdp) is not None and uncertainty.size is not None:
        notes.append("The bounds on the probabilities are not used. The set 'interval' plans for the worst of them.")
    elif isinstance(uncertainty, Ball) and sweep_model_of(mdp).most_outcomes == 1 and np.any(uncertainty.size):
        notes.append("Every move is certain, so this set changes nothing. The sets 'adjacent' and 'action' would.")
    if uncertainty.jump and not np.allclose(table.rewards, sweep_model_of(mdp).mean_rewards[table.pairs()], atol=0):
        notes.append("The worst case holds mean rewards or costs fixed. A shift that also changes them can do worse.")
    return notes
