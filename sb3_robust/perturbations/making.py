"""Makes more environments from what a user gave: an id, a class, a function, or one that exists."""

import copy
from collections.abc import Callable
from functools import partial

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_robust.envs.global_streams import keeping_global_streams, seed_global_streams
from sb3_robust.envs.independence import MakeEnv, close_for_good, seeded_episode
from sb3_robust.envs.simulator import Simulator
from sb3_robust.envs.watching import are_equal
from sb3_robust.envs.wrappers import own_layers_of
from sb3_robust.perturbations.parameters import find_settable, settable_values
from sb3_robust.perturbations.parameters.recipes import make_with_recipe


def _made_with_edits(spec: EnvSpec, edits: dict[str, float]) -> gym.Env:
    env = gym.make(spec)
    for name, value in edits.items():
        parameter = find_settable(env.unwrapped, name)
        if parameter is not None:
            parameter.write(value)
            parameter.settle()
    return env


def _first_steps(env: gym.Env) -> tuple[object, ...]:
    with keeping_global_streams():
        seed_global_streams(0)
        return tuple(seeded_episode(env, 0))


def _maker_from_spec(env: gym.Env) -> MakeEnv | None:
    """The numbers that the user has changed since carry over. None if any other change shows in a seeded episode."""
    spec = env.spec
    if spec is None or any(wrapper.kwargs is None for wrapper in spec.additional_wrappers):
        return None
    own_steps = _first_steps(env)
    own_values = settable_values(env.unwrapped)
    is_repeatable = are_equal(own_steps, _first_steps(env))
    with gym.make(spec) as fresh:
        _first_steps(fresh)  # Then its state is alike too.
        values = settable_values(fresh.unwrapped)
    edits = {name: value for name, value in own_values.items() if repr(values.get(name, value)) != repr(value)}
    make = partial(_made_with_edits, spec, edits)
    with make() as copied:
        has_same_layers = [*map(type, own_layers_of(copied))] == [*map(type, own_layers_of(env))]
        is_alike = not is_repeatable or are_equal(own_steps, _first_steps(copied))
    return make if has_same_layers and is_alike else None


def maker_of(source: str | gym.Env | Callable[[], gym.Env]) -> MakeEnv | None:
    """
    A function that also works in another process, which may not know an id that a script has registered.

    It is None for an environment that cannot be made again. Only Simulators and what ``gym.make`` returned can.
    """
    if isinstance(source, gym.Env) and isinstance(source.unwrapped, Simulator):
        try:
            return partial(copy.deepcopy, copy.deepcopy(source))
        except TypeError:  # A wrapper holds something like an open file.
            return None
    if isinstance(source, gym.Env):
        return _maker_from_spec(source)
    if isinstance(source, str):
        first = gym.make(source)
        close_for_good(first)
        return partial(gym.make, first.spec or source)
    first = make_with_recipe(source)
    if not isinstance(first, gym.Env):
        raise TypeError(f"env must make a Gymnasium environment, but gave {first!r:.60}.")
    close_for_good(first)
    second = make_with_recipe(source)
    close_for_good(second)
    if first.unwrapped is second.unwrapped:
        raise ValueError("env must make a new environment on each call, but returns the same one.")
    return partial(make_with_recipe, source)
