"""The one place that lists, reads and sets an environment's parameters, for shifts and ranges alike."""

import difflib
import fnmatch
import math
import re
from collections.abc import Callable
from contextlib import suppress

import gymnasium as gym

from sb3_robust.envs.simulator import Simulator
from sb3_robust.perturbations.parameters import attributes, built_in, keywords, mujoco_model, paths
from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.keywords import Keyword
from sb3_robust.perturbations.parameters.recipes import Recipe, constructor_recipe, factory_recipe, make_with_recipe

_N_LISTED = 20
_FOR_RENDERING = re.compile(
    r"^(mujoco_renderer\.|observation_structure\.|screen_|isopen$|camera_id$|default_camera_config\.)"
)


def list_parameters(env: gym.Env | str | Callable[[], gym.Env]) -> dict[str, float]:
    """
    All the parameters of an environment that can be shifted or given a range.

    :param env: An environment, its id, or a class or function that makes one.
    :return: ``{name: value}``. A name is a keyword that makes the environment, an attribute, a Simulator's parameter,
        a dotted path through attributes, dict keys and the entries of arrays, or a part of a MuJoCo model.
    """
    if isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env)):
        with gym.make(env) if isinstance(env, str) else make_with_recipe(env) as made:
            return list_parameters(made)
    if not isinstance(env, gym.Env):
        raise TypeError(f"list_parameters takes one Gymnasium environment or its id, not {type(env).__name__}.")
    core = env.unwrapped
    values = settable_values(core)
    recipes = [factory_recipe(core)]
    if isinstance(core, Simulator) or not built_in.is_stock(core):
        recipes.append(_constructor_recipe(core))
    for recipe in recipes:
        for name in keywords.values_of(core, recipe):
            if not _FOR_RENDERING.search(name):
                values[name] = find_parameter(core, name).read()
    return values


def settable_values(core: gym.Env) -> dict[str, float]:
    """The parameters that can be written into the environment as it stands."""
    values = {name: kind(core, name).read() for name, kind in built_in.parameters_of(core).items()}
    if not built_in.is_stock(core):
        own = mujoco_model.values_of(core) | paths.numbers_in(core)
        values |= {name: value for name, value in own.items() if name not in values and not _FOR_RENDERING.search(name)}
    return values


def default_parameter(core: gym.Env) -> str | None:
    """The one that a shift changes if it names none."""
    return next(iter(built_in.parameters_of(core)), None)


def find_settable(core: gym.Env, name: str) -> Parameter | None:
    """One of :func:`settable_values`, or one that lies too deep to be listed."""
    if name in built_in.parameters_of(core):
        return built_in.parameters_of(core)[name](core, name)
    if not built_in.is_stock(core):
        with suppress(KeyError):
            return attributes.Attribute(core, name)
    return mujoco_model.find(core, name)


def _constructor_recipe(core: gym.Env) -> Recipe | None:
    """What a Simulator's own class takes are no parameters, but the keywords of an id that makes one are."""
    if isinstance(core, Simulator) and core.spec is None:
        return None
    return constructor_recipe(core)


def _find_keyword(core: gym.Env, name: str) -> Keyword | None:
    """None also where setting the parameter is known to be enough."""
    is_built_in = name in built_in.parameters_of(core)
    for recipe_of in (factory_recipe, _constructor_recipe):
        try:
            keyword = Keyword(core, name, recipe_of)
        except KeyError:
            continue
        if isinstance(core, Simulator) and is_built_in:
            if keyword.only_sets_a_simulators_parameter():
                return None
            return keyword
        is_of_the_class = recipe_of is _constructor_recipe or keyword.recipe.make is type(core)
        if is_of_the_class and (is_built_in or attributes.has_setter(core, name)):
            return None
        return keyword
    return None


def find_parameter(core: gym.Env, name: str | None) -> Parameter:
    """The parameter of an unwrapped environment, or a ValueError with the nearest names."""
    if isinstance(name, str):
        parameter = _find_keyword(core, name) or find_settable(core, name)
        if parameter is not None:
            return parameter
    names = list(list_parameters(core))
    nearest = difflib.get_close_matches(str(name), names, n=3, cutoff=0.5)
    nearest += [each for each in names if str(name) in each.split(".") and each not in nearest][:3]
    guess = ""
    if nearest:
        guess = f" Did you mean {' or '.join(map(repr, nearest))}?"
    more = ""
    if len(names) > _N_LISTED:
        more = ", and more that list_parameters gives"
    raise ValueError(
        f"{type(core).__name__} has no parameter {name!r} to shift.{guess} "
        f"It has: {', '.join(names[:_N_LISTED]) or 'none'}{more}."
    )


def is_pattern(name: object) -> bool:
    return isinstance(name, str) and any(sign in name for sign in "*?[")


def find_parameters(core: gym.Env, name: str | None, are_multiplied: bool) -> list[Parameter]:
    """One by its name, or all that match a pattern. A pattern passes over those that no value could make act."""
    if not is_pattern(name) or name in list_parameters(core):
        parameter = find_parameter(core, name)
        if are_multiplied and parameter.nominal == 0 and not parameter.is_switch:
            raise ValueError(f"{name} is 0, so multiplying it changes nothing. Give it absolute values.")
        return [parameter]
    names = list(list_parameters(core))
    matches = [find_parameter(core, each) for each in names if fnmatch.fnmatchcase(each, str(name))]
    matches = [each for each in matches if each.is_in_patterns]
    if not matches:
        nearest = ", ".join(difflib.get_close_matches(str(name), names, n=3, cutoff=0)) or "none"
        raise ValueError(f"The pattern {name!r} matches no parameter. The nearest of list_parameters are: {nearest}.")
    together = dict.fromkeys(names, -math.inf)
    usable = [each for each in matches if (each.nominal or not are_multiplied) and not each.why_idle(0, together)]
    if not usable:
        first = matches[0]
        reason = first.why_idle(0, together) or "it is 0. Give absolute values."
        raise ValueError(f"{name!r} matches only parameters that are 0 or idle. For {first.name}, {reason}")
    return usable
