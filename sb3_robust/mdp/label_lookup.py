"""Looks up a policy that goes by label, such as a dict, a function or a DataFrame, in each state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sb3_robust.common import validation
from sb3_robust.mdp.model_actions import check_memoryless
from sb3_robust.mdp.policy_files import PolicyByStep
from sb3_robust.mdp.readers.cells import as_label
from sb3_robust.tables.layout import Label, Labels


def goes_by_label(policy: object) -> bool:
    is_function = callable(policy) and not hasattr(policy, "predict")
    return is_function or isinstance(policy, Mapping | pd.Series | pd.DataFrame | PolicyByStep)


def _spellings(label: Label) -> tuple[Label, ...]:
    """What a label becomes in a file: 1e-05 and a date become text, and so does a tuple in one cell."""
    return (as_label(str(label)), as_label([*map(str, label)])) if isinstance(label, tuple) else (as_label(str(label)),)


def _indices_of(labels: Sequence[Label], wanted: Sequence[Label]) -> dict[Label, int]:
    """Each label's index. Their spellings count too, if those are needed to find all that is ``wanted``."""
    indices = {label: index for index, label in enumerate(labels)}
    if indices.keys() >= set(wanted):
        return indices
    return {spelling: index for label, index in indices.items() for spelling in _spellings(label)} | indices


def _as_dict(name: str, policy: Any, states: Sequence[Label], asked: np.ndarray) -> Mapping[Label, Any]:
    check_memoryless(name, policy)
    if not goes_by_label(policy):
        return policy.policy
    if callable(policy):
        return {state: policy(state) for state, is_asked in zip(states, asked, strict=True) if is_asked}
    if isinstance(policy, pd.Series | pd.DataFrame) and not policy.index.is_unique:
        raise ValueError(f"{name} has the state {policy.index[policy.index.duplicated()][0]!r} twice. Keep one.")
    if isinstance(policy, pd.DataFrame):
        return policy.fillna(0).to_dict("index")
    return policy.dropna().to_dict() if isinstance(policy, pd.Series) else policy


def _shares_in(choice: Any) -> list[tuple[Label, float]]:
    """From an action, or from ``{action: probability}``."""
    shares = choice.items() if isinstance(choice, Mapping | pd.Series) else [(choice, 1.0)]
    return [(as_label(action), share) for action, share in shares if share]


def read_by_label(
    name: str, policy: Any, states: Sequence[Label], actions: Sequence[Label], legal: np.ndarray, asked: np.ndarray
) -> tuple[np.ndarray, list[Label]]:
    """
    Read a policy that :func:`goes_by_label`, or one whose attribute ``policy`` is a dict.

    :param asked: ``[S]`` booleans: the states about which a function may be asked.
    :return: A row of probabilities for each state, which is all 0 where the policy says nothing. And the label of each
        column: first the ``actions``, and then any others that the policy takes.
    """
    choices = {as_label(state): _shares_in(choice) for state, choice in _as_dict(name, policy, states, asked).items()}
    taken = list(dict.fromkeys(action for shares in choices.values() for action, _ in shares))
    rows, columns = _indices_of(states, list(choices)), _indices_of(actions, taken)
    fallbacks = [columns[each] for each in getattr(policy, "fallback_actions", ()) if each in columns]
    others = [action for action in taken if action not in columns]
    columns |= {action: column for column, action in enumerate(others, len(actions))}
    validation.check_size(f"The table of {name}", len(states) * (len(actions) + len(others)), "Use the same labels.")
    table = np.zeros((len(states), len(actions) + len(others)))
    for state in filter(rows.__contains__, choices):
        for action, share in choices[state]:
            table[rows[state], columns[action]] += validation.number(f"A probability of {name}", share)
    for row in np.flatnonzero(~table.any(axis=1)) if fallbacks and table.any() else ():
        table[row, next((each for each in fallbacks if legal[row, each]), legal[row].argmax())] = 1.0
    return table, [*actions, *others]


def check_has_actions(name: str, table: np.ndarray, states: Sequence[Label], needed: np.ndarray) -> None:
    if (missing := needed & ~table.any(axis=1)).any():
        state = states[missing.argmax()]
        raise ValueError(f"{name} has no action for the state {state!r}. Give one for each state that can occur.")


def _is_numbering(labels: Sequence[Label]) -> bool:
    return list(labels) == list(range(len(labels)))


def _has_only_notes(policy: object, states: Sequence[Label], actions: Sequence[Label]) -> bool:
    """Where states and actions are just numbered, pandas' text labels can only be notes, and positions count."""
    if not isinstance(policy, pd.Series | pd.DataFrame) or not (_is_numbering(states) and _is_numbering(actions)):
        return False
    others = [axis for axis in policy.axes if not _is_numbering(axis)]
    return bool(others) and all(isinstance(as_label(each), str) for axis in others for each in axis)


def _not_known_as_terminal(policy: Any, states: Sequence[Label]) -> np.ndarray:
    """A Solution has no action for the terminal states of its own MDP."""
    mdp = getattr(policy, "_mdp", None)
    terminal = set() if mdp is None else set(mdp.state_labels) - policy.policy.keys()
    return np.array([state not in terminal for state in states])


def table_by_label(name: str, policy: Any, labels: Labels, legal: np.ndarray, needed: np.ndarray | None) -> np.ndarray:
    states, actions = labels.states or (), labels.actions or ()
    if _has_only_notes(policy, states, actions):
        return policy.to_numpy()
    asked = _not_known_as_terminal(policy, states) if needed is None else needed
    table, columns = read_by_label(name, policy, states, actions, legal, asked)
    check_has_actions(name, table, states, asked)
    if (unknown := table[asked, len(actions) :].any(axis=0)).any():
        action = columns[len(actions) + unknown.argmax()]
        raise ValueError(f"{name} takes the action {action!r}, which is none of {actions!r:.200}.")
    return with_unneeded_filled(table[:, : len(actions)], legal, asked)


def with_unneeded_filled(table: np.ndarray, legal: np.ndarray, needed: np.ndarray | None) -> np.ndarray:
    """A state that cannot occur, such as a terminal one, needs no action. It gets its first legal one."""
    if needed is not None:
        unread = np.flatnonzero(~needed & ~(np.abs(table.sum(axis=1) - 1) <= validation.PROBABILITY_SLACK))
        table[unread] = legal[unread].argmax(axis=1)[:, np.newaxis] == np.arange(table.shape[1])
    return table
