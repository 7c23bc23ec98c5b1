"""How large a set must be to hold a given shift."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_robust.common import validation
from sb3_robust.kernels.sets import BALLS, Ball
from sb3_robust.kernels.tables.layout import merged
from sb3_robust.planning.mdp.finite_mdp import (
    FiniteMDP,
    can_end,
    checked_mdp,
    labels_of,
    problem_of,
    sweep_model_of,
    table_of,
)

_OUTCOME = ["pairs", "next_states", "terminated"]


def _live_pairs(nominal: FiniteMDP, shifted: FiniteMDP) -> np.ndarray:
    checked_mdp(nominal, "The nominal MDP")
    checked_mdp(shifted, "The shifted MDP")
    if (nominal.n_states, nominal.n_actions) != (shifted.n_states, shifted.n_actions):
        raise ValueError(f"The two MDPs must have the same states and actions, but are {nominal} and {shifted}.")
    if (nominal.state_labels, nominal.action_labels) != (shifted.state_labels, shifted.action_labels):
        raise ValueError("The two MDPs must have the same labels in the same order. Sort both tables' rows alike.")
    if (nominal.action_mask != shifted.action_mask)[nominal.live].any():
        raise ValueError("The two MDPs must have the same legal actions: no set changes those.")
    return (nominal.action_mask & nominal.live[:, np.newaxis]).ravel()


def _side_by_side(nominal: FiniteMDP, feared: FiniteMDP, pairs: np.ndarray, keys: list[str]) -> pd.DataFrame:
    """A row for each outcome, with its probabilities p and q. In ``successors``, all ways of terminating are one."""
    sides = {}
    for name, mdp in (("p", nominal), ("q", feared)):
        rows = pd.DataFrame(table_of(mdp).entries()._asdict()).assign(successors=sweep_model_of(mdp).successors)
        rows = rows[pairs[rows.pairs] & (rows.probabilities > 0)].round({"rewards": 9})
        sides[name] = rows.groupby(keys)["probabilities"].sum()
    return pd.DataFrame(sides).fillna(0.0).sort_index().reset_index()


def _check_rewards(nominal: FiniteMDP, feared: FiniteMDP, pairs: np.ndarray) -> None:
    """Refuse a shift in which a move of these ``pairs`` pays less. A new move is held to its pair's mean."""
    by_move = {}
    for name, mdp in (("nominal", nominal), ("feared", feared)):
        rows = pd.DataFrame(merged(table_of(mdp), keep_rewards_apart=False).entries()._asdict())
        by_move[name] = rows.set_index(_OUTCOME).rewards
    moves = pd.DataFrame(by_move).dropna(subset="feared").reset_index()
    owners = moves.pairs.to_numpy()
    before = np.where(moves.nominal.isna(), sweep_model_of(nominal).mean_rewards[owners], moves.nominal)
    lowered = owners[pairs[owners] & _is_below(moves.feared.to_numpy(), before)]
    if len(lowered):
        pair = labels_of(nominal).pair(lowered[0], nominal.n_actions)
        raise ValueError(
            f"No size covers this shift: it lowers a reward of {pair}, and a set changes only probabilities. Plan with "
            "the lower rewards, or give both MDPs to solve_scenarios. For the size that covers the transitions alone, "
            "pass ignore_rewards=True."
        )


def _is_below(rewards: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (rewards < others) & ~np.isclose(rewards, others, rtol=1e-9, atol=1e-12)


def smallest_contamination(nominal: FiniteMDP, shifted: FiniteMDP, *, ignore_rewards: bool = False) -> float:
    """
    The least R whose ``global`` set around ``nominal`` holds the transitions of ``shifted``.

    That is the largest share of its probability that any move from a live state loses.

    :param nominal: The MDP that is planned on.
    :param shifted: One with the same states and actions.
    :param ignore_rewards: Whether to allow a shift that lowers a move's reward, which no R covers.
    :return: The contamination R.
    """
    pairs = _live_pairs(nominal, shifted)
    moves = _side_by_side(nominal, shifted, pairs, ["pairs", "successors"])
    within_reach = np.flatnonzero(np.append(nominal.live, can_end(nominal)))
    beyond = np.setdiff1d(moves.successors[moves.q > 0], within_reach)
    if beyond.size:
        where = f"leads to state {beyond[0]}"
        if beyond[0] == nominal.n_states:
            where = "ends episodes"
        raise ValueError(f"No R covers this shift: it {where}, which the nominal MDP never does.")
    if not ignore_rewards:
        earns_less = _is_below(sweep_model_of(shifted).mean_rewards, sweep_model_of(nominal).mean_rewards)
        _check_rewards(nominal, shifted, pairs & earns_less)
    return float((1 - moves.q / moves.p).clip(0.0, 1.0).max())


def smallest_radius(
    nominal: FiniteMDP,
    feared: FiniteMDP,
    uncertainty_set: str,
    set_kwargs: Mapping[str, ArrayLike] | None = None,
    *,
    per_pair: bool = False,
    ignore_rewards: bool = False,
) -> float | np.ndarray:
    """
    The least radius at which a ball around ``nominal`` holds ``feared``, in every live state.

    :param nominal: The MDP that is planned on.
    :param feared: One with the same states and actions.
    :param uncertainty_set: The name of a built-in ball, such as "kl".
    :param set_kwargs: For "wasserstein", ``{"distance": [S, S]}``.
    :param per_pair: Give a radius for each state and action, which makes a tighter set.
    :param ignore_rewards: Whether to allow a shift that lowers a move's reward, which no radius covers.
    :return: The radius, or ``[S, A]`` of them.
    """
    ball = Ball(BALLS[validation.one_of("uncertainty_set", uncertainty_set, BALLS)], 0.0, set_kwargs or {})
    pairs = _live_pairs(nominal, feared)
    outcomes = _side_by_side(nominal, feared, pairs, [*_OUTCOME, "rewards"])
    moves = _side_by_side(nominal, feared, pairs, _OUTCOME)
    beyond = moves[moves.p == 0]
    if beyond.size:
        pair = int(beyond.pairs.iloc[0])
        labels = labels_of(nominal)
        state = labels.state(int(beyond.next_states.iloc[0]))
        raise ValueError(
            f"No radius covers this shift: {labels.pair(pair, nominal.n_actions)} gains an outcome, in state "
            f"{state!r}, and a ball only reweighs those that the nominal MDP has. Try smallest_contamination."
        )
    if (outcomes.p == 0).any():  # Once rewards differ, the radius covers only the moves.
        if not ignore_rewards:
            _check_rewards(nominal, feared, pairs)
        outcomes = moves
    radii = np.zeros(len(pairs))
    radius_of = ball.kind.radius_of
    assert radius_of is not None
    owners = outcomes.pairs.to_numpy()
    p = outcomes.p.to_numpy()
    q = outcomes.q.to_numpy()
    reached = outcomes.next_states.to_numpy()
    extras = ball.extras(problem_of(nominal), 0)
    for pair in np.unique(owners[p != q]):
        first, end = owners.searchsorted([pair, pair + 1])
        rows = slice(first, end)
        if ball.kind.keeps_proportions and not _in_proportion(p[rows], q[rows], reached[rows]):
            radii[pair] = np.inf
        else:
            radius = radius_of(p[rows], q[rows], extras._replace(next_states=reached[rows]))
            radii[pair] = max(radius, 0)
    if not np.isfinite(radii).all():
        uncovered = labels_of(nominal).pair(radii.argmax(), nominal.n_actions)
        raise ValueError(
            f"No radius of {ball.name!r} covers this shift at {uncovered}: it removes an outcome, or reweighs the "
            "rewards of one next state. Try 'total_variation'."
        )
    if per_pair:
        return radii.reshape(-1, nominal.n_actions)
    return float(radii.max())


def _in_proportion(p: np.ndarray, q: np.ndarray, next_states: np.ndarray) -> bool:
    _, groups = np.unique(next_states, return_inverse=True)
    return np.allclose(q, p * (np.bincount(groups, q) / np.bincount(groups, p))[groups], rtol=0, atol=1e-9)
