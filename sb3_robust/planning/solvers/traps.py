"""
With no discount, some states may have no finite value. These functions find them, and keep the rest apart from them.

A *trap* is a set of states that the agent cannot leave, and in which it loses without end.
"""

import numpy as np
from scipy import sparse

from sb3_robust.planning.mdp.chains import chain_of, reachable
from sb3_robust.planning.solvers.game import Game
from sb3_robust.planning.solvers.worst_case import Adversary


class UnsettledError(ValueError):
    """The values do not converge on the states asked for."""


class TrapError(UnsettledError):
    """Some of them lie in traps."""

    def __init__(self, traps: np.ndarray) -> None:
        super().__init__(traps)
        self.traps = traps


def pairs_in_play(game: Game, chosen: np.ndarray) -> np.ndarray:
    """``[S, A]``: the ``chosen`` pairs, and those whose outcomes the adversary can bring about as well."""
    if _overrides_actions(game):
        return game.plan.table.legal()
    return chosen


def _overrides_actions(game: Game) -> bool:
    response = game.plan.response
    return response.slip > 0 or (response.diverted > 0 and not len(game.worst.candidates))


def _possible_entries(game: Game) -> np.ndarray:
    return (game.plan.table.probabilities > 0) | game.has_ball


def pairs_leading_to(game: Game, states: np.ndarray) -> np.ndarray:
    """``[S, A]``: the pairs with an outcome among the ``states``, which are ``[S]`` booleans."""
    leads = _possible_entries(game) & np.append(states, False)[game.model.successors]
    return game.plan.table.sum_by_pair(leads).reshape(game.n_states, -1) > 0


def reachable_states(game: Game, chosen: np.ndarray) -> np.ndarray:
    """``[S]``: where the ``chosen`` pairs and the adversary can lead from the start."""
    table = game.plan.table
    support = table._replace(probabilities=1.0 * _possible_entries(game))
    moves = chain_of(support, pairs_in_play(game, chosen)).moves
    sources = table.start_distribution > 0
    sources[game.worst.candidates[game.worst.candidates < game.n_states]] = True
    return reachable(moves, sources)


def check_for_traps(game: Game, values: np.ndarray, active: np.ndarray) -> None:
    """If the last sweep lowered all the ``values`` of a set that the adversary keeps closed, so will every sweep."""
    falls = (game.updated - values < -game.local_rounding(values))[: game.n_states]
    if falls.any():
        chain = chain_of(Adversary.of(game).worst_table(), game.open_pairs())
        is_way_out = ~falls | (chain.ending > 0)
        can_escape = reachable(sparse.csr_array(chain.moves.T), is_way_out)
        traps = ~can_escape & active[: game.n_states]
        if traps.any():
            raise TrapError(traps)


def keep_out_of(game: Game, traps: np.ndarray) -> np.ndarray:
    """Rule out the actions that risk the ``traps``. Return the states that cannot do without such an action."""
    lost = traps.copy()
    while True:
        risky = pairs_leading_to(game, lost)
        if np.append(lost, False)[game.worst.candidates].any():
            return np.ones(game.n_states, dtype=bool)
        if game.chooses and not _overrides_actions(game):
            doomed = ~(game.choices.legal & ~risky).any(axis=1)
        else:
            doomed = (risky & pairs_in_play(game, game.chosen_pairs())).any(axis=1)
        if not (doomed & ~lost).any():
            game.choices.legal[~lost] &= ~risky[~lost]
            return lost
        lost |= doomed
