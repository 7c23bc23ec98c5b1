"""Matches a given policy to the actions that a log has tried."""

from typing import Any, NamedTuple

import numpy as np

from sb3_robust.common import validation
from sb3_robust.mdp.policies import Domain, read_policy
from sb3_robust.mdp.readers.spelling import IF_MEANT, find_slips
from sb3_robust.planning.offline.counts import Counts
from sb3_robust.tables.layout import Label


class LogPolicy(NamedTuple):
    probabilities: np.ndarray
    """``[S, A + 1]``. The last column is that of the actions which the log never tries in the state."""
    untried: dict[int, Label]
    """By state, the likeliest of those."""


def among_tried_actions(probabilities: np.ndarray) -> LogPolicy:
    """From ``[S, A]`` probabilities, which are all 0 where the log never acts."""
    return LogPolicy(np.column_stack([probabilities, ~probabilities.any(axis=1)]), {})


def policy_on_log(policy: Any, counts: Counts, check_spelling: bool) -> LogPolicy:
    if isinstance(policy, str) and policy == "logged":
        return among_tried_actions(counts.logged_policy())
    tried, actions = counts.by_pair > 0, list(counts.labels.actions or ())
    acted = tried.sum(axis=1) > 0
    table, others = read_policy("policy", policy, Domain(counts.labels, tried, acted, None, counts.state_columns))
    columns = [*actions, *others]
    table[acted] = validation.probabilities("policy", table[acted], table[acted].shape)
    if not table[:, : len(actions)].any():
        raise ValueError(
            f"None of the policy's actions, such as {columns[-1]!r}, is among the log's, {actions[:9]}. Use the same "
            "labels."
        )
    for slip, meant in find_slips(others, actions) if check_spelling else ():
        raise ValueError(f"policy takes the action {slip!r}, and the log has {meant!r}. Spell them alike. {IF_MEANT}")
    known = np.where(tried, table[:, : len(actions)], 0.0)
    table[:, : len(actions)] -= known
    untried = {int(state): columns[table[state].argmax()] for state in np.flatnonzero(acted & table.any(axis=1))}
    return LogPolicy(np.column_stack([known, np.where(acted, table.sum(axis=1), 1.0)]), untried)
