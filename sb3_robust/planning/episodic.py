"""Undiscounted values with no last step: the limit of a horizon's values."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from sb3_robust.envs.table import Labels
from sb3_robust.planning.game import Game
from sb3_robust.planning.newton import newton
from sb3_robust.sets.interface import TO_WORST_STATE

_FIRST_SWEEPS, _NEWTON_STEPS = 64, 30
WORK_LIMIT = 10_000_000_000
"""In the units of ``Game.sweep_cost``."""
_WORK_BEFORE_GIVING_UP = 100_000_000


class UnsettledError(ValueError):
    """The values do not converge on the states asked for."""


def _proven_bound(game: Game, values: np.ndarray, active: np.ndarray) -> float:
    """
    Solve again with every reward a little higher, and a little lower. Then T strictly lowers the first solution and
    raises the second, so the limit lies between them. A loop that earns nothing defeats this, and gives inf.
    """
    bonus, bound = 4 * (game.rounding(values) + np.abs(game.residual(values) * active).max()), 0.0
    for sign in (1, -1):
        moved = values.copy()
        residual = newton(game, moved, lambda _: bonus / 4, _NEWTON_STEPS // 3, sign * bonus, active)
        if not residual + game.rounding(moved) < bonus:
            return np.inf
        bound = max(bound, np.abs((moved - values) * active).max())
    return bound + bonus


def _unsettled(residual: np.ndarray, n_sweeps: int, labels: Labels, is_steady: bool) -> UnsettledError:
    state = int(np.abs(residual).argmax())
    change = f"After {n_sweeps:,} steps that of state {labels.state(state)!r} still moves by {residual[state]:+.3g}"
    if not is_steady:
        return UnsettledError(f"At gamma 1 the values converge too slowly. {change}. Use a gamma such as 0.99999.")
    return UnsettledError(
        f"At gamma 1 the values are not finite, or have no limit. {change} a step: a loop pays, or the policy, the MDP "
        "or the adversary keeps the episode from ending. Use gamma below 1, a horizon, or solve_average."
    )


def episodic_values(game: Game, active: np.ndarray, labels: Labels) -> float:
    """Bring the game's last sweep to the limit on the ``active`` slots, and return a bound on its error, or inf."""
    values, n_sweeps, before = game.zeros(), _FIRST_SWEEPS, np.inf
    residual = game.iterate(values, n_sweeps) * active
    guess = values.copy()
    if newton(game, guess, game.rounding, _NEWTON_STEPS, active=active) <= game.rounding(guess):
        # Where loops earn nothing there are many fixed points, and only a proof shows that this one is the limit.
        bound = _proven_bound(game, guess, active)
        if bound < np.inf:
            game.residual(guess)
            return bound
        game.residual(values)
    while (change := np.abs(residual).max()) > game.rounding(values * active):
        work = n_sweeps * game.sweep_cost
        is_steady = change > (1 - 1e-6) * before
        if work > WORK_LIMIT / 2 or (is_steady and n_sweeps > 2 * game.n_states and work > _WORK_BEFORE_GIVING_UP):
            raise _unsettled(residual, n_sweeps, labels, is_steady)
        # An odd count, so that values which swing to and fro are not seen as still.
        residual, n_sweeps, before = game.iterate(values, n_sweeps + 1) * active, 2 * n_sweeps, change
    game.residual(values)
    return np.inf


def ending_actions(game: Game, active: np.ndarray, error_bound: float, labels: Labels) -> np.ndarray:
    """
    Among each state's best actions, one that leads toward the end. Walking into a wall is as good by its Q-value.

    A state from which none leads there may rest for ever if it is worth 0.
    """
    table, response, q_values = game.plan.table, game.plan.response, game.choices.q_values
    n_states, values = game.n_states, game.updated[: game.n_states]
    tie = 1e-11 * np.abs(values[active[:n_states]]).max() + (2 * error_bound if error_bound < np.inf else 0.0)
    is_best = (q_values >= q_values.max(axis=1, keepdims=True) - tie).ravel()

    # A search backward, over the slots and then the pairs: from a successor to its pair, and from that to its state.
    first_pair, best, pairs = n_states + 2, np.flatnonzero(is_best), table.pairs()
    possible = is_best[pairs] & (response.probabilities > 0) & (response.diverted < 1)
    edges = [
        (game.model.successors[possible], first_pair + pairs[possible]),
        (first_pair + best, best // table.n_actions),
    ]
    if response.diverted > 0:
        diverted = response.diversions[best // table.n_actions]
        slots = np.where(diverted == TO_WORST_STATE, n_states + 1, game.model.successors[diverted])
        worst = game.worst.candidates[game.worst.shares > 0]
        edges += [(slots, first_pair + best), (worst, np.full(len(worst), n_states + 1))]

    def search() -> np.ndarray:
        heads, tails = (np.concatenate(each).astype(np.int64) for each in zip(*edges, strict=True))
        graph = sparse.csr_array((np.ones(len(heads)), (heads, tails)), shape=(first_pair + len(is_best),) * 2)
        return breadth_first_order(graph, n_states)[1][:n_states]

    resting = np.flatnonzero((search() < 0) & (np.abs(values) <= tie))
    edges.append((np.full(len(resting), n_states), resting))
    through = search()
    if (stuck := (through < 0) & active[:n_states]).any() and response.slip == 0:
        raise UnsettledError(
            f"At gamma 1 no policy earns the value of state {labels.state(int(stuck.argmax()))!r}: its best actions "
            "put off the end for ever. Use gamma below 1, or a horizon."
        )
    return np.where(through >= first_pair, (through - first_pair) % table.n_actions, game.choices.actions)
