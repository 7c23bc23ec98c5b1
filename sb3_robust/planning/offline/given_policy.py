"""Reads a given policy for the states and actions of a log."""

import numpy as np

from sb3_robust.common import validation
from sb3_robust.kernels.tables.layout import Label
from sb3_robust.planning.mdp.policies import Domain, read_policy
from sb3_robust.planning.mdp.readers.spelling import IF_MEANT, find_slips
from sb3_robust.planning.offline.counts import Counts


def policy_on_log(policy: object, counts: Counts, check_spelling: bool) -> tuple[np.ndarray, list[Label]]:
    """A row of probabilities for each state, and the actions of the columns that come after the log's own."""
    if isinstance(policy, str) and policy == "logged":
        return counts.logged_policy(), []
    tried = counts.by_pair > 0
    actions = list(counts.labels.actions or ())
    acted = tried.sum(axis=1) > 0
    table, others = read_policy("policy", policy, Domain(counts.labels, tried, acted, None, counts.state_columns))
    table[acted] = validation.probabilities("policy", table[acted], table[acted].shape)
    if not table[:, : len(actions)].any():
        raise ValueError(
            f"None of the policy's actions, such as {others[-1]!r}, is among the log's, {actions[:9]}. Use the same "
            "labels."
        )
    if check_spelling:
        for slip, meant in find_slips(others, actions):
            raise ValueError(
                f"policy takes the action {slip!r}, and the log has {meant!r}. Spell them alike. {IF_MEANT}"
            )
    return table, others
