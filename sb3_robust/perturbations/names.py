"""The names by which commands and ranges know the perturbations."""

import gymnasium as gym

from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.perturbations.actions import ActionSlip, DelayedAction, StuckAction
from sb3_robust.perturbations.actuators import ActionGain, ActionLag, ActionNoise
from sb3_robust.perturbations.jumps import RandomJump, WorstJump
from sb3_robust.perturbations.observations import DelayedObservation, ObservationBias, ObservationNoise
from sb3_robust.perturbations.parameters import find_parameter
from sb3_robust.perturbations.push import Push

PERTURBATIONS: dict[str, type[Perturbation]] = {
    "action_slip": ActionSlip,
    "stuck_action": StuckAction,
    "delayed_action": DelayedAction,
    "random_jump": RandomJump,
    "worst_jump": WorstJump,
    "observation_noise": ObservationNoise,
    "observation_bias": ObservationBias,
    "delayed_observation": DelayedObservation,
    "action_noise": ActionNoise,
    "action_gain": ActionGain,
    "action_lag": ActionLag,
    "push": Push,
}


def wrapper_named(name: str, env: gym.Env) -> type[Perturbation] | None:
    """The wrapper that the name stands for, or None if the environment has such a parameter. Others are refused."""
    try:
        find_parameter(env.unwrapped, name)
    except ValueError as error:
        if name in PERTURBATIONS:
            return PERTURBATIONS[name]
        raise ValueError(f"{error} Shifts that are no parameter: {', '.join(PERTURBATIONS)}.") from None
    return None
