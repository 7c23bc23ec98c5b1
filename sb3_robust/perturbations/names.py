"""The names by which commands and ranges know the perturbations."""

from collections.abc import Callable
from functools import partial

import gymnasium as gym

from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.perturbations.actions import ActionSlip, DelayedAction, StuckAction
from sb3_robust.perturbations.actuators import ActionGain, ActionNoise
from sb3_robust.perturbations.jumps import RandomJump, WorstJump
from sb3_robust.perturbations.observations import DelayedObservation, ObservationBias, ObservationNoise
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.parameters import find_parameter, list_parameters

# Environments often have a parameter of such a name, which then is what the name means.
_UNLESS_A_PARAMETER: dict[str, type[Perturbation]] = {
    "action_noise": ActionNoise,
    "action_gain": ActionGain,
    "observation_bias": ObservationBias,
    "delayed_observation": DelayedObservation,
}
PERTURBATIONS: dict[str, type[Perturbation]] = {
    "action_slip": ActionSlip,
    "stuck_action": StuckAction,
    "delayed_action": DelayedAction,
    "random_jump": RandomJump,
    "worst_jump": WorstJump,
    "observation_noise": ObservationNoise,
    **_UNLESS_A_PARAMETER,
}


def wrapper_named(name: str, env: gym.Env) -> type[Perturbation] | None:
    """The wrapper that the name stands for, or None if it is a parameter. Any other name is refused."""
    if name in PERTURBATIONS and not (name in _UNLESS_A_PARAMETER and name in list_parameters(env)):
        return PERTURBATIONS[name]
    try:
        find_parameter(env.unwrapped, name)
    except ValueError as error:
        raise ValueError(f"{error} Shifts that are no parameter: {', '.join(PERTURBATIONS)}.") from None
    return None


def perturbation_named(name: str, env: gym.Env) -> Callable[..., gym.Env]:
    """An ``(env, level) -> env``. A parameter's level multiplies it."""
    return wrapper_named(name, env) or partial(ParameterShift, parameter=name)
