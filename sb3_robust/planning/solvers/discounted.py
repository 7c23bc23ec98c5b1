"""Discounted values, with no last step."""

import numpy as np

from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.newton import newton

_MAX_STEPS = 1000


def discounted_values(game: Game, tolerance: float, values: np.ndarray | None = None) -> float:
    """
    Bring the game's last sweep to the fixed point, and return a bound on its error.

    :param tolerance: For a state whose numbers are below 1 in size, it shrinks with them.
    :param values: A first guess, which is overwritten.
    """
    if values is None:
        values = game.zeros()
    gamma = game.gamma

    def common_goal(current: np.ndarray) -> float:
        rounding = game.rounding(current)
        return max((1 - gamma) * tolerance - rounding, rounding / 2)

    def own_goals(rounding: np.ndarray) -> np.ndarray:
        return np.maximum((1 - gamma) * tolerance * np.minimum(game.scales(), 1) - rounding, rounding / 2)

    # One goal for all states is cheaper, and is usually enough.
    is_done = newton(game, values, common_goal, _MAX_STEPS)
    rounding = game.local_rounding(values)
    misses_own_goal = np.abs(game.updated - values) > own_goals(rounding)
    if is_done and misses_own_goal[: game.n_states].any():
        newton(game, values, lambda current: own_goals(game.local_rounding(current)), _MAX_STEPS)
        rounding = game.local_rounding(values)
    residual = np.abs(game.updated - values)[: game.n_states].max()
    # T is a gamma-contraction, so the values before the last sweep were within the true residual / (1 - gamma).
    return float(gamma * residual + rounding.max()) / (1 - gamma)


def best_actions(game: Game, error_bound: float) -> np.ndarray:
    """The lowest of the actions that only the solver's error tells apart."""
    if not game.chooses:
        return game.choices.policy.argmax(axis=1)
    q_values = game.choices.q_values
    best = np.take_along_axis(q_values, game.choices.actions[:, np.newaxis], axis=1)
    # What an action loses in one step, it may lose at every step.
    relative_slack = 1e-9
    if game.gamma < 1:
        relative_slack *= 1 - game.gamma
    slack = np.minimum(2 * error_bound, relative_slack * np.abs(best))
    return (q_values >= best - slack).argmax(axis=1)
