"""What an exported file takes: raw observations and masks, and what lies between them and the policy."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_robust.base.layers import FLATTEN, NORMALIZE, RESCALE, REWARDS, TRANSPOSE, Layer, describe
from sb3_robust.base.wrapping import check_has_statistics, judge_unseen_wrappers, wrapping_of
from sb3_robust.common.masks import MASK_KEY, has_mask_part
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.export.labels import labels_of_model, numbers_of
from sb3_robust.export.memory import EPISODE_START, NEXT_STATE, STATE, state_size
from sb3_robust.planning.mdp.model_actions import needs_masks

OUTPUT = "action"
Key = str | int | None
"""Of a Dict's or a Tuple's part. None is the whole of any other observation."""


def parts_of(space: spaces.Space) -> dict[Key, Any]:
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return {None: space}


def _layers(model: BaseAlgorithm, given: VecNormalize | None, already_wrapped: bool) -> list[Layer]:
    if not isinstance(given, VecNormalize | None):
        raise TypeError(f"vec_normalize must be a VecNormalize, such as VecNormalize.load gives, not {given!r:.60}.")
    judge_unseen_wrappers(model)
    known = wrapping_of(model)
    if known is None and model.env is not None and not already_wrapped:
        raise ValueError(
            "The model's SubprocVecEnv has been closed, so its wrappers are not known. Export before closing it or, if "
            "none of them changes observations or actions, pass already_wrapped=True."
        )
    layers = [layer for layer in known or () if layer.kind != REWARDS]
    normalizing = next((layer for layer in describe([given] if given else []) if layer.kind == NORMALIZE), None)
    if normalizing is not None:
        names = [layer.name for layer in layers]
        if normalizing.name in names:
            place = names.index(normalizing.name)
        else:
            place = len(names)
        if place < len(names):
            seen = layers[place].observation_space
        else:
            seen = model.observation_space
        shapes = {key: part.shape for key, part in parts_of(seen).items()}
        if any(shapes.get(key) != mean.shape for key, (mean, _) in normalizing.scales().items()):
            raise ValueError(
                f"VecNormalize has statistics for {normalizing.observation_space}, but the model takes {seen}. "
                "Pass the one that it was trained with."
            )
        layers[place : place + 1] = [normalizing._replace(observation_space=seen)]
    check_has_statistics(model, layers)
    return layers


def _left_and_held(layers: list[Layer], kinds_held: list[str]) -> tuple[list[Layer], list[Layer]]:
    """A wrapper that the file cannot hold is left to the caller, and so are all that lie inside it."""
    n_left = len(layers)
    while n_left and layers[n_left - 1].kind in kinds_held:
        n_left -= 1
    return layers[:n_left], layers[n_left:]


def _mask_width(model: BaseAlgorithm) -> int | None:
    """For MultiDiscrete actions, the components' masks stand end to end unless the environment's are of all actions."""
    if not (needs_masks(model) or getattr(model, "is_masked", False)):
        return None
    if isinstance(model.action_space, spaces.MultiBinary):
        return 2 * int(np.prod(model.action_space.shape))
    if model.env is not None and isinstance(model.action_space, spaces.MultiDiscrete):
        for env in local_envs(model.env)[:1]:
            if env.has_wrapper_attr("action_masks") and model.num_timesteps:
                return np.size(env.get_wrapper_attr("action_masks")())
    return int(Actions(model.action_space).sizes.sum())


class Inputs:
    """
    :ivar parts: The space of each part of a raw observation.
    :ivar names: The name of each part's input, and last that of the mask's if it has one of its own.
    :ivar state_size: The length of the policy's memory. If it has one, ``memory_names`` follow those inputs.
    :ivar outputs: The names of the outputs.
    :ivar seeing: The layers that the file puts observations through, in that order.
    :ivar acting: Those that it puts actions through, in that order.
    :ivar left_out: The names of the wrappers that the caller applies.
    :ivar state_numbers: If it learned on a table with labels, the file's number for each state.
    :ivar action_numbers: Likewise.
    :ivar mask_width: The length of a mask, or None if the model takes none.
    :ivar mask_key: The part of the observation that is the mask, if one is.
    """

    def __init__(self, model: BaseAlgorithm, vec_normalize: VecNormalize | None, already_wrapped: bool) -> None:
        layers = _layers(model, vec_normalize, already_wrapped)
        kinds_held = [NORMALIZE, TRANSPOSE, RESCALE]
        if not already_wrapped:
            kinds_held.append(FLATTEN)
        before, self.seeing = _left_and_held([layer for layer in layers if layer.changes_observations], kinds_held)
        after, acting = _left_and_held([layer for layer in layers if layer.changes_actions], kinds_held)
        self.acting = acting[::-1]
        self.left_out = list(dict.fromkeys(layer.name for layer in before + after))
        if self.left_out and not already_wrapped:
            raise ValueError(
                f"The file cannot hold what {', '.join(self.left_out)} did to the model's observations or actions. "
                "If the program that runs the file will do that itself, pass already_wrapped=True."
            )
        if self.seeing:
            self.space = self.seeing[0].observation_space
        else:
            self.space = model.observation_space
        critic_keys = getattr(model.policy, "critic_keys", ())
        if isinstance(self.space, spaces.Dict):
            self.space = spaces.Dict([(key, part) for key, part in self.space.items() if key not in critic_keys])
        self.action_space = acting[0].action_space if acting else model.action_space
        self.parts = parts_of(self.space)
        self.labels = labels_of_model(model)
        self.state_numbers = None if before else numbers_of(self.labels.states)
        self.action_numbers = None if after else numbers_of(self.labels.actions)

        self.names = [name_of_input(key) for key in self.parts]
        self.mask_width = _mask_width(model)
        self.mask_key = None
        if self.mask_width and has_mask_part(self.space, model.action_space):
            self.mask_width = self.parts[MASK_KEY].shape[0]
            self.mask_key = MASK_KEY
        elif self.mask_width:
            self.names.append(MASK_KEY)
        self.state_size = state_size(model.policy)
        self.memory_names = [STATE, EPISODE_START] if self.state_size else []
        self.outputs = [OUTPUT, NEXT_STATE] if self.state_size else [OUTPUT]
        for name in self.names:
            if [*self.names, *self.memory_names, *self.outputs].count(name) > 1:
                raise ValueError(f"The file needs the name {name!r} for itself. Give that observation another key.")

    def sample(self, n_rows: int, action_space: spaces.Space) -> list[np.ndarray]:
        """An array for each of ``names``: over the whole space, but mostly where VecNormalize has seen observations."""
        rng = np.random.default_rng(0)
        arrays = {}
        scales: Any = self.seeing[0].scales() if self.seeing and self.seeing[0].kind == NORMALIZE else {}
        for key, part in self.parts.items():
            observations = Observations(part)
            low = observations.low
            high = observations.high
            shape = (n_rows, observations.n_dimensions)
            near = rng.normal(size=shape) * np.geomspace(0.03, 3, n_rows)[:, np.newaxis]
            is_bounded = np.isfinite(high - low)
            if key in scales:
                mean, deviation = scales[key]
                near = mean.ravel() + deviation.ravel() * near
                is_bounded = is_bounded & (rng.random((n_rows, 1)) < 0.2)
            start, span = np.nan_to_num([low, high - low + observations.whole], posinf=0, neginf=0)
            points = np.where(is_bounded, start + span * rng.random(shape), near)
            arrays[name_of_input(key)] = observations.restore(
                np.where(observations.whole, np.floor(points), points).clip(low, high)
            )
        if self.mask_width:
            masks = _random_masks(rng, n_rows, self.mask_width, action_space)
            if self.mask_key:
                arrays[MASK_KEY] = masks.astype(self.parts[MASK_KEY].dtype)
            else:
                arrays[MASK_KEY] = masks
        return [arrays[name] for name in self.names]


def name_of_input(key: Key) -> str:
    if key is None:
        return "observation"
    return f"observation_{key}" if isinstance(key, int) else key


def _random_masks(rng: np.random.Generator, n_rows: int, width: int, action_space: spaces.Space) -> np.ndarray:
    """Each allows at least one action."""
    is_binary = isinstance(action_space, spaces.MultiBinary)
    if is_binary:
        sizes = [2] * (width // 2)
    else:
        sizes = Actions(action_space).sizes.tolist()
    draws = [rng.random((n_rows, size)) for size in (sizes if sum(sizes) == width else [width])]
    return np.hstack([(each > 0.4) | (each == each.max(axis=1, keepdims=True)) for each in draws])
