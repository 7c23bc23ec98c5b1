"""
How a model sees and acts: the wrappers between it and the raw environment that change observations or actions.

Scoring and export apply them. A saved model holds them as plain data, with the statistics of that moment.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_robust.envs.passing_on import passes_on
from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.envs.vec_envs import local_envs, vec_wrappers
from sb3_robust.envs.wrappers import layers_of, only_watches

NORMALIZE, STACK, TRANSPOSE, RESCALE = "normalize", "stack", "transpose", "rescale"
# Of wrappers that only the user can apply: what they change.
OBSERVATIONS, ACTIONS, EITHER = "observations", "actions", "observations or actions"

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
_LAST_SEEN: WeakKeyDictionary[vec_env.VecEnv, list["Layer"]] = WeakKeyDictionary()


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
        return self.kind not in (RESCALE, ACTIONS)

    @property
    def changes_actions(self) -> bool:
        return self.kind in (RESCALE, ACTIONS, EITHER)

    def scales(self) -> dict[str | None, tuple[np.ndarray, np.ndarray]]:
        """The mean and the standard deviation of each part that it normalises. The key None is the whole."""
        statistics, epsilon = self.settings["statistics"], self.settings["epsilon"]
        return {key: (each.mean, np.sqrt(each.var + epsilon)) for key, each in statistics.items()}

    def see(self, batch: Any) -> Any:
        """What a layer that normalises or transposes makes of a batch of observations."""
        parts = dict(batch) if isinstance(batch, dict) else {None: batch}
        if self.kind == TRANSPOSE:
            for key in self.settings["keys"]:
                parts[key] = parts[key].transpose(0, 3, 1, 2)
        else:
            limit = self.settings["limit"]
            for key, (mean, deviation) in self.scales().items():
                parts[key] = np.clip((parts[key] - mean) / deviation, -limit, limit).astype(np.float32)
        return parts.get(None, parts)

    def rescale(self, action: np.ndarray) -> np.ndarray:
        rescaled = action * self.settings["factor"] + self.settings["offset"]
        return np.clip(rescaled, *self.settings["bounds"]).astype(self.action_space.dtype)


def normalized_keys(normalizer: vec_env.VecNormalize | None) -> list[str | None]:
    """The parts of the observations that a VecNormalize, or None, turns into z-scores. None is the whole."""
    if normalizer is None or not normalizer.norm_obs:
        return []
    return list(normalizer.obs_rms) if isinstance(normalizer.obs_rms, dict) else [None]


def seen_space(space: spaces.Space, keys: Collection[str | None]) -> spaces.Space:
    """``space`` with no bounds on the parts that are z-scores, so that those are squashed and never clipped."""
    if not keys:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, seen_space(part, [None] if key in keys else [])) for key, part in space.spaces.items()]
        )
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def was_trained_on_scores(model: object) -> bool:
    """Whether a loaded model shows signs of VecNormalize. SB3's own keep a raw observation beside the one seen."""
    if getattr(model, "_normalized_keys", None):
        return True
    raw, seen = getattr(model, "_last_original_obs", None), getattr(model, "_last_obs", None)
    space = getattr(model, "observation_space", None)
    if raw is None or not isinstance(space, spaces.Box | spaces.Dict):
        return False
    if not hasattr(model, "replay_buffer"):
        # The on-policy ones keep it under any VecNormalize, even one that scales only the rewards.
        if getattr(model, "_wrapping", None) is not None:
            return any(layer.kind == NORMALIZE for layer in wrapping_of(model) or ())
        normalizer = getattr(model, "_vec_normalize_env", None)
        return normalizer is None or normalizer.norm_obs
    # The off-policy ones always keep it. Then only a z-score's type, float32, or one out of bounds tells.
    if not isinstance(space, spaces.Box) or seen is None:
        return False
    return bool(seen.dtype != raw.dtype or ((seen < space.low) | (seen > space.high)).any())


def _statistics_of(wrapper: Any) -> dict[str | None, Any]:
    return wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}


def _copied(statistics: Any) -> RunningMeanStd:
    """Gymnasium has a class of its own for them, with the same attributes."""
    copied = RunningMeanStd()
    vars(copied).update(copy.deepcopy(vars(statistics)))
    return copied


def _channel_orders(wrapper: vec_env.VecFrameStack) -> Any:
    stack: Any = wrapper.stacked_obs
    parts = stack.sub_stacked_observations if isinstance(stack.observation_space, spaces.Dict) else {None: stack}
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return orders.get(None, orders)


def _may_change_either(wrapper: Any) -> bool:
    for owner in type(wrapper).__mro__:
        if owner in (gym.Wrapper, vec_env.VecEnvWrapper):
            break
        for name in ("step", "reset", "step_wait", "step_async"):
            if name in vars(owner) and not passes_on(vars(owner)[name]):
                return True
    return False


def _kind_and_settings(wrapper: Any, inner: Any) -> tuple[str, dict[str, Any]] | None:
    normalizes = getattr(type(wrapper), "observation", None) is wrappers.NormalizeObservation.observation
    if normalizes or isinstance(wrapper, vec_env.VecNormalize):
        if isinstance(wrapper, vec_env.VecNormalize) and not normalized_keys(wrapper):
            return None
        statistics = {key: _copied(each) for key, each in _statistics_of(wrapper).items()}
        limit = getattr(wrapper, "clip_obs", np.inf)
        return NORMALIZE, {"statistics": statistics, "epsilon": wrapper.epsilon, "limit": limit}
    if type(wrapper) is wrappers.RescaleAction:
        offset = wrapper.action(np.zeros(inner.action_space.shape))
        factor = wrapper.action(np.ones(inner.action_space.shape)) - offset
        return RESCALE, {"factor": factor, "offset": offset, "bounds": (-np.inf, np.inf)}
    if type(wrapper) is wrappers.ClipAction:
        return RESCALE, {"factor": 1.0, "offset": 0.0, "bounds": (inner.action_space.low, inner.action_space.high)}
    if isinstance(wrapper, vec_env.VecFrameStack):
        return STACK, {"n_stack": wrapper.stacked_obs.n_stack, "channels_order": _channel_orders(wrapper)}
    if isinstance(wrapper, vec_env.VecTransposeImage):
        return None if wrapper.skip else (TRANSPOSE, {"keys": getattr(wrapper, "image_space_keys", [None])})
    if isinstance(wrapper, _HARMLESS) or only_watches(wrapper):
        return None
    if isinstance(wrapper, gym.ActionWrapper):
        return ACTIONS, {}
    if isinstance(wrapper, gym.ObservationWrapper | wrappers.FrameStackObservation):
        return OBSERVATIONS, {}
    return (EITHER, {}) if _may_change_either(wrapper) else None


def layer_of(wrapper: Any) -> Layer | None:
    """Of a Gymnasium wrapper or a VecEnv's, or None if it changes neither observations nor actions."""
    inner = wrapper.env if isinstance(wrapper, gym.Wrapper) else wrapper.venv or wrapper
    found = _kind_and_settings(wrapper, inner)
    if found is None:
        return None
    kind, settings = found
    return Layer(type(wrapper).__name__, kind, inner.observation_space, inner.action_space, settings)


def gym_layers(env: gym.Env) -> list[Layer]:
    """Those of one environment, from the inside out."""
    layers = [layer_of(wrapper) for wrapper in reversed(layers_of(env)[:-1])]
    return [layer for layer in layers if layer is not None]


class _Surveying(type):
    def __instancecheck__(cls, env: Any) -> bool:
        env.surveyed_layers = gym_layers(env)
        return True


class _Survey(metaclass=_Surveying):
    """The test of ``env_is_wrapped`` is the only code of ours that a SubprocVecEnv will run on its environments."""


def _pooled(copies: tuple[Layer, ...]) -> Layer:
    """Each environment's NormalizeObservation learns statistics of its own."""
    for other in copies[1:]:
        if copies[0].kind == other.kind == NORMALIZE:
            copies[0].settings["statistics"][None].combine(other.settings["statistics"][None])
    return copies[0]


def _inner_layers(env: vec_env.VecEnv) -> list[Layer]:
    inner = env.unwrapped
    if not isinstance(inner, vec_env.SubprocVecEnv):
        by_env = [gym_layers(each) for each in local_envs(env)]
    elif inner.closed:
        return _LAST_SEEN.get(inner, [])
    else:
        survey: Any = _Survey
        by_env = inner.get_attr("surveyed_layers") if all(inner.env_is_wrapped(survey)) else []
    layers = [_pooled(copies) for copies in zip(*by_env, strict=False)]
    # Statistics move on, so those of a closed environment count as lost.
    _LAST_SEEN[inner] = [each._replace(settings={}) if each.kind == NORMALIZE else each for each in layers]
    return layers


def _moment(model: Any) -> tuple[int, int]:
    """It changes whenever the model learns."""
    return model.num_timesteps, model.start_time


def wrapping_of(model: Any) -> list[Layer] | None:
    """A model's layers from the inside out: as it was saved with, or else of its environment. None if unknown."""
    saved = getattr(model, "_wrapping", None)
    if saved is not None and tuple(saved["moment"]) == _moment(model):
        return [Layer(*fields) for fields in saved["layers"]]
    env = getattr(model, "env", None)
    if not isinstance(env, vec_env.VecEnv):
        return None
    outer = [layer_of(wrapper) for wrapper in vec_wrappers(env)]
    return _inner_layers(env) + [layer for layer in outer if layer is not None]


def _is_new(layer: Layer) -> bool:
    statistics = layer.settings["statistics"].values()
    return all(each.count < 1 and not each.mean.any() and (each.var == 1).all() for each in statistics)


def check_has_statistics(model: Any, layers: list[Layer]) -> None:
    """Refuse a model that is known to take normalised observations, if their statistics are not among the layers."""
    normalizing = [layer for layer in layers if layer.kind == NORMALIZE]
    if not all(layer.settings for layer in normalizing):
        raise ValueError(
            "The statistics of NormalizeObservation were lost when the model's SubprocVecEnv was closed. Save, score "
            "or export the model before closing it."
        )
    has_learned = getattr(model, "num_timesteps", 0) > 0
    if has_learned and any(_is_new(layer) for layer in normalizing):
        raise ValueError(
            f"The model's {normalizing[0].name} is new, and has none of the statistics that the model was trained "
            "with. Load those into it, as VecNormalize.load does."
        )
    if not normalizing and was_trained_on_scores(model):
        raise ValueError(
            "The model was trained under VecNormalize, and its file does not hold the statistics. Load it with "
            "env=VecNormalize.load(path, vec_env)."
        )


@contextmanager
def with_wrapping_recorded(model: Any) -> Iterator[None]:
    """Around the ``save`` of any SB3 model, which writes all of its attributes."""
    before, layers = getattr(model, "_wrapping", None), wrapping_of(model)
    if layers is not None:
        model._wrapping = {"moment": _moment(model), "layers": [tuple(layer) for layer in layers]}
    try:
        yield
    finally:
        model._wrapping = before


def lend_statistics(layers: list[Layer], wrappers_inside_out: list[Any], only_to_new: bool = False) -> list[Any]:
    """
    Give the layers' statistics to the wrappers of the same names.

    :param only_to_new: Whether a wrapper that has seen observations keeps its own.
    :return: The wrappers that got some.
    """
    waiting, served = [layer for layer in layers if layer.kind == NORMALIZE and layer.settings], []
    for wrapper in wrappers_inside_out:
        layer = next((each for each in waiting if each.name == type(wrapper).__name__), None)
        if layer is None or not hasattr(wrapper, "obs_rms"):
            continue
        waiting = [each for each in waiting if each is not layer]
        for key, own in _statistics_of(wrapper).items():
            if key in layer.settings["statistics"] and (own.count < 1 or not only_to_new):
                vars(own).update(copy.deepcopy(vars(layer.settings["statistics"][key])))
        served.append(wrapper)
    return served


def restore_statistics(model: Any, env: vec_env.VecEnv, only_to_new: bool = True) -> None:
    """Let an environment's normalisation go on from where the model's stood."""
    layers = wrapping_of(model) or []
    for stack in [vec_wrappers(env), *(layers_of(each)[::-1] for each in local_envs(env))]:
        lend_statistics(layers, stack, only_to_new)
