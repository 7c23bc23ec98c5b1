"""A shift of a physical parameter."""

from numbers import Real
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, MountainCarEnv
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv

from sb3_robust.common import validation
from sb3_robust.planning import FiniteMDP
from sb3_robust.robustness.perturbation import Perturbation

_SLIPPERY = (FrozenLakeEnv, CliffWalkingEnv)
# The first of each is the default.
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    CartPoleEnv: ("length", "masspole", "masscart", "force_mag", "gravity", "tau"),
    MountainCarEnv: ("force", "gravity"),
    AcrobotEnv: ("LINK_MASS_2", "LINK_MASS_1", "LINK_LENGTH_1", "LINK_LENGTH_2", "LINK_MOI", "dt"),
    _SLIPPERY: ("success_rate",),
}


def known_parameters(core: gym.Env) -> tuple[str, ...]:
    return next((names for kind, names in _PARAMETERS.items() if isinstance(core, kind)), ())


class ParameterShift(Perturbation):
    """
    Changes a parameter of the environment itself, for good, along with the quantities that derive from it.

    :param scale: Multiplies the parameter, so 1 is no shift.
    :param parameter: Its name. By default CartPole's ``length``, MountainCar's ``force``, Acrobot's ``LINK_MASS_2``,
        and the lake's or the cliff's ``success_rate``. In other environments, any numeric attribute.
    :param value: Sets the parameter, in place of ``scale``.
    """

    def __init__(
        self, env: gym.Env, scale: float | None = None, parameter: str | None = None, *, value: float | None = None
    ) -> None:
        super().__init__(env, scale=scale, parameter=parameter, value=value)
        if (scale is None) == (value is None):
            raise ValueError("Give ParameterShift either a scale or a value.")
        core: Any = env.unwrapped
        known = known_parameters(core)
        self.parameter = _checked_name(core, parameter or next(iter(known), None), known)
        nominal = _success_rate(core) if isinstance(core, _SLIPPERY) else getattr(core, self.parameter)
        self.value = validation.number("value", value) if scale is None else nominal * validation.number("scale", scale)
        if isinstance(core, _SLIPPERY):
            _set_success_rate(core, validation.fraction("success_rate", self.value))
            return
        if known and self.value <= 0 and not self.parameter.startswith(("force", "gravity")):
            raise ValueError(f"{self.parameter} must stay above 0, not {self.value}. A scale of 1 is no shift.")
        setattr(core, self.parameter, self.value)
        if isinstance(core, CartPoleEnv):
            core.total_mass = core.masspole + core.masscart
            core.polemass_length = core.masspole * core.length
        elif isinstance(core, AcrobotEnv):
            core.LINK_COM_POS_1, core.LINK_COM_POS_2 = core.LINK_LENGTH_1 / 2, core.LINK_LENGTH_2 / 2

    def _perturb_mdp(self, mdp: FiniteMDP) -> FiniteMDP:
        return mdp  # The environment's own table has been rewritten.


def _checked_name(core: Any, name: str | None, known: tuple[str, ...]) -> str:
    # A table is built once, so setting an attribute would change nothing.
    if not known and not hasattr(core, "P"):
        numeric = (each for each in dir(core) if each[0] != "_" and not each.startswith("np_random"))
        known = tuple(
            each for each in numeric if isinstance(found := getattr(core, each), Real) and type(found) is not bool
        )
    if name is None or name not in known:
        raise ValueError(
            f"{type(core).__name__} has no parameter {name!r} to shift. It has: {', '.join(known) or 'none'}."
        )
    return name


def _intended(outcomes: list[Any]) -> Any:
    """A slippery move lists the intended outcome between the two sideways ones."""
    return outcomes[len(outcomes) // 2]


def _success_rate(core: Any) -> float:
    return _intended(core.P[int(core.initial_state_distrib.argmax())][0])[0]


def _set_success_rate(core: Any, rate: float) -> None:
    sideways = (1.0 - rate) / 2.0
    for row in core.P.values():
        results = [_intended(row[action])[1:] for action in range(4)]
        for action in range(4):
            row[action] = [(sideways if turn else rate, *results[(action + turn) % 4]) for turn in (-1, 0, 1)]
