"""Gymnasium's spaces as the kernels see them: an observation is a point, and an action is an index."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

Observation = ArrayLike | Mapping[str, ArrayLike]
"""One observation or a batch, as a user may give it."""
Batch = np.ndarray | dict[str, np.ndarray]
"""Observations as SB3's own algorithms keep them."""
# Older environments write "no bound" as the largest float32, 3.4e38.
_UNBOUNDED_FROM = 1e38


def refuse_old_gym(space: object) -> None:
    if type(space).__module__.startswith("gym."):
        raise ValueError(f"{space} is a space of the old gym package. Build it with gymnasium.spaces.")


def refuse_rewards(rewards: np.ndarray) -> ValueError:
    return ValueError(f"The environment gave the rewards {rewards}. A reward must be finite, also as a float32.")


def _bounds(space: spaces.Space, key: str | int | None = None) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Discrete):
        low = np.array(space.start)
        high = np.array(int(space.start) + int(space.n) - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = space.start.astype(np.int64) + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low = np.zeros(space.shape)
        high = np.ones(space.shape)
    elif isinstance(space, spaces.Box):
        low = space.low
        high = space.high
    else:
        refuse_old_gym(space)
        part = "" if key is None else f", as in the part {key!r},"
        raise ValueError(
            f"Observations of {type(space).__name__}{part} are not supported. Use Discrete, MultiDiscrete, "
            "MultiBinary, Box, or a flat Tuple or Dict of those. gymnasium.wrappers.FilterObservation drops a part."
        )
    return low.astype(np.float64).ravel(), high.astype(np.float64).ravel()


def with_infinities(bounds: np.ndarray) -> np.ndarray:
    return np.where(np.abs(bounds) >= _UNBOUNDED_FROM, np.copysign(np.inf, bounds), bounds)


class Observations:
    """
    Turns observations into points, which are rows of float64 coordinates, and back.

    :ivar low: Each coordinate's lower bound, and ``high`` its upper one.
    :ivar discrete: For each coordinate, whether it comes from another space than a Box.
    :ivar whole: For each coordinate, whether it takes only whole numbers.
    :ivar finite: Whether all are discrete, so that the states can be counted.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._parts: dict[Any, Any] = {None: space}
        if isinstance(space, spaces.Dict):
            self._parts = dict(space.spaces)
        elif isinstance(space, spaces.Tuple):
            self._parts = dict(enumerate(space.spaces))
        self._bounds = {key: _bounds(part, key) for key, part in self._parts.items()}
        lows, highs = zip(*self._bounds.values(), strict=True)
        self._widths = [len(low) for low in lows]
        self.low = with_infinities(np.concatenate(lows))
        self.high = with_infinities(np.concatenate(highs))
        self.discrete = np.repeat([not isinstance(part, spaces.Box) for part in self._parts.values()], self._widths)
        self.whole = np.repeat([np.dtype(part.dtype).kind in "iub" for part in self._parts.values()], self._widths)
        self._images = [key for key, part in self._parts.items() if len(part.shape) == 3 and not isinstance(key, int)]
        self.n_dimensions = len(self.low)
        self.finite = bool(self.discrete.all())

    def flatten(self, observations: Any) -> np.ndarray:
        """The ``[n, n_dimensions]`` points of what a VecEnv gives, one observation or a batch."""
        if None in self._parts:
            return np.array(observations, np.float64, order="C").reshape(-1, self.n_dimensions)
        columns = zip(self._parts, self._widths, strict=True)
        return np.hstack([np.array(observations[key], np.float64).reshape(-1, width) for key, width in columns])

    def parse(self, observation: Any) -> tuple[np.ndarray, bool]:
        """Like :meth:`flatten`, for what a user gives. Also says whether it was a batch."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("This is the (observation, info) pair that env.reset() returns. Pass its first item.")
        try:
            for key in self._images:  # SB3 moves the channels of an image first, for training.
                from stable_baselines3.common.preprocessing import maybe_transpose  # It loads torch.

                image = maybe_transpose(np.asarray(observation if key is None else observation[key]), self._parts[key])
                observation = image if key is None else {**observation, key: image}
            batch = self._batch_shape(observation)
            return self.flatten(observation), batch != ()
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(
                f"The observation {observation!r:.80} is neither one from {self.space} nor a batch of them: {error}"
            ) from None

    def check(self, observation: Any) -> None:
        """Refuse NaN, infinity, and a discrete part that is out of range. One observation or a batch."""
        for key, part in self._parts.items():
            try:
                values = np.asarray(observation if key is None else observation[key])
                if isinstance(part, spaces.Box):
                    is_good = values.dtype.kind in "iub" or np.isfinite(values).all()
                else:
                    (low, high) = self._bounds[key]
                    values = values.reshape(-1, len(self._bounds[key][0]))
                    is_good = ((values >= low) & (values <= high) & (values % 1 == 0)).all()
            except (TypeError, ValueError, LookupError):
                is_good = False
            if not is_good:
                points = self.parse(observation)[0]
                inside = (points >= self.low) & (points <= self.high) & (points == np.floor(points))
                raise self.refuse(points[(np.isfinite(points) & (inside | ~self.discrete)).all(axis=1).argmin()])

    def _batch_shape(self, observation: Any) -> tuple[int, ...]:
        if isinstance(self.space, spaces.Dict):
            if not isinstance(observation, Mapping) or observation.keys() != self._parts.keys():
                raise ValueError(f"it must have the keys {list(self._parts)}.")
        elif isinstance(self.space, spaces.Tuple) and len(observation) != len(self._parts):
            raise ValueError(f"it must have {len(self._parts)} parts, and a batch is a tuple of arrays.")
        batches = set()
        for key, part in self._parts.items():
            shape = np.shape(observation if key is None else observation[key])
            if part.shape not in (shape, shape[1:]):
                raise ValueError(f"its shape is {shape}, not {part.shape} or that with a leading batch dimension.")
            batches.add(shape[: len(shape) - len(part.shape)])
        if len(batches) > 1:
            raise ValueError("its parts differ in batch size.")
        if batches != {()} and isinstance(self.space, spaces.Tuple) and not isinstance(observation, tuple):
            raise ValueError("a batch is a tuple of arrays, one for each part.")
        return batches.pop()

    def restore(self, points: np.ndarray) -> Any:
        """The batch of observations that ``points`` stand for."""
        columns = np.split(points, np.cumsum(self._widths)[:-1], axis=1)
        parts = {
            key: column.reshape(-1, *part.shape).astype(part.dtype)
            for (key, part), column in zip(self._parts.items(), columns, strict=True)
        }
        if isinstance(self.space, spaces.Tuple):
            return tuple(parts.values())
        return parts.get(None, parts)

    def restore_one(self, point: np.ndarray) -> Any:
        batch = self.restore(point[np.newaxis])
        if isinstance(batch, dict):
            return {key: part[0] for key, part in batch.items()}
        if isinstance(batch, tuple):
            return tuple(part[0] for part in batch)
        return batch[0]

    def refuse(self, point: np.ndarray) -> ValueError:
        shown = f"{point.tolist() if len(point) > 1 else point.item()!r:.300}"
        if not np.isfinite(point).all():
            return ValueError(f"The observation {shown} is not finite. The environment must not give NaN or infinity.")
        return ValueError(f"The observation {shown} lies outside {self.space}. Correct it, or the observation_space.")


class Actions:
    """Numbers the actions of a Discrete or MultiDiscrete space from 0, the last component changing fastest."""

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            refuse_old_gym(space)
            raise ValueError(
                f"Actions must be Discrete or MultiDiscrete, not {space}. For a Box of actions, use RobustSAC or "
                "RobustPPO. Or cut it into steps with gymnasium.wrappers.DiscretizeAction."
            )
        self.space: Any = space
        low, high = _bounds(space)
        self._starts = low.astype(np.int64)
        self.sizes = (high - low + 1).astype(np.int64)
        self.n = math.prod(self.sizes.tolist())
        self._are_indices = isinstance(space, spaces.Discrete) and space.start == 0 and space.dtype == np.int64

    def from_indices(self, indices: np.ndarray) -> np.ndarray:
        if self._are_indices:
            return indices.copy()
        components = np.stack(np.unravel_index(indices, self.sizes), axis=-1) + self._starts
        return components.reshape(-1, *self.space.shape).astype(self.space.dtype)

    def holds(self, components: np.ndarray) -> bool:
        places = components - self._starts
        return components.shape == self.sizes.shape and bool(((places >= 0) & (places < self.sizes)).all())

    def to_indices(self, actions: Any) -> np.ndarray:
        components = np.asarray(actions, np.int64).reshape(-1, len(self.sizes)) - self._starts
        if ((components < 0) | (components >= self.sizes)).any():
            raise ValueError(f"The policy gave an action outside {self.space}. Was it trained on this environment?")
        return np.ravel_multi_index(tuple(components.T), self.sizes)
