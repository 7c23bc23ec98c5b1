"""
How a model sees and acts: the layers between it and the raw environment.

Scoring and export apply them. A saved model holds them as plain data, with the statistics of that moment.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.in_workers import Workers
from sb3_robust.base.layers import NORMALIZE, REWARDS, Layer, describe, gym_wrappers, keys_normalized_by, statistics_of
from sb3_robust.base.statistics import restore_statistics
from sb3_robust.base.worker_layers import note_of, pooled, take_note
from sb3_robust.common.classes import replaced
from sb3_robust.common.masks import takes_masks
from sb3_robust.envs.global_streams import keeping_global_streams
from sb3_robust.envs.vec_envs import has_method, local_envs, vec_wrappers

_RECORD = "_wrapping"
_STEPS_TO_JUDGE = 200


def _inner_layers(env: VecEnv, trusts_notes: bool) -> list[Layer] | None:
    workers = env.unwrapped
    if isinstance(workers, Workers):
        is_current = take_note(workers) or trusts_notes
        layers = copy.deepcopy(note_of(workers).layers)
        if is_current or layers is None:
            return layers
        # Statistics move on, so those of workers that are gone count as lost.
        return [each._replace(settings={}) if each.kind in (NORMALIZE, REWARDS) else each for each in layers]
    by_env = []
    for index, each in enumerate(local_envs(env)):
        # Wrappers of unknown kind are watched in the first environment alone.
        by_env.append(describe([wrapper for wrapper in gym_wrappers(each) if index == 0 or statistics_of(wrapper)]))
    return pooled(by_env)


def layers_in(env: VecEnv, trusts_notes: bool = False) -> list[Layer] | None:
    """
    From the inside out, or None if its workers are gone and were never asked.

    :param trusts_notes: Whether the statistics of workers that are gone were noted until they went.
    """
    inner = _inner_layers(env, trusts_notes)
    if inner is None:
        return None
    return inner + describe(vec_wrappers(env))


def _moment(model: BaseAlgorithm) -> tuple[int, int]:
    """It changes whenever the model learns."""
    return model.num_timesteps, int(model.start_time)


def layers_from(record: dict[str, Any]) -> list[Layer]:
    """:param record: What a saved model holds under ``_wrapping``."""
    return [Layer(*fields) for fields in record["layers"]]


def wrapping_of(model: object) -> list[Layer] | None:
    """The layers of a model or its policy: those that are recorded, or else its environment's. None if unknown."""
    if not isinstance(model, BaseAlgorithm):
        link = getattr(getattr(model, "observation_space", None), _RECORD, None)
        if isinstance(link, _Link):
            return wrapping_of(link.model)
        return None if link is None else layers_from(link)
    record = getattr(model, _RECORD, None)
    if record is not None and tuple(map(int, record["moment"])) == _moment(model):
        return layers_from(record)
    if isinstance(model.env, VecEnv):
        return layers_in(model.env)
    return None


def record_of(model: BaseAlgorithm, layers: list[Layer] | None) -> dict[str, Any] | None:
    """What to keep under ``_wrapping``. It holds until the model learns again."""
    if layers is None:
        return getattr(model, _RECORD, None)
    return {"moment": _moment(model), "layers": [tuple(layer) for layer in layers]}


@contextmanager
def with_wrapping_recorded(model: BaseAlgorithm) -> Iterator[None]:
    """Around the ``save`` of any SB3 model, which writes all of its attributes."""
    before = getattr(model, _RECORD, None)
    setattr(model, _RECORD, record_of(model, wrapping_of(model)))
    try:
        yield
    finally:
        setattr(model, _RECORD, before)


class _Link:
    """Leads from a policy to its model's layers. A pickle or a copy of it is a record of them."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self.model = model

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        record = record_of(self.model, wrapping_of(self.model))
        return (type(None), ()) if record is None else (dict, (record,))


def link_policy(model: BaseAlgorithm) -> None:
    """``policy.save`` writes only the constructor's arguments, so the layers go with its observation space."""
    space = copy.copy(model.policy.observation_space)
    setattr(space, _RECORD, _Link(model))
    model.policy.observation_space = space


def _play_some_steps(model: BaseAlgorithm, env: VecEnv) -> None:
    observations = env.reset()
    state = None
    starts = np.ones(env.num_envs, dtype=bool)
    for _ in range(_STEPS_TO_JUDGE):
        masks: dict[str, Any] = {}
        if takes_masks(model) and has_method(env, "action_masks"):
            masks["action_masks"] = np.array(env.env_method("action_masks"))
        actions, state = model.predict(observations, state, starts, **masks)  # type: ignore[arg-type]
        observations, _, starts, _ = env.step(actions)


def judge_unseen_wrappers(model: object, besides: Collection[str] = ()) -> None:
    """
    Play some steps in a model's own environment, if it has a wrapper of unknown kind that has not been watched.

    :param besides: The names of those about which nothing need be known.
    """
    if not isinstance(model, BaseAlgorithm) or not isinstance(model.env, VecEnv):
        return
    env = model.env
    layers = wrapping_of(model) or []
    is_needed = any(layer.settings.get("is_unseen") and layer.name not in besides for layer in layers)
    if not is_needed or getattr(env.unwrapped, "closed", False):
        return
    with ExitStack() as stack:
        stack.enter_context(keeping_global_streams())
        if hasattr(env.unwrapped, "_seeds"):
            stack.enter_context(replaced(env.unwrapped, "_seeds", list(vars(env.unwrapped)["_seeds"])))
        stack.callback(restore_statistics, layers, env)
        _play_some_steps(model, env)
        if getattr(model, "_last_obs", None) is not None:
            vars(model)["_last_obs"] = env.reset()


def was_trained_on_scores(model: object) -> bool:
    """Whether a loaded model shows signs of VecNormalize. SB3's own keep a raw observation beside the one seen."""
    if getattr(model, "_normalized_keys", None):
        return True
    record = getattr(model, _RECORD, None)
    if record is not None:
        return bool(keys_normalized_by(layers_from(record)))
    raw = getattr(model, "_last_original_obs", None)
    seen = getattr(model, "_last_obs", None)
    space = getattr(model, "observation_space", None)
    if raw is None or not isinstance(space, spaces.Box | spaces.Dict):
        return False
    if not hasattr(model, "replay_buffer"):
        # The on-policy ones keep it under any VecNormalize, even one that scales only the rewards.
        normalizer = getattr(model, "_vec_normalize_env", None)
        return normalizer is None or normalizer.norm_obs
    # The off-policy ones always keep it. Then only a z-score's type, float32, or one out of bounds tells.
    if not isinstance(space, spaces.Box) or seen is None:
        return False
    return bool(seen.dtype != raw.dtype or ((seen < space.low) | (seen > space.high)).any())


def check_has_statistics(model: object, layers: list[Layer]) -> None:
    """Refuse a model that is known to take normalised observations, if their statistics are not among the layers."""
    normalizing = [layer for layer in layers if layer.kind == NORMALIZE]
    if not all(layer.settings for layer in normalizing):
        raise ValueError(
            "The statistics of NormalizeObservation were lost when the model's SubprocVecEnv was closed. Save, score "
            "or export the model before closing it."
        )
    has_learned = getattr(model, "num_timesteps", 0) > 0
    if has_learned and any(layer.is_new for layer in normalizing):
        raise ValueError(
            f"The model's {normalizing[0].name} is new, and has none of the statistics that the model was trained "
            "with. Load those into it, as VecNormalize.load does."
        )
    if not normalizing and was_trained_on_scores(model):
        raise ValueError(
            "The model was trained under VecNormalize, and its file does not hold the statistics. Load it with "
            "env=VecNormalize.load(path, vec_env)."
        )
