"""CartPole: the equations of Barto, Sutton and Anderson (1983), as Florian (2005) corrected them."""

import math
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from sb3_robust.compiled.physics.copies import Physics
from sb3_robust.kernels.jit import kernel

_NAMES = ("gravity", "masspole", "length", "force_mag", "tau", "masscart")
_PLACES = (0, 1, 3, 5, 6, 12)


def _parameters(core: Any) -> list[Any]:
    body = [core.gravity, core.masspole, core.total_mass, core.length, core.polemass_length, core.force_mag, core.tau]
    rewards = [0.0, -1.0] if core._sutton_barto_reward else [1.0, 1.0]
    limits = [core.x_threshold, core.theta_threshold_radians]
    return [*body, *limits, core.kinematics_integrator == "euler", *rewards, core.masscart]


@kernel
def _set_parameter(parameters: np.ndarray, name: int, value: float) -> None:
    parameters[_PLACES[name]] = value
    pole_mass = parameters[1]
    length = parameters[3]
    cart_mass = parameters[12]
    parameters[2] = pole_mass + cart_mass
    parameters[4] = pole_mass * length


@kernel
def _reset(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    for entry in range(4):
        state[entry] = -0.05 + 0.1 * rng.random()


@kernel
def _step(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    gravity, pole_mass, mass, length, moment, push, tau = parameters[:7]
    track, tilt, is_explicit, pay, last_pay = parameters[7:12]
    place, speed, angle, spin = state
    cosine = math.cos(angle)
    sine = math.sin(angle)
    shared = ((push if action == 1 else -push) + moment * (spin * spin) * sine) / mass
    turning = (gravity * sine - cosine * shared) / (length * (4.0 / 3.0 - pole_mass * (cosine * cosine) / mass))
    state[1] = speed + tau * (shared - moment * turning * cosine / mass)
    state[3] = spin + tau * turning
    state[0] = place + tau * (speed if is_explicit else state[1])
    state[2] = angle + tau * (spin if is_explicit else state[3])
    has_fallen = abs(state[0]) > track or abs(state[2]) > tilt
    return last_pay if has_fallen else pay, has_fallen


CART_POLE = Physics(
    CartPoleEnv, _reset, _step, _parameters, _NAMES, _set_parameter, n_dimensions=4, n_actions=2, n_states=4
)
