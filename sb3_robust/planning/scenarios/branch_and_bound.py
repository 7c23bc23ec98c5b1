"""
Searches all deterministic policies, as in Steimle, Kaufman and Denton, "Multi-model Markov decision processes" (2021).

A node fixes some decisions. If each scenario may make the others in its own way, it does at least as well as under any
one policy of the node. That bounds the node's score.
"""

import heapq
import itertools
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sb3_robust.planning.scenarios.criteria import Criterion
from sb3_robust.planning.scenarios.joint_problem import JointProblem, Values
from sb3_robust.planning.scenarios.local_search import LocalSearch

# In the units of JointProblem.cost. Limits on work use these, not a clock, so that results are repeatable.
_WORK_ON_NODES = 2_000_000_000
_WORK_ON_A_START = 1_000_000_000
_WORK_ON_IMPROVING = 5_000_000_000
_FEWEST_EVALUATIONS = 16


class _Node(NamedTuple):
    """Nodes sort with the highest bound first, and among equals the newest."""

    negated_bound: float
    negated_number: int
    fixed: tuple[tuple[int, int, int], ...]
    """Each a step, a state and its action."""


class Search:
    """
    :param first: The policy to beat.
    :param slack: Scores that differ by less count as equal.
    """

    def __init__(self, problem: JointProblem, criterion: Criterion, first: np.ndarray, slack: float, bar: tqdm) -> None:
        self._problem = problem
        self._criterion = criterion
        self._slack = slack
        self._bar = bar
        self._open = [_Node(-float(criterion.score(criterion.best_values)), 0, ())]
        self._numbers = itertools.count(1)
        self._closed_bound = -np.inf
        self.local = LocalSearch(problem, criterion, first, self._report)
        self.n_nodes = 0

    @property
    def bound(self) -> float:
        """No policy scores more, up to the error of the scenarios' own optima."""
        bound = max(self.local.best.score, self._closed_bound)
        if self._open:
            bound = max(bound, -self._open[0].negated_bound)
        return bound

    @property
    def is_done(self) -> bool:
        return not self._open or -self._open[0].negated_bound <= self.local.best.score + self._slack

    def _report(self) -> None:
        best = self._criterion.objective(self.local.best.score)
        bound = self._criterion.objective(self.bound)
        self._bar.set_postfix_str(f"best {best:.6g}, bound {bound:.6g}", refresh=False)
        self._bar.update(0)

    def _start(self, own: Values) -> None:
        """Try the scenarios' own optima, the worst served first, and improve the best policy."""
        softness = max(np.ptp(own.start_values), self._slack)
        shares = self._criterion.shares(self.local.best.values.start_values, softness)
        distinct = {}
        for scenario in np.argsort(-shares, kind="stable"):
            policy = own.actions[:, scenario]
            distinct[policy.tobytes()] = policy
        n_policies = 1 + _WORK_ON_A_START // self._problem.cost
        for policy in itertools.islice(distinct.values(), n_policies):
            self.local.evaluate(policy.copy())
        self.local.improve(max(_WORK_ON_IMPROVING // self._problem.cost, 2 * _FEWEST_EVALUATIONS))

    def _may_improve(self, bound: float) -> bool:
        return bound > self.local.best.score + self._slack

    def _losses(self, own: Values, legal: np.ndarray, bound: float) -> np.ndarray:
        """``[T, S, A]``: what the scenarios that matter lose by each action, by how often they meet the decision."""
        shares = self._criterion.shares(own.start_values, bound - self.local.best.score)[:, np.newaxis]
        weights = (shares + 1e-9) * (self._problem.visits(own) + 1e-12)
        return np.where(legal, -np.einsum("tks,tksa->tsa", weights, own.advantages()), np.inf)

    def _branch(self, node: _Node, bound: float, losses: np.ndarray, legal: np.ndarray) -> list[_Node]:
        """A child for each action of the decision on which the scenarios disagree most. The best comes last."""
        disagreement = losses.min(axis=2)
        step, state = divmod(int(disagreement.argmax()), disagreement.shape[1])
        children = []
        for action in np.argsort(-losses[step, state]).tolist():
            if legal[step, state, action]:
                fixed = (*node.fixed, (step, state, action))
                children.append(_Node(-bound, -next(self._numbers), fixed))
        return children

    def _children(self, node: _Node) -> list[_Node]:
        legal = self._problem.legal.copy()
        for step, state, action in node.fixed:
            legal[step, state] = np.arange(legal.shape[2]) == action
        own = self._problem.values(legal)
        bound = min(float(self._criterion.score(own.start_values)) + own.error_bound, -node.negated_bound)
        if not node.fixed:
            self._start(own)
        if self._may_improve(bound):
            losses = self._losses(own, legal, bound)
            previous_score = self.local.best.score
            compromise = self.local.evaluate(losses.argmin(axis=2))
            if compromise.score > previous_score + self._slack:
                self.local.improve(_FEWEST_EVALUATIONS)
            if self._may_improve(bound) and losses.min(axis=2).max() > 0:
                return self._branch(node, bound, losses, legal)
        self._closed_bound = max(self._closed_bound, bound)
        return []

    def run(self, max_nodes: int | None) -> None:
        """It may be interrupted anywhere: ``bound`` stays valid."""
        if max_nodes is None:
            max_nodes = max(_WORK_ON_NODES // self._problem.cost, 1)
        self._bar.total = max_nodes
        while not self.is_done and self.n_nodes < max_nodes:
            node = self._open[0]
            children = self._children(node)
            # Between leaving the heap and its children's arrival, the node's bound must still count.
            closed = self._closed_bound
            self._closed_bound = max(self._closed_bound, -node.negated_bound)
            heapq.heappop(self._open)
            for child in children:
                heapq.heappush(self._open, child)
            self._closed_bound = closed
            self.n_nodes += 1
            self._bar.update()
