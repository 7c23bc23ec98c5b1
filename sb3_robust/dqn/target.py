"""The robust target for a batch of transitions."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_robust.base.worst_value import lowest_value
from sb3_robust.kernels.sets.action import slip_value
from sb3_robust.kernels.sets.global_ import jump_target
from sb3_robust.kernels.sets.interface import UncertaintySet

Network = Callable[[PyTorchObs], th.Tensor]


class Batch(NamedTuple):
    """Columns of shape ``[n, 1]``, and masks of shape ``[n, n_actions]`` or None."""

    observations: PyTorchObs
    masks: th.Tensor | None
    rewards: th.Tensor
    next_observations: PyTorchObs
    next_masks: th.Tensor | None
    terminated: th.Tensor
    discounts: th.Tensor | float


def state_values(
    valuer: Network, chooser: Network | None, observations: PyTorchObs, masks: th.Tensor | None, slip: float
) -> th.Tensor:
    """
    V, as ``[n, 1]``.

    :param chooser: For double Q-learning, the network that picks the best and the worst action.
    """
    q_values = valuer(observations)
    ranking = q_values if chooser is None else chooser(observations)

    def pick(extreme: Callable[..., tuple[th.Tensor, th.Tensor]], illegal: float) -> th.Tensor:
        values, actions = extreme(ranking if masks is None else ranking.masked_fill(~masks, illegal), 1, True)
        return values if chooser is None else q_values.gather(1, actions)

    best = pick(th.max, -th.inf)
    if slip:
        return slip_value(slip, best, pick(th.min, th.inf))
    return best


def _joined(first: PyTorchObs, second: PyTorchObs) -> PyTorchObs:
    if isinstance(first, dict):
        return {key: th.cat([part, second[key]]) for key, part in first.items()}  # type: ignore[index]
    return th.cat([first, second])  # type: ignore[list-item]


def robust_targets(
    valuer: Network, chooser: Network | None, batch: Batch, uncertainty: UncertaintySet, any_terminated: bool
) -> tuple[th.Tensor, tuple[th.Tensor, ...]]:
    """The targets, and the values that were worked out on the way: the next states', and perhaps the states'."""
    if not uncertainty.jump:
        next_values = state_values(valuer, chooser, batch.next_observations, batch.next_masks, uncertainty.slip)
        return batch.rewards + batch.discounts * ((1 - batch.terminated) * next_values), (next_values,)
    # One pass over both, since a small network's time goes on the call.
    both = _joined(batch.next_observations, batch.observations)
    if batch.masks is None or batch.next_masks is None:
        masks = None
    else:
        masks = th.cat([batch.next_masks, batch.masks])
    next_values, values = state_values(valuer, chooser, both, masks, uncertainty.slip).chunk(2)
    going_on = (1 - batch.terminated) * next_values
    worst = lowest_value(next_values, batch.terminated, any_terminated, values)
    return jump_target(batch.discounts, uncertainty.jump, batch.rewards, going_on, worst), (next_values, values)
