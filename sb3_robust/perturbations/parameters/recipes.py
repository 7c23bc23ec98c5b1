"""How an environment was made, so that it can be made again with other keywords."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sb3_robust.envs.batched import Lanes, as_one_env
from sb3_robust.envs.wrappers import own_layers_of

# An unwrapped environment keeps its recipes under these names.
_OF_FACTORY = "_factory_recipe"
_OF_CONSTRUCTOR = "_constructor_recipe"
_KEPT_ON_REBUILDING = (_OF_FACTORY, _OF_CONSTRUCTOR, "spec", "_np_random", "_np_random_seed")
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(eq=False)
class Recipe:
    """
    A function or a class, and the keywords to call it with.

    :ivar given: The keywords that it was called with at first.
    :ivar defaults: Those that were left to their defaults.
    :ivar changed: Those that have been shifted since.
    :ivar is_stale: Whether the environment has yet to be made with those.
    :ivar n_layers: How many layers the last call gave, or None if that was not seen.
    :ivar is_inferred: Whether ``given`` was read from the attributes of an object whose call was not seen.
    :ivar edits: The numbers that the user changed after the first call, or None until those are known.
    """

    make: Callable[..., gym.Env]
    given: dict[str, object]
    defaults: dict[str, object]
    changed: dict[str, object] = field(default_factory=dict)
    is_stale: bool = False
    n_layers: int | None = None
    is_inferred: bool = False
    edits: dict[str, float] | None = None

    @property
    def keywords(self) -> dict[str, object]:
        return self.defaults | self.given | self.changed


def _arguments_of(make: Callable[..., object]) -> dict[str, object]:
    """From each named argument to its default. A class that takes ``**keywords`` has those of its bases too."""
    if isinstance(make, partial) and not make.args:
        return _arguments_of(make.func) | make.keywords
    if not isinstance(make, type):
        return _own_arguments(make)[0]
    arguments: dict[str, object] = {}
    for kind in make.__mro__:
        if "__init__" in vars(kind):
            own, passes_on = _own_arguments(partial(vars(kind)["__init__"], None))
            arguments = own | arguments
            if not passes_on:
                break
    return arguments


def _own_arguments(function: Callable[..., object]) -> tuple[dict[str, object], bool]:
    """The named arguments with their defaults, and whether it takes any others."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # It is built in.
        return {}, False
    named = {each.name: each.default for each in parameters if each.kind in _NAMED}
    return named, any(each.kind is each.VAR_KEYWORD for each in parameters)


def _defaults_of(make: Callable[..., object]) -> dict[str, object]:
    return {name: value for name, value in _arguments_of(make).items() if value is not inspect.Parameter.empty}


def _make_one(factory: Callable[..., gym.Env], /, **keywords: object) -> gym.Env:
    return as_one_env(factory(**keywords))


def make_with_recipe(factory: Callable[..., gym.Env]) -> gym.Env:
    """Call a user's function or class. The result remembers it, if it has keywords."""
    env = _make_one(factory)
    defaults = _defaults_of(factory)
    if defaults and isinstance(env, gym.Env):
        make: Callable[..., gym.Env]
        if isinstance(env, Lanes):
            make = partial(_make_one, factory)
        else:
            make = factory
        keep_factory_recipe(env, Recipe(make, {}, defaults, edits={}))
    return env


def keep_factory_recipe(env: gym.Env, recipe: Recipe) -> None:
    recipe.n_layers = len(own_layers_of(env))
    vars(env.unwrapped)[_OF_FACTORY] = recipe


def factory_recipe(core: gym.Env) -> Recipe | None:
    """That of the function or class that the user passed as ``env``."""
    return vars(core).get(_OF_FACTORY)


def _inferred_recipe(core: gym.Env) -> Recipe | None:
    """An object that was built by hand can be built again if it keeps each argument under that argument's name."""
    given = {}
    for name in _arguments_of(type(core)):
        holder = next((each for each in (name, f"_{name}") if hasattr(core, each)), None)
        if holder is None:
            return None
        given[name] = getattr(core, holder)
    return Recipe(type(core), given, {}, is_inferred=True)


def _registered_recipe(core: gym.Env) -> Recipe | None:
    entry_point = getattr(core.spec, "entry_point", None)
    if core.spec is None or entry_point is None:
        return None
    if isinstance(entry_point, str):
        make = load_env_creator(entry_point)
    else:
        make = entry_point
    return Recipe(make, dict(core.spec.kwargs), _defaults_of(make))  # type: ignore[arg-type]


def constructor_recipe(core: gym.Env) -> Recipe | None:
    """That of the unwrapped environment: its id's entry point, or else its class."""
    if _OF_CONSTRUCTOR not in vars(core):
        vars(core)[_OF_CONSTRUCTOR] = _registered_recipe(core) or _inferred_recipe(core)
    return vars(core)[_OF_CONSTRUCTOR]


def build_in_place(core: gym.Env, keywords: dict[str, object]) -> None:
    """Run the constructor again on the same object, which the user and the wrappers may refer to."""
    kept = {name: vars(core)[name] for name in _KEPT_ON_REBUILDING if name in vars(core)}
    core.close()
    vars(core).clear()
    type(core).__init__(core, **keywords)
    vars(core).update(kept)


def recipes_and_spec(core: gym.Env) -> dict[str, object]:
    """The attributes that an entry point's next environment takes over."""
    return {name: vars(core)[name] for name in (_OF_FACTORY, _OF_CONSTRUCTOR, "spec") if name in vars(core)}
