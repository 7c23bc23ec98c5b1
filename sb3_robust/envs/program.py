"""The three functions of an environment whose state is a vector, as kernels call them."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from numba import types

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.kernels.pointers import FLAGS, GENERATOR, INTEGERS, VECTOR, caller, generator_at

_PARAMETERS = types.Array(types.float64, 1, "C", readonly=True)
# The flag comes as a number, since a cast to bool would hide a reward that stands in its place.
_RESULT = types.UniTuple(types.float64, 2)
NO_FLAG = "The Simulator's step must return (reward, terminated) in that order, but the second is not True or False."
RESET = types.none(VECTOR, _PARAMETERS, GENERATOR)
LEGAL = types.none(VECTOR, _PARAMETERS, FLAGS)
# An action arrives as a number, as whole components, or as a vector of floats.
DISCRETE, MULTI_DISCRETE, BOX = range(3)
_ACTIONS = (types.int64, INTEGERS.copy(readonly=True), VECTOR)
STEPS = [_RESULT(VECTOR, action, _PARAMETERS, GENERATOR) for action in _ACTIONS]

_call_reset = caller(RESET)
_call_legal = caller(LEGAL)
_step_discrete, _step_multi_discrete, _step_box = map(caller, STEPS)


class DivergedError(ValueError):
    """A Simulator's state or reward is no longer finite."""


class Program(NamedTuple):
    """The functions' addresses."""

    reset: int
    step: int
    legal: int
    """0 if every action is legal."""
    action_form: int


def form_of(action_space: spaces.Space) -> int:
    if isinstance(action_space, spaces.Box):
        return BOX
    if isinstance(action_space, spaces.MultiDiscrete):
        return MULTI_DISCRETE
    return DISCRETE


@inline
def run_reset(program: Program, state: np.ndarray, parameters: np.ndarray, generator: int) -> None:
    for entry in range(len(state)):
        state[entry] = 0.0
    _call_reset(program.reset, (state, parameters, generator_at(generator)))


@inline
def run_step(
    program: Program, state: np.ndarray, whole: np.ndarray, real: np.ndarray, parameters: np.ndarray, generator: int
) -> tuple[float, bool]:
    """The action is ``real`` if it is from a Box, and otherwise the components in ``whole``."""
    rng = generator_at(generator)
    if program.action_form == DISCRETE:
        reward, flag = _step_discrete(program.step, (state, whole[0], parameters, rng))
    elif program.action_form == MULTI_DISCRETE:
        reward, flag = _step_multi_discrete(program.step, (state, whole, parameters, rng))
    else:
        reward, flag = _step_box(program.step, (state, real, parameters, rng))
    if flag != 0 and flag != 1:
        raise ValueError(NO_FLAG)
    return reward, flag == 1


@inline
def run_legal(program: Program, state: np.ndarray, parameters: np.ndarray, mask: np.ndarray) -> None:
    for action in range(len(mask)):
        mask[action] = False
    _call_legal(program.legal, (state, parameters, mask))


@inline
def is_sound(state: np.ndarray, point: np.ndarray, low: np.ndarray, high: np.ndarray, is_whole: bool) -> bool:
    """Whether the state holds no NaN, and its observation lies in the space."""
    is_inside = True
    for entry in range(len(state)):
        is_inside &= not np.isnan(state[entry])
    for entry in range(len(point)):
        is_inside &= np.isfinite(point[entry]) & (low[entry] <= point[entry] <= high[entry])
        is_inside &= not is_whole or point[entry] == np.floor(point[entry])
    return is_inside


# For the Simulator's own step and reset.


@kernel
def reset_once(address: int, state: np.ndarray, parameters: np.ndarray, generator: int) -> None:
    run_reset(Program(address, 0, 0, 0), state, parameters, generator)


@kernel
def step_once(
    address: int, form: int, state: np.ndarray, whole: np.ndarray, real: np.ndarray, parameters: np.ndarray, rng: int
) -> tuple[float, bool]:
    return run_step(Program(0, address, 0, form), state, whole, real, parameters, rng)


@kernel
def legal_once(address: int, state: np.ndarray, parameters: np.ndarray, mask: np.ndarray) -> None:
    run_legal(Program(0, 0, address, 0), state, parameters, mask)


# On vectors this short, NumPy's own checks would take ten times as long as the step.
@kernel
def clip_rounding(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """An agent that scales its actions in float32 can overshoot a bound. False if it is by more than rounding."""
    for entry in range(len(action)):
        inside = min(max(action[entry], low[entry]), high[entry])
        size = max(abs(low[entry]), abs(high[entry]))
        if not (math.isfinite(action[entry]) and abs(action[entry] - inside) <= 1e-6 * (size if size < np.inf else 1)):
            return False
        action[entry] = inside
    return True


@kernel
def is_sound_once(state: np.ndarray, point: np.ndarray, low: np.ndarray, high: np.ndarray, is_whole: bool) -> bool:
    return is_sound(state, point, low, high, is_whole)
