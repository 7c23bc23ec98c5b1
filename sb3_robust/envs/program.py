"""The three functions of an environment whose state is a vector, as kernels call them."""

from typing import NamedTuple

import numpy as np
from numba import types

from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.pointers import FLAGS, GENERATOR, INTEGERS, VECTOR, caller, generator_at

_PARAMETERS = types.Array(types.float64, 1, "C", readonly=True)
# The flag comes as a number, since a cast to bool would hide a reward that stands in its place.
_RESULT = types.UniTuple(types.float64, 2)
NO_FLAG = "The Simulator's step must return (reward, terminated) in that order, but the second is not True or False."
RESET = types.none(VECTOR, _PARAMETERS, GENERATOR)
STEP = _RESULT(VECTOR, types.int64, _PARAMETERS, GENERATOR)
STEP_WITH_COMPONENTS = _RESULT(VECTOR, INTEGERS.copy(readonly=True), _PARAMETERS, GENERATOR)
STEP_WITH_VECTOR = _RESULT(VECTOR, VECTOR, _PARAMETERS, GENERATOR)
LEGAL = types.none(VECTOR, _PARAMETERS, FLAGS)
_call_reset, _call_legal = caller(RESET), caller(LEGAL)
_call_step, _call_step_with_components = caller(STEP), caller(STEP_WITH_COMPONENTS)
_call_step_with_vector = caller(STEP_WITH_VECTOR)


class Program(NamedTuple):
    """The functions' addresses."""

    reset: int
    step: int
    legal: int
    """0 if every action is legal."""
    takes_components: bool
    """Whether an action is a vector of whole numbers."""


@inline
def run_reset(program: Program, state: np.ndarray, parameters: np.ndarray, generator: int) -> None:
    for entry in range(len(state)):
        state[entry] = 0.0
    _call_reset(program.reset, (state, parameters, generator_at(generator)))


@inline
def run_step(
    program: Program, state: np.ndarray, action: np.ndarray, parameters: np.ndarray, generator: int
) -> tuple[float, bool]:
    if program.takes_components:
        reward, flag = _call_step_with_components(program.step, (state, action, parameters, generator_at(generator)))
    else:
        reward, flag = _call_step(program.step, (state, action[0], parameters, generator_at(generator)))
    if flag != 0 and flag != 1:
        raise ValueError(NO_FLAG)
    return reward, flag == 1


@inline
def run_step_with_vector(
    address: int, state: np.ndarray, action: np.ndarray, parameters: np.ndarray, generator: int
) -> tuple[float, float]:
    """For a Box of actions. The caller checks the flag."""
    return _call_step_with_vector(address, (state, action, parameters, generator_at(generator)))


@inline
def run_legal(program: Program, state: np.ndarray, parameters: np.ndarray, mask: np.ndarray) -> None:
    for action in range(len(mask)):
        mask[action] = False
    _call_legal(program.legal, (state, parameters, mask))
