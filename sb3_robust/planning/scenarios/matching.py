"""Matches the scenarios' states and actions by their labels, and lays their tables side by side."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sb3_robust.common import validation
from sb3_robust.kernels.tables.checks import terminal_rows
from sb3_robust.kernels.tables.layout import Entries, Label, Labels, TransitionTable
from sb3_robust.planning.mdp.finite_mdp import (
    FiniteMDP,
    bounds_of,
    checked_mdp,
    implied_endings_of,
    labels_of,
    state_columns_of,
    table_of,
)

Scenarios = Mapping[Label, FiniteMDP] | Sequence[FiniteMDP]


def by_name(scenarios: Scenarios) -> dict[Label, FiniteMDP]:
    if isinstance(scenarios, str | pd.DataFrame) or not isinstance(scenarios, Mapping | Sequence):
        raise TypeError("scenarios must be a dict or a list of FiniteMDPs. To read a table, use read_scenarios.")
    if not scenarios:
        raise ValueError("scenarios is empty. Give at least one FiniteMDP.")
    items: Iterable[tuple[Label, FiniteMDP]]
    if isinstance(scenarios, Mapping):
        items = scenarios.items()
    else:
        items = enumerate(scenarios)
    named = {name: checked_mdp(mdp, f"The scenario {name!r}") for name, mdp in items}
    for name, mdp in named.items():
        if bounds_of(mdp) is not None:
            raise ValueError(
                f"The scenario {name!r} has lower and upper bounds, but a scenario is one set of probabilities. Give "
                "only a column probability, or solve that MDP alone, with the set 'interval'."
            )
    check_no_state_is_left_out(named)
    return named


def check_no_state_is_left_out(scenarios: dict[Label, FiniteMDP]) -> None:
    """A state with no rows ends the episode. Where another scenario goes on from it, they may just be missing."""
    leaves_out = {}
    for name, mdp in scenarios.items():
        leaves_out.update(dict.fromkeys(implied_endings_of(mdp), name))
    if not leaves_out:
        return
    for name, mdp in scenarios.items():
        for index in np.flatnonzero(table_of(mdp).has_rows()):
            state = labels_of(mdp).state(index)
            if state in leaves_out:
                raise ValueError(
                    f"The scenario {leaves_out[state]!r} can reach the state {state!r} and has no rows for it, though "
                    f"{name!r} has. Add its rows. If the episode ends there, mark the rows that lead there in a column "
                    "terminated."
                )


class Matched(NamedTuple):
    """K scenarios over the same S states and A actions."""

    labels: Labels
    table: TransitionTable
    """One table of K * S states, in which scenario k has those from k * S on. Its start sums to K."""
    legal: np.ndarray
    """``[S, A]``: the actions that are legal in every scenario that has rows for the state."""
    has_rows: np.ndarray
    """``[K, S]``."""
    left_out: list[str]
    """The states and actions that only some scenarios allow, in words."""

    def mean_table(self, weights: np.ndarray) -> TransitionTable:
        """The table in which each step is that of a scenario drawn anew, among those that have rows for its state."""
        table = self.table
        n_states, n_actions = self.legal.shape
        counts = self.has_rows | ~self.has_rows.any(axis=0)
        # The tiny share decides in a state whose scenarios all have the weight 0.
        shares = np.where(counts, weights[:, np.newaxis] + 1e-300, 0.0)
        shares = np.repeat(shares / shares.sum(axis=0), n_actions, axis=1)
        pairs = np.arange(shares.size)
        mixing = sparse.csr_array((shares.ravel(), (pairs % self.legal.size, pairs)))

        # The last column stands for terminating.
        columns = np.where(table.terminated, n_states, table.next_states % n_states)
        moves = sparse.csr_array((table.probabilities, columns, table.offsets), shape=(shares.size, n_states + 1))
        mean = (mixing @ moves).tocoo()
        rewards = mixing @ table.sum_by_pair(table.probabilities * table.rewards)
        terminated = mean.col == n_states
        next_states = np.where(terminated, mean.row // n_actions, mean.col)
        entries = Entries(mean.row, mean.data, next_states, rewards[mean.row], terminated)
        start = weights @ table.start_distribution.reshape(len(weights), -1)
        return entries.to_table(n_actions, start)


def _union(groups: list[list[Label]]) -> list[Label]:
    labels = list(dict.fromkeys(itertools.chain.from_iterable(groups)))
    if all(isinstance(label, int) for label in labels):
        labels.sort()
    return labels


def _check_shared(labels: Labels, has_rows: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """
    :param legal: ``[K, S, A]``, all True in a state with no rows.
    :return: ``[S, A]``: what is legal in all.
    """
    if not has_rows.all(axis=0).any():
        raise ValueError("No state has rows in every scenario. They are matched by their labels, so use the same ones.")
    common = np.asarray(legal.all(axis=0))
    stuck = ~common.any(axis=1)
    if stuck.any():
        raise ValueError(
            f"No action of the state {labels.state(stuck.argmax())!r} is legal in every scenario that has rows for it. "
            "One policy must serve them all, so give them an action in common."
        )
    return common


def match(scenarios: dict[Label, FiniteMDP]) -> Matched:
    mdps = list(scenarios.values())
    state_columns = [state_columns_of(mdp) for mdp in mdps]
    orders = {columns for columns in state_columns if columns and len(columns) > 1}
    if len(orders) > 1:
        raise ValueError(f"The scenarios' states have different columns, or another order: {sorted(orders)}.")
    states = _union([mdp.state_labels for mdp in mdps])
    actions = _union([mdp.action_labels for mdp in mdps])
    shape = (len(mdps), len(states), len(actions))
    validation.check_size("The table of scenarios, states and actions", int(np.prod(shape)), "Use fewer scenarios.")
    is_numbered = all(labels_of(mdp).states is None and (mdp.n_states, mdp.n_actions) == shape[1:] for mdp in mdps)
    labels = Labels() if is_numbered else Labels(states, actions)
    state_indices = {label: index for index, label in enumerate(states)}
    action_indices = {label: index for index, label in enumerate(actions)}

    has_rows = np.zeros(shape[:2], dtype=bool)
    legal = np.ones(shape, dtype=bool)
    start = np.zeros(shape[:2])
    places = []
    for scenario, mdp in enumerate(mdps):
        own_states = np.array([state_indices[label] for label in mdp.state_labels])
        own_actions = np.array([action_indices[label] for label in mdp.action_labels])
        acts = table_of(mdp).has_rows() | ~mdp.action_mask.all(axis=1)
        has_rows[scenario, own_states] = acts
        start[scenario, own_states] = mdp.start_distribution
        legal[scenario, own_states[acts]] = False
        legal[scenario, own_states[acts, np.newaxis], own_actions] = mdp.action_mask[acts]
        places.append((scenario * len(states) + own_states, own_actions))
    common = _check_shared(labels, has_rows, legal)
    dropped = np.flatnonzero((legal & has_rows[..., np.newaxis]).any(axis=0) & ~common)
    left_out = [labels.pair(pair, len(actions)) for pair in dropped]

    # Each scenario's entries move to its own block of states, and keep only the actions that all allow.
    is_kept = (has_rows[..., np.newaxis] & common).ravel()
    groups = []
    for mdp, (own_states, own_actions) in zip(mdps, places, strict=True):
        entries = table_of(mdp).entries()
        own_pairs = own_states[:, np.newaxis] * len(actions) + own_actions
        moved = entries._replace(pairs=own_pairs.ravel()[entries.pairs], next_states=own_states[entries.next_states])
        groups.append(moved.where(is_kept[moved.pairs]))
    ends = Entries.joined(terminal_rows(~has_rows.ravel(), len(actions)))
    groups.append(ends.where(common.ravel()[ends.pairs % common.size]))
    table = Entries.joined(*groups).to_table(len(actions), start.ravel())
    return Matched(labels, table, common, has_rows, left_out)
