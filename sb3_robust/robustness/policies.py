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

from sb3_robust.envs.global_streams import keeping_global_streams
from sb3_robust.envs.table_env import labels_of, why_no_table
from sb3_robust.export.onnx_policy import OnnxPolicy
from sb3_robust.planning import FiniteMDP, Solution
from sb3_robust.planning.mdp.policies import probabilities_of, speaks_otherwise, steps_of
from sb3_robust.planning.mdp.policy_files import loaded
from sb3_robust.robustness.fresh_copies import FreshCopies, state_of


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


def _tabulated(policy: Any, mdp: FiniteMDP) -> Any:
    steps = steps_of(policy, mdp)
    chosen = probabilities_of(policy if steps is None else steps[0], mdp, "model")
    if (chosen[mdp.live].max(axis=1) < 1).any():
        return _Mixed(chosen)
    return Solution(chosen, np.zeros(mdp.n_states), chosen.argmax(axis=1), 0.0, 0.0, actions_by_step=steps)


def _looked_up(choices: Mapping[Any, Any], env: gym.Env) -> Rule:
    """Where the environment has no table, a policy's labels must be its observations and actions."""

    def look_up(observation: Any) -> Any:
        state = tuple(np.ravel(observation).tolist()) if np.size(observation) > 1 else np.ravel(observation).item()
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


def as_player(policy: Any, env: gym.Env) -> Any:
    """A model as it is, a function as a :class:`Rule`, and any form that ``evaluate`` takes looked up by its labels."""
    if isinstance(policy, str | os.PathLike) and os.fspath(policy).endswith(".zip"):
        raise TypeError(f"model is the path {os.fspath(policy)!r}. Load a saved model first.")
    if isinstance(policy, str | os.PathLike) and os.fspath(policy).lower().endswith(".onnx"):
        return OnnxPolicy(policy, env)
    if isinstance(policy, type):
        raise TypeError(f"The policy is the class {policy.__name__}. Pass an object of it, or a trained model.")
    is_plan = isinstance(getattr(policy, "policy", None), Mapping)
    is_model = hasattr(policy, "predict")
    is_function = callable(policy) and not is_model
    core = env.unwrapped
    if is_model and not is_plan and labels_of(core).states is None:
        return policy
    has_own_spaces = (env.observation_space, env.action_space) != (core.observation_space, core.action_space)
    if why_no_table(core) is None and not has_own_spaces:
        mdp = FiniteMDP.from_env(core)
        if is_model and not speaks_otherwise(policy, mdp):
            return policy
        if not is_function or _is_repeatable(policy, mdp):
            return _tabulated(loaded(policy, mdp._state_columns), mdp)
        if mdp.state_labels != list(range(mdp.n_states)) or mdp.action_labels != list(range(mdp.n_actions)):
            raise ValueError(
                "The function gives different actions in the same state, so it has no table by labels. Return "
                "{action: probability} for a random choice, and put what it remembers into the state."
            )
    if is_function:
        return Rule(policy, env.action_space)
    if is_model and (not is_plan or policy.labels.states is None):
        return policy
    if getattr(policy, "actions_by_step", None) is None:
        choices = policy.policy if is_plan else loaded(policy)
        if isinstance(choices, Mapping) and not isinstance(env.observation_space, spaces.Box):
            return _looked_up(choices, env)
    raise TypeError(
        f"The environment has no transition table to look up the labels or positions of {policy!r:.60} in. Pass a "
        "model, or a function from an observation to an action."
    )
