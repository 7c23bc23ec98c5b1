"""Makes a policy that is a file, a dict or a Solution into a model that speaks the environment's own numbers."""

import os
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.envs.table_env import labels_of
from sb3_robust.mdp.policies import probabilities_of, speaks_otherwise, steps_of
from sb3_robust.mdp.policy_files import loaded
from sb3_robust.planning import FiniteMDP, Solution
from sb3_robust.robustness.sources import EnvSource, make_env


def as_model(policy: Any, source: EnvSource) -> PolicyPredictor:
    """A model as it is. Any other form of a policy is read for the environment's transition table."""
    if hasattr(policy, "predict"):
        return policy
    if isinstance(policy, str | os.PathLike) and os.fspath(policy).endswith(".zip"):
        raise TypeError(f"model is the path {os.fspath(policy)!r}. Load a saved model first.")
    with make_env(source) as env:
        try:
            mdp = FiniteMDP.from_env(env)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"model must have predict where the environment has no transition table, and {policy!r:.60} has none. "
                "Load a saved model first."
            ) from error
    return _as_solution(loaded(policy, mdp._state_columns), mdp)


def in_the_envs_numbers(model: PolicyPredictor, env: gym.Env) -> PolicyPredictor:
    """Where the environment has labels, a policy with other ones is looked up by them, or refused."""
    if labels_of(env.unwrapped).states is None:
        warn_of_unused_labels(model)
        return model
    mdp = FiniteMDP.from_env(env.unwrapped)
    return _as_solution(model, mdp) if speaks_otherwise(model, mdp) else model


def warn_of_unused_labels(model: PolicyPredictor) -> None:
    """An environment with no labels knows only positions, and nothing shows whether a Solution's are in its order."""
    if not isinstance(model, Solution):
        return
    states = [("state", index, model.labels.state(index)) for index in model._acting_states()]
    actions = [("action", index, label) for index, label in enumerate(model.labels.actions or ())]
    if differing := [(kind, index, label) for kind, index, label in states + actions if label != index]:
        kind, index, label = differing[0]
        warnings.warn(
            f"The environment has no labels, so the solution's {kind} {label!r} is taken as the number {index}, and "
            "so on in order. If that is wrong, write the table in the environment's own numbers, counted from 0.",
            stacklevel=3,
        )


def _as_solution(policy: Any, mdp: FiniteMDP) -> Solution:
    steps = steps_of(policy, mdp)
    chosen = probabilities_of(policy if steps is None else steps[0], mdp, "model")
    if (chosen[mdp._live].max(axis=1) < 1).any():
        raise ValueError("model mixes its actions, and only one action a state can be played. Use episode_return.")
    return Solution(chosen, np.zeros(mdp.n_states), chosen.argmax(axis=1), 0.0, 0.0, actions_by_step=steps)
