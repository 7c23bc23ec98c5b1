"""
Acrobot: the equations in Sutton and Barto's book, by one Runge-Kutta step.

The state is the six entries of the observation, and then the two angles and their speeds.
"""

import math
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv
from numba import objmode

from sb3_robust.compiled.physics.copies import Physics
from sb3_robust.kernels.cache import cached
from sb3_robust.kernels.jit import inline, kernel

_GRAVITY = 9.8
_NAMES = ("LINK_LENGTH_1", "LINK_LENGTH_2", "LINK_MASS_1", "LINK_MASS_2", "LINK_MOI", "dt")
_PLACES = (2, -1, 0, 1, 8, 11)


def _parameters(core: Any) -> list[Any]:
    arm = core.LINK_LENGTH_1
    near = core.LINK_COM_POS_1
    far = core.LINK_COM_POS_2
    # The exponent is passed in, or the compiler would turn pow(x, 2) into x * x, which rounds otherwise.
    body = [core.LINK_MASS_1, core.LINK_MASS_2, arm, near, far, arm**2, near**2, far**2, core.LINK_MOI, 2.0]
    limits = [core.dt, core.MAX_VEL_1, core.MAX_VEL_2, core.torque_noise_max]
    left, none, right = core.AVAIL_TORQUE
    return [*body, core.book_or_nips == "nips", *limits, left, none, right]


@kernel
def _set_parameter(parameters: np.ndarray, name: int, value: float) -> None:
    if name < 2:  # The centre of mass stays in the middle of its link. Nothing else reads the second length.
        parameters[3 + name] = 0.5 * value
    if _PLACES[name] >= 0:
        parameters[_PLACES[name]] = value
    for length in range(2, 5):
        parameters[length + 3] = parameters[length] ** parameters[9]


def _single_precision_trigonometry(first: float, second: float) -> tuple[float, ...]:
    """NumPy has float32 routines of its own, whose last bit is not the C library's."""
    angles = np.array((first, second), dtype=np.float32)
    cosines = np.cos(angles).tolist()
    sines = np.sin(angles).tolist()
    return cosines[0], sines[0], cosines[1], sines[1]


@cached
def _reset(state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator) -> None:
    for entry in range(6, 10):
        state[entry] = np.float32(-0.1 + 0.2 * rng.random())
    first = state[6]
    second = state[7]
    with objmode(seen="UniTuple(float64, 4)"):
        seen = _single_precision_trigonometry(first, second)
    state[0], state[1], state[2], state[3] = seen
    state[4], state[5] = state[8], state[9]


@inline
def _rates(at: Any, torque: float, parameters: np.ndarray) -> tuple[float, float, float, float]:
    upper_mass, lower_mass, arm, near, far, arm_squared, near_squared, far_squared, inertia, two = parameters[:10]
    shoulder, elbow, shoulder_speed, elbow_speed = at
    cosine = math.cos(elbow)
    sine = math.sin(elbow)
    whole = upper_mass * near_squared + lower_mass * (arm_squared + far_squared + 2 * arm * far * cosine)
    whole = whole + inertia + inertia
    coupled = lower_mass * (far_squared + arm * far * cosine) + inertia
    lower_pull = lower_mass * far * _GRAVITY * math.cos(shoulder + elbow - math.pi / 2)
    pull = (
        -lower_mass * arm * far * elbow_speed**two * sine
        - 2 * lower_mass * arm * far * elbow_speed * shoulder_speed * sine
        + (upper_mass * near + lower_mass * arm) * _GRAVITY * math.cos(shoulder - math.pi / 2)
        + lower_pull
    )
    drive = torque + coupled / whole * pull
    if not parameters[10]:
        drive -= lower_mass * arm * far * shoulder_speed**two * sine
    elbow_rate = (drive - lower_pull) / (lower_mass * far_squared + inertia - coupled**two / whole)
    return shoulder_speed, elbow_speed, -(coupled * elbow_rate + pull) / whole, elbow_rate


@inline
def _ahead(at: Any, time: float, rates: Any) -> tuple[float, float, float, float]:
    return at[0] + time * rates[0], at[1] + time * rates[1], at[2] + time * rates[2], at[3] + time * rates[3]


@inline
def _wrapped(angle: float) -> float:
    if abs(angle) > 1e9:
        raise ValueError("Acrobot's angles have run away. Use a smaller dt, or milder parameters.")
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


@kernel
def _step(state: np.ndarray, action: int, parameters: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    dt, shoulder_limit, elbow_limit, noise = parameters[11:15]
    torque = parameters[15 + action]
    at = (state[6], state[7], state[8], state[9])
    if noise > 0:
        torque += -noise + 2 * noise * rng.random()
    first = _rates(at, torque, parameters)
    second = _rates(_ahead(at, dt / 2.0, first), torque, parameters)
    third = _rates(_ahead(at, dt / 2.0, second), torque, parameters)
    fourth = _rates(_ahead(at, dt, third), torque, parameters)
    at = _ahead(at, dt / 6.0, _ahead(_ahead(_ahead(first, 2.0, second), 2.0, third), 1.0, fourth))
    shoulder = _wrapped(at[0])
    elbow = _wrapped(at[1])
    state[0] = math.cos(shoulder)
    state[1] = math.sin(shoulder)
    state[2] = math.cos(elbow)
    state[3] = math.sin(elbow)
    state[4] = state[8] = min(max(at[2], -shoulder_limit), shoulder_limit)
    state[5] = state[9] = min(max(at[3], -elbow_limit), elbow_limit)
    state[6] = shoulder
    state[7] = elbow
    is_up = -state[0] - math.cos(elbow + shoulder) > 1.0
    return 0.0 if is_up else -1.0, is_up


ACROBOT = Physics(
    AcrobotEnv, _reset, _step, _parameters, _NAMES, _set_parameter, n_dimensions=6, n_actions=3, n_states=4, n_derived=6
)
