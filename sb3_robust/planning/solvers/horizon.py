"""Backward induction, for a problem with a last step."""

import numpy as np

from sb3_robust.common import validation
from sb3_robust.planning.mdp.chains import MAX_HORIZON
from sb3_robust.planning.solvers.game import Game


def checked_horizon(horizon: object, n_states: int) -> int:
    n_steps = validation.whole_number("horizon", horizon)
    validation.check_size("The policy by step", n_steps * n_states, "Use a shorter horizon, or horizon=math.inf.")
    if n_steps > MAX_HORIZON:
        raise ValueError(f"horizon is past the limit of {MAX_HORIZON:,}. Use horizon=math.inf, or the average reward.")
    return n_steps


def step_back(game: Game, values: np.ndarray, error_bound: float) -> tuple[np.ndarray, float]:
    """From the values of the next step and a bound on their error, those of this step."""
    game.residual(values)
    rounding = game.rounding(values)
    if rounding > 1e-10 * np.abs(game.updated).max():  # A huge penalty, which may well be avoided.
        rounding = game.local_rounding(values).max()
    return game.updated.copy(), game.gamma * error_bound + rounding


def backward_induction(game: Game, horizon: int, steps: np.ndarray | None) -> tuple[np.ndarray, float]:
    """
    The actions of each step, and a bound on the error of the first step's values.

    :param steps: ``[horizon, S]`` actions to follow, in place of the best.
    """
    values = game.zeros()
    error_bound = 0.0
    actions = np.empty((horizon, game.n_states), dtype=np.int64)
    game.choices.held[0] = steps is not None
    for step in reversed(range(horizon)):
        if steps is not None:
            game.choices.actions[:] = steps[step]
        values, error_bound = step_back(game, values, error_bound)
        actions[step] = game.choices.actions
    if not game.chooses:
        actions[:] = game.choices.policy.argmax(axis=1)
    return actions, error_bound
