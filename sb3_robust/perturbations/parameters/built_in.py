"""The parameters of Gymnasium's own environments, with what derives from them, and those of a Simulator."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, MountainCarEnv
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from sb3_robust.common import validation
from sb3_robust.common.classes import inherits_from
from sb3_robust.envs.simulator import Simulator
from sb3_robust.envs.table_env import TABLE_ENVS
from sb3_robust.perturbations.parameters.base import Gravity, Parameter, check_positive

# By name, since importing it needs Box2D.
_LANDER = "gymnasium.envs.box2d.lunar_lander.LunarLander"


class _OfSimulator(Parameter):
    def read(self) -> float:
        value = self.core.parameters[self.name]
        is_whole = self.name in self.core.whole_parameters and float(value).is_integer()
        return int(value) if is_whole else value

    def _write(self, value: float) -> None:
        self.core.parameters[self.name] = float(value)


class _Positive(Parameter):
    def check(self, value: float) -> None:
        check_positive(self.name, value)


class _CartPoleBody(_Positive):
    """The total mass and the pole's moment follow. What a subclass has added to them stays."""

    def __init__(self, core: CartPoleEnv, name: str) -> None:
        super().__init__(core, name)
        self._added_mass = core.total_mass - (core.masspole + core.masscart)
        if core.masspole:
            self._moment_factor = core.polemass_length / (core.masspole * core.length)
        else:
            self._moment_factor = 1.0

    def _write(self, value: float) -> None:
        super()._write(value)
        core = self.core
        core.total_mass = core.masspole + core.masscart + self._added_mass
        core.polemass_length = core.masspole * core.length * self._moment_factor


class _AcrobotLength(_Positive):
    """The link's centre of mass stays at the same share of its length."""

    def __init__(self, core: AcrobotEnv, name: str) -> None:
        super().__init__(core, name)
        self._centre = name.replace("LENGTH", "COM_POS")
        self._share = getattr(core, self._centre) / self.nominal

    def _write(self, value: float) -> None:
        super()._write(value)
        setattr(self.core, self._centre, self._share * value)


def _intended(outcomes: list[tuple]) -> tuple:
    """A slippery move lists the intended outcome between the two sideways ones."""
    return outcomes[len(outcomes) // 2]


def _slippery(row: dict[int, list[tuple]], rate: float) -> dict[int, list[tuple]]:
    results = [_intended(row[action])[1:] for action in range(4)]
    sideways = (1.0 - rate) / 2.0
    return {
        action: [(sideways if turn else rate, *results[(action + turn) % 4]) for turn in (-1, 0, 1)]
        for action in range(4)
    }


def _edited_table(name: str) -> ValueError:
    return ValueError(f"{name} cannot be shifted: the environment's P has been edited, and the edits would be lost.")


class _SuccessRate(Parameter):
    def read(self) -> float:
        return float(_intended(self.core.P[int(self.core.initial_state_distrib.argmax())][0])[0])

    def check(self, value: float) -> None:
        validation.fraction(self.name, value)

    def _write(self, value: float) -> None:
        rate = self.read()
        for row in self.core.P.values():
            for action, usual in _slippery(row, rate).items():
                has_usual_ends = [each[1:] for each in row[action]] == [each[1:] for each in usual]
                if len(row[action]) > 1 and not (has_usual_ends and _intended(row[action])[0] == rate):
                    raise _edited_table(self.name)
        self.core.P = {state: _slippery(row, value) for state, row in self.core.P.items()}


class _TaxiChance(Parameter):
    def check(self, value: float) -> None:
        validation.fraction(self.name, value)

    def why_idle(self, value: float, others: Mapping[str, float]) -> str | None:
        is_on = self.core.fickle_passenger or "fickle_passenger" in others
        if is_on:
            return None
        return "fickle_passenger is off. Set it first."


def _is_rainy(core: TaxiEnv) -> bool:
    return any(len(outcomes) > 1 for row in core.P.values() for outcomes in row.values())


def _set_rain(core: Any, name: str, is_rainy: bool, probability: float) -> None:
    if TaxiEnv(is_rainy=_is_rainy(core), rainy_probability=core.rainy_probability).P != core.P:
        raise _edited_table(name)
    core.is_rainy = is_rainy
    core.rainy_probability = probability
    core.P = TaxiEnv(is_rainy=is_rainy, rainy_probability=probability).P


class _RainSwitch(Parameter):
    def read(self) -> bool:
        return _is_rainy(self.core)

    def _write(self, value: float) -> None:
        _set_rain(self.core, self.name, bool(value), self.core.rainy_probability)


class _RainChance(_TaxiChance):
    def why_idle(self, value: float, others: Mapping[str, float]) -> str | None:
        if _is_rainy(self.core) or "is_rainy" in others:
            return None
        return "is_rainy is off. Set it first."

    def _write(self, value: float) -> None:
        _set_rain(self.core, self.name, _is_rainy(self.core), value)


class _Wind(Parameter):
    """The lander's wind power, which also switches the wind on unless it is 0."""

    def __init__(self, core: Any, name: str) -> None:
        super().__init__(core, name)
        self._was_calm = not core.enable_wind

    @property
    def unshifted(self) -> float:
        return 0.0 if self._was_calm else self.nominal

    def read(self) -> float:
        return self.core.wind_power

    def _write(self, value: float) -> None:
        self.core.enable_wind = value != 0
        self.core.wind_power = value


class _WindPower(Parameter):
    def why_idle(self, value: float, others: Mapping[str, float]) -> str | None:
        is_on = self.core.enable_wind or "enable_wind" in others or "wind" in others
        if is_on:
            return None
        return "enable_wind is off. Set it first, or shift wind, which sets both."


# The first of each is the default.
_PARAMETERS: dict[type, dict[str, type[Parameter]]] = {
    CartPoleEnv: {
        **dict.fromkeys(("length", "masspole", "masscart"), _CartPoleBody),
        "force_mag": Parameter,
        "gravity": Gravity,
        "tau": _Positive,
    },
    MountainCarEnv: {"force": Parameter, "gravity": Gravity},
    AcrobotEnv: {
        **dict.fromkeys(("LINK_MASS_2", "LINK_MASS_1"), _Positive),
        **dict.fromkeys(("LINK_LENGTH_1", "LINK_LENGTH_2"), _AcrobotLength),
        **dict.fromkeys(("LINK_MOI", "dt"), _Positive),
    },
    FrozenLakeEnv: {"success_rate": _SuccessRate},
    CliffWalkingEnv: {"success_rate": _SuccessRate},
    TaxiEnv: {
        "is_rainy": _RainSwitch,
        "rainy_probability": _RainChance,
        "fickle_passenger": Parameter,
        "fickle_probability": _TaxiChance,
    },
}
_LANDER_PARAMETERS: dict[str, type[Parameter]] = {
    "gravity": Gravity,
    "wind": _Wind,
    "wind_power": _WindPower,
    "turbulence_power": _WindPower,
    "enable_wind": Parameter,
}


def parameters_of(core: gym.Env) -> dict[str, type[Parameter]]:
    """From each name to the class that reads and sets it."""
    if isinstance(core, Simulator):
        return dict.fromkeys(core.parameters, _OfSimulator)
    if inherits_from(core, _LANDER):
        return _LANDER_PARAMETERS
    return next((parameters for kind, parameters in _PARAMETERS.items() if isinstance(core, kind)), {})


def is_stock(core: gym.Env) -> bool:
    """Whether :func:`parameters_of` has all of its parameters. A subclass may have more."""
    return type(core) in (*_PARAMETERS, *TABLE_ENVS, Simulator)
