"""DomainRandomization in compiled form, for Simulators and the classic physics."""

from typing import NamedTuple

import numpy as np

from sb3_robust.compiled.faults import Faults, set_level
from sb3_robust.compiled.physics.copies import SET_PARAMETER, Physics
from sb3_robust.compiled.stacks import Stack, StepwiseOnlyError
from sb3_robust.kernels.jit import inline
from sb3_robust.kernels.pointers import address_of, caller, generator_address, generator_at
from sb3_robust.perturbations.draws import Draws, draw_next
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.randomization import DomainRandomization
from sb3_robust.perturbations.setting import Target

_PARAMETER, _ACTUATOR, _SENSOR = range(3)
_call_set_parameter = caller(SET_PARAMETER)


class Randomization(NamedTuple):
    """Without a DomainRandomization, the arrays have no rows."""

    draws: Draws
    generators: np.ndarray
    terms: np.ndarray
    """``[env, target]``: what its range's draw is multiplied by, and what is then added."""
    # They share an array because a larger tuple is no longer kept in registers, which slows every step by a third.
    targets: np.ndarray
    """``[env, target]``: what kind of thing it is, which of that kind, the place of its range, and its entry."""
    set_parameter: int
    """The address of the physics' function, or 0 for a Simulator, from whose parameters nothing derives."""


def _row_of(target: Target, stack: Stack, physics: Physics | None) -> tuple[int, int, int, int]:
    if isinstance(target.thing, Parameter):
        names = physics.names if physics else stack.core.parameter_names
        return _PARAMETER, names.index(target.name), target.place, -1
    if len(target.entries) > 1:
        raise StepwiseOnlyError(f"{target.name} is one draw for several entries")
    entry = target.entries[0] if target.entries else -1
    if target.thing in stack.actuators:
        return _ACTUATOR, stack.actuators.index(target.thing), target.place, entry
    return _SENSOR, stack.sensors.index(target.thing), target.place, entry


def compile_randomization(stacks: list[Stack], physics: Physics | None) -> Randomization:
    randomized = [stack for stack in stacks if stack.randomization]
    first = randomized[0].randomization if randomized else None
    shape = (len(randomized), len(first.targets) if first else 0)
    rows = [_row_of(target, stack, physics) for stack in randomized for target in stack.randomization.targets]
    terms = [(target.factor, target.offset) for stack in randomized for target in stack.randomization.targets]
    return Randomization(
        Draws.start(
            np.zeros((len(randomized), len(first.checked_ranges) if first else 0, 3)), np.zeros(len(randomized))
        ),
        np.zeros(len(randomized), dtype=np.int64),
        np.array(terms, dtype=np.float64).reshape(*shape, 2),
        np.array(rows, dtype=np.int64).reshape(*shape, 4),
        address_of(physics.set_parameter, SET_PARAMETER) if physics and randomized else 0,
    )


@inline
def _value_of(compiled: Randomization, env: int, target: int) -> float:
    drawn = compiled.draws.values[env, compiled.targets[env, target, 2]]
    return drawn * compiled.terms[env, target, 0] + compiled.terms[env, target, 1]


def load_draws(
    compiled: Randomization, env: int, wrapper: DomainRandomization, physics: Physics | None, parameters: np.ndarray
) -> None:
    for rows, own in zip(compiled.draws, wrapper.draws, strict=True):
        rows[env] = own[0]
    compiled.generators[env] = generator_address(wrapper.generator)
    if physics:  # Setting the present draw again must change nothing, or the copy derives otherwise than the real one.
        again = parameters.copy()
        for target, (kind, index, _, _) in enumerate(compiled.targets[env]):
            if kind == _PARAMETER:
                physics.set_parameter(again, index, _value_of(compiled, env, target))
        if not np.array_equal(again, parameters):
            raise StepwiseOnlyError("the randomized parameters, or what derives from them, have been set by hand")


def store_draws(compiled: Randomization, env: int, wrapper: DomainRandomization) -> None:
    for rows, own in zip(compiled.draws, wrapper.draws, strict=True):
        own[0] = rows[env]
    wrapper.apply_draw()


@inline
def randomize(compiled: Randomization, env: int, parameters: np.ndarray, actuators: Faults, sensors: Faults) -> None:
    """What the wrapper's reset does before the environment's."""
    draw_next(compiled.draws, env, generator_at(compiled.generators[env]))
    for target in range(compiled.targets.shape[1]):
        kind = compiled.targets[env, target, 0]
        index = compiled.targets[env, target, 1]
        entry = compiled.targets[env, target, 3]
        value = _value_of(compiled, env, target)
        if kind == _ACTUATOR:
            set_level(actuators, env, index, entry, value)
        elif kind == _SENSOR:
            set_level(sensors, env, index, entry, value)
        elif compiled.set_parameter:
            _call_set_parameter(compiled.set_parameter, (parameters, index, value))
        else:
            parameters[index] = value
