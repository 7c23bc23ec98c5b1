"""Which R covers a given shift."""

import numpy as np
from scipy import sparse

from sb3_robust.planning.mdp import FiniteMDP


def _live_rows(mdp: FiniteMDP, live: np.ndarray) -> sparse.csr_array:
    """The next-state distributions of the live pairs, with a last column for every way of terminating."""
    matrix = sparse.hstack([mdp._continuing, sparse.csr_array(mdp._ending.reshape(-1, 1))], format="csr")
    return sparse.csr_array(matrix)[np.flatnonzero(np.repeat(live, mdp.n_actions))]


def smallest_contamination(nominal: FiniteMDP, shifted: FiniteMDP) -> float:
    """
    The least R whose ``global`` set around ``nominal`` holds the transitions of ``shifted``.

    That is the largest share of its probability that any move from a live state loses. Rewards are not compared.
    """
    if not (isinstance(nominal, FiniteMDP) and isinstance(shifted, FiniteMDP)):
        raise TypeError("nominal and shifted must be FiniteMDPs. Use FiniteMDP.from_env(env).")
    if (nominal.n_states, nominal.n_actions) != (shifted.n_states, shifted.n_actions):
        raise ValueError(f"The two MDPs must have the same states and actions, but are {nominal} and {shifted}.")
    before, after = _live_rows(nominal, nominal.live), _live_rows(shifted, nominal.live)
    within_reach = np.append(nominal.live, nominal._can_end)
    if (beyond := np.flatnonzero((after.sum(axis=0) > 0) & ~within_reach)).size:
        where = "ends episodes" if beyond[0] == nominal.n_states else f"leads to state {beyond[0]}"
        raise ValueError(f"No R covers this shift: it {where}, which the nominal MDP never does.")
    moves = before.tocoo()
    return float(np.clip(1 - after[moves.row, moves.col] / moves.data, 0.0, 1.0).max())
