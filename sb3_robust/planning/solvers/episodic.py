"""Undiscounted values with no last step: the limit of a horizon's values, as far as a policy can earn it."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from sb3_robust.kernels.tables.layout import Labels
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.newton import newton
from sb3_robust.planning.solvers.traps import (
    TrapError,
    UnsettledError,
    check_for_traps,
    pairs_in_play,
    pairs_leading_to,
)

_FIRST_SWEEPS = 64
_NEWTON_STEPS = 30
WORK_LIMIT = 10_000_000_000
"""In the units of ``Game.sweep_cost``."""
_WORK_BEFORE_GIVING_UP = 100_000_000


def _proven_bound(game: Game, values: np.ndarray, active: np.ndarray) -> float:
    """
    Solve again with every reward a little higher, and a little lower. Then T strictly lowers the first solution and
    raises the second, so the limit lies between them. A loop that earns nothing defeats this, and gives inf.
    """
    sizes = np.abs(game.residual(values)) * active
    bonus = 4 * (game.local_rounding(values) + sizes)
    bound = 0.0
    for sign in (1, -1):
        perturbed = values.copy()
        newton(game, perturbed, lambda _: bonus / 4, _NEWTON_STEPS // 3, sign * bonus, active)
        residual = np.abs(game.updated - perturbed + sign * bonus) + game.local_rounding(perturbed)
        if not (residual < bonus)[active].all():
            return np.inf
        bound = max(bound, np.abs((perturbed - values) * active).max())
    return float(bound + bonus[active].max())


def _unsettled(residual: np.ndarray, n_sweeps: int, labels: Labels, is_steady: bool) -> UnsettledError:
    state = int(np.abs(residual).argmax())
    change = f"After {n_sweeps:,} steps that of state {labels.state(state)!r} still moves by {residual[state]:+.3g}"
    if not is_steady:
        return UnsettledError(f"At gamma 1 the values converge too slowly. {change}. Use a gamma such as 0.99999.")
    return UnsettledError(
        f"At gamma 1 the values are not finite, or have no limit. {change} a step: a loop pays, or the policy, the MDP "
        "or the adversary keeps the episode from ending. Use gamma below 1, a horizon, or the average reward."
    )


def _iterate_to_limit(game: Game, values: np.ndarray, active: np.ndarray, labels: Labels) -> None:
    residual = game.residual(values) * active
    n_sweeps = _FIRST_SWEEPS
    previous_change = np.inf
    while True:
        change = np.abs(residual).max(where=np.abs(residual) > game.local_rounding(values), initial=0)
        if change == 0:
            return
        check_for_traps(game, values, active)
        work = n_sweeps * game.sweep_cost
        is_steady = change > (1 - 1e-6) * previous_change
        is_hopeless = is_steady and n_sweeps > 2 * game.n_states and work > _WORK_BEFORE_GIVING_UP
        if is_hopeless or work > WORK_LIMIT / 2:
            raise _unsettled(residual, n_sweeps, labels, is_steady)
        # An odd count, so that values which swing to and fro are not seen as still.
        residual = game.iterate(values, n_sweeps + 1) * active
        n_sweeps *= 2
        previous_change = change


def _solve_limit(game: Game, active: np.ndarray, labels: Labels) -> float:
    """Bring the game's last sweep to the limit on the ``active`` states, and return a bound on its error, or inf."""
    values = game.zeros()
    game.iterate(values, _FIRST_SWEEPS)
    guess = values.copy()
    if newton(game, guess, game.local_rounding, _NEWTON_STEPS, active=active):
        # Where loops earn nothing there are many fixed points, and only a proof shows that this one is the limit.
        bound = _proven_bound(game, guess, active)
        if bound < np.inf:
            game.residual(guess)
            return bound
    else:
        check_for_traps(game, guess, active)
    _iterate_to_limit(game, values, active, labels)
    return np.inf


def _actions_toward_the_end(game: Game, is_best: np.ndarray, is_worthless: np.ndarray) -> np.ndarray:
    """Search backward over the states and the pairs: from a successor to its pair, and from that to its state."""
    table = game.plan.table
    response = game.plan.response
    n_states = game.n_states
    # The graph's nodes are the values' indices, and after those the pairs.
    first_pair = n_states + 2
    n_nodes = first_pair + len(is_best)
    best = np.flatnonzero(is_best)
    pairs = table.pairs()
    possible = is_best[pairs] & (response.probabilities > 0) & (response.diverted < 1)
    sources = [game.model.successors[possible], first_pair + best]
    targets = [first_pair + pairs[possible], best // table.n_actions]
    actions = np.full(n_states, -1)

    def search() -> None:
        rows = np.concatenate(sources).astype(np.int64)
        columns = np.concatenate(targets).astype(np.int64)
        graph = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(n_nodes, n_nodes))
        _, predecessors = breadth_first_order(graph, n_states)
        through = predecessors[:n_states]
        found = (actions < 0) & (through >= first_pair)
        actions[found] = (through[found] - first_pair) % table.n_actions

    search()
    # A state from which no best action leads to the end may rest for ever, if it is worth 0 and the rest is free.
    is_free = (is_best & (game.model.mean_rewards == 0)).reshape(n_states, -1)
    resting = np.flatnonzero((actions < 0) & is_worthless & is_free.any(axis=1))
    actions[resting] = is_free[resting].argmax(axis=1)
    sources.append(np.full(len(resting), n_states))
    targets.append(resting)
    search()
    return np.where(actions < 0, game.choices.actions, actions)


def _values_of(game: Game, actions: np.ndarray, active: np.ndarray, labels: Labels) -> np.ndarray:
    """What the actions earn: -inf throughout, if that has no limit."""
    game.choices.held[0] = True
    game.choices.actions[:] = actions
    try:
        _solve_limit(game, active, labels)
        return game.updated.copy()
    except UnsettledError:
        return np.full(len(active), -np.inf)
    finally:
        game.choices.held[0] = False


def _ending_actions(game: Game, active: np.ndarray, is_proven: bool, labels: Labels) -> np.ndarray:
    """Among each state's best actions, one that leads toward the end. Walking into a wall is as good by its Q-value."""
    q_values = game.choices.q_values
    values = game.updated.copy()
    rounding = game.local_rounding(values)
    margin = 10 if is_proven else 1e4
    ties = margin * rounding[: game.n_states]
    is_best = (q_values >= (q_values.max(axis=1) - ties)[:, np.newaxis]).ravel()
    actions = _actions_toward_the_end(game, is_best, np.abs(values[: game.n_states]) <= ties)
    if is_proven:
        return actions
    # Where loops earn nothing, a horizon's value may be one that no policy without a last step has. So try this one.
    is_short = active & (values - _values_of(game, actions, active, labels) > 1e8 * rounding)
    if is_short.any():
        raise UnsettledError(
            f"At gamma 1 no policy was found that earns the value of state {labels.state(is_short.argmax())!r}: it "
            "rests on loops that earn nothing, or on putting off the end. Use gamma below 1, or a horizon."
        )
    game.residual(values)
    return actions


def _free_pairs(game: Game) -> np.ndarray:
    """``[S, A]``: the pairs that earn nothing, and after which the agent can go on earning nothing."""
    is_free = game.choices.legal & (game.model.mean_rewards == 0).reshape(game.n_states, -1)
    while True:
        kept = is_free & ~pairs_leading_to(game, ~is_free.any(axis=1))
        kept[(pairs_in_play(game, kept) & ~kept).any(axis=1)] = False
        if (kept == is_free).all():
            return kept
        is_free = kept


def _iterate_from_below(game: Game, active: np.ndarray, labels: Labels) -> np.ndarray | None:
    """The best policy's actions, by iterating upward from the values of one that ends or rests. None if none does."""
    game.residual(game.zeros())
    is_free = _free_pairs(game)
    can_rest = is_free.sum(axis=1) > 0
    allowed = np.where(can_rest[:, np.newaxis], is_free, game.choices.legal)
    first_actions = _actions_toward_the_end(game, allowed.ravel(), can_rest)
    values = np.where(active, _values_of(game, first_actions, active, labels), 0.0)
    if not np.isfinite(values).all():
        return None
    _iterate_to_limit(game, values, active, labels)
    return _ending_actions(game, active, is_proven=False, labels=labels)


def episodic_values(game: Game, active: np.ndarray, labels: Labels) -> tuple[float, np.ndarray]:
    """Bring the game's last sweep to the ``active`` states' values. Return a bound on their error, and the actions."""
    if not game.chooses:
        return _solve_limit(game, active, labels), game.choices.policy.argmax(axis=1)
    try:
        error_bound = _solve_limit(game, active, labels)
        return error_bound, _ending_actions(game, active, error_bound < np.inf, labels)
    except UnsettledError as error:
        if isinstance(error, TrapError):
            raise
        actions = _iterate_from_below(game, active, labels)
        if actions is None:
            raise
        return np.inf, actions
