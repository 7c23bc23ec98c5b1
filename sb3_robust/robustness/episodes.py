"""Plays seeded episodes with any policy: compiled where that can be, with the same returns up to rounding."""

import math
import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_robust.base.wrapping import NORMALIZE
from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.masks import parse_masks
from sb3_robust.common.scaling import Grid
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.compiled import compile_envs
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource, mask_source, read_mask
from sb3_robust.perturbations.parameters.mujoco_simulation import simulation_of
from sb3_robust.planning import Solution
from sb3_robust.ppo import RobustPPO
from sb3_robust.ppo.playing import network_player
from sb3_robust.ppo.rows import Scale
from sb3_robust.robustness.exact import masking_of
from sb3_robust.robustness.policies import Rule
from sb3_robust.robustness.viewing import View
from sb3_robust.rollout.online_model import OnlineModel
from sb3_robust.rollout.playing import Greedy, Player, greedy_player

# Episodes played side by side, since a prediction costs the same for a small batch as for one observation.
_MAX_BATCH = 20


class Episode(NamedTuple):
    total: float
    """The return, or NaN if it was not finite or the simulation diverged."""
    was_capped: bool = False
    ending: int = 0
    """A checksum of the last observation."""
    is_success: float = np.nan
    """From the last step's info, if that says."""


def play_episodes(
    model: Any, view: View, first_envs: Callable[[int], list[gym.Env]], seeds: list[int], cap: int, deterministic: bool
) -> list[Episode]:
    """:param first_envs: Gives so many environments that are alike."""
    [env] = first_envs(1)
    if isinstance(model, Rule):
        return [_play_rule(model, env, seed, cap) for seed in seeds]
    source = mask_source(env, masking_of(model))
    make_player = _compiled_form(model, view, env, source) if deterministic else None
    if make_player is not None:
        try:
            return _play_compiled(make_player, env, source, seeds, cap)
        except StepwiseOnlyError:
            pass
    envs, episodes = first_envs(min(len(seeds), _MAX_BATCH)), []
    for each in envs[1:]:
        mask_source(each, masking_of(model))
    for first in range(0, len(seeds), _MAX_BATCH):
        with _seeded(model, seeds[first]):
            episodes += _play_stepwise(model, view, envs, source, seeds[first : first + _MAX_BATCH], cap, deterministic)
    return episodes


@contextmanager
def keeping_global_streams() -> Iterator[None]:
    """Put Python's, NumPy's and torch's generators back afterwards, so that training goes on undisturbed."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def _seeded(model: Any, seed: int) -> Iterator[None]:
    """Seed all that a policy may draw from, for a while."""
    generators = [model.action_space.np_random] if hasattr(model, "action_space") else []
    generators += [model.predict_generator] if hasattr(model, "predict_generator") else []
    states = [generator.bit_generator.state for generator in generators]
    with keeping_global_streams():
        random.seed(seed)
        np.random.seed(seed)
        th.default_generator.manual_seed(seed)
        if th.cuda.is_initialized():
            th.cuda.manual_seed_all(seed)
        for generator in generators:
            generator.bit_generator.state = np.random.default_rng([seed, 1]).bit_generator.state
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.bit_generator.state = state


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
) -> Callable[[CompiledEnvs], Player] | None:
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


def _play_compiled(
    make_player: Callable[[CompiledEnvs], Player], env: gym.Env, source: MaskSource | None, seeds: list[int], cap: int
) -> list[Episode]:
    envs = compile_envs([env], source)
    monitor = envs.stacks[0].monitor
    if monitor and (monitor.results_writer or not monitor.allow_early_resets):
        raise StepwiseOnlyError("a Monitor wants to see the episodes")
    player, flatten, episodes = make_player(envs), Observations(env.observation_space).flatten, []
    for seed in seeds:
        total, was_capped = player.play(flatten(env.reset(seed=seed)[0])[0], cap)
        episodes.append(Episode(total, was_capped, zlib.crc32(envs.points().tobytes())))
    return episodes


def _holds_nan(observation: Any) -> bool:
    if isinstance(observation, dict):
        return any(map(_holds_nan, observation.values()))
    return isinstance(observation, np.ndarray) and observation.dtype.kind == "f" and math.isnan(observation.sum())


def _step(env: gym.Env, action: Any, total: float, is_last: bool) -> tuple[Any, dict[str, Any], float, Episode | None]:
    """The observation, the info, the return so far, and the episode if that is over."""
    observation, reward, terminated, truncated, info = env.step(action)
    total += float(reward)
    is_broken = not math.isfinite(total) or _holds_nan(observation)
    if not (terminated or truncated or is_last or is_broken):
        return observation, info, total, None
    simulation = simulation_of(env.unwrapped)
    has_diverged = simulation is not None and simulation.take_divergences() > 0
    episode = Episode(
        math.nan if is_broken or has_diverged else total,
        not (terminated or truncated or is_broken),
        zlib.crc32(pickle.dumps(observation)),
        np.nan if info.get("is_success") is None else float(bool(info["is_success"])),
    )
    return observation, info, total, episode


def _play_rule(rule: Rule, env: gym.Env, seed: int, cap: int) -> Episode:
    with _seeded(rule, seed):
        rule.start_episode()
        observation, total, n_steps, episode = env.reset(seed=seed)[0], 0.0, 0, None
        while episode is None:
            n_steps += 1
            observation, _, total, episode = _step(env, rule.act(observation), total, n_steps == cap)
    return episode


def _put(batch: Any, index: int, observation: Any) -> None:
    """By assignment, as in DummyVecEnv, so that whatever trains can be played."""
    if isinstance(batch, np.ndarray):
        batch[index] = observation
    else:
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _put(batch[key], index, observation[key])


def _play_stepwise(
    model: Any,
    view: View,
    envs: list[gym.Env],
    source: MaskSource | None,
    seeds: list[int],
    cap: int,
    deterministic: bool,
) -> list[Episode]:
    n_envs = len(seeds)
    batch, as_seen = create_empty_array(envs[0].observation_space, n_envs), view.for_episodes(n_envs)
    masks: list[Any] = [None] * n_envs
    totals = [0.0] * n_envs
    finished: dict[int, Episode] = {}

    def see(index: int, observation: Any, info: dict[str, Any]) -> None:
        _put(batch, index, observation)
        if source is not None:
            masks[index] = np.array(read_mask(envs[index], source, observation, info))

    for index, seed in enumerate(seeds):
        see(index, *envs[index].reset(seed=seed))
    if source is not None and isinstance(envs[0].action_space, gym.spaces.Discrete):
        parse_masks(masks, Actions(envs[0].action_space), n_envs)  # Other people's models do not check them.
    memory, n_steps = None, 0
    while len(finished) < n_envs:
        options = {} if source is None else {"action_masks": np.array(masks)}
        starts = np.full(n_envs, n_steps == 0)
        actions, memory = model.predict(
            as_seen(batch), state=memory, episode_start=starts, deterministic=deterministic, **options
        )
        actions, n_steps = view.act(actions), n_steps + 1
        for index in range(n_envs):
            if index not in finished:
                observation, info, totals[index], episode = _step(
                    envs[index], actions[index], totals[index], n_steps == cap
                )
                if episode is None:
                    see(index, observation, info)
                else:
                    finished[index] = episode
    return [finished[index] for index in range(n_envs)]
