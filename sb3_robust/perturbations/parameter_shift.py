"""A shift of one of the environment's own parameters."""

from typing import Any

import gymnasium as gym

from sb3_robust.common import validation
from sb3_robust.envs.perturbation import Effect, Perturbation, ResetResult
from sb3_robust.perturbations.parameters import default_parameter, find_parameter
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.probe import warn_if_idle, watching_reset
from sb3_robust.tables.layout import TransitionTable


class ParameterShift(Perturbation):
    """
    Changes a parameter of the environment itself, for good, along with the quantities that derive from it.

    :param env: The environment to change.
    :param scale: Multiplies the parameter, so 1 is no shift. For a switch, 0 is off and 1 is on.
    :param parameter: One of the names that :func:`list_parameters` gives. Gymnasium's classic environments and a
        Simulator have a default: the first.
    :param value: Sets the parameter, in place of ``scale``.
    :ivar distance: How far the parameter has moved.
    """

    effect = Effect.NOTHING
    _parameters: tuple[Parameter, ...] = ()  # One that an earlier release pickled has none.

    def __init__(
        self, env: gym.Env, scale: float | None = None, parameter: str | None = None, *, value: float | None = None
    ) -> None:
        super().__init__(env, scale=scale, parameter=parameter, value=value)
        if (scale is None) == (value is None):
            raise ValueError("Give ParameterShift either a scale or a value.")
        shifted = find_parameter(env.unwrapped, parameter or default_parameter(env.unwrapped))
        self._parameters = (shifted,)
        wanted: float
        if shifted.is_switch:
            wanted = value if scale is None else scale  # type: ignore[assignment]
        elif scale is None:
            wanted = validation.number("value", value)
        else:
            wanted = shifted.nominal * validation.number("scale", scale)
        shifted.check(wanted)
        warn_if_idle(shifted, [wanted])
        shifted.write(wanted)
        self.parameter, self.value = shifted.name, shifted.written
        self.distance = abs(float(wanted) - shifted.unshifted)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        with watching_reset(self._parameters):
            return super().reset(seed=seed, options=options)

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return table  # The environment's own has been rewritten.
