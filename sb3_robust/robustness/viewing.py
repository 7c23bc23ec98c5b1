"""Puts back, for scoring, the wrappers that a model was trained with and that the environment lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import StackedObservations

from sb3_robust.base.layers import FLATTEN, NORMALIZE, RESCALE, STACK, TRANSPOSE, Layer, gym_wrappers
from sb3_robust.base.statistics import give_statistics
from sb3_robust.envs.batched import Lanes
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.export.onnx_policy import OnnxPolicy

_REMEDY = "Give env the model's wrappers or, if it does their work by other means, pass already_wrapped=True."


class Spaces(NamedTuple):
    """Those of an environment that has been closed."""

    observation_space: spaces.Space
    action_space: spaces.Space


def _shapes(space: spaces.Space) -> Any:
    """Whatever the order of an image's axes, which ``predict`` puts right."""
    if isinstance(space, spaces.Tuple):
        return tuple(map(_shapes, space))
    if isinstance(space, spaces.Dict):
        return {key: _shapes(part) for key, part in space.spaces.items()}
    return sorted(space.shape or ())


def wrapper_names(env: gym.Env) -> list[str]:
    if isinstance(env.unwrapped, Lanes):
        batched = env.unwrapped.wrapper_names
    else:
        batched = []
    return [type(wrapper).__name__ for wrapper in gym_wrappers(env)] + batched


def _lacking(layers: list[Layer], env: gym.Env, already_wrapped: bool) -> list[Layer]:
    """Those of one side that can be applied outside the environment. Any other that it lacks is refused."""
    present = wrapper_names(env)
    lacking = []
    for layer in layers:
        if layer.name not in present and layer.kind in (NORMALIZE, RESCALE, STACK, TRANSPOSE, FLATTEN):
            lacking.append(layer)
            continue
        if layer.name in present:
            present.remove(layer.name)
        else:
            lacking.append(layer)
        if lacking and not already_wrapped:
            _refuse_lacking([each.name for each in lacking])
        lacking = []
    return lacking


def _refuse_lacking(names: list[str]) -> None:
    raise ValueError(f"The model was trained under {', '.join(names)}, which env lacks. {_REMEDY}")


def _check_wrappers_of_file(policy: OnnxPolicy, env: gym.Env, already_wrapped: bool) -> None:
    present = wrapper_names(env)
    lacking = [name for name in policy.wrappers_left_out if name not in present]
    if lacking and not already_wrapped:
        _refuse_lacking(lacking)
    for name in policy.wrappers_held:
        if name in present and name not in (*policy.wrappers_left_out, "FlattenObservation", "ClipAction"):
            raise ValueError(f"The file does the work of {name} itself. Give it env without that wrapper.")


def _stacking(layer: Layer, n_envs: int) -> Callable[[Any], Any]:
    settings: Any = layer.settings | {"observation_space": layer.observation_space}
    stack = StackedObservations(n_envs, **settings)
    none_ended, infos = np.zeros(n_envs, dtype=bool), [{}] * n_envs  # type: ignore[var-annotated]
    return lambda batch: stack.update(batch, none_ended, infos)[0]


class View:
    """
    What stands between a model and an environment.

    :param layers: The model's wrapping, or None if that is unknown.
    """

    def __init__(self, model: Any, layers: list[Layer] | None, env: gym.Env, already_wrapped: bool) -> None:
        self._model = model
        self._layers = layers
        self._already_wrapped = already_wrapped
        self.seeing = _lacking([each for each in layers or () if each.changes_observations], env, already_wrapped)
        self.acting = _lacking([each for each in layers or () if each.changes_actions], env, already_wrapped)[::-1]
        if isinstance(model, OnnxPolicy):
            _check_wrappers_of_file(model, env, already_wrapped)
        # The environment may do their work by means of its own.
        if _shapes(getattr(model, "observation_space", env.observation_space)) == _shapes(env.observation_space):
            self.seeing = [layer for layer in self.seeing if layer.kind != STACK]
        if getattr(model, "observation_space", None) == env.observation_space:
            self.seeing = [layer for layer in self.seeing if layer.kind != TRANSPOSE]
        for layer in [each for each in self.seeing if each.kind == FLATTEN]:
            if env.observation_space == spaces.flatten_space(layer.observation_space):
                self.seeing = [each for each in self.seeing if each is not layer]
        if getattr(model, "action_space", None) == env.action_space:
            self.acting = []

    def check_spaces(self, bare: Spaces, shifted: gym.Env) -> None:
        """Either environment may fit, as a shift may change a space."""
        actions: gym.Space | None
        if self.acting:
            actions = self.acting[-1].action_space
        else:
            actions = getattr(self._model, "action_space", None)
        if actions is not None and actions not in (bare.action_space, shifted.action_space):
            raise ValueError(
                f"The model takes actions from {actions}, and the environment from {bare.action_space}. Give env the "
                "wrappers that the model was trained with."
            )
        own = getattr(self._model, "observation_space", shifted.observation_space)
        seen = own
        for layer in reversed(self.seeing):
            if layer.kind in (STACK, FLATTEN):
                seen = layer.observation_space
        sentence = f"The model takes observations from {seen}, and the environment gives {shifted.observation_space}."
        if _shapes(seen) != _shapes(shifted.observation_space):
            raise ValueError(f"{sentence} If it was trained on a frame stack, load it with env=VecFrameStack(...).")
        has_other_bounds = own not in (bare.observation_space, shifted.observation_space)
        is_unexplained = self._layers is None and not self._already_wrapped
        if is_unexplained and own.shape == bare.observation_space.shape is not None and has_other_bounds:
            raise ValueError(f"{sentence} {_REMEDY}")

    def prepare(self, env: gym.Env) -> None:
        """Its NormalizeObservation gets the model's statistics, and keeps them. Its NormalizeReward does nothing."""
        for wrapper in gym_wrappers(env):
            if isinstance(wrapper, gym.wrappers.NormalizeReward):
                wrapper.update_running_mean = False
                wrapper.return_rms.var = np.ones(())
                wrapper.epsilon = 0.0
        normalizers = [each for each in layers_of(env)[::-1] if isinstance(each, gym.wrappers.NormalizeObservation)]
        served = give_statistics(self._layers or [], normalizers)
        for normalizer in normalizers:
            if normalizer in served or normalizer.obs_rms.count >= 1:
                normalizer.update_running_mean = False
            elif isinstance(self._model, BaseAlgorithm) and normalizer.update_running_mean:
                raise ValueError(
                    "env has a new NormalizeObservation, and the model has no statistics for it. Give the wrapper the "
                    "obs_rms that the model was trained with, or leave it out if there was none."
                )

    def for_episodes(self, n_envs: int) -> Callable[[Any], Any]:
        """The function to put each batch of observations through, for episodes that start together."""
        steps = [_stacking(layer, n_envs) if layer.kind == STACK else layer.see for layer in self.seeing]
        return partial(_in_turn, steps)

    def act(self, actions: np.ndarray) -> np.ndarray:
        return _in_turn([layer.rescale for layer in self.acting], actions)


def _in_turn(steps: list[Callable[[Any], Any]], batch: object) -> Any:
    for step in steps:
        batch = step(batch)
    return batch
