"""
The one way in for a policy: :func:`read_policy` turns each form that users have into a table of probabilities.

An array goes by position, and so does a model that numbers the states as the problem does. All other forms go by label.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_robust.common import validation
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.table_env import read_table, why_no_table
from sb3_robust.kernels.scaling import Grid
from sb3_robust.kernels.tables.layout import NO_LABELS, Label, Labels
from sb3_robust.planning.mdp.chains import live_states
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP, checked_mdp, labels_of, may_lack_masks, state_columns_of
from sb3_robust.planning.mdp.model_actions import (
    best_actions_of,
    check_memoryless,
    check_same_spaces,
    needs_masks,
    sorted_key_order,
)
from sb3_robust.planning.mdp.policy_files import PolicyByStep, loaded
from sb3_robust.planning.mdp.policy_forms import Form, form_of
from sb3_robust.planning.mdp.readers.cells import as_label

Choices = Mapping[Label, object]
"""For each state, an action or ``{action: probability}``."""


class Domain(NamedTuple):
    """The states and actions for which a policy is read."""

    labels: Labels
    legal: np.ndarray
    """``[S, A]``."""
    needed: np.ndarray
    """``[S]``: the states that can occur."""
    spaces: tuple[Observations, Actions] | None
    """None for a log, which has no numbering of its own."""
    state_columns: Sequence[str] | None = None

    def names(self) -> tuple[Sequence[Label], Sequence[Label]]:
        """The states and the actions. With no labels, the observations and the actions are their own."""
        if self.labels.states is not None or self.spaces is None:
            return self.labels.states or (), self.labels.actions or ()
        observations, actions = self.spaces
        points = Grid(observations).all_points()[:, sorted_key_order(observations)]
        return [*map(as_label, points)], [*map(as_label, actions.from_indices(np.arange(actions.n)))]


def goes_by_label(policy: object) -> bool:
    return form_of(policy) in (Form.FUNCTION, Form.LOOKUP)


def _has_other_labels(policy: object, labels: Labels) -> bool:
    """Whether a model's or Solution's ``predict`` numbers states or actions otherwise. A LogPlan's takes labels."""
    own = getattr(policy, "labels", None)
    return isinstance(own, Labels) and own.states is not None and (hasattr(policy, "fallback_actions") or own != labels)


def speaks_otherwise(policy: object, mdp: FiniteMDP) -> bool:
    return _has_other_labels(policy, Labels(mdp.state_labels, mdp.action_labels))


def read_policy(name: str, policy: Any, domain: Domain) -> tuple[np.ndarray, list[Label]]:
    """
    Read a model, a solution, a plan, a file, a dict, a function, an array or "uniform".

    :param name: Of the argument, for messages.
    :return: A row of probabilities for each state, which may hold anything for a state that is not needed. Its columns
        are the domain's actions, and then any others that the policy takes. Those others are returned too.
    """
    policy = loaded(policy, domain.state_columns)
    check_memoryless(name, policy)
    if isinstance(policy, str):
        validation.one_of(f"As text, {name}", policy, ("uniform",))
        return domain.legal / np.maximum(domain.legal.sum(axis=1, keepdims=True), 1), []
    can_look_up = form_of(policy) is Form.PLAN or domain.labels.states is not None
    if goes_by_label(policy) or domain.spaces is None or (can_look_up and _has_other_labels(policy, domain.labels)):
        return _by_label(name, policy, domain)
    return _by_position(name, policy, domain.legal, *domain.spaces), []


def _masks_for(model: object, legal: np.ndarray) -> np.ndarray | None:
    """A model that is given no masks when it plays gets none here."""
    if legal.all() or getattr(model, "use_masking", None) is False:
        return None
    return legal


def _by_position(name: str, policy: Any, legal: np.ndarray, observations: Observations, actions: Actions) -> np.ndarray:
    if hasattr(policy, "predict"):
        check_same_spaces(name, policy, observations, actions)
        points = Grid(observations).all_points()
        policy = actions.to_indices(best_actions_of(name, policy, observations, points, _masks_for(policy, legal)))
    array = validation.float_array(name, policy)
    if array.shape == legal.shape[:1]:
        return 1.0 * (array[:, np.newaxis] == np.arange(actions.n))
    if array.shape != legal.shape:
        raise ValueError(f"{name} must have shape {legal.shape[:1]} or {legal.shape}, not {array.shape}.")
    return array


def _ask_by_label(name: str, model: Any, states: list[Label], masks: np.ndarray | None, domain: Domain) -> list[Label]:
    """A model's action in each state. Unless it learned on an MDP with labels, a label is an observation."""
    if isinstance(getattr(model, "labels", None), Labels):
        own = model.labels
    else:
        own = NO_LABELS
    observations = Observations(model.observation_space)
    unknown = ValueError(
        f"{name} does not know all of these states, such as {states[0]!r}: it observes {observations.space}. "
        "Pass the policy as a dict from states to actions."
    )
    numbers = {label: index for index, label in enumerate(own.states or ())}
    try:
        points = np.array([numbers[state] for state in states] if numbers else states, dtype=np.float64)
        points = points.reshape(len(states), observations.n_dimensions)[:, np.argsort(sorted_key_order(observations))]
    except (KeyError, ValueError):
        raise unknown from None
    if ((points < observations.low) | (points > observations.high))[:, observations.discrete].any():
        raise unknown
    if masks is not None:
        by_action = dict(zip(domain.names()[1], masks.T, strict=True))
        masks = np.column_stack([by_action.get(action, np.zeros(len(states), bool)) for action in own.actions or ()])
    chosen = best_actions_of(name, model, observations, points, masks)
    if own.actions:
        return [*map(own.action, chosen)]
    return list(chosen)


def _choices_in_lookup(name: str, policy: Choices | pd.Series | pd.DataFrame) -> Choices:
    if isinstance(policy, Mapping):
        return policy
    if not policy.index.is_unique:
        raise ValueError(f"{name} has the state {policy.index[policy.index.duplicated()][0]!r} twice. Keep one.")
    if isinstance(policy, pd.Series):
        return policy.dropna().to_dict()
    return policy.fillna(0).to_dict("index")


def _choices_of_model(name: str, model: object, states: list[Label], domain: Domain) -> Choices:
    masks = None
    if domain.spaces is not None:  # In a log, an untried action is not illegal.
        masks = _masks_for(model, domain.legal[domain.needed])
    return dict(zip(states, _ask_by_label(name, model, states, masks, domain), strict=True))


def _choices_in_array(name: str, policy: object, states: list[Label]) -> Choices:
    array = validation.float_array(name, policy)
    rows = [state for state in states if isinstance(state, int) and array.ndim and 0 <= state < len(array)]
    if array.ndim not in (1, 2) or len(rows) < len(states):
        raise ValueError(f"As an array, {name} needs a row for each state, by its number. Otherwise pass a dict.")
    if array.ndim == 1:
        return {state: array[state] for state in rows}
    return {state: dict(enumerate(array[state])) for state in rows}


def _choices(name: str, policy: Any, states: list[Label], domain: Domain) -> Choices:
    """For at least these states."""
    form = form_of(policy)
    if form is Form.PLAN:
        return policy.policy
    if form is Form.LOOKUP:
        return _choices_in_lookup(name, policy)
    if form is Form.MODEL:
        return _choices_of_model(name, policy, states, domain)
    if form is Form.FUNCTION:
        return {state: policy(state) for state in states}
    return _choices_in_array(name, policy, states)


def _shares_in(choice: object) -> list[tuple[Label, float]]:
    if isinstance(choice, Mapping | pd.Series):
        shares = choice.items()
    else:
        shares = [(choice, 1.0)]
    return [(as_label(action), share) for action, share in shares if share]


def _indices_of(labels: Sequence[Label], wanted: Sequence[Label]) -> dict[Label, int]:
    """Each label's index. In a file, a date or a tuple becomes text, so that form counts too if it is ``wanted``."""
    indices = {label: index for index, label in enumerate(labels)}
    if not indices.keys() >= set(wanted):
        for index, label in enumerate(labels):
            indices.setdefault(as_label(str(label)), index)
            if isinstance(label, tuple):
                indices.setdefault(as_label([*map(str, label)]), index)
    return indices


def _by_label(name: str, policy: Any, domain: Domain) -> tuple[np.ndarray, list[Label]]:
    states, actions = domain.names()
    needed = [states[state] for state in np.flatnonzero(domain.needed).tolist()]
    choices = {as_label(state): _shares_in(choice) for state, choice in _choices(name, policy, needed, domain).items()}
    taken = list(dict.fromkeys(action for shares in choices.values() for action, _ in shares))
    rows = _indices_of(states, list(choices))
    columns = _indices_of(actions, taken)
    fallbacks = [columns[action] for action in getattr(policy, "fallback_actions", ()) if action in columns]
    others = [action for action in taken if action not in columns]
    columns |= {action: column for column, action in enumerate(others, len(actions))}
    validation.check_size(f"The table of {name}", len(states) * (len(actions) + len(others)), "Use the same labels.")
    table = np.zeros((len(states), len(actions) + len(others)))
    for state in filter(rows.__contains__, choices):
        for action, share in choices[state]:
            table[rows[state], columns[action]] += validation.number(f"A probability of {name}", share)
    if fallbacks and table.any():
        for row in np.flatnonzero(~table.any(axis=1)):
            allowed = [action for action in fallbacks if domain.legal[row, action] or not domain.spaces]
            table[row, allowed[0] if allowed else domain.legal[row].argmax()] = 1.0
    is_missing = domain.needed & ~table.any(axis=1)
    if is_missing.any():
        state = states[is_missing.argmax()]
        raise ValueError(f"{name} has no action for the state {state!r}. Give one for each state that can occur.")
    return table, others


def policy_table(
    name: str,
    policy: Any,
    observations: Observations,
    actions: Actions,
    legal: np.ndarray | None = None,
    *,
    labels: Labels = NO_LABELS,
    needed: np.ndarray | None = None,
) -> np.ndarray:
    """``[S, A]`` probabilities on a finite space. The arguments are a :class:`Domain`'s, where None stands for all."""
    shape = (Grid(observations).n_states, actions.n)
    validation.check_size(f"The table of {name}", shape[0] * shape[1], "Use fewer states or actions.")
    legal = np.ones(shape, dtype=bool) if legal is None else legal
    domain = Domain(labels, legal, np.ones(shape[0], dtype=bool) if needed is None else needed, (observations, actions))
    if needed is None and getattr(policy, "_mdp", None):  # A Solution knows which of its states are terminal.
        terminal = set(policy._mdp.state_labels) - policy.policy.keys()
        domain.needed[:] = [state not in terminal for state in domain.names()[0]]
    table, others = read_policy(name, policy, domain)
    is_unknown = table[domain.needed, actions.n :].any(axis=0)
    if is_unknown.any():
        unknown = others[is_unknown.argmax()]
        raise ValueError(f"{name} takes the action {unknown!r}, which is none of {domain.names()[1]!r:.200}.")
    table = table[:, : actions.n]
    # A state that cannot occur, such as a terminal one, needs no action. It gets its first legal one.
    is_unread = ~domain.needed & ~(np.abs(table.sum(axis=1) - 1) <= validation.PROBABILITY_SLACK)
    table[is_unread] = legal[is_unread].argmax(axis=1)[:, np.newaxis] == np.arange(actions.n)
    if not table.any(axis=1).all():
        raise ValueError(f"{name} must hold whole actions from 0 to {actions.n - 1}, or probabilities that sum to 1.")
    if isinstance(policy, str):
        return table
    return validation.probabilities(name, table, shape)


def probabilities_of(policy: Any, mdp: FiniteMDP, name: str = "policy") -> np.ndarray:
    """:func:`policy_table` for a FiniteMDP."""
    if may_lack_masks(checked_mdp(mdp)) and needs_masks(policy):
        raise ValueError(
            f"{name} expects action masks, and this MDP was read from an environment without them. Read it from the "
            "masked environment, or with use_masking=True. To score the model without masks, pass use_masking=False."
        )
    numbers = Observations(spaces.Discrete(mdp.n_states)), Actions(spaces.Discrete(mdp.n_actions))
    labels = Labels(mdp.state_labels, mdp.action_labels)
    policy = loaded(policy, state_columns_of(mdp))
    table = policy_table(name, policy, *numbers, mdp.action_mask, labels=labels, needed=mdp.live)
    _check_legal(name, table, mdp)
    return table


def steps_of(policy: Any, mdp: FiniteMDP) -> np.ndarray | None:
    """``[horizon, S]`` actions, if the policy depends on the step."""
    if isinstance(policy, PolicyByStep):
        return np.array([probabilities_of(each, mdp).argmax(axis=1) for each in policy])
    steps = getattr(policy, "actions_by_step", None)
    if steps is None:
        return None
    if policy.q_values.shape == (mdp.n_states, mdp.n_actions) and not speaks_otherwise(policy, mdp):
        used = np.zeros(policy.q_values.shape)
        used[np.arange(mdp.n_states), steps] = 1
        _check_legal("policy", used, mdp)
        return steps
    labels = policy.labels
    by_step = PolicyByStep()
    if labels.states is None:
        raise ValueError(f"policy was solved for other states or actions than those of {mdp}.")
    for actions in steps:
        by_step.append({labels.state(state): labels.action(actions[state]) for state in policy._acting_states()})
    return steps_of(by_step, mdp)


def _check_legal(name: str, probabilities: np.ndarray, mdp: FiniteMDP) -> None:
    is_illegal = (probabilities > 0) & ~mdp.action_mask
    if is_illegal.any():
        pair = labels_of(mdp).pair(int(is_illegal.argmax()), mdp.n_actions)
        raise ValueError(f"{name} takes an illegal action: {pair}. It must keep to mdp.action_mask.")


def states_that_occur(envs: Sequence[gym.Env]) -> np.ndarray | None:
    """``[S]`` booleans, if the environments have transition tables that tell."""
    if not envs or any(why_no_table(env.unwrapped) for env in envs):
        return None
    return np.any([live_states(read_table(env.unwrapped)) for env in envs], axis=0)


def check_coverage(target: np.ndarray, behavior: np.ndarray) -> None:
    if ((target > 0) & (behavior == 0)).any():
        raise ValueError(
            "behavior_policy must cover target_policy, but it never takes an action that the target does. "
            'Use behavior_policy="uniform", or mix in random actions.'
        )
