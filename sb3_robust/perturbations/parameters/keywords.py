"""The numeric keywords of a function, a class or an id. The environment is made again when one changes."""

import dataclasses
from collections.abc import Callable, Mapping
from numbers import Integral

import gymnasium as gym
import numpy as np

from sb3_robust.envs.simulator import Simulator
from sb3_robust.perturbations.parameters import paths
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.recipes import Recipe

RecipeOf = Callable[[gym.Env], Recipe | None]


def _plain_keywords(core: gym.Env, recipe: Recipe | None) -> dict[str, object]:
    """Those that are numbers or hold some. Where one is None, the attribute of its name says what that stood for."""
    if recipe is None:
        return {}
    plain = {}
    for name, value in recipe.keywords.items():
        if value is None and paths.is_number(vars(core).get(name)):
            value = vars(core)[name]
        is_data = isinstance(value, Mapping | list | tuple | np.ndarray) or dataclasses.is_dataclass(value)
        if paths.is_number(value) or is_data:
            plain[name] = value
    return plain


def values_of(core: gym.Env, recipe: Recipe | None) -> dict[str, float]:
    return paths.numbers_in(_plain_keywords(core, recipe))


class Keyword(Parameter):
    """Making one raises a KeyError if there is no such keyword. Writing it only marks its recipe as stale."""

    def __init__(self, core: gym.Env, name: str, recipe_of: RecipeOf) -> None:
        self._recipe_of = recipe_of
        self._keys = paths.keys_to(_plain_keywords(core, recipe_of(core)), name)
        super().__init__(core, name)

    @property
    def recipe(self) -> Recipe:
        recipe = self._recipe_of(self.core)
        assert recipe is not None
        return recipe

    def read(self) -> float:
        return paths.read_at(_plain_keywords(self.core, self.recipe), self._keys)  # type: ignore[return-value]

    def _write(self, value: float) -> None:
        if value == self.read():
            return
        keyword = str(self._keys[0])
        self.recipe.changed[keyword] = paths.copied_with(self.recipe.keywords[keyword], self._keys[1:], value)
        self.recipe.is_stale = True

    def only_sets_a_simulators_parameter(self) -> bool:
        """Whether setting the Simulator's parameter of this name does all that the keyword does."""
        if isinstance(self.nominal, Integral):
            other_value = self.nominal + 1
        else:
            other_value = 1.01 * self.nominal + 0.001
        recipe = self.recipe
        try:
            made = [recipe.make(**recipe.given | {self.name: value}).unwrapped for value in (self.nominal, other_value)]
        except (TypeError, ValueError):
            return True
        first, other = made
        assert isinstance(first, Simulator) and isinstance(other, Simulator)
        has_same_rest = other.parameters == first.parameters | {self.name: other_value}
        return has_same_rest and other.program == first.program
