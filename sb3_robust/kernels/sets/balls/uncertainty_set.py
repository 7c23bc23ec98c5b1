"""Makes an uncertainty set of any ball's function, and checks its size. ``backups.py`` has the compiled side."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.kernels.pointers import address_of
from sb3_robust.kernels.sets.balls.backups import KnownBall, SeenBall
from sb3_robust.kernels.sets.balls.shared import SIGNATURE, BallKind, Extras
from sb3_robust.kernels.sets.interface import Plan, Problem, Response, UncertaintySet
from sb3_robust.kernels.sets.outcomes import ACTION, STATE, Outcomes, index_outcomes
from sb3_robust.kernels.tables.layout import TransitionTable, merged

# Far below the noise of any counted frequencies.
_LEARNERS_GAP = 1e-6


def _refuse_data_frame(name: str, value: object, columns: str) -> None:
    if isinstance(value, pd.DataFrame):
        raise TypeError(
            f"{name} is taken in the MDP's order, and a DataFrame's labels would be ignored. Pass "
            f"frame.loc[mdp.state_labels, mdp.{columns}].to_numpy()."
        )


class Ball(UncertaintySet):
    """The distributions within a radius of the nominal one, for each state and action."""

    size_name = "radius"
    memory = "ball"

    def __init__(self, kind: BallKind, radius: ArrayLike | None, set_kwargs: Mapping[str, object]) -> None:
        self.kind = kind
        self.name = kind.name
        known = ["distance"] if kind.uses_distance else []
        validation.reject_unknown(f"set_kwargs for {self.name!r}", set_kwargs, known)
        self._distance = set_kwargs.get("distance")
        _refuse_data_frame("radius", radius, "action_labels")
        _refuse_data_frame("distance", self._distance, "state_labels")
        if radius is not None:
            self.size = self._checked_radius(radius)
        elif kind.uses_bounds:
            self.size = None
        else:
            raise self._needs_radius()

    def _checked_radius(self, radius: ArrayLike) -> float | np.ndarray:
        size: float | np.ndarray
        if isinstance(radius, list | tuple) or np.ndim(radius) > 0:
            size = validation.finite_array("radius", radius)
        else:
            size = validation.number("radius", radius)
        limit = self.kind.radius_below
        if np.any((size < 0) | (size >= limit)):
            allowed = "at least 0"
            if limit < np.inf:
                allowed += f" and below {limit:g}"
            raise ValueError(f"The radius of {self.name!r} must be {allowed}, not {radius!r:.60}.")
        return size

    @property
    def size_in_words(self) -> str:
        if self.size is None:
            return "the table's own bounds"
        if np.ndim(self.size):
            return "a radius for each pair"
        return f"radius {self.size:g}"

    def _needs_radius(self) -> ValueError:
        return ValueError(f"uncertainty_set={self.name!r} is a ball, and needs a radius: a number, or [S, A] of them.")

    def _radii(self, problem: Problem) -> np.ndarray:
        if self.kind.uses_bounds and problem.bounds is not None:
            if self.size is not None:
                raise ValueError(f"An interval MDP has bounds of its own, so {self.name!r} takes no radius. Remove it.")
            return np.full(1, np.nan)
        if self.size is None:
            raise self._needs_radius()
        shape = (problem.n_states, problem.n_actions)
        if np.shape(self.size) not in ((), shape):
            raise ValueError(f"radius must be a number or have shape {shape}, not {np.shape(self.size)}.")
        return np.ravel(self.size).copy()

    def extras(self, problem: Problem, n_outcomes: int) -> Extras:
        if not self.kind.uses_distance:
            return Extras.for_up_to(n_outcomes)
        if self._distance is None:
            if problem.positions is None:
                raise ValueError(
                    f"The default distance of {self.name!r}, abs(s - s'), means nothing for text labels, bins or "
                    'states of several components. Give your own: set_kwargs={"distance": an [S, S] array}, or '
                    "--distance in the command plan."
                )
            return Extras.for_up_to(n_outcomes)._replace(positions=problem.positions)
        distance = validation.finite_array("distance", self._distance, (problem.n_states, problem.n_states))
        if (distance < 0).any() or distance.diagonal().any():
            raise ValueError("distance must not be negative, and must be 0 from each state to itself.")
        return Extras.for_up_to(n_outcomes)._replace(distance=distance)

    def check_fits(self, problem: Problem) -> None:
        self._radii(problem)
        self.extras(problem, 0)

    def for_learner(self, gamma: float, problem: Problem, outcomes: Outcomes) -> SeenBall:
        pairs = outcomes.keys[:, STATE] * problem.n_actions + outcomes.keys[:, ACTION]
        return SeenBall(
            gamma=gamma,
            function=address_of(self.kind.worst, SIGNATURE),
            radii=self._radii(problem),
            n_actions=problem.n_actions,
            seen=index_outcomes(outcomes, pairs, problem.n_states * problem.n_actions),
            work=np.zeros((3, len(pairs))),
            extras=self.extras(problem, len(pairs))._replace(gap=_LEARNERS_GAP),
        )

    def for_planner(self, gamma: float, problem: Problem, table: TransitionTable) -> Plan:
        has_bounds = self.kind.uses_bounds and problem.bounds is not None
        if not has_bounds:  # The bounds belong to the entries as they stand.
            table = merged(table, keep_rewards_apart=True)
        return self.on_entries(gamma, problem, table)

    def on_entries(self, gamma: float, problem: Problem, table: TransitionTable) -> Plan:
        """The plan in which every entry is an outcome of its own, even one of probability 0."""
        most_outcomes = int(np.diff(table.offsets).max())
        lower = np.zeros(0)
        upper = np.zeros(0)
        if problem.bounds and self.kind.uses_bounds:
            lower, upper = problem.bounds
        ball = KnownBall(
            gamma=gamma,
            function=address_of(self.kind.worst, SIGNATURE),
            radii=self._radii(problem),
            lower=lower,
            upper=upper,
            worst=table.probabilities.copy(),
            returns=np.zeros(most_outcomes),
            search_errors=np.zeros(len(table.offsets) - 1),
            extras=self.extras(problem, most_outcomes),
        )
        response = Response(ball.worst, diverted=0.0, diversions=np.zeros(0, dtype=np.int64), slip=0.0)
        return Plan(table, ball, response, ball.search_errors)
