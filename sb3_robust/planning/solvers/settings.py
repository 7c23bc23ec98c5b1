"""Fills in the settings that the caller left out, and says what they leave out of a problem."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.common import validation
from sb3_robust.mdp.finite_mdp import FiniteMDP, checked_mdp
from sb3_robust.planning.solvers.horizon import checked_horizon
from sb3_robust.planning.wording import listed, starting_from
from sb3_robust.sets import Ball, GlobalSet, class_of, make_set, name_of, overridden
from sb3_robust.sets.balls import interval
from sb3_robust.sets.interface import UncertaintySet

DEFAULT_GAMMA = 0.99
NO_ADVERSARY: dict[str, Any] = {"uncertainty_set": GlobalSet.name, "contamination": 0.0}


class Settings(NamedTuple):
    """What a Solution was made with."""

    gamma: float | None
    """None for the average reward."""
    horizon: float | None
    """Infinite where the caller has ruled out a last step."""
    set_settings: dict[str, Any]
    """The keywords of ``make_set``, with the size filled in."""

    @property
    def n_steps(self) -> int | None:
        return None if self.horizon in (None, math.inf) else int(self.horizon)

    def uncertainty(self) -> UncertaintySet:
        return make_set(**self.set_settings)

    def objective_in_words(self) -> str:
        if self.gamma is None:
            return "the average reward"
        return f"gamma {self.gamma:g}" + (f", horizon {self.n_steps}" if self.n_steps else "")

    def __str__(self) -> str:
        uncertainty = self.uncertainty()
        is_number = isinstance(uncertainty.size, float)
        size = f"{uncertainty.size_name} {uncertainty.size:g}" if is_number else uncertainty.size_in_words
        return f"{self.objective_in_words()}, the set {uncertainty.name} with {size}"


def gamma_of(policy: object) -> float | None:
    """The discount that a solution, a plan or a model was made with."""
    return getattr(getattr(policy, "_settings", policy), "gamma", None)


def required_gamma(policy: object, gamma: float | None) -> float:
    gamma = gamma_of(policy) if gamma is None else gamma
    if gamma is None:
        raise TypeError("This policy has no discount of its own. Pass gamma.")
    return validation.fraction("gamma", gamma)


def _inherited_set(mdp: FiniteMDP, policy: object, given: dict[str, Any]) -> dict[str, Any]:
    """The set that the policy was made with, unless what is ``given`` asks for another kind of problem."""
    own: Any = getattr(getattr(policy, "_settings", policy), "set_settings", None)
    if own is None:
        is_ordinary_model = gamma_of(policy) is not None
        own = NO_ADVERSARY if is_ordinary_model and mdp._bounds is None else {}
    own_set, asked = own.get("uncertainty_set", GlobalSet.name), given.get("uncertainty_set")
    if asked is None:
        return {} if "contamination" in given and class_of(own_set) is Ball else own
    if asked == interval.BALL.name and mdp._bounds is not None:
        return {}  # The bounds leave no room for a radius.
    # Whoever names another set wants an adversary.
    return {} if name_of(asked) != name_of(own_set) and own.get("contamination") == 0 else own


def chosen_set(
    mdp: FiniteMDP, policy: object, uncertainty_set: Any, contamination: float | None, radius: Any, set_kwargs: Any
) -> dict[str, Any]:
    """The keywords of ``make_set``. Those that are None come from the policy, the MDP's bounds or the defaults."""
    given = {"uncertainty_set": uncertainty_set, "contamination": contamination, "radius": radius}
    given = {name: value for name, value in (given | {"set_kwargs": set_kwargs}).items() if value is not None}
    chosen = overridden(_inherited_set(checked_mdp(mdp), policy, given), given)
    uses_bounds = mdp._bounds is not None and "contamination" not in chosen
    chosen.setdefault("uncertainty_set", interval.BALL.name if uses_bounds else GlobalSet.name)
    uncertainty = make_set(**chosen)
    return chosen | {uncertainty.size_name: uncertainty.size}


def chosen_objective(
    mdp: FiniteMDP, policy: object, gamma: float | None, horizon: float | None
) -> tuple[float, float | None]:
    """The discount and the horizon. Undiscounted, an episode's time limit is its horizon."""
    if horizon is None and getattr(getattr(policy, "_settings", None), "horizon", None) == math.inf:
        horizon = math.inf
    if gamma is None:
        gamma = gamma_of(policy)
    if gamma is None:
        gamma = DEFAULT_GAMMA if horizon in (None, math.inf) else 1.0
    gamma = validation.fraction("gamma", gamma)
    if horizon is None and gamma == 1:
        horizon = mdp.max_episode_steps
    return gamma, horizon if horizon in (None, math.inf) else checked_horizon(horizon, mdp.n_states)


def notes_on(mdp: FiniteMDP, settings: Settings) -> list[str]:
    """What every printed result says: its start, the endings that were implied, and what played no part in it."""
    notes = [starting_from(mdp._labels, mdp.start_distribution)]
    if mdp._implied_endings:
        notes.append(f"Terminal states: {listed(mdp._implied_endings)} (they have no rows, so episodes end there)")
    uncertainty, limit, table = settings.uncertainty(), mdp.max_episode_steps, mdp._table
    if limit is not None and (settings.n_steps or math.inf) > limit:
        notes.append(f"The time limit of {limit:,} steps is not counted. A horizon of {limit} would count it.")
    if mdp._bounds is not None and uncertainty.size is not None:
        notes.append("The bounds on the probabilities are not used. The set 'interval' plans for the worst of them.")
    elif isinstance(uncertainty, Ball) and mdp._model.most_outcomes == 1 and np.any(uncertainty.size):
        notes.append("Every move is certain, so this set changes nothing. The sets 'adjacent' and 'action' would.")
    if uncertainty.jump and not np.allclose(table.rewards, mdp._model.mean_rewards[table.pairs()], atol=0):
        notes.append("The worst case holds mean rewards or costs fixed. A shift that also changes them can do worse.")
    return notes
