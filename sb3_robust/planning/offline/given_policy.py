"""Matches a given policy to the actions that a log has tried."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_robust.common import validation
from sb3_robust.mdp.label_lookup import check_has_actions, goes_by_label, read_by_label
from sb3_robust.mdp.model_actions import model_action_labels
from sb3_robust.mdp.policy_files import loaded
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


def _with_labels(policy: Any, states: list[Label]) -> Any:
    """A log has no numbering of its own, so a model is asked about its labels, and an array is indexed by them."""
    if goes_by_label(policy) or isinstance(getattr(policy, "policy", None), Mapping):
        return policy
    if hasattr(policy, "predict"):
        return model_action_labels(policy, states)
    array = validation.float_array("policy", policy)
    if array.ndim not in (1, 2) or not all(isinstance(each, int) and 0 <= each < len(array) for each in states):
        raise ValueError("As an array, policy needs a row for each state, by its number. Otherwise pass a dict.")
    return {state: dict(enumerate(array[state])) if array.ndim == 2 else array[state] for state in states}


def policy_on_log(policy: Any, counts: Counts, check_spelling: bool) -> LogPolicy:
    tried, (states, actions) = counts.by_pair > 0, (list(each or ()) for each in counts.labels)
    acted = tried.sum(axis=1) > 0
    if isinstance(policy := loaded(policy, counts.state_columns), str):
        uniform = tried / np.maximum(tried.sum(axis=1, keepdims=True), 1)
        return among_tried_actions(counts.logged_policy() if policy == "logged" else uniform)
    policy = _with_labels(policy, [states[each] for each in np.flatnonzero(acted)])
    table, columns = read_by_label("policy", policy, states, actions, np.ones_like(tried), acted)
    check_has_actions("policy", table, states, acted)
    table[acted] = validation.probabilities("policy", table[acted], table[acted].shape)
    if not table[:, : len(actions)].any():
        raise ValueError(
            f"None of the policy's actions, such as {columns[-1]!r}, is among the log's, {actions[:9]}. Use the same "
            "labels."
        )
    for slip, meant in find_slips(columns[len(actions) :], actions) if check_spelling else ():
        raise ValueError(f"policy takes the action {slip!r}, and the log has {meant!r}. Spell them alike. {IF_MEANT}")
    known = np.where(tried, table[:, : len(actions)], 0.0)
    table[:, : len(actions)] -= known
    untried = {int(state): columns[table[state].argmax()] for state in np.flatnonzero(acted & table.any(axis=1))}
    return LogPolicy(np.column_stack([known, np.where(acted, table.sum(axis=1), 1.0)]), untried)
