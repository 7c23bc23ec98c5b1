"""
The robust MDP that a log stands for.

Each state and action with n rows gets a ``likelihood`` ball of radius ``c / n`` around its frequencies, with one more
outcome that was never seen and is worth ``worst_reward + gamma * W``. A small c chooses a policy, and
``c = log(1 / (1 - confidence))`` bounds its value.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.common import validation
from sb3_robust.kernels.sets import Ball
from sb3_robust.kernels.sets.balls import likelihood
from sb3_robust.kernels.sets.interface import Problem, model_of
from sb3_robust.kernels.tables.layout import Entries, Label
from sb3_robust.planning.offline.counts import Counts
from sb3_robust.planning.offline.results import LogEvaluation, ThinState
from sb3_robust.planning.solvers.discounted import best_actions, discounted_values
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.linear_systems import LinearSolver

_N_THIN_STATES = 20


class Assessment(NamedTuple):
    evaluation: LogEvaluation
    estimates: np.ndarray
    """``[S]``."""
    lower_bounds: np.ndarray
    """``[S]``."""


class LogGames:
    """The log's table has one more action in each state, which stands for all that were never tried there."""

    def __init__(self, counts: Counts, gamma: float, worst_reward: float | None) -> None:
        self.counts = counts
        self.gamma = validation.fraction("gamma", gamma)
        if self.gamma == 1:
            raise ValueError("A log needs gamma below 1: at 1, what was never seen could cost without limit.")
        seen = counts.outcomes.where(counts.outcomes.probabilities > 0)
        lowest = float(seen.rewards.min())
        self.worst_reward = lowest
        if worst_reward is not None:
            self.worst_reward = validation.number("worst_reward", worst_reward)
        if self.worst_reward > lowest:
            raise ValueError(f"worst_reward must be at most {lowest:g}, the lowest reward in the log.")
        self.lowest_value = min(self.worst_reward / (1 - self.gamma), self.worst_reward)
        self.acted = counts.by_pair.sum(axis=1) > 0
        n_states, n_actions = counts.by_pair.shape
        self.n_rows = np.column_stack([counts.by_pair, np.zeros(n_states, dtype=np.int64)])

        # The next state -1 marks the unseen outcome.
        frequencies = seen.probabilities / counts.by_pair.ravel()[seen.pairs]
        untried = np.arange(n_states) * (n_actions + 1) + n_actions
        observed = seen._replace(pairs=seen.pairs + seen.pairs // n_actions, probabilities=frequencies)
        unseen = Entries(np.flatnonzero(self.n_rows), 0.0, -1, self.worst_reward, False)
        never_acted_from = Entries(untried[~self.acted], 1.0, np.flatnonzero(~self.acted), self.lowest_value, True)
        self._entries = [observed, unseen, never_acted_from]
        self._untried = Entries(untried[self.acted], 1.0, -1, self.worst_reward, False)
        self._can_occur = self.acted | (counts.start > 0)
        self._can_occur[seen.next_states[~seen.terminated]] = True
        self._ending = np.full(int(counts.may_end), n_states)  # The index of an episode's end, if there can be one.

    def _solved(self, c: float, policy: np.ndarray | None) -> tuple[Game, float]:
        """With no policy, the untried actions are illegal."""
        groups = list(self._entries)
        if policy is not None:
            groups.append(self._untried)
        table = Entries.joined(*groups).to_table(self.n_rows.shape[1], self.counts.start)
        model = model_of(table)
        model.successors[table.next_states < 0] = table.n_states + 1
        ball = Ball(likelihood.BALL, c / np.maximum(self.n_rows, 1), {})
        plan = ball.on_entries(self.gamma, Problem(table.n_states, table.n_actions, None), table)
        # A choice is made on half of a log. If the states that it lacks set W, every choice would be far too timid.
        may_be_worst = self.acted if policy is None else self._can_occur
        candidates = np.append(self._ending, np.flatnonzero(may_be_worst))
        game = Game(plan, model, self.gamma, candidates, policy)
        return game, discounted_values(game, 1e-10 * max(game.smallest_reward, 1.0))

    def choose(self, caution: float) -> np.ndarray:
        """``[S]`` actions. In a state that was never acted from, that is the one for all untried actions."""
        game, error_bound = self._solved(caution, None)
        return best_actions(game, error_bound)

    def assess(self, policy: np.ndarray, others: list[Label], confidence: float) -> Assessment:
        """
        What the log says of a policy.

        :param policy: Each state's probabilities of the log's actions, and then of the ``others``.
        """
        start = self.counts.start
        labels = self.counts.labels
        n_states, n_actions = self.counts.by_pair.shape
        action_labels = list(labels.actions or ()) + others

        # In the game, one action takes the probabilities of all that were never tried.
        is_untried = np.pad(self.counts.by_pair == 0, ((0, 0), (0, len(others))), constant_values=True)
        on_untried = policy * is_untried
        on_tried = (policy - on_untried)[:, :n_actions]
        game_policy = np.column_stack([on_tried, on_untried.sum(axis=1)])
        game_policy[~self.acted, -1] = 1.0
        likeliest_untried = on_untried.argmax(axis=1)

        nominal, _ = self._solved(0.0, game_policy)
        robust, error = self._solved(-math.log1p(-confidence), game_policy)
        estimates = nominal.updated[:n_states].copy()
        lower_bounds = robust.updated[:n_states] - error
        estimate = float(start @ estimates)
        lower_bound = float(start @ lower_bounds)

        # The gap between the estimate and the bound is the sum over states of their visits times their own gap.
        transposed = nominal.system(self.gamma).T.tocsr()
        visits = LinearSolver().solve(transposed, np.append(start, [0, 0]), 1e-8)[:n_states]
        costs = visits * nominal.residual(robust.updated.copy())[:n_states]
        # An untried action is taken at its worst by the estimate too. It might be as good as the best state.
        most_to_gain = np.maximum(estimates[self.acted].max() - nominal.choices.q_values[:, -1], 0)
        costs += visits * game_policy[:, -1] * most_to_gain
        untried_visits = visits * game_policy[:, -1] * self.acted
        takes_untried = untried_visits > 1e-6

        thin_states = []
        for state in np.argsort(-costs, kind="stable")[:_N_THIN_STATES]:
            if costs[state] > 10 * error or takes_untried[state]:
                action = game_policy[state].argmax()
                n_rows = int(self.n_rows[state, action])
                if n_rows == 0:
                    action = likeliest_untried[state]
                action_label = action_labels[action] if self.acted[state] else None
                thin_states.append(ThinState(labels.state(state), action_label, n_rows, float(costs[state])))
        untried = {}
        for state in np.flatnonzero(takes_untried):
            untried[labels.state(state)] = action_labels[likeliest_untried[state]]

        above_lowest = estimate - self.lowest_value
        is_tight = estimate - lower_bound < min(abs(estimate), above_lowest) / 2
        is_mostly_tried = untried_visits.sum() < visits.sum() / 10
        evaluation = LogEvaluation(
            estimate=estimate,
            lower_bound=lower_bound,
            confidence=confidence,
            worst_reward=self.worst_reward,
            thin_states=thin_states,
            bound_is_useful=bool(is_tight and is_mostly_tried and above_lowest > 10 * error),
            start=self._start_by_label(),
            gamma=self.gamma,
            _untried=untried,
            _has_endings=bool(self.counts.outcomes.terminated.any()),
        )
        return Assessment(evaluation, estimates, lower_bounds)

    def _start_by_label(self) -> dict[Label, float]:
        """The likeliest first."""
        start = self.counts.start
        states = np.argsort(-start, kind="stable")[: np.count_nonzero(start)]
        return {self.counts.labels.state(state): float(start[state]) for state in states}
