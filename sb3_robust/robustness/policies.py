"""Makes a policy of any form into something with ``predict``, in the environment's own numbers."""

import os
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.envs.global_streams import keeping_global_streams
from sb3_robust.envs.table_env import labels_of, why_no_table
from sb3_robust.export.onnx_policy import OnnxPolicy
from sb3_robust.planning import FiniteMDP, Solution
from sb3_robust.planning.mdp.finite_mdp import state_columns_of
from sb3_robust.planning.mdp.policies import probabilities_of, speaks_otherwise, steps_of
from sb3_robust.planning.mdp.policy_files import loaded
from sb3_robust.planning.mdp.policy_forms import Form, form_of
from sb3_robust.robustness.fresh_copies import FreshCopies, state_of

Policy = object
"""A model, a function, an object with ``predict``, a plan, a table, or the path of an exported file."""


class Rule:
    """A function from one observation to an action. It plays one episode at a time, each as a fresh copy of itself."""

    has_table = False

    def __init__(self, function: Callable[[Any], Any], action_space: spaces.Space) -> None:
        self.copies = FreshCopies(function)
        self._space = action_space

    @contextmanager
    def for_episode(self, seed: int) -> Iterator[Callable[[Any], Any]]:
        """The function, as it was given."""
        with self.copies.for_episode(seed) as function:
            owner = getattr(function, "__self__", function)
            if hasattr(owner, "reset"):
                owner.reset()
            yield function

    def checked(self, action: Any, observation: object) -> Any:
        """What the function gave, as an action of the space."""
        space = self._space
        if isinstance(space, spaces.Discrete) and type(action) is int and 0 <= action - space.start < space.n:
            return action
        if isinstance(space, spaces.Box) and np.size(action) == space.low.size and action is not None:
            return np.clip(np.reshape(action, space.shape), space.low, space.high).astype(space.dtype)
        if isinstance(space, spaces.Discrete) and np.size(action) == 1:
            number = np.ravel(action)[0]
            if number in range(space.start, space.start + space.n):
                return int(number)
        elif not isinstance(space, spaces.Box) and space.contains(action):
            return action
        raise ValueError(f"The policy gave {action!r:.60} for {observation!r:.60}. It must give an action of {space}.")


class _Mixed:
    """A table of probabilities. As ``target_policy``, that is also what an exact score is of."""

    is_always_random = True

    def __init__(self, probabilities: np.ndarray) -> None:
        self.target_policy = probabilities

    def predict(self, observation: np.ndarray, **_unused: Any) -> tuple[np.ndarray, None]:
        below = self.target_policy[observation].cumsum(axis=1)
        return (below > np.random.random((len(below), 1)) * below[:, -1:]).argmax(axis=1), None


Player = Rule | _Mixed | Solution | PolicyPredictor


def _tabulated(policy: object, mdp: FiniteMDP) -> Player:
    steps = steps_of(policy, mdp)
    chosen = probabilities_of(policy if steps is None else steps[0], mdp, "model")
    if (chosen[mdp.live].max(axis=1) < 1).any():
        return _Mixed(chosen)
    return Solution(chosen, np.zeros(mdp.n_states), chosen.argmax(axis=1), 0.0, 0.0, actions_by_step=steps)


def _looked_up(choices: Mapping[Any, Any], env: gym.Env) -> Rule:
    """Where the environment has no table, a policy's labels must be its observations and actions."""

    def look_up(observation: Any) -> Any:
        if np.size(observation) > 1:
            state = tuple(np.ravel(observation).tolist())
        else:
            state = np.ravel(observation).item()
        if state not in choices:
            raise ValueError(
                f"The policy has no state with the label {state!r}. Write its table in the environment's own numbers."
            )
        if not isinstance(choices[state], Mapping):
            return choices[state]
        return list(choices[state])[np.random.choice(len(choices[state]), p=list(choices[state].values()))]

    return Rule(look_up, env.action_space)


def _is_repeatable(function: Callable[[Any], Any], mdp: FiniteMDP) -> bool:
    """One that remembers, or draws at random, has no table."""
    rule = Rule(function, spaces.Discrete(mdp.n_actions))
    labels = mdp.state_labels
    states = [labels[state] for state in np.flatnonzero(mdp.live)]

    def streams() -> bytes:
        return pickle.dumps([random.getstate(), np.random.get_state(), *map(state_of, rule.copies.generators)])

    with keeping_global_streams(), rule.for_episode(0) as fresh:
        before = streams()
        answers = [repr(fresh(state)) for state in states]
        again = [[repr(fresh(state)) for state in reversed(states)] for _ in range(3)]
        return streams() == before and again == [answers[::-1]] * 3


def _table_of(env: gym.Env) -> FiniteMDP | None:
    """That of the environment, if the wrappers leave its states and actions as they are."""
    core = env.unwrapped
    has_same_spaces = env.observation_space == core.observation_space and env.action_space == core.action_space
    if has_same_spaces and why_no_table(core) is None:
        return FiniteMDP.from_env(core)
    return None


def _refuse_without_table(policy: object) -> TypeError:
    return TypeError(
        f"The environment has no transition table to look up the labels or positions of {policy!r:.60} in. Pass a "
        "model, or a function from an observation to an action."
    )


def _for_model(model: PolicyPredictor, env: gym.Env) -> Player:
    """It is looked up by its labels only if it numbers the states otherwise than the environment does."""
    if labels_of(env.unwrapped).states is None:
        return model
    mdp = _table_of(env)
    if mdp is not None and speaks_otherwise(model, mdp):
        return _tabulated(model, mdp)
    return model


def _for_plan(plan: Any, env: gym.Env) -> Player:
    mdp = _table_of(env)
    can_predict = hasattr(plan, "predict")
    if mdp is not None:
        if can_predict and not speaks_otherwise(plan, mdp):
            return plan
        return _tabulated(plan, mdp)
    if can_predict and plan.labels.states is None:
        return plan
    if getattr(plan, "actions_by_step", None) is not None or isinstance(env.observation_space, spaces.Box):
        raise _refuse_without_table(plan)
    return _looked_up(plan.policy, env)


def _for_function(function: Callable[[Any], Any], env: gym.Env) -> Player:
    mdp = _table_of(env)
    if mdp is None:
        return Rule(function, env.action_space)
    if _is_repeatable(function, mdp):
        return _tabulated(function, mdp)
    if mdp.state_labels != list(range(mdp.n_states)) or mdp.action_labels != list(range(mdp.n_actions)):
        raise ValueError(
            "The function gives different actions in the same state, so it has no table by labels. Return "
            "{action: probability} for a random choice, and put what it remembers into the state."
        )
    return Rule(function, env.action_space)


def _for_table(policy: object, env: gym.Env) -> Player:
    """A dict, a DataFrame, an array, "uniform", or a CSV file."""
    mdp = _table_of(env)
    if mdp is not None:
        return _tabulated(loaded(policy, state_columns_of(mdp)), mdp)
    choices = loaded(policy)
    if not isinstance(choices, Mapping) or isinstance(env.observation_space, spaces.Box):
        raise _refuse_without_table(policy)
    return _looked_up(choices, env)


def as_player(policy: Any, env: gym.Env) -> Any:
    """A :class:`Rule`, or something with SB3's ``predict``."""
    path = ""
    if isinstance(policy, str | os.PathLike):
        path = os.fspath(policy)
    if path.endswith(".zip"):
        raise TypeError(f"model is the path {path!r}. Load a saved model first.")
    if path.lower().endswith(".onnx"):
        return OnnxPolicy(path, env)
    if isinstance(policy, type):
        raise TypeError(f"The policy is the class {policy.__name__}. Pass an object of it, or a trained model.")
    form = form_of(policy)
    if form is Form.MODEL:
        return _for_model(policy, env)
    if form is Form.PLAN:
        return _for_plan(policy, env)
    if form is Form.FUNCTION:
        return _for_function(policy, env)
    return _for_table(policy, env)
