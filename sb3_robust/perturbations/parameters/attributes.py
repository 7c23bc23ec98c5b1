"""Any environment's numbers and switches, as its attributes hold them."""

import gymnasium as gym
import numpy as np

from sb3_robust.perturbations.parameters import paths
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.sharing import own_copy


class Attribute(Parameter):
    """Making one raises a KeyError if the path leads to no number."""

    def __init__(self, core: gym.Env, name: str) -> None:
        self._keys = paths.keys_to(core, name)
        super().__init__(core, name)

    def read(self) -> float:
        return paths.read_at(self.core, self._keys)  # type: ignore[return-value]

    def _write(self, value: float) -> None:
        holders = [paths.read_at(self.core, self._keys[:end]) for end in range(1, len(self._keys))]
        if holders:
            # A row of a matrix is only a view, so the first array on the way is what holds the number.
            holder = next((each for each in holders if isinstance(each, np.ndarray)), holders[-1])
            own_copy(self.core, self.name, holders[0], holder)
        self.write_in_place(value)

    def write_in_place(self, value: float) -> None:
        paths.write_at(self.core, self._keys, value)


def has_setter(core: gym.Env, name: str) -> bool:
    """Whether the environment has a property for it, and so sees to what follows from it."""
    declared = getattr(type(core), name, None)
    return isinstance(declared, property) and declared.fset is not None
