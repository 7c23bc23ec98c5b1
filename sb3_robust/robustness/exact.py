"""Scores a model without playing it, where the environment has a transition table."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.common.masks import takes_masks
from sb3_robust.envs.perturbation import ActionPerturbation
from sb3_robust.envs.table_env import TableEnv
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.planning.mdp.model_actions import is_recurrent, needs_masks


def masking_of(model: PolicyPredictor) -> bool | None:
    """The ``use_masking`` with which a model is played. One that takes no masks gets none."""
    return takes_masks(model) and (needs_masks(model) or getattr(model, "use_masking", None))


def mdp_of(env: gym.Env, model: PolicyPredictor) -> FiniteMDP | None:
    """The MDP in which this model plays as it does in the environment, if there is one."""
    if not hasattr(env.unwrapped, "P") or is_recurrent(model) or not getattr(model, "has_table", True):
        return None
    use_masking = masking_of(model)
    has_masks = env.has_wrapper_attr("action_masks")
    model_is_masked = use_masking or (use_masking is None and has_masks)
    # An MDP has one set of legal actions, for the model and for the perturbations alike.
    for layer in layers_of(env):
        if isinstance(layer, ActionPerturbation) and not isinstance(env.unwrapped, TableEnv):
            if layer.use_masking is None:
                layer_is_masked = has_masks or model_is_masked
            else:
                layer_is_masked = layer.use_masking
            if layer_is_masked != model_is_masked:
                return None
    try:
        return FiniteMDP.from_env(env, use_masking=use_masking)
    except ValueError:
        return None


def policy_to_score(model: PolicyPredictor) -> Any:
    """A critic stands for its target, which may act at random. Any other model stands for its best actions."""
    target = getattr(model, "target_policy", None)
    return target if isinstance(target, str | np.ndarray) else model


def exact_return(model: PolicyPredictor, env: gym.Env, cap: int) -> float | None:
    """The mean return of an episode of at most so many steps, or None if there is no transition table."""
    mdp = mdp_of(env, model)
    if mdp is None:
        return None
    return episode_return(mdp, policy_to_score(model), min(cap, mdp.max_episode_steps or cap))
