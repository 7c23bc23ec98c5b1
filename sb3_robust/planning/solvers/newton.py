"""
Policy iteration for both players at once, which is Newton's method on ``T V = V``.

That is quick, but in a game it can cycle. When it stalls, the agent's actions are held until the adversary has its best
answer, as Hoffman and Karp do, which always converges.
"""

from collections.abc import Callable

import numpy as np

from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.linear_systems import LinearSolver

_LOOSE, _TIGHT = 0.03, 1e-9
# Steps after which a problem is taken to mix slowly, and steps without a new least residual that make a stall.
_QUICK_STEPS, _PATIENCE = 8, 8
# Keeps the system regular at gamma 1, where some loop may never end.
LARGEST_GAMMA = 1 - 1e-10


def newton(
    game: Game,
    values: np.ndarray,
    goal: Callable[[np.ndarray], float | np.ndarray],
    max_steps: int,
    bonus: float | np.ndarray = 0.0,
    active: np.ndarray | None = None,
    solver: LinearSolver | None = None,
) -> bool:
    """
    Move ``values`` toward the fixed point. Return whether the goal was met, with the game's last sweep at ``values``.

    :param goal: From the values, the residual at which to stop: one, or one for each state.
    :param bonus: Added to every reward.
    :param active: Which of the values count. By default, all the states.
    """
    solver = solver or LinearSolver()
    can_hold = game.chooses and not game.choices.held[0]
    active = np.arange(len(values)) < game.n_states if active is None else active
    least, since_least, reduction, before, is_careful = np.inf, 0, _LOOSE, np.inf, False
    for count in range(max_steps + 1):
        residual = (game.residual(values) + bonus) * active
        wanted = goal(values)
        if isinstance(wanted, np.ndarray):
            # The rounding of huge values must not drown the residuals of small ones.
            is_open = np.abs(residual) > wanted
            residual, wanted = residual * is_open, float(wanted.min(where=is_open, initial=np.inf))
        size = float(np.abs(residual).max())
        if size <= wanted or count == max_steps:
            break
        least, since_least = (size, 0) if size < least else (least, since_least + 1)
        is_careful |= since_least >= _PATIENCE
        # Solving exactly pays only once the strategies have stopped changing.
        reduction = reduction**2 if size <= 3 * reduction * before < np.inf else _LOOSE
        reduction, before = _TIGHT if is_careful else max(reduction, 0.2 * wanted / size, _TIGHT), size
        if is_careful and can_hold:
            game.choices.held[0] = True
            newton(game, values, goal, min(max_steps, 30), bonus, active, solver)
            game.choices.held[0] = False
        else:
            values += solver.solve(game.system(game.gamma if game.gamma < 1 else LARGEST_GAMMA), residual, reduction)
            values[game.n_states] = 0.0
        if count >= _QUICK_STEPS and game.gamma < 1 and can_hold:
            game.spread(values)
    return bool(size <= wanted)
