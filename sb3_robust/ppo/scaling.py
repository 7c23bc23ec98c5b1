"""The parts of a policy that scale its inputs, its rewards and its actions."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_robust.ppo.losses import sum_columns

LARGEST_SCORE = 10.0
# An input that varies by less than this share of its size shows only float32's rounding.
_LEAST_VARIATION = 3e-7
# The first episodes fail wildly. Were they to count in full, all that a good policy sees and earns would look tiny.
_INPUT_RECENCY = 8
_REWARD_RECENCY = 16
# Where rewards have died out, their scale must not shrink without end.
_LEAST_SHARE_OF_DEVIATION = 1e-4

Terms = tuple[th.Tensor, th.Tensor, th.Tensor]


class RunningMoments(nn.Module):
    """
    The mean and the variance of each column of the rows that it has been shown.

    :param recency: New rows weigh so many times what they would in a plain mean. So it is about the last
        ``1 / recency`` of the rows that count, however long the run.
    """

    mean: th.Tensor
    variance: th.Tensor
    count: th.Tensor

    def __init__(self, width: int, recency: float) -> None:
        super().__init__()
        self._recency = recency
        self.register_buffer("mean", th.zeros(width))
        self.register_buffer("variance", th.zeros(width))
        self.register_buffer("count", th.zeros(()))

    def update(self, rows: np.ndarray) -> None:
        """:param rows: They may have more columns, which are left out."""
        new_mean = np.zeros(len(self.mean))
        new_squares = np.zeros(len(self.mean))
        sum_columns(rows, new_mean, new_squares)
        old_mean = self.mean.cpu().numpy().astype(np.float64)
        old_count = self.count.item() / self._recency
        count = old_count + len(rows)
        distance = new_mean - old_mean
        squares = old_count * self.variance.cpu().numpy().astype(np.float64) + new_squares
        squares += distance**2 * old_count * len(rows) / count
        if not (squares / count < np.finfo(np.float32).max).all():
            raise ValueError("An observation or a return is too large to be scaled: its square must fit a float32.")
        self.mean.copy_(th.from_numpy(old_mean + distance * len(rows) / count))
        self.variance.copy_(th.from_numpy(squares / count))
        self.count.add_(len(rows))

    def copy_from(self, other: "RunningMoments") -> None:
        self.mean.copy_(other.mean)
        self.variance.copy_(other.variance)
        self.count.copy_(other.count)

    def varies(self) -> th.Tensor:
        return self.variance.sqrt() > _LEAST_VARIATION * self.mean.abs()


class InputScaling(RunningMoments):
    """
    Turns each input into its z-score. One that has never varied is 0, so that no unit plays a part.

    :param is_scaled: For each input, whether it is. The others pass as they are.
    """

    is_scaled: th.Tensor

    def __init__(self, is_scaled: np.ndarray) -> None:
        super().__init__(len(is_scaled), _INPUT_RECENCY)
        self.register_buffer("is_scaled", th.tensor(is_scaled))

    def terms(self) -> Terms:
        """For each input: what is subtracted, what it is then multiplied by, and where it is clipped."""
        factors = th.where(self.varies(), self.variance.rsqrt(), 0.0)
        return (
            th.where(self.is_scaled, self.mean, 0.0),
            th.where(self.is_scaled, factors, 1.0),
            th.where(self.is_scaled, LARGEST_SCORE, th.inf),
        )

    def forward(self, rows: th.Tensor) -> th.Tensor:
        """:param rows: They may end early, as the actor's do, or go on with entries that are not scaled."""
        width = min(rows.shape[1], len(self.mean))
        means, factors, limits = (each[:width] for each in self.terms())
        scores = th.minimum(th.maximum((rows[:, :width] - means) * factors, -limits), limits)
        if width < rows.shape[1]:
            return th.cat([scores, rows[:, width:]], dim=1)
        return scores


def undo_change_of_scale(layer: nn.Linear, old: Terms, new: Terms) -> None:
    """Change a layer that takes z-scores, so that it gives for the same raw inputs what it gave before."""
    width = min(layer.in_features, len(old[0]))
    old_means, old_factors, _ = (each[:width] for each in old)
    new_means, new_factors, _ = (each[:width] for each in new)
    weights = layer.weight.detach()[:, :width]
    layer.bias.detach().add_(weights @ ((new_means - old_means) * old_factors))
    weights.mul_(th.where(new_factors > 0, old_factors / new_factors, 1.0))


class RewardScaling(RunningMoments):
    """Of the running discounted return."""

    largest_variance: th.Tensor

    def __init__(self) -> None:
        super().__init__(1, _REWARD_RECENCY)
        self.register_buffer("largest_variance", th.zeros(1))

    def update(self, rows: np.ndarray) -> None:
        super().update(rows)
        self.largest_variance.clamp_(min=self.variance)
        self.variance.clamp_(min=_LEAST_SHARE_OF_DEVIATION**2 * self.largest_variance)

    @property
    def deviation(self) -> float:
        """What rewards are divided by."""
        if self.varies().item():
            return self.variance.sqrt().item()
        return abs(self.mean.item()) or 1.0


class ActionScaling(nn.Module):
    """
    Between the actor's units and those of a Box.

    :param is_unit: Whether the actor works in [-1, 1]. If not, it works in the Box's own units.
    :param centres_memory: Whether a memory holds the Box as [-1, 1]. If not, it divides by the larger bound.
    """

    low: th.Tensor
    high: th.Tensor
    """The bounds in the actor's units."""
    centre: th.Tensor
    half_range: th.Tensor
    """The environment gets ``centre + half_range * action``."""
    memory_offset: th.Tensor
    memory_gain: th.Tensor
    """A memory holds ``memory_offset + memory_gain * action``."""

    def __init__(self, space: spaces.Box, is_unit: bool, centres_memory: bool) -> None:
        super().__init__()
        low = space.low.astype(np.float64).ravel()
        high = space.high.astype(np.float64).ravel()
        zeros = np.zeros_like(low)
        ones = np.ones_like(low)
        middle = (low + high) / 2
        half_range = (high - low) / 2
        if is_unit:
            terms = {"low": -ones, "high": ones, "centre": middle, "half_range": half_range}
        else:
            terms = {"low": low, "high": high, "centre": zeros, "half_range": ones}
        origin = middle if centres_memory else zeros
        if centres_memory:
            size = half_range
        else:
            size = np.maximum(abs(low), abs(high))
        size = np.where(size > 0, size, 1.0)
        terms["memory_offset"] = (terms["centre"] - origin) / size
        terms["memory_gain"] = terms["half_range"] / size
        for name, values in terms.items():
            self.register_buffer(name, th.tensor(values, dtype=th.float32), persistent=False)

    def _clipped(self, actions: th.Tensor) -> th.Tensor:
        return th.minimum(th.maximum(actions, self.low), self.high)

    def for_env(self, actions: th.Tensor) -> th.Tensor:
        return self.centre + self.half_range * self._clipped(actions)

    def for_memory(self, actions: th.Tensor) -> th.Tensor:
        return self.memory_offset + self.memory_gain * self._clipped(actions)
