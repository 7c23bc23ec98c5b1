"""Plays episodes in compiled code, where that is known to give the same returns up to rounding."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_robust.base.layers import NORMALIZE
from sb3_robust.base.online.online_model import OnlineModel
from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.spaces import Observations
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.playing import Greedy, Player, greedy_player
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource, mask_source
from sb3_robust.envs.program import DivergedError
from sb3_robust.envs.wrappers import time_limit_of
from sb3_robust.kernels.scaling import Grid
from sb3_robust.planning import Solution
from sb3_robust.ppo import RobustPPO
from sb3_robust.ppo.playing import network_player
from sb3_robust.ppo.rows import Scale
from sb3_robust.robustness.exact import masking_of
from sb3_robust.robustness.scoring import Episode, Scoring
from sb3_robust.robustness.viewing import View


def _greedy(model: Any, env: gym.Env, source: MaskSource | None) -> Greedy | None:
    """None unless the model's ``predict`` is known to be just that."""
    if isinstance(model, Solution) and type(model).predict is Solution.predict and model.actions_by_step is None:
        if (model.observation_space, model.action_space) != (env.observation_space, env.action_space):
            return None
        scores = np.maximum(model.q_values, np.finfo(np.float64).min)
        scores[np.arange(len(scores)), model.actions] = np.inf
        return Greedy.of_table(scores, Grid(Observations(env.observation_space)))
    if not isinstance(model, OnlineModel) or type(model).predict is not OnlineModel.predict or has_own_methods(model):
        return None
    policy = model.policy
    is_plain = type(policy) in model.policy_aliases.values() and not has_own_methods(policy)
    fits = (policy.observation_space, policy.action_space) == (env.observation_space, env.action_space)
    return policy.greedy() if is_plain and fits and (source is not None or not policy.is_masked) else None


def _compiled_form(
    model: Any, view: View, env: gym.Env, source: MaskSource | None
) -> Callable[[Handover], Player] | None:
    greedy = None if view.seeing else _greedy(model, env, source)
    if greedy is not None:
        return partial(greedy_player, greedy)
    predict = getattr(type(model), "predict", None)
    if predict not in (BaseAlgorithm.predict, RobustPPO.predict) or has_own_methods(model) or source or view.acting:
        return None
    if (model.observation_space, model.action_space) != (env.observation_space, env.action_space):
        return None
    if not view.seeing:
        return partial(network_player, model.policy, Scale.none(Observations(env.observation_space).n_dimensions))
    if [layer.kind for layer in view.seeing] != [NORMALIZE] or None not in view.seeing[0].scales():
        return None
    means, deviations = (part.astype(np.float64).ravel() for part in view.seeing[0].scales()[None])
    return partial(network_player, model.policy, Scale(means, deviations, float(view.seeing[0].settings["limit"])))


def play_compiled(model: object, view: View, env: gym.Env, seeds: list[int], scoring: Scoring) -> list[Episode]:
    """With its most likely actions. It raises a ``StepwiseOnlyError`` if that cannot be done."""
    source = mask_source(env, masking_of(model))
    make_player = _compiled_form(model, view, env, source)
    if make_player is None:
        raise StepwiseOnlyError("the policy has no compiled form")
    handover = Handover([env], source)
    envs = handover.envs
    monitor = envs.stacks[0].monitor
    if monitor and (monitor.results_writer or not monitor.allow_early_resets):
        raise StepwiseOnlyError("a Monitor wants to see the episodes")
    player = make_player(handover)
    observations = Observations(env.observation_space)
    cap = scoring.cap(time_limit_of(env))
    episodes = []
    for seed in seeds:
        try:
            first, _ = env.reset(seed=seed)
            total, was_capped = player.play(observations.flatten(first)[0], cap)
        except DivergedError:
            episodes.append(Episode(math.nan, is_success=scoring.judge(math.nan, {})))
            continue
        ending = zlib.crc32(envs.points().tobytes())
        episodes.append(Episode(total, was_capped, ending, scoring.judge(total, {})))
    return episodes
