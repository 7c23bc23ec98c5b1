"""The wrapper that puts an environment at a point of some ranges."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from sb3_robust.envs.perturbation import Perturbation, ResetResult
from sb3_robust.envs.wrappers import layers_of, reset_env
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.kernels.tables.layout import TransitionTable
from sb3_robust.perturbations.hardware import with_fault
from sb3_robust.perturbations.parameters import find_parameter
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.holding import held_by
from sb3_robust.perturbations.parameters.keywords import Keyword
from sb3_robust.perturbations.parameters.recipes import constructor_recipe, factory_recipe
from sb3_robust.perturbations.ranges import Range
from sb3_robust.perturbations.remaking import remake

_REMAKING_STREAM = 4


@dataclass(eq=False)
class Target:
    """
    What one of the ranges sets.

    :ivar thing: A parameter, a fault, or the target of a randomization inside whose draws this range multiplies.
    :ivar place: That of its range.
    :ivar factor: What the range's value is multiplied by.
    :ivar offset: What is then added.
    :ivar entries: The sensors or motors of a fault which get the value, or none for all.
    :ivar outer_factor: What the result is multiplied by, from a randomization outside.
    """

    name: str
    thing: "Parameter | Perturbation | Target"
    place: int
    factor: float = 1.0
    offset: float = 0.0
    entries: tuple[int, ...] = ()
    outer_factor: float = 1.0

    def take(self, value: float) -> None:
        value = self.outer_factor * (self.factor * value + self.offset)
        if isinstance(self.thing, Parameter):
            self.thing.write(value)
        elif isinstance(self.thing, Target):
            self.thing.outer_factor = value
        elif self.entries:
            self.thing.set_entries(list(self.entries), value)
        else:
            self.thing.set_level(value)


def settings_in(env: gym.Env) -> list["Setting"]:
    return [layer for layer in layers_of(env) if isinstance(layer, Setting)]


def free_from_draws(env: gym.Env, names: Collection[str]) -> None:
    """A wrapper inside would otherwise overwrite what is set outside it."""
    for setting in settings_in(env):
        setting.give_up(names)


class Setting(Perturbation):
    """Holds one value of each range. Shifts, grids and DomainRandomization all set values through it."""

    def __init__(self, env: gym.Env, checked: Sequence[Range], **arguments: Any) -> None:
        super().__init__(env, **arguments)
        self.targets: list[Target] = []
        self._faults: dict[str, Perturbation] = {}
        self._reset_undoes_values = False
        self._needs_seed = False
        self._seeds = spawn_generator(None)
        self._set_ranges(checked)
        self.depth = sum(isinstance(layer, Perturbation) for layer in layers_of(self.env))

    def _set_ranges(self, checked: Sequence[Range]) -> None:
        self.checked_ranges = list(checked)
        self.targets = []
        for place, each in enumerate(checked):
            for name in each.parameters:
                self.targets.append(self._target_of_parameter(name, place))
        # Parameters come first, since a perturbation may read them.
        # The level of one sensor or motor comes after that of all.
        for place, each in sorted(enumerate(checked), key=lambda pair: bool(pair[1].entries)):
            if each.wrapper is not None:
                self.targets.append(self._target_of_fault(each, each.wrapper, place))

    def _target_of_fault(self, each: Range, wrapper: type[Perturbation], place: int) -> Target:
        free_from_draws(self.env, [each.name])
        name = each.name.partition(".")[0]
        if name not in self._faults:
            level = wrapper.neutral_level if each.entries else each.low
            self.env, self._faults[name] = with_fault(self.env, wrapper, level)
        return Target(each.name, self._faults[name], place, entries=each.entries)

    def _target_of_parameter(self, name: str, place: int) -> Target:
        free_from_draws(self.env, [name])
        parameter = find_parameter(self.unwrapped, name)
        factor, offset = self.checked_ranges[place].terms_for(parameter)
        return Target(name, parameter, place, factor, offset)

    def added_faults(self) -> list[Perturbation]:
        return list(self._faults.values())

    def give_up(self, names: Collection[str]) -> None:
        """Leave these to a wrapper outside."""
        self.targets = [target for target in self.targets if target.name not in names]

    def parameters(self) -> list[Parameter]:
        return [target.thing for target in self.targets if isinstance(target.thing, Parameter)]

    def _restore_parameters(self) -> None:
        self._follow_new_core()
        shifted = [parameter for parameter in self.parameters() if parameter.written is not None]
        for parameter in shifted:
            parameter.write(parameter.unshifted)
        for parameter in shifted:
            parameter.settle()

    def move_to(self, values: Sequence[float]) -> "Setting":
        """Take a value for each range, from the next reset on."""
        self._follow_new_core()
        for target in self.targets:
            if isinstance(target.thing, Parameter | Target):
                target.take(values[target.place])
        self._remake_if_stale()
        for parameter in self.parameters():
            parameter.settle()
        for target in self.targets:
            if isinstance(target.thing, Perturbation):
                target.take(values[target.place])
        return self

    def _follow_new_core(self) -> None:
        core = self.unwrapped
        for parameter in self.parameters():
            parameter.core = core

    def _remake_if_stale(self) -> None:
        """The user's function comes first, since what it makes has a constructor of its own."""
        if not self.has_keywords():
            return
        for recipe_of in (factory_recipe, constructor_recipe):
            recipe = recipe_of(self.unwrapped)
            if recipe is None or not recipe.is_stale:
                continue
            settings = settings_in(self)
            for setting in settings:
                for parameter in setting.parameters():
                    parameter.core = None  # So that the old environment is dropped before the new one is made.
            remake(self, recipe)
            self._needs_seed = True
            self._take_over(settings)

    def has_keywords(self) -> bool:
        return any(isinstance(parameter, Keyword) for parameter in self.parameters())

    def _take_over(self, earlier_settings: list["Setting"]) -> None:
        """Put the new environment at the point at which the old one stood."""
        kept = [setting for setting in settings_in(self) if setting in earlier_settings]
        for setting in settings_in(self):
            if setting not in kept:
                setting.give_up([target.name for outer in kept for target in outer.targets])
        for setting in reversed(kept):
            setting._follow_new_core()
            _write_again([parameter for parameter in setting.parameters() if parameter.written is not None])
            for name, fault in setting._faults.items():
                if fault not in layers_of(self):
                    setting._adopt_fault(name, type(fault))

    def _adopt_fault(self, name: str, wrapper: type[Perturbation]) -> None:
        """The environment's own fault, whose level a range sets, has been made again with it."""
        self.env, self._faults[name] = with_fault(self.env, wrapper, wrapper.neutral_level)
        for target in self.targets:
            if isinstance(target.thing, wrapper):
                target.thing = self._faults[name]

    def _put_back_undone(self) -> bool:
        """The environment may have put back values of its own, or built its model anew. Return whether it had."""
        undone = [parameter for parameter in self.parameters() if parameter.is_undone()]
        _write_again(undone)
        return bool(undone)

    def _seed_for(self, seed: int | None) -> int | None:
        """An environment that has just been made has no random stream to go on from."""
        if not self.has_keywords():
            return seed
        if seed is not None:
            self._seeds = spawn_generator(seed, _REMAKING_STREAM)
        elif self._needs_seed:
            seed = int(self._seeds.integers(2**31))
        self._needs_seed = False
        return seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        seed = self._seed_for(seed)
        if not self._reset_undoes_values:
            result = reset_env(self.env, seed, options)
            self._follow_new_core()
            self._reset_undoes_values = self._put_back_undone()
            if not self._reset_undoes_values:
                return result
        with held_by(self.unwrapped, self._put_back_undone):
            result = reset_env(self.env, seed, options)
        self._follow_new_core()
        self._put_back_undone()
        return result

    def own_draw(self) -> list[tuple[str, float]]:
        return []

    def _privileged_draw(self) -> list[tuple[str, float]]:
        """For a critic, which asks through its VecEnv: the name and standard position of each draw."""
        return [pair for setting in settings_in(self) for pair in setting.own_draw()]

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        return table  # The environment's own has been rewritten.


def _write_again(parameters: list[Parameter]) -> None:
    for parameter in parameters:
        parameter.write(parameter.written or 0.0)
    for parameter in parameters:
        parameter.settle()
