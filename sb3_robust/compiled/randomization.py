"""DomainRandomization in compiled form, for Simulators and the classic physics."""

from typing import Any, NamedTuple

import numpy as np

from sb3_robust.compiled.physics.copies import SET_PARAMETER, Physics
from sb3_robust.compiled.stacks import Stack, StepwiseOnlyError
from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.pointers import address_of, caller, generator_address, generator_at
from sb3_robust.perturbations.draws import Draws, draw_next
from sb3_robust.perturbations.parameters.base import Parameter

_PARAMETER, _SLIP, _NOISE = range(3)
_call_set_parameter = caller(SET_PARAMETER)


class Randomization(NamedTuple):
    """Without a DomainRandomization, the arrays have no rows."""

    draws: Draws
    generators: np.ndarray
    factors: np.ndarray
    """``[env, name]``: what a draw is multiplied by."""
    targets: np.ndarray
    """``[env, name]``: what kind of thing a draw sets, and which of that kind."""
    set_parameter: int
    """The address of the physics' function, or 0 for a Simulator, from whose parameters nothing derives."""
    slip_probabilities: np.ndarray


def _target_of(target: Any, stack: Stack, physics: Physics | None) -> tuple[int, int]:
    if isinstance(target, Parameter):
        return _PARAMETER, (physics.names if physics else stack.core._names).index(target.name)
    return (_SLIP, stack.slips.index(target)) if target in stack.slips else (_NOISE, stack.noises.index(target))


def compile_randomization(stacks: list[Stack], physics: Physics | None, slips: np.ndarray) -> Randomization:
    randomized = [stack for stack in stacks if stack.randomization]
    shape = (len(randomized), len(randomized[0].randomization._targets) if randomized else 0)
    targets = [_target_of(each, stack, physics) for stack in randomized for each in stack.randomization._targets]
    return Randomization(
        Draws.start(np.zeros((*shape, 3)), np.zeros(len(randomized))),
        np.zeros(len(randomized), dtype=np.int64),
        np.array([stack.randomization._factors for stack in randomized], dtype=np.float64).reshape(shape),
        np.array(targets, dtype=np.int64).reshape(*shape, 2),
        address_of(physics.set_parameter, SET_PARAMETER) if physics and randomized else 0,
        slips,
    )


def load_draws(
    compiled: Randomization, env: int, wrapper: Any, physics: Physics | None, parameters: np.ndarray
) -> None:
    for rows, own in zip(compiled.draws, wrapper._draws, strict=True):
        rows[env] = own[0]
    compiled.generators[env] = generator_address(wrapper.generator)
    if physics:  # Setting the present draw again must change nothing, or the copy derives otherwise than the real one.
        again = parameters.copy()
        for (kind, index), value in zip(
            compiled.targets[env], compiled.draws.values[env] * compiled.factors[env], strict=True
        ):
            if kind == _PARAMETER:
                physics.set_parameter(again, index, value)
        if not np.array_equal(again, parameters):
            raise StepwiseOnlyError("the randomized parameters, or what derives from them, have been set by hand")


def store_draws(compiled: Randomization, env: int, wrapper: Any) -> None:
    for rows, own in zip(compiled.draws, wrapper._draws, strict=True):
        own[0] = rows[env]
    wrapper._apply_draw()


@inline
def randomize(compiled: Randomization, env: int, parameters: np.ndarray, noise_scales: np.ndarray) -> None:
    """What the wrapper's reset does before the environment's."""
    draw_next(compiled.draws, env, generator_at(compiled.generators[env]))
    for name in range(compiled.factors.shape[1]):
        kind, index = compiled.targets[env, name, 0], compiled.targets[env, name, 1]
        value = compiled.draws.values[env, name] * compiled.factors[env, name]
        if kind == _SLIP:
            compiled.slip_probabilities[env, index] = value
        elif kind == _NOISE:
            for entry in range(noise_scales.shape[1]):
                noise_scales[index, entry] = value
        elif compiled.set_parameter:
            _call_set_parameter(compiled.set_parameter, (parameters, index, value))
        else:
            parameters[index] = value
