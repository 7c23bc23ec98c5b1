"""
The average reward.

After any sweep, the gain is at most the greatest entry of ``T h - h``. It is at least the least entry among the states
that the sweep's policy and the adversary can reach.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_robust.planning.solvers.episodic import WORK_LIMIT
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.linear_systems import LinearSolver
from sb3_robust.planning.solvers.newton import LARGEST_GAMMA
from sb3_robust.planning.solvers.traps import UnsettledError, pairs_in_play, reachable_states

_NEWTON_STEPS = 40
_FIRST_SWEEPS = 64
_WORK_BEFORE_GIVING_UP = 100_000_000
# Going only part of the way makes every chain aperiodic.
_STEP = 0.5


class _GainBounds(NamedTuple):
    low: float
    high: float
    rounding: float
    """How much of their gap is rounding."""

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def gap(self) -> float:
        return self.high - self.low


def _newton_step(game: Game, residual: np.ndarray, reference: int, solver: LinearSolver) -> np.ndarray:
    """Solve for the relative values and the gain together. The gain takes the place of the reference state's value."""
    size = len(residual)
    states = np.arange(game.n_states)
    gain_column = sparse.csr_array(
        (np.ones(len(states)), (states, np.full(len(states), reference))), shape=(size, size)
    )
    step = solver.solve(game.system(LARGEST_GAMMA) + gain_column, residual, 1e-8)
    step[game.n_states] = step[reference]
    return step - step[reference]


def _gain_bounds(game: Game, values: np.ndarray, active: np.ndarray, counted: np.ndarray) -> _GainBounds:
    """The last sweep's bounds on the gain of the ``counted`` states."""
    residual = game.updated - values
    rounding = game.local_rounding(values * active)
    low = (residual - rounding)[counted].min()
    high = (residual + rounding)[active].max()
    return _GainBounds(float(low), float(high), float(rounding[counted].max()))


def _is_closed(game: Game, bounds: _GainBounds, counted: np.ndarray, tolerance: float) -> bool:
    is_played = pairs_in_play(game, game.chosen_pairs()) & counted[:-2, np.newaxis]
    rewards = game.model.mean_rewards.reshape(game.n_states, -1)[is_played]
    scale = max(np.abs(rewards).max(), abs(bounds.middle), game.smallest_reward)
    # Values that have run off to great sizes have a large rounding error, which proves nothing.
    rounding = min(3 * bounds.rounding, 1e-6 * scale)
    return bounds.gap / 2 <= max(tolerance * min(scale, 1), rounding)


def average_gain(game: Game, active: np.ndarray, tolerance: float) -> tuple[float, float, np.ndarray]:
    """
    Bring the game's last sweep to the relative values.

    :return: The gain, a bound on its error, and those of the ``active`` states that have that gain.
    """
    reference = int(game.plan.table.start_distribution.argmax())
    solver = LinearSolver()
    values = game.zeros()
    game.iterate(values, _FIRST_SWEEPS, _STEP)
    best_values = values.copy()
    least_gap = np.inf
    previous_gap = np.inf
    n_sweeps = _FIRST_SWEEPS
    n_newton_steps = 0
    while True:
        values[: game.n_states] -= values[reference]
        residual = game.residual(values)
        bounds = _gain_bounds(game, values, active, active)
        if _is_closed(game, bounds, active, tolerance):
            return bounds.middle, bounds.gap / 2, active
        gap = bounds.gap

        # Policy iteration comes first. If it fails, relative value iteration goes on from the best that it found.
        if n_newton_steps < _NEWTON_STEPS:
            if gap < least_gap / 2:
                best_values = values.copy()
                least_gap = gap
            values += _newton_step(game, residual * active, reference, solver)
            n_newton_steps += 1
            if n_newton_steps == _NEWTON_STEPS:
                values = best_values
            continue

        is_steady = gap > (1 - 1e-6) * previous_gap
        if is_steady:  # Some states have a lower gain. That is no matter if the policy keeps away from them.
            reached = np.append(reachable_states(game, game.chosen_pairs()), [False, False])
            bounds = _gain_bounds(game, values, active, reached)
            if _is_closed(game, bounds, reached, tolerance):
                return bounds.middle, bounds.gap / 2, active & (residual >= bounds.low)
        work = n_sweeps * game.sweep_cost
        is_hopeless = is_steady and n_sweeps > 4 * game.n_states and work > _WORK_BEFORE_GIVING_UP
        if is_hopeless or work > WORK_LIMIT / 2:
            raise UnsettledError(
                f"The gain lies between {bounds.low:.6g} and {bounds.high:.6g}, and these bounds do not close: it may "
                "depend on the start. Start in one part of the MDP that cannot be left, or use solve with a gamma "
                "near 1."
            )
        game.iterate(values, n_sweeps, _STEP)
        n_sweeps *= 2
        previous_gap = gap
