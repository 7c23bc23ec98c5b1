"""Keeps the best policy found, and improves policies by changing a few decisions at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_robust.planning.scenarios.criteria import Criterion
from sb3_robust.planning.scenarios.joint_problem import JointProblem, Values

# A hard minimum is stuck as soon as two scenarios tie. So the search starts with a soft one, and hardens it. These are
# multiples of what one change typically does to a value.
_SOFTNESSES = (4.0, 1.0, 0.25, 0.0)
_MOST_CHANGES = 2000


class Candidate(NamedTuple):
    policy: np.ndarray
    values: Values
    score: float


class LocalSearch:
    """
    :ivar best: The best policy that has been evaluated.
    """

    def __init__(
        self, problem: JointProblem, criterion: Criterion, first: np.ndarray, report: Callable[[], None]
    ) -> None:
        self._problem = problem
        self._criterion = criterion
        self._report = report
        self.n_evaluations = 0
        self.best = self._candidate(first)

    def _candidate(self, policy: np.ndarray) -> Candidate:
        self.n_evaluations += 1
        values = self._problem.values(self._problem.legal, policy)
        return Candidate(policy, values, float(self._criterion.score(values.start_values)))

    def evaluate(self, policy: np.ndarray) -> Candidate:
        found = self._candidate(policy)
        if found.score > self.best.score:
            self.best = found
        self._report()
        return found

    def _changes(self, values: np.ndarray, effects: np.ndarray, softness: float) -> list[tuple[int, int]]:
        """
        Decisions and their new actions, which together raise the score if their effects add up.

        :param effects: ``[decisions, A, K]``: what each change alone does to the values, to first order.
        """
        score = self._criterion.score
        level = score(values, softness)
        score_alone = score(values + effects, softness)
        actions = score_alone.argmax(axis=1)
        gains = score_alone.max(axis=1) - level
        n_tried = min(np.count_nonzero(gains > 0), _MOST_CHANGES)
        changes = []
        for decision in np.argsort(-gains, kind="stable")[:n_tried]:
            changed = values + effects[decision, actions[decision]]
            raised = score(changed, softness)
            if raised > level:
                level = raised
                values = changed
                changes.append((decision, actions[decision]))
        return changes

    def _effects(self, values: Values) -> np.ndarray:
        """``[decisions, A, K]``: by the policy gradient theorem, a decision's visits times its advantages."""
        effects = self._problem.visits(values)[..., np.newaxis] * values.advantages()
        effects = np.moveaxis(effects, 1, -1)
        return effects.reshape(-1, *effects.shape[2:])

    def _step(self, current: Candidate, softness: float, limit: int) -> Candidate | None:
        """A better neighbour, if one is found. Where the effects do not add up, fewer changes are tried."""
        values = current.values
        score = self._criterion.score
        changes = self._changes(values.start_values, self._effects(values), softness)
        to_beat = score(values.start_values, softness) + 2 * values.error_bound
        while changes and self.n_evaluations < limit:
            policy = current.policy.copy()
            decisions, actions = np.transpose(changes)
            policy.put(decisions, actions)
            found = self.evaluate(policy)
            if score(found.values.start_values, softness) > to_beat:
                return found
            changes = changes[: len(changes) // 2]
        return None

    def _coordinate_ascent(self, current: Candidate, limit: int) -> None:
        """For the mean over a horizon: weigh each scenario by its chance of meeting the decision, and repeat."""
        weights = self._criterion.weights[:, np.newaxis]
        while self.n_evaluations < limit:
            # The small share decides where no scenario comes.
            visits = self._problem.visits(current.values) + 1e-300
            before = current
            current = self.evaluate(self._problem.backward_sweep(weights * visits))
            if current.score <= before.score + 2 * current.values.error_bound:
                return

    def _softnesses(self, values: Values) -> list[float]:
        """Of the minimum over the scenarios, for each stage of the search."""
        if self._criterion.name == "mean":
            return [0.0]
        sizes = np.abs(self._effects(values))
        if not sizes.any():
            return [0.0]
        typical = float(np.median(sizes[sizes > 0]))
        return [each * typical for each in _SOFTNESSES]

    def improve(self, n_evaluations: int) -> None:
        """Search from the best policy, with at most so many evaluations."""
        limit = self.n_evaluations + n_evaluations
        current = self.best
        if self._criterion.name == "mean" and self._problem.has_horizon:
            self._coordinate_ascent(current, limit)
            return
        softnesses = self._softnesses(current.values)
        for stage, softness in enumerate(softnesses):
            n_stages_left = len(softnesses) - stage
            stage_limit = self.n_evaluations + (limit - self.n_evaluations) // n_stages_left
            if not softness:
                current = self.best
            while self.n_evaluations < stage_limit:
                better = self._step(current, softness, stage_limit)
                if better is None:
                    break
                current = better
