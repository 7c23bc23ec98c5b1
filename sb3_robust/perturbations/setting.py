"""The wrapper that puts an environment at a point of some ranges."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from sb3_robust.envs.perturbation import Perturbation, ResetResult
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.perturbations.hardware import with_fault
from sb3_robust.perturbations.parameters import find_parameter
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.ranges import Range
from sb3_robust.tables.layout import TransitionTable


class Target(NamedTuple):
    """What one of the ranges sets."""

    name: str
    thing: Parameter | Perturbation
    place: int
    """Of its range."""
    factor: float
    """What the range's value is multiplied by."""


def free_from_draws(env: gym.Env, names: Collection[str]) -> None:
    """A wrapper inside would otherwise overwrite what is set outside it."""
    for layer in layers_of(env):
        if isinstance(layer, Setting):
            layer.give_up(names)


class Setting(Perturbation):
    """Holds one value of each range. Shifts, grids and DomainRandomization all set values through it."""

    def __init__(self, env: gym.Env, checked: Sequence[Range], **arguments: Any) -> None:
        self.ranges = list(checked)
        free_from_draws(env, [name for each in checked for name in each.parameters or [each.name]])
        self.targets: list[Target] = []
        for place, each in enumerate(checked):
            for name in each.parameters:
                parameter = find_parameter(env.unwrapped, name)
                self.targets.append(
                    Target(name, parameter, place, float(parameter.nominal) if each.is_relative else 1.0)
                )
        # Parameters come first, since a perturbation may read them.
        for place, each in enumerate(checked):
            if each.wrapper is not None:
                env, fault = with_fault(env, each.wrapper, each.low)
                self.targets.append(Target(each.name, fault, place, 1.0))
        super().__init__(env, **arguments)

    def give_up(self, names: Collection[str]) -> None:
        """Leave these to a wrapper outside."""
        self.targets = [target for target in self.targets if target.name not in names]

    def _parameters(self) -> list[Parameter]:
        return [target.thing for target in self.targets if isinstance(target.thing, Parameter)]

    def move_to(self, values: Sequence[float]) -> "Setting":
        """Take a value for each range, from the next reset on."""
        for _, thing, place, factor in self.targets:
            if isinstance(thing, Parameter):
                thing.write(factor * values[place])
            else:
                thing._set_level(values[place])
        for parameter in self._parameters():
            parameter.settle()
        return self

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        # The environment may have put back values of its own, or built its model anew.
        undone = [each for each in self._parameters() if each.written is not None and each.read() != each.written]
        for parameter in undone:
            parameter.write(parameter.written or 0.0)
        for parameter in undone:
            parameter.settle()
        return result

    def _own_draw(self) -> list[tuple[str, float]]:
        return []

    def _privileged_draw(self) -> list[tuple[str, float]]:
        """For a critic, which asks through its VecEnv: the name and standard position of each draw."""
        return [pair for layer in layers_of(self) if isinstance(layer, Setting) for pair in layer._own_draw()]

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return table  # The environment's own has been rewritten.
