"""
Solves or evaluates all scenarios at once.

A policy is ``[T, S]`` actions, where T is the horizon, or 1 if there is none. Each of its entries is a *decision*.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_robust.common import validation
from sb3_robust.kernels.sets import GlobalSet
from sb3_robust.kernels.sets.interface import Problem, model_of
from sb3_robust.planning.scenarios.matching import Matched
from sb3_robust.planning.solvers.discounted import discounted_values
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.horizon import step_back
from sb3_robust.planning.solvers.linear_systems import LinearSolver


class Values(NamedTuple):
    """Of one policy for each scenario, which may be the same in all."""

    start_values: np.ndarray
    """``[K]``."""
    q_values: np.ndarray
    """``[T, K, S, A]``, with -inf for an action that is ruled out."""
    actions: np.ndarray
    """``[T, K, S]``."""
    error_bound: float

    def advantages(self) -> np.ndarray:
        """``[T, K, S, A]``: what one use of each action adds, with 0 for those that are ruled out."""
        gains = self.q_values - np.take_along_axis(self.q_values, self.actions[..., np.newaxis], axis=-1)
        return np.where(self.q_values > -np.inf, gains, 0.0)


class JointProblem:
    """
    :param tolerance: The error allowed in discounted values.
    """

    def __init__(self, matched: Matched, gamma: float, horizon: int | None, tolerance: float) -> None:
        table = matched.table
        self._horizon = horizon
        self._tolerance = tolerance
        self.legal = np.broadcast_to(matched.legal, (horizon or 1, *matched.legal.shape))
        self._shape = (len(matched.has_rows), *matched.legal.shape)
        validation.check_size("The scenarios' Q-values", self.legal.size * self._shape[0], "Use a shorter horizon.")
        plan = GlobalSet(0).for_planner(gamma, Problem(table.n_states, table.n_actions, None), table)
        self._game = Game(plan, model_of(table), gamma, np.zeros(0, dtype=np.int64))
        self._start = table.start_distribution.reshape(self._shape[:2])
        self._guess = self._game.zeros()
        if horizon is not None:
            moves = (gamma * table.probabilities * ~table.terminated, table.next_states, table.offsets)
            self._arrivals = sparse.csr_array(moves, shape=(len(table.offsets) - 1, table.n_states)).T

    @property
    def has_horizon(self) -> bool:
        return self._horizon is not None

    @property
    def cost(self) -> int:
        """Of one call of :meth:`values` and :meth:`visits`, roughly, in nanoseconds."""
        sweep = self._game.sweep_cost
        if self._horizon is None:
            return 2_000_000 + 40 * sweep
        return self._horizon * (100_000 + 5 * sweep)

    def values(self, legal: np.ndarray, policy: np.ndarray | None = None) -> Values:
        """
        :param legal: ``[T, S, A]``.
        :param policy: By default each scenario plays its own best ``legal`` actions.
        """
        game = self._game
        choices = game.choices
        shape = (len(legal), *self._shape)
        q_values = np.empty(shape)
        actions = np.empty(shape[:-1], dtype=np.int64)
        choices.held[0] = policy is not None
        next_values = game.zeros()
        error_bound = 0.0
        for step in reversed(range(len(legal))):
            choices.legal.reshape(self._shape)[:] = legal[step]
            if policy is not None:
                choices.actions.reshape(self._shape[:2])[:] = policy[step]
            if self._horizon is None:
                error_bound = discounted_values(game, self._tolerance, self._guess)
            else:
                next_values, error_bound = step_back(game, next_values, error_bound)
            q_values[step] = choices.q_values.reshape(self._shape)
            actions[step] = choices.actions.reshape(shape[1:3])
        start_values = (self._start * game.updated[:-2].reshape(self._start.shape)).sum(axis=1)
        return Values(start_values, q_values, actions, error_bound)

    def visits(self, values: Values) -> np.ndarray:
        """``[T, K, S]``: how often each decision is met, discounted."""
        game = self._game
        start = self._start.ravel()
        if self._horizon is None:
            game.choices.actions[:] = values.actions.ravel()
            transposed = game.system(game.gamma).T.tocsr()
            visits = LinearSolver().solve(transposed, np.append(start, [0, 0]), 1e-3)
            return np.maximum(visits[:-2], 0.0).reshape(values.actions.shape)
        visits = np.empty((self._horizon, len(start)))
        first_pairs = np.arange(len(start)) * self._shape[2]
        distribution = start
        for step, actions in enumerate(values.actions):
            visits[step] = distribution
            taken = np.zeros(self._arrivals.shape[1])
            taken[first_pairs + actions.ravel()] = distribution
            distribution = self._arrivals @ taken
        return visits.reshape(values.actions.shape)

    def backward_sweep(self, weights: np.ndarray) -> np.ndarray:
        """
        From the last step to the first, choose the actions with the best weighted Q-values.

        Su and Petrik, "Solving Multi-Model MDPs by Coordinate Ascent and Dynamic Programming" (2023).

        :param weights: ``[T, K, S]``.
        """
        game = self._game
        next_values = game.zeros()
        policy = np.empty(self.legal.shape[:2], dtype=np.int64)
        legal = self.legal[0]
        game.choices.held[0] = False
        game.choices.legal.reshape(self._shape)[:] = legal
        for step in reversed(range(len(policy))):
            game.residual(next_values)
            q_values = np.where(legal, game.choices.q_values.reshape(self._shape), 0.0)
            weighted = np.einsum("ks,ksa->sa", weights[step], q_values)
            policy[step] = np.where(legal, weighted, -np.inf).argmax(axis=1)
            next_values[:-2] = q_values[:, np.arange(len(legal)), policy[step]].ravel()
        return policy
