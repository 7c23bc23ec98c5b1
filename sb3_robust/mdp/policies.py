"""
The one reader of policies: it turns each form that users have into a table of probabilities.

A policy goes either by position (an array, or a model that is asked about each state) or by label (all other forms).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_robust.common import validation
from sb3_robust.common.scaling import Grid
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.table_env import read_table, why_no_table
from sb3_robust.mdp.chains import live_states
from sb3_robust.mdp.finite_mdp import FiniteMDP, checked_mdp
from sb3_robust.mdp.label_lookup import goes_by_label, table_by_label, with_unneeded_filled
from sb3_robust.mdp.model_actions import model_action_indices, needs_masks, sorted_key_order
from sb3_robust.mdp.policy_files import PolicyByStep, loaded
from sb3_robust.mdp.readers.cells import as_label
from sb3_robust.tables.layout import NO_LABELS, Labels


def has_other_labels(policy: object, labels: Labels) -> bool:
    """Whether a model's or Solution's ``predict`` numbers states or actions otherwise. A LogPlan's takes labels."""
    own = getattr(policy, "labels", None)
    return isinstance(own, Labels) and own.states is not None and (hasattr(policy, "fallback_actions") or own != labels)


def speaks_otherwise(policy: object, mdp: FiniteMDP) -> bool:
    return has_other_labels(policy, Labels(mdp.state_labels, mdp.action_labels))


def _labels_of_spaces(observations: Observations, actions: Actions) -> Labels:
    points = Grid(observations).all_points()[:, sorted_key_order(observations)]
    return Labels([*map(as_label, points)], [*map(as_label, actions.from_indices(np.arange(actions.n)))])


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
    """
    ``[S, A]`` probabilities on a finite space, from any form that ``evaluate`` takes.

    :param name: Of the argument, for messages.
    :param legal: ``[S, A]`` booleans, if some actions are illegal.
    :param labels: By default, the observations and the actions are their own labels.
    :param needed: ``[S]`` booleans: the states that can occur, if they are known.
    """
    shape = (Grid(observations).n_states, actions.n)
    validation.check_size(f"The table of {name}", shape[0] * shape[1], "Use fewer states or actions.")
    allowed = np.ones(shape, dtype=bool) if legal is None else legal
    if isinstance(policy := loaded(policy), str):
        validation.one_of(f"As text, {name}", policy, ("uniform",))
        return allowed / allowed.sum(axis=1, keepdims=True)
    is_solved = isinstance(getattr(policy, "policy", None), Mapping)
    if goes_by_label(policy) or (is_solved and has_other_labels(policy, labels)):
        named = _labels_of_spaces(observations, actions) if labels.states is None else labels
        policy = table_by_label(name, policy, named, allowed, needed)
    elif hasattr(policy, "predict"):
        if labels.states is not None and has_other_labels(policy, labels):
            raise ValueError(f"{name} learned on an MDP whose labels differ from this one's, or are in another order.")
        policy = model_action_indices(name, policy, observations, actions, legal)
    array = validation.float_array(name, policy)
    if array.shape != shape[:1]:
        return validation.probabilities(
            name, with_unneeded_filled(array, allowed, needed) if array.shape == shape else array, shape
        )
    table = with_unneeded_filled((array[:, np.newaxis] == np.arange(actions.n)).astype(np.float64), allowed, needed)
    if not table.any(axis=1).all():
        raise ValueError(f"{name} must hold whole actions from 0 to {actions.n - 1}, or have shape {shape}.")
    return table


def states_that_occur(envs: Sequence[gym.Env]) -> np.ndarray | None:
    """``[S]`` booleans, if the environments have transition tables that tell."""
    if not envs or any(why_no_table(env.unwrapped) for env in envs):
        return None
    return np.any([live_states(read_table(env.unwrapped)) for env in envs], axis=0)


def check_legal(name: str, probabilities: np.ndarray, mdp: FiniteMDP) -> np.ndarray:
    if (wrong := (probabilities > 0) & ~mdp.action_mask).any():
        pair = mdp._labels.pair(int(wrong.argmax()), mdp.n_actions)
        raise ValueError(f"{name} takes an illegal action: {pair}. It must keep to mdp.action_mask.")
    return probabilities


def check_coverage(target: np.ndarray, behavior: np.ndarray) -> None:
    if ((target > 0) & (behavior == 0)).any():
        raise ValueError(
            "behavior_policy must cover target_policy, but it never takes an action that the target does. "
            'Use behavior_policy="uniform", or mix in random actions.'
        )


def probabilities_of(policy: Any, mdp: FiniteMDP, name: str = "policy") -> np.ndarray:
    """:func:`policy_table` for a FiniteMDP."""
    legal = None if checked_mdp(mdp).action_mask.all() else mdp.action_mask
    if mdp._may_lack_masks and needs_masks(policy):
        raise ValueError(
            f"{name} expects action masks, and this MDP was read from an environment without them. Read it from the "
            "masked environment, or with use_masking=True. To score the model without masks, pass use_masking=False."
        )
    numbers = Observations(spaces.Discrete(mdp.n_states)), Actions(spaces.Discrete(mdp.n_actions))
    labels, policy = Labels(mdp.state_labels, mdp.action_labels), loaded(policy, mdp._state_columns)
    return check_legal(name, policy_table(name, policy, *numbers, legal, labels=labels, needed=mdp._live), mdp)


def steps_of(policy: Any, mdp: FiniteMDP) -> np.ndarray | None:
    """``[horizon, S]`` actions, if the policy depends on the step."""
    steps = getattr(policy, "actions_by_step", None)
    if steps is not None and (policy.q_values.shape != (mdp.n_states, mdp.n_actions) or speaks_otherwise(policy, mdp)):
        if policy.labels.states is None:
            raise ValueError(f"policy was solved for other states or actions than those of {mdp}.")
        states = {state: policy.labels.state(state) for state in policy._acting_states()}
        policy = PolicyByStep(
            {label: policy.labels.action(row[state]) for state, label in states.items()} for row in steps
        )
    if isinstance(policy, PolicyByStep):
        return np.array([probabilities_of(each, mdp).argmax(axis=1) for each in policy])
    if steps is None:
        return None
    used = np.zeros(policy.q_values.shape)
    used[np.arange(mdp.n_states), steps] = 1
    check_legal("policy", used, mdp)
    return steps
