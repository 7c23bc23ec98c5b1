"""
The robust MDP that a log stands for.

Each state and action with n rows gets a ``likelihood`` ball of radius ``c / n`` around its frequencies, with one more
outcome that was never seen and is worth ``worst_reward + gamma * W``. A small c chooses a policy, and
``c = log(1 / (1 - confidence))`` bounds its value.
"""

import math

import numpy as np

from sb3_robust.common import validation
from sb3_robust.planning.offline.counts import Counts
from sb3_robust.planning.offline.results import LogEvaluation, ThinState
from sb3_robust.planning.solvers.discounted import best_actions, discounted_values
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.linear_systems import LinearSolver
from sb3_robust.sets import Ball
from sb3_robust.sets.balls import likelihood
from sb3_robust.sets.interface import Problem, model_of
from sb3_robust.tables.layout import Entries, Label

_N_THIN_STATES = 20


class LogGames:
    """The log's table has one more action in each state, which stands for all that were never tried there."""

    def __init__(self, counts: Counts, gamma: float, worst_reward: float | None) -> None:
        self.counts, self.gamma = counts, validation.fraction("gamma", gamma)
        if self.gamma == 1:
            raise ValueError("A log needs gamma below 1: at 1, what was never seen could cost without limit.")
        seen = counts.outcomes.where(counts.outcomes.probabilities > 0)
        lowest = float(seen.rewards.min())
        self.worst_reward = lowest if worst_reward is None else validation.number("worst_reward", worst_reward)
        if self.worst_reward > lowest:
            raise ValueError(f"worst_reward must be at most {lowest:g}, the lowest reward in the log.")
        self.floor = min(self.worst_reward / (1 - self.gamma), self.worst_reward)
        self.acted = counts.by_pair.sum(axis=1) > 0
        n_states, n_actions = counts.by_pair.shape
        self.n_rows = np.column_stack([counts.by_pair, np.zeros(n_states, dtype=np.int64)])

        # The next state -1 marks the unseen outcome.
        frequencies = seen.probabilities / counts.by_pair.ravel()[seen.pairs]
        untried = np.arange(n_states) * (n_actions + 1) + n_actions
        self._entries = [
            seen._replace(pairs=seen.pairs + seen.pairs // n_actions, probabilities=frequencies),
            Entries(np.flatnonzero(self.n_rows), 0.0, -1, self.worst_reward, False),
            Entries(untried[~self.acted], 1.0, np.flatnonzero(~self.acted), self.floor, True),
        ]
        self._untried = Entries(untried[self.acted], 1.0, -1, self.worst_reward, False)
        self._can_occur = self.acted | (counts.start > 0)
        self._can_occur[seen.next_states[~seen.terminated]] = True
        self._ending = np.full(int(counts.may_end), n_states)

    def _solved(self, c: float, policy: np.ndarray | None) -> tuple[Game, float]:
        """With no policy, the untried actions are illegal."""
        entries = Entries.joined(*self._entries, *([] if policy is None else [self._untried]))
        table = entries.to_table(self.n_rows.shape[1], self.counts.start)
        model = model_of(table)
        model.successors[table.next_states < 0] = table.n_states + 1
        ball = Ball(likelihood.BALL, c / np.maximum(self.n_rows, 1), {})
        plan = ball.on_entries(self.gamma, Problem(table.n_states, table.n_actions, None), table)
        # A choice is made on half of a log. If the states that it lacks set W, every choice would be far too timid.
        may_be_worst = np.flatnonzero(self.acted if policy is None else self._can_occur)
        game = Game(plan, model, self.gamma, np.append(self._ending, may_be_worst), policy)
        return game, discounted_values(game, 1e-10 * max(game.smallest_reward, 1.0))

    def choose(self, caution: float) -> np.ndarray:
        """``[S]`` actions. In a state that was never acted from, that is the one for all untried actions."""
        return best_actions(*self._solved(caution, None))

    def assess(
        self, policy: np.ndarray, others: list[Label], confidence: float
    ) -> tuple[LogEvaluation, np.ndarray, np.ndarray]:
        """
        The result, and each state's estimate and bound.

        :param policy: Each state's probabilities of the log's actions, and then of the ``others``.
        """
        start, labels, n_actions = self.counts.start, self.counts.labels, self.counts.by_pair.shape[1]
        names = [*(labels.actions or ()), *others]
        never_tried = policy * np.pad(self.counts.by_pair == 0, ((0, 0), (0, len(others))), constant_values=True)
        shares = np.column_stack([(policy - never_tried)[:, :n_actions], never_tried.sum(axis=1)])
        shares[~self.acted, -1] = 1.0
        nominal, (robust, error) = self._solved(0.0, shares)[0], self._solved(-math.log1p(-confidence), shares)
        estimates, bounds = nominal.updated[: len(start)].copy(), robust.updated[: len(start)] - error
        estimate, lower_bound = float(start @ estimates), float(start @ bounds)

        # The gap between the estimate and the bound is the sum over states of their visits times their own gap.
        visits = LinearSolver().solve(nominal.system(self.gamma).T.tocsr(), np.append(start, [0, 0]), 1e-8)[:-2]
        costs = visits * nominal.residual(robust.updated.copy())[:-2]
        # An untried action is taken at its worst by the estimate too. It might be as good as the best state.
        costs += visits * shares[:, -1] * np.maximum(estimates[self.acted].max() - nominal.choices.q_values[:, -1], 0)
        n_untried = visits * shares[:, -1] * self.acted
        thin, actions, likeliest_untried = [], shares.argmax(axis=1), never_tried.argmax(axis=1)
        for state in np.argsort(-costs, kind="stable")[:_N_THIN_STATES]:
            if costs[state] > 10 * error or n_untried[state] > 1e-6:
                n_rows = int(self.n_rows[state, actions[state]])
                action = names[actions[state] if n_rows else likeliest_untried[state]] if self.acted[state] else None
                thin.append(ThinState(labels.state(state), action, n_rows, float(costs[state])))
        is_tight = estimate - lower_bound < min(abs(estimate), estimate - self.floor) / 2
        is_useful = bool(is_tight and n_untried.sum() < visits.sum() / 10 and estimate - self.floor > 10 * error)
        first = {labels.state(each): float(start[each]) for each in np.argsort(-start, kind="stable") if start[each]}
        untried = {labels.state(state): names[likeliest_untried[state]] for state in np.flatnonzero(n_untried > 1e-6)}
        has_endings = bool(self.counts.outcomes.terminated.any())
        figures = (estimate, lower_bound, confidence, self.worst_reward, thin, is_useful, first)
        result = LogEvaluation(*figures, gamma=self.gamma, _untried=untried, _has_endings=has_endings)
        return result, estimates, bounds
