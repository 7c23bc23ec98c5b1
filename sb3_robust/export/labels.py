"""The whole numbers by which an exported file knows the states and actions of a table."""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_robust.envs.table_env import labels_of
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.kernels.tables.layout import Label, Labels


def labels_of_model(model: BaseAlgorithm) -> Labels:
    """This package's models keep them. For SB3's own, only the environment knows."""
    own = getattr(model, "labels", None)
    if isinstance(own, Labels):
        return own
    envs = local_envs(model.env) if model.env else []
    return labels_of(envs[0].unwrapped) if envs else Labels()


def _whole_number(label: Label) -> int | None:
    if not isinstance(label, int | float | np.number) or not float(label).is_integer():
        return None
    return int(label) if abs(int(label)) < 2**62 else None


def numbers_of(labels: Sequence[Label] | None) -> np.ndarray | None:
    """A whole number stands for itself. Other labels count on from the largest of those, or from 0."""
    if labels is None:
        return None
    numbers = [_whole_number(label) for label in labels]
    free = count(max((number for number in numbers if number is not None), default=-1) + 1)
    return np.array([next(free) if number is None else number for number in numbers], dtype=np.int64)


class Positions:
    """Finds each state's position by bisection, as ONNX has no search of its own."""

    def __init__(self, numbers: np.ndarray) -> None:
        self.order = th.tensor(np.argsort(numbers))
        self.ascending = th.tensor(np.sort(numbers))
        self.size = len(numbers)

    def __call__(self, states: th.Tensor) -> th.Tensor:
        place = th.zeros_like(states)
        for bit in reversed(range(self.size.bit_length())):
            further = (place + (1 << bit)).clamp(max=self.size - 1)
            place = th.where(self.ascending[further] <= states, further, place)
        # A state that does not exist gets an index out of range, on which the runtime fails.
        return self.order[th.where(self.ascending[place] == states, place, self.size)]
