"""A model's deterministic ``predict`` as one torch module, from raw observations to the environment's actions."""

from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.base.layers import FLATTEN, TRANSPOSE, Layer
from sb3_robust.common.spaces import Observations
from sb3_robust.export.array_scores import scores_of
from sb3_robust.export.inputs import Inputs, Key, parts_of
from sb3_robust.export.labels import Positions
from sb3_robust.export.memory import act_with_lstm
from sb3_robust.planning.mdp.model_actions import needs_masks
from sb3_robust.ppo.policy import HistoryPolicy

Parts = dict[Key, th.Tensor]
Actor = Callable[[Parts, th.Tensor | None, tuple[th.Tensor, ...]], tuple[th.Tensor, ...]]
"""From the parts of a batch as the policy sees them, the masks and any memory, to the actions and any next state."""


def _best_legal(scores: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    return (scores if masks is None else scores.masked_fill(~masks, -th.inf)).argmax(dim=1)


def _array_actor(policy: ArrayPolicy) -> Actor:
    scores = scores_of(policy)
    sizes = policy.actions.sizes
    indices = np.arange(policy.actions.n)
    actions = th.tensor(policy.actions.from_indices(indices).astype(np.int64))
    # For each action, where its components stand in a mask that has theirs end to end.
    places = th.tensor(np.stack(np.unravel_index(indices, sizes), axis=1) + np.cumsum(sizes) - sizes)
    n_places = int(sizes.sum()) if len(sizes) > 1 else None

    def act(parts: dict[Key, th.Tensor], masks: th.Tensor | None, _memory: Any) -> tuple[th.Tensor, ...]:
        points = th.cat([part.unsqueeze(1).flatten(1).double() for part in parts.values()], dim=1)
        if masks is not None and masks.shape[1] == n_places:
            masks = masks[:, places].all(dim=2)
        return (actions[_best_legal(scores(points), masks)],)

    return act


def _network_actor(policy: Any) -> Actor:
    space = policy.action_space
    takes_masks = needs_masks(policy)
    if isinstance(space, spaces.Box):
        low = th.tensor(space.low).float()
        high = th.tensor(space.high).float()
    else:
        low = None
        high = None

    def act(parts: dict[Key, th.Tensor], masks: th.Tensor | None, memory: Any) -> tuple[th.Tensor, ...]:
        observations: Any = parts.get(None, parts)
        if masks is not None and not takes_masks:  # RobustDQN
            return (_best_legal(policy.q_net(observations), masks),)
        if memory and isinstance(policy, HistoryPolicy):
            actions, *state = policy.act(observations, *memory)
        elif memory:
            actions, *state = act_with_lstm(policy, observations, *memory)
        else:
            given = {"action_masks": masks} if takes_masks else {}
            actions = policy._predict(observations, deterministic=True, **given)
            state = []
        actions = actions.reshape(-1, *space.shape)
        if low is not None and high is not None:
            if policy.squash_output:
                actions = low + 0.5 * (actions + 1.0) * (high - low)
            actions = th.minimum(th.maximum(actions, low), high)
        return actions, *state

    return act


def _flattened(part: th.Tensor, space: spaces.Space, precision: th.dtype) -> th.Tensor:
    """As ``gymnasium.spaces.flatten`` does, with discrete values one-hot."""
    columns = part.unsqueeze(1).flatten(1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return columns.to(precision)
    bounds = Observations(space)
    values = [th.arange(int(low), int(high) + 1) for low, high in zip(bounds.low, bounds.high, strict=True)]
    return th.cat([columns[:, [place]] == each for place, each in enumerate(values)], dim=1).to(precision)


def _seeing(layer: Layer, precision: th.dtype) -> Callable[[Parts], Parts]:
    """``layer.see``, in torch."""
    if layer.kind == TRANSPOSE:
        return lambda parts: parts | {key: parts[key].permute(0, 3, 1, 2) for key in layer.settings["keys"]}
    if layer.kind == FLATTEN:
        order = parts_of(layer.observation_space).items()
        return lambda parts: {None: th.cat([_flattened(parts[key], each, precision) for key, each in order], dim=1)}
    scales = {}
    for key, (mean, deviation) in layer.scales().items():
        rounded = th.tensor(mean, dtype=precision)
        # What rounding took from the mean matters where the deviation is tiny beside it.
        rest = th.tensor(mean - rounded.numpy(), dtype=precision)
        scales[key] = (rounded, rest, th.tensor(deviation, dtype=precision))
    limit = layer.settings["limit"]

    def normalize(parts: Parts) -> Parts:
        seen = dict(parts)
        for key in scales.keys() & parts.keys():
            mean, rest, deviation = scales[key]
            seen[key] = ((parts[key].to(precision) - mean - rest) / deviation).float().clamp(-limit, limit)
        return seen

    return normalize


def _rescaling(layer: Layer, precision: th.dtype) -> Callable[[th.Tensor], th.Tensor]:
    """``layer.rescale``, in torch."""
    numbers = (layer.settings["factor"], layer.settings["offset"], *layer.settings["bounds"])
    factor, offset, low, high = (th.tensor(each, dtype=precision) for each in numbers)
    return lambda actions: th.minimum(th.maximum(actions.to(precision) * factor + offset, low), high)


class PolicyModule(th.nn.Module):
    """
    Takes a tensor for each of ``inputs.names`` and ``inputs.memory_names``, and gives ``inputs.outputs``.

    :param dtype: That of the actions.
    :param precision: That in which the wrappers compute.
    """

    def __init__(self, model: BaseAlgorithm, inputs: Inputs, dtype: th.dtype, precision: th.dtype) -> None:
        super().__init__()
        self.inputs = inputs
        self.dtype = dtype
        self.seeing = [_seeing(layer, precision) for layer in inputs.seeing]
        self.acting = [_rescaling(layer, precision) for layer in inputs.acting]
        if inputs.state_numbers is not None:
            positions = Positions(inputs.state_numbers)
            self.seeing.insert(0, lambda parts: {None: positions(parts[None])})
        if inputs.action_numbers is not None:
            numbers = th.tensor(inputs.action_numbers)
            self.acting.append(lambda actions: numbers[actions])
        if isinstance(model.policy, ArrayPolicy):
            self.act = _array_actor(model.policy)
        else:
            # A copy, since tracing leaves its own tensors in a policy. deepcopy refuses one that has been trained.
            self.policy = cloudpickle.loads(cloudpickle.dumps(model.policy)).cpu()
            self.act = _network_actor(self.policy)
        self.eval()

    def forward(self, *given: th.Tensor) -> tuple[th.Tensor, ...]:
        tensors = given[: len(self.inputs.names)]
        memory = given[len(self.inputs.names) :]
        parts = dict(zip(self.inputs.parts, tensors, strict=False))
        masks = None
        if self.inputs.mask_width:
            masks = (tensors[-1] if self.inputs.mask_key is None else parts[self.inputs.mask_key]).bool()
        for see in self.seeing:
            parts = see(parts)
        actions, *state = self.act(parts, masks, memory)
        for change in self.acting:
            actions = change(actions)
        return actions.to(self.dtype), *state
