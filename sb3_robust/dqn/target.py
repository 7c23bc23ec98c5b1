"""The robust target for a batch of transitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th

from sb3_robust.sets.action import slip_value
from sb3_robust.sets.global_ import jump_target
from sb3_robust.sets.interface import UncertaintySet

Network = Callable[[Any], th.Tensor]


class Batch(NamedTuple):
    """Columns of shape ``[n, 1]``, and masks of shape ``[n, n_actions]`` or None."""

    observations: Any
    masks: th.Tensor | None
    rewards: th.Tensor
    next_observations: Any
    next_masks: th.Tensor | None
    terminated: th.Tensor
    discounts: Any


def state_values(valuer: Network, chooser: Network | None, observations: Any, masks: Any, slip: float) -> th.Tensor:
    """
    V, as ``[n, 1]``.

    :param chooser: For double Q-learning, the network that picks the best and the worst action.
    """
    q_values = valuer(observations)
    ranking = q_values if chooser is None else chooser(observations)

    def pick(extreme: Callable[..., Any], illegal: float) -> th.Tensor:
        values, actions = extreme(ranking if masks is None else ranking.masked_fill(~masks, illegal), 1, True)
        return values if chooser is None else q_values.gather(1, actions)

    best = pick(th.max, -th.inf)
    return slip_value(slip, best, pick(th.min, th.inf)) if slip else best


def lowest_value(next_values: th.Tensor, terminated: th.Tensor, any_terminated: bool, *others: th.Tensor) -> th.Tensor:
    """W: the lowest of ``others`` and of the next states that go on, and at most 0 once an episode has terminated."""
    lowest = th.cat([next_values.masked_fill(terminated > 0, th.inf), *others]).min()
    return lowest.clamp(max=0.0) if any_terminated else lowest


def robust_targets(
    valuer: Network, chooser: Network | None, batch: Batch, uncertainty: UncertaintySet, any_terminated: bool
) -> tuple[th.Tensor, tuple[th.Tensor, ...]]:
    """The targets, and the values that were worked out on the way: the next states', and perhaps the states'."""
    next_values = state_values(valuer, chooser, batch.next_observations, batch.next_masks, uncertainty.slip)
    going_on = (1 - batch.terminated) * next_values
    if not uncertainty.jump:
        return batch.rewards + batch.discounts * going_on, (next_values,)
    values = state_values(valuer, chooser, batch.observations, batch.masks, uncertainty.slip)
    worst = lowest_value(next_values, batch.terminated, any_terminated, values)
    return jump_target(batch.discounts, uncertainty.jump, batch.rewards, going_on, worst), (next_values, values)
