"""A shift of one of the environment's own parameters."""

import gymnasium as gym
import numpy as np

from sb3_robust.common import validation
from sb3_robust.perturbations.parameters import default_parameter, find_parameters
from sb3_robust.perturbations.ranges import read_ranges
from sb3_robust.perturbations.setting import Setting, free_from_draws


class ParameterShift(Setting):
    """
    Changes a parameter of the environment itself, for good, along with the quantities that derive from it.

    :param env: The environment to change.
    :param scale: Multiplies the parameter, so 1 is no shift. For a switch, 0 is off and 1 is on.
    :param parameter: One of the names that :func:`list_parameters` gives, or a pattern for several. Gymnasium's classic
        environments and a Simulator have a default: the first.
    :param value: Sets the parameter, in place of ``scale``.
    :ivar distance: How far the parameter has moved or, of several, the one that has moved furthest.
    """

    def __init__(
        self, env: gym.Env, scale: float | None = None, parameter: str | None = None, *, value: float | None = None
    ) -> None:
        if (scale is None) == (value is None):
            raise ValueError("Give ParameterShift either a scale or a value.")
        argument, given = ("value", value) if scale is None else ("scale", scale)
        level = validation.number(argument, int(given) if isinstance(given, bool | np.bool_) else given)
        self.parameter = parameter or default_parameter(env.unwrapped)
        free_from_draws(env, [each.name for each in find_parameters(env.unwrapped, self.parameter, False)])
        fixed = read_ranges({str(self.parameter): (level, level, "shared")}, env, scale is not None)
        super().__init__(env, fixed, scale=scale, parameter=parameter, value=value)
        self.move_to([level])
        shifted = self.parameters()
        self.value = shifted[0].read()
        self.distance = max(abs(float(each.read()) - each.unshifted) for each in shifted)
