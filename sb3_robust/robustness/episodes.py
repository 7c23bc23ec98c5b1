"""Plays seeded episodes with any model: compiled where that can be, and with the same returns."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.type_aliases import PolicyPredictor

from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.masks import parse_masks
from sb3_robust.common.scaling import Grid
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.compiled import compile_envs
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource, mask_source, read_mask
from sb3_robust.kernels.encoders import Locator
from sb3_robust.planning import Solution
from sb3_robust.robustness.exact import masking_of
from sb3_robust.robustness.policy_forms import in_the_envs_numbers
from sb3_robust.robustness.viewing import view_of
from sb3_robust.rollout.model import OnlineModel
from sb3_robust.rollout.playing import Greedy, Player, ScoreTable

# Episodes played side by side, since a prediction costs the same for a small batch as for one observation.
_MAX_BATCH = 20


class Episode(NamedTuple):
    total: float
    was_capped: bool
    ending: int
    """A checksum of the last observation."""
    is_success: float = np.nan
    """From the last step's info, if that says."""


def play_episodes(
    model: PolicyPredictor,
    env: gym.Env,
    make_more: Callable[[], gym.Env],
    seeds: list[int],
    cap: float,
    deterministic: bool,
    count: Callable[[int], Any],
) -> list[Episode]:
    """
    :param make_more: Makes another environment like ``env``.
    :param count: Is told of finished episodes.
    """
    model = in_the_envs_numbers(model, env)
    use_masking = masking_of(model)
    source = mask_source(env, use_masking)
    if deterministic and not view_of(model, env.observation_space, 1) and (greedy := _greedy(model, env, source)):
        try:
            return _play_compiled(greedy, _compiled_envs(env, source), env, seeds, cap, count)
        except StepwiseOnlyError:
            pass
    episodes = []
    with ExitStack() as stack:
        envs = [env, *(stack.enter_context(make_more()) for _ in seeds[1:_MAX_BATCH])]
        for each in envs[1:]:
            mask_source(each, use_masking)
        for first in range(0, len(seeds), _MAX_BATCH):
            episodes += _play_stepwise(model, envs, source, seeds[first : first + _MAX_BATCH], cap, deterministic)
            count(len(episodes) - first)
    return episodes


def _greedy(model: PolicyPredictor, env: gym.Env, source: MaskSource | None) -> Greedy | None:
    """None unless the model's ``predict`` is known to be just that."""
    if isinstance(model, Solution) and type(model).predict is Solution.predict and model.actions_by_step is None:
        if (model.observation_space, model.action_space) != (env.observation_space, env.action_space):
            return None
        scores = np.maximum(model.q_values, np.finfo(np.float64).min)
        scores[np.arange(len(scores)), model.actions] = np.inf
        return Greedy(ScoreTable(scores), Locator.of_cells(Grid(Observations(env.observation_space)).encoder()))
    if not isinstance(model, OnlineModel) or type(model).predict is not OnlineModel.predict or has_own_methods(model):
        return None
    policy = model.policy
    is_plain = type(policy) in model.policy_aliases.values() and not has_own_methods(policy)
    fits = (policy.observation_space, policy.action_space) == (env.observation_space, env.action_space)
    return policy.greedy() if is_plain and fits and (source is not None or not policy.is_masked) else None


def _compiled_envs(env: gym.Env, source: MaskSource | None) -> CompiledEnvs:
    envs = compile_envs([env], source)
    if (monitor := envs.stacks[0].monitor) and (monitor.results_writer or not monitor.allow_early_resets):
        raise StepwiseOnlyError("a Monitor wants to see the episodes")
    return envs


def _play_compiled(
    greedy: Greedy, envs: CompiledEnvs, env: gym.Env, seeds: list[int], cap: float, count: Callable[[int], Any]
) -> list[Episode]:
    player, flatten, episodes = Player(greedy, envs), Observations(env.observation_space).flatten, []
    for seed in seeds:
        total, was_capped = player.play(flatten(env.reset(seed=seed)[0])[0], cap)
        episodes.append(Episode(total, was_capped, zlib.crc32(envs.points().tobytes())))
        count(1)
    return episodes


def _put(batch: Any, index: int, observation: Any) -> None:
    """By assignment, as in DummyVecEnv, so that whatever trains can be played."""
    if isinstance(batch, np.ndarray):
        batch[index] = observation
    else:
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _put(batch[key], index, observation[key])


def _play_stepwise(
    model: PolicyPredictor,
    envs: list[gym.Env],
    source: MaskSource | None,
    seeds: list[int],
    cap: float,
    deterministic: bool,
) -> list[Episode]:
    n_envs, space = len(seeds), envs[0].observation_space
    batch, view = create_empty_array(space, n_envs), view_of(model, space, n_envs)
    masks: list[Any] = [None] * n_envs
    returns, endings, playing = np.zeros(n_envs), [0] * n_envs, set(range(n_envs))

    successes = np.full(n_envs, np.nan)

    def see(index: int, observation: Any, info: dict[str, Any]) -> None:
        _put(batch, index, observation)
        if source is not None:
            masks[index] = np.array(read_mask(envs[index], source, observation, info))

    for index, seed in enumerate(seeds):
        see(index, *envs[index].reset(seed=seed))
    if source is not None and isinstance(envs[0].action_space, gym.spaces.Discrete):
        parse_masks(masks, Actions(envs[0].action_space), n_envs)  # Other people's models do not check them.
    memory, n_steps = None, 0
    while playing and n_steps < cap:
        seen: Any = batch
        for change in view:
            seen = change(seen)
        options = {} if source is None else {"action_masks": np.array(masks)}
        starts = np.full(n_envs, n_steps == 0)
        actions, memory = model.predict(
            seen, state=memory, episode_start=starts, deterministic=deterministic, **options
        )
        n_steps += 1
        for index in sorted(playing):
            observation, reward, terminated, truncated, info = envs[index].step(actions[index])
            returns[index] += float(reward)
            if terminated or truncated or n_steps >= cap:
                endings[index] = zlib.crc32(pickle.dumps(observation))
            if info.get("is_success") is not None and (terminated or truncated or n_steps >= cap):
                successes[index] = bool(info["is_success"])
            if terminated or truncated:
                playing.remove(index)
            else:
                see(index, observation, info)
    return [Episode(returns[index], index in playing, endings[index], successes[index]) for index in range(n_envs)]
