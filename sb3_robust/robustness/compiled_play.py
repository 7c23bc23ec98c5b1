"""Plays episodes in compiled code, where that is known to give the same returns up to rounding."""

import math
import zlib
from collections.abc import Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.base.layers import NORMALIZE
from sb3_robust.base.online.online_model import OnlineModel
from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.spaces import Observations
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.playing import Greedy, Player, greedy_player
from sb3_robust.compiled.python_envs import PythonEnvs
from sb3_robust.compiled.simulators import CompiledSimulators
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource, mask_source
from sb3_robust.envs.program import DivergedError
from sb3_robust.envs.wrappers import time_limit_of
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.kernels.scaling import Grid
from sb3_robust.planning import Solution
from sb3_robust.ppo import RobustPPO
from sb3_robust.ppo.plain_mlp import actor_of, layout_of
from sb3_robust.ppo.playing import Pilot, act_in_all, play_simulator
from sb3_robust.ppo.rows import ZScores
from sb3_robust.robustness.exact import masking_of
from sb3_robust.robustness.plain_play import EpisodeInPlay
from sb3_robust.robustness.scoring import Episode, Scoring
from sb3_robust.robustness.viewing import View


def _greedy(model: object, env: gym.Env, source: MaskSource | None) -> Greedy | None:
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
    if is_plain and fits and (source is not None or not policy.is_masked):
        return policy.greedy()
    return None


def _z_scores(model: object, view: View, env: gym.Env, source: MaskSource | None) -> ZScores:
    """What stands between a network and the environment, or a ``StepwiseOnlyError`` if kernels cannot play it."""
    predict = getattr(type(model), "predict", None)
    is_plain = predict in (BaseAlgorithm.predict, RobustPPO.predict) and not has_own_methods(model)
    if not is_plain or not isinstance(model, BaseAlgorithm) or source or view.acting:
        raise StepwiseOnlyError("the policy has no compiled form")
    if model.observation_space != env.observation_space or model.action_space != env.action_space:
        raise StepwiseOnlyError("the spaces differ")
    if not view.seeing:
        return ZScores.none(int(np.prod(env.observation_space.shape or ())))
    if [layer.kind for layer in view.seeing] != [NORMALIZE] or None not in view.seeing[0].scales():
        raise StepwiseOnlyError("only a normalisation is compiled")
    means, deviations = (part.astype(np.float64).ravel() for part in view.seeing[0].scales()[None])
    return ZScores(means, deviations, float(view.seeing[0].settings["limit"]))


def pilot_of(model: PolicyPredictor, view: View, env: gym.Env, n_envs: int) -> Pilot:
    """Or a ``StepwiseOnlyError``."""
    scores = _z_scores(model, view, env, mask_source(env, masking_of(model)))
    assert isinstance(model, BaseAlgorithm)
    policy = cast(ActorCriticPolicy, model.policy)  # layout_of refuses any other.
    layout = layout_of(policy)
    return Pilot.of(actor_of(policy, n_envs), layout, scores)


def _check_monitors(handover: Handover) -> None:
    for stack in handover.envs.stacks:
        if stack.monitor and (stack.monitor.results_writer or not stack.monitor.allow_early_resets):
            raise StepwiseOnlyError("a Monitor wants to see the episodes")


class CompiledPlayer:
    """Plays where even the environment's own step is compiled. Any method may raise a ``StepwiseOnlyError``."""

    def __init__(self, model: PolicyPredictor, scoring: Scoring) -> None:
        self._model = model
        self._scoring = scoring
        self._pilot: Pilot | None = None
        self._handover: Handover | None = None

    def _player_in(self, env: gym.Env, view: View) -> Player:
        source = mask_source(env, masking_of(self._model))
        greedy = None if view.seeing else _greedy(self._model, env, source)
        if greedy is None:
            self._pilot = self._pilot or pilot_of(self._model, view, env, 1)
        handover = Handover([env], source, earlier=self._handover)
        self._handover = handover
        _check_monitors(handover)
        if self._scoring.reads_infos:
            raise StepwiseOnlyError("compiled steps have no info")
        if greedy is not None:
            return greedy_player(greedy, handover)
        if not isinstance(handover.envs, CompiledSimulators):
            raise StepwiseOnlyError("networks are not compiled on tables")
        return Player(handover, play_simulator, (self._pilot, handover.envs.arrays, handover.envs.clocks))

    def play(self, env: gym.Env, view: View, seeds: list[int]) -> list[Episode]:
        """With the policy's most likely actions."""
        player = self._player_in(env, view)
        observations = Observations(env.observation_space)
        scoring = self._scoring
        cap = scoring.cap(time_limit_of(env))
        episodes = []
        for seed in seeds:
            try:
                first, _ = env.reset(seed=seed)
                total, was_capped = player.play(observations.flatten(first)[0], cap)
            except (DivergedError, FloatingPointError):
                episodes.append(Episode(math.nan, is_success=scoring.judge(math.nan, {})))
                continue
            episodes.append(Episode(total, was_capped, zlib.crc32(player.last_point()), scoring.judge(total, {})))
        return episodes


def play_in_python_envs(pilot: Pilot, episodes: Sequence[EpisodeInPlay]) -> list[Episode]:
    """
    Side by side, with only the environments' own steps in Python. It may raise a ``StepwiseOnlyError``.

    :param episodes: They have just been reset.
    """
    if any(episode.result is not None or episode.is_under_a_monitor for episode in episodes):
        raise StepwiseOnlyError("an episode needs the plain loop")
    handover = Handover([episode.env for episode in episodes], for_network=True)
    _check_monitors(handover)
    envs = handover.envs
    if not isinstance(envs, PythonEnvs):
        raise StepwiseOnlyError("the environments are compiled")
    handover.load()
    exchange = envs.exchange
    exchange.observations[:] = [np.ravel(episode.observation) for episode in episodes]
    act = for_types_of(act_in_all, pilot, exchange.observations, exchange.actions, 0)
    going = dict(enumerate(episodes))
    step = 0
    while going:
        try:
            act(pilot, exchange.observations, exchange.actions, step)
            ended = envs.step_playing()
        except (ValueError, OverflowError, FloatingPointError) as error:
            # The plain loop tells a divergence, which ends only its own episode, from an error.
            raise StepwiseOnlyError(str(error)) from None
        step += 1
        rewards = exchange.rewards.tolist()
        for env, episode in list(going.items()):
            if episode.count_step(rewards[env], envs.infos[env], env in ended):
                episode.end_on(exchange.observations[env], is_over=env in ended)
                envs.stop_playing(env)
                del going[env]
    return [episode.result for episode in episodes if episode.result is not None]
