"""Makes an environment again with other keywords, beneath the wrappers that stand around it."""

import gymnasium as gym

from sb3_robust.envs.perturbation import Perturbation
from sb3_robust.envs.wrappers import layers_of, own_layers_of
from sb3_robust.perturbations.hardware import insert_fault
from sb3_robust.perturbations.parameters import find_settable, settable_values
from sb3_robust.perturbations.parameters.recipes import (
    Recipe,
    build_in_place,
    factory_recipe,
    keep_factory_recipe,
    recipes_and_spec,
)


def _shapes(env: gym.Env) -> list[int]:
    spaces = (env.observation_space, env.action_space)
    return [gym.spaces.flatdim(space) for space in spaces if space.is_np_flattenable]


def _split(outermost: gym.Wrapper, n_layers: int) -> tuple[gym.Wrapper, list[Perturbation]]:
    """The wrapper above the innermost layers, and the faults that were put among those from outside."""
    layers = layers_of(outermost)
    first = layers.index(own_layers_of(outermost)[-n_layers])
    part = layers[first:]
    added_within = [fault for layer in part if isinstance(layer, Perturbation) for fault in layer.added_faults()]
    faults = [layer for layer in part if isinstance(layer, Perturbation) and not layer.is_in_spec]
    return layers[first - 1], [fault for fault in faults if fault not in added_within]


def _close_and_drop(outermost: gym.Wrapper, n_layers: int) -> None:
    """Some engines hold one environment at a time, and hang up when it is dropped. That must not hit the next."""
    own_layers_of(outermost)[-n_layers].close()
    layers_of(outermost)[-2].env = gym.Env()


def _replace(outermost: gym.Wrapper, recipe: Recipe, keywords: dict[str, object]) -> None:
    is_of_factory = recipe is factory_recipe(outermost.unwrapped)
    if is_of_factory:
        taken_over = {}
    else:
        taken_over = recipes_and_spec(outermost.unwrapped)
    _close_and_drop(outermost, recipe.n_layers or 1)
    env = recipe.make(**keywords)
    above, faults = _split(outermost, recipe.n_layers or len(own_layers_of(env)))
    if is_of_factory:
        keep_factory_recipe(env, recipe)
    vars(env.unwrapped).update(taken_over)
    for fault in reversed(faults):
        env = insert_fault(env, fault)
    above.env = env


def _make(outermost: gym.Wrapper, recipe: Recipe, keywords: dict[str, object]) -> None:
    if recipe.make is type(outermost.unwrapped):
        build_in_place(outermost.unwrapped, keywords)
    else:
        _replace(outermost, recipe, keywords)


def _find_edits(outermost: gym.Wrapper, recipe: Recipe) -> dict[str, float]:
    """The numbers in which the environment differs from one that is newly made with the first keywords."""
    before = settable_values(outermost.unwrapped)
    _make(outermost, recipe, recipe.given)
    fresh = settable_values(outermost.unwrapped)
    edits = {name: value for name, value in before.items() if repr(fresh.get(name, value)) != repr(value)}
    altered = sorted(edits.keys() & recipe.given.keys())
    if recipe.is_inferred and altered:
        raise ValueError(
            f"{type(outermost.unwrapped).__name__} must be made again to shift {', '.join(recipe.changed)}, but its "
            f"attribute {altered[0]} does not show what it was made with. Register it, and make it with gym.make."
        )
    return edits


def remake(outermost: gym.Wrapper, recipe: Recipe) -> None:
    """Replace what the recipe made. Edits of the user's carry over, and other shifts are left to the caller."""
    shapes = _shapes(outermost.unwrapped)
    if recipe.edits is None:
        recipe.edits = _find_edits(outermost, recipe)
    _make(outermost, recipe, recipe.given | recipe.changed)
    recipe.is_stale = False
    if _shapes(outermost.unwrapped) != shapes:
        raise ValueError(
            f"With {recipe.changed}, the environment has observations or actions of another size, so no one policy "
            "can play it. Leave that keyword out of the ranges."
        )
    edited = [find_settable(outermost.unwrapped, name) for name in recipe.edits if name not in recipe.changed]
    for parameter in filter(None, edited):
        parameter.write(recipe.edits[parameter.name])
        parameter.settle()
