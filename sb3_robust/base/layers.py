"""A wrapper that changes what a model sees, does or earns, described as plain data."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.envs.batched import row_of
from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.envs.watching import watch_of
from sb3_robust.envs.wrappers import layers_of, only_watches

# The kinds that scoring and export can apply.
NORMALIZE = "normalize"
STACK = "stack"
TRANSPOSE = "transpose"
FLATTEN = "flatten"
RESCALE = "rescale"
# Of wrappers that only the user can apply: what they change.
OBSERVATIONS = "observations"
ACTIONS = "actions"
EITHER = "observations or actions"
# It changes how a model learns, and not how it is used.
REWARDS = "rewards"

# A perturbation is part of the world that a model trains in, and not of how it is used.
_HARMLESS = (
    Perturbation,
    gym.RewardWrapper,
    wrappers.Autoreset,
    wrappers.HumanRendering,
    wrappers.NormalizeReward,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    vec_env.VecCheckNan,
    vec_env.VecMonitor,
    vec_env.VecVideoRecorder,
)

Wrapper = gym.Wrapper | vec_env.VecEnvWrapper
Statistics = dict[str | None, RunningMeanStd]
"""By the key of a Dict's part. The key None is the whole."""


class Layer(NamedTuple):
    """One wrapper. Saved files hold its fields in this order."""

    name: str
    kind: str
    observation_space: spaces.Space
    """That of what it wraps."""
    action_space: spaces.Space
    """That of what it wraps."""
    settings: dict[str, Any]

    @property
    def changes_observations(self) -> bool:
        return self.kind not in (RESCALE, ACTIONS, REWARDS)

    @property
    def changes_actions(self) -> bool:
        return self.kind in (RESCALE, ACTIONS, EITHER)

    @property
    def is_new(self) -> bool:
        """Whether its statistics have seen nothing."""
        statistics = self.settings["statistics"].values()
        return all(each.count < 1 and not each.mean.any() and (each.var == 1).all() for each in statistics)

    def scales(self) -> dict[str | None, tuple[np.ndarray, np.ndarray]]:
        """The mean and the standard deviation of each part that it normalises. The key None is the whole."""
        epsilon = self.settings["epsilon"]
        return {key: (each.mean, np.sqrt(each.var + epsilon)) for key, each in self.settings["statistics"].items()}

    def see(self, batch: Any) -> Any:
        """What a layer that normalises, flattens or transposes makes of a batch of observations."""
        if self.kind == FLATTEN:
            rows = [row_of(batch, index) for index in range(n_rows_in(batch))]
            return np.array([spaces.flatten(self.observation_space, row) for row in rows])
        parts = dict(batch) if isinstance(batch, dict) else {None: batch}
        if self.kind == TRANSPOSE:
            for key in self.settings["keys"]:
                parts[key] = parts[key].transpose(0, 3, 1, 2)
        else:
            limit = self.settings["limit"]
            for key, (mean, deviation) in self.scales().items():
                if key in parts:
                    parts[key] = np.clip((parts[key] - mean) / deviation, -limit, limit).astype(np.float32)
        return parts.get(None, parts)

    def rescale(self, action: np.ndarray) -> np.ndarray:
        rescaled = action * self.settings["factor"] + self.settings["offset"]
        return np.clip(rescaled, *self.settings["bounds"]).astype(self.action_space.dtype)


def n_rows_in(batch: np.ndarray | dict[str, np.ndarray] | tuple[np.ndarray, ...]) -> int:
    if isinstance(batch, dict):
        return len(next(iter(batch.values())))
    return len(batch[0]) if isinstance(batch, tuple) else len(batch)


def normalized_keys(normalizer: vec_env.VecNormalize | None) -> list[str | None]:
    """The parts of the observations that a VecNormalize, or None, turns into z-scores. None is the whole."""
    if normalizer is None or not normalizer.norm_obs:
        return []
    if isinstance(normalizer.obs_rms, dict):
        return list(normalizer.obs_rms)
    return [None]


def keys_normalized_by(layers: list[Layer]) -> list[str | None]:
    """The same, from a description of the VecNormalize."""
    for layer in layers:
        if layer.kind == NORMALIZE and layer.name.startswith("Vec"):
            return list(layer.settings["statistics"])
    return []


def seen_space(space: spaces.Space, keys: Collection[str | None]) -> spaces.Space:
    """``space`` with no bounds on the parts that are z-scores, so that those are squashed and never clipped."""
    if not keys:
        return space
    if not isinstance(space, spaces.Dict):
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    parts = dict(space.spaces)
    for key in parts.keys() & keys:
        parts[key] = seen_space(parts[key], [None])
    return spaces.Dict(list(parts.items()))


def statistics_of(wrapper: Wrapper) -> dict[str, Statistics]:
    """A wrapper's own running statistics, under the kinds NORMALIZE and REWARDS."""
    found: dict[str, Statistics] = {}
    if isinstance(wrapper, vec_env.VecNormalize):
        if wrapper.norm_obs and isinstance(wrapper.obs_rms, dict):
            found[NORMALIZE] = dict(wrapper.obs_rms.items())
        elif wrapper.norm_obs and isinstance(wrapper.obs_rms, RunningMeanStd):
            found[NORMALIZE] = {None: wrapper.obs_rms}
        found[REWARDS] = {None: wrapper.ret_rms}
    elif getattr(type(wrapper), "observation", None) is wrappers.NormalizeObservation.observation:
        found[NORMALIZE] = {None: vars(wrapper)["obs_rms"]}
    elif isinstance(wrapper, wrappers.NormalizeReward):
        found[REWARDS] = {None: vars(wrapper)["return_rms"]}
    return found


def _copied(statistics: RunningMeanStd) -> RunningMeanStd:
    """Gymnasium has a class of its own for them, with the same attributes."""
    copied = RunningMeanStd()
    vars(copied).update(copy.deepcopy(vars(statistics)))
    return copied


def _channel_orders(wrapper: vec_env.VecFrameStack) -> str | dict[str, str]:
    def order_of(stack: vec_env.StackedObservations) -> str:
        return "first" if stack.channels_first else "last"

    if isinstance(wrapper.stacked_obs.observation_space, spaces.Dict):
        return {key: order_of(part) for key, part in wrapper.stacked_obs.sub_stacked_observations.items()}
    return order_of(wrapper.stacked_obs)


def _is_flat(space: spaces.Space) -> bool:
    """Whether it is a plain space, or a Dict or a Tuple of those."""
    parts = [space]
    if isinstance(space, spaces.Dict):
        parts = list(space.values())
    elif isinstance(space, spaces.Tuple):
        parts = list(space)
    plain = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    return all(isinstance(part, plain) for part in parts)


def _kinds_and_settings(wrapper: Wrapper, inner: gym.Env | vec_env.VecEnv) -> dict[str, dict[str, Any]]:
    learned = statistics_of(wrapper)
    if learned:
        scaling = {"epsilon": vars(wrapper)["epsilon"], "limit": vars(wrapper).get("clip_obs", np.inf)}
        return {
            kind: {"statistics": {key: _copied(each) for key, each in statistics.items()}, **scaling}
            for kind, statistics in learned.items()
        }
    if type(wrapper) is wrappers.RescaleAction:
        offset = wrapper.action(np.zeros(inner.action_space.shape or ()))
        factor = wrapper.action(np.ones(inner.action_space.shape or ())) - offset
        return {RESCALE: {"factor": factor, "offset": offset, "bounds": (-np.inf, np.inf)}}
    if type(wrapper) is wrappers.ClipAction and isinstance(inner.action_space, spaces.Box):
        return {RESCALE: {"factor": 1.0, "offset": 0.0, "bounds": (inner.action_space.low, inner.action_space.high)}}
    if type(wrapper) is wrappers.FlattenObservation and _is_flat(inner.observation_space):
        return {FLATTEN: {}}
    if isinstance(wrapper, vec_env.VecFrameStack):
        return {STACK: {"n_stack": wrapper.stacked_obs.n_stack, "channels_order": _channel_orders(wrapper)}}
    if isinstance(wrapper, vec_env.VecTransposeImage):
        if wrapper.skip:
            return {}
        return {TRANSPOSE: {"keys": getattr(wrapper, "image_space_keys", [None])}}
    if isinstance(wrapper, _HARMLESS) or (isinstance(wrapper, gym.Wrapper) and only_watches(wrapper)):
        return {}
    if isinstance(wrapper, gym.ActionWrapper):
        return {ACTIONS: {}}
    if isinstance(wrapper, gym.ObservationWrapper | wrappers.FrameStackObservation):
        return {OBSERVATIONS: {}}
    watch = watch_of(wrapper)
    if watch.has_seen_change:
        return {EITHER: {}}
    return {} if watch.n_steps else {EITHER: {"is_unseen": True}}


def describe(wrappers_inside_out: Collection[Wrapper]) -> list[Layer]:
    """Gymnasium's wrappers or a VecEnv's. One of unknown kind is watched from now on, and counts until it is seen."""
    layers = []
    for wrapper in wrappers_inside_out:
        inner: gym.Env | VecEnv
        if isinstance(wrapper, gym.Wrapper):
            inner = wrapper.env
        else:
            inner = wrapper.venv or wrapper
        for kind, settings in _kinds_and_settings(wrapper, inner).items():
            layers.append(Layer(type(wrapper).__name__, kind, inner.observation_space, inner.action_space, settings))
    return layers


def gym_wrappers(env: gym.Env) -> list[gym.Wrapper]:
    """From the inside out."""
    return layers_of(env)[:-1][::-1]
