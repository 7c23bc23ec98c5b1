"""
Policy iteration for both players at once, which is Newton's method on ``T V = V``.

That is quick, but in a game it can cycle. When it stalls, the agent's actions are held until the adversary has its best
answer, as Hoffman and Karp do, which always converges.
"""

from collections.abc import Callable

import numpy as np

from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.linear_systems import LinearSolver

# By how much a step's linear solve reduces the residual.
_LOOSE = 0.03
_TIGHT = 1e-9
# Steps after which a problem is taken to mix slowly.
_QUICK_STEPS = 8
# Steps without a new least residual that make a stall.
_PATIENCE = 8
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
    if active is None:
        active = np.arange(len(values)) < game.n_states
    gamma = game.gamma if game.gamma < 1 else LARGEST_GAMMA
    least_size = np.inf
    previous_size = np.inf
    steps_since_least = 0
    has_stalled = False
    reduction = _LOOSE
    for count in range(max_steps + 1):
        residual = (game.residual(values) + bonus) * active
        wanted = goal(values)
        if isinstance(wanted, np.ndarray):
            # The rounding of huge values must not drown the residuals of small ones.
            is_open = np.abs(residual) > wanted
            residual = residual * is_open
            wanted = float(wanted.min(where=is_open, initial=np.inf))
        size = float(np.abs(residual).max())
        if size <= wanted or count == max_steps:
            break
        if size < least_size:
            least_size = size
            steps_since_least = 0
        else:
            steps_since_least += 1
        if steps_since_least >= _PATIENCE:
            has_stalled = True

        # Solving exactly pays only once the strategies have stopped changing.
        if has_stalled:
            reduction = _TIGHT
        else:
            fell_as_asked = size <= 3 * reduction * previous_size < np.inf
            reduction = reduction**2 if fell_as_asked else _LOOSE
            reduction = max(reduction, 0.2 * wanted / size, _TIGHT)
        previous_size = size
        if has_stalled and can_hold:
            game.choices.held[0] = True
            newton(game, values, goal, min(max_steps, 30), bonus, active, solver)
            game.choices.held[0] = False
        else:
            values += solver.solve(game.system(gamma), residual, reduction)
            values[game.n_states] = 0.0
        if count >= _QUICK_STEPS and game.gamma < 1 and can_hold:
            game.gauss_seidel(values)
    return bool(size <= wanted)
