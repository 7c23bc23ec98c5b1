"""What a compiled copy of an environment consists of, and the check that it is a true one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from sb3_robust.envs.program import DISCRETE, RESET, STEPS, Program
from sb3_robust.kernels.pointers import VECTOR, address_of

SET_PARAMETER = types.none(VECTOR, types.int64, types.float64)
_CHECKED_EPISODES = 3
_CHECKED_STEPS = 20
_VERDICTS: dict[Any, bool] = {}


class Physics(NamedTuple):
    env_class: type
    reset: Any
    step: Any
    read_parameters: Callable[[Any], Sequence[Any]]
    names: tuple[str, ...]
    """Of the parameters that can be shifted."""
    set_parameter: Any
    """A kernel ``(parameters, index of a name, value)``, which also sets what derives from that."""
    n_dimensions: int
    n_actions: int
    n_states: int
    """The length of the environment's own ``state``."""
    n_derived: int = 0
    """How many entries of the observation come before the environment's own ``state``."""

    def program(self) -> Program:
        return Program(address_of(self.reset, RESET), address_of(self.step, STEPS[DISCRETE]), 0, DISCRETE)

    def _agrees_with(self, core: Any, parameters: np.ndarray) -> bool:
        real = copy.copy(core)
        rng = np.random.default_rng(0)
        real.np_random = np.random.default_rng(0)
        real.render_mode = None
        parameters.flags.writeable = False
        self.program()

        def is_at(observation: np.ndarray) -> bool:
            same_state = np.array_equal(real.state, state[self.n_derived :])
            return same_state and np.array_equal(observation, state[: len(observation)].astype(np.float32))

        for episode in range(_CHECKED_EPISODES):
            observation, _ = real.reset()
            state = np.zeros(self.n_derived + self.n_states)
            self.reset(state, parameters, rng)
            for step in range(_CHECKED_STEPS):
                action = (step // (episode + 1)) % self.n_actions
                if not is_at(observation):
                    return False
                observation, reward, terminated, truncated, _ = real.step(action)
                if self.step(state, action, parameters, rng) != (reward, terminated) or truncated:
                    return False
                if terminated:
                    break
        return True

    def is_true_to(self, core: Any, is_randomized: bool = False) -> bool:
        """
        Another Gymnasium or another CPU may compute otherwise, so some steps are compared, once for each setting.

        :param is_randomized: Whether the setting changes with each episode. One then stands for all.
        """
        try:
            parameters = self.read_parameters(core)
            key = (type(core).step, type(core).reset, *([] if is_randomized else parameters), *map(type, parameters))
            if key not in _VERDICTS:
                _VERDICTS[key] = self._agrees_with(core, np.array(parameters, dtype=np.float64))
        except (AttributeError, TypeError, ValueError):  # Its attributes are not those that the copy knows.
            return False
        return _VERDICTS[key]
