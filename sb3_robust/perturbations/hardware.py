"""Puts a fault next to the hardware, beneath the user's own wrappers, so that a history keeps its frames."""

import gymnasium as gym

from sb3_robust.envs.perturbation import ActionPerturbation, Perturbation
from sb3_robust.envs.wrappers import layers_of, only_watches


def place_for(env: gym.Env, wrapper: type[Perturbation], level: float) -> gym.Wrapper | None:
    """The innermost of the user's wrappers beneath which the fault fits, or None if it goes outside them all."""
    own = [layer for layer in layers_of(env)[:-1] if not (only_watches(layer) or isinstance(layer, Perturbation))]
    for layer in reversed(own) if wrapper.is_of_hardware else ():
        hides_masks = env.has_wrapper_attr("action_masks") and not layer.env.has_wrapper_attr("action_masks")
        if not (hides_masks and issubclass(wrapper, ActionPerturbation)):
            try:
                wrapper.at_level(layer.env, level)
            except ValueError:  # As for noise on a state that a wrapper turns into floats.
                continue
            return layer
    wrapper.at_level(env, level)
    return None


def entries_in(env: gym.Env, wrapper: type[Perturbation]) -> list[str]:
    """The sensors or motors that the fault would act on, at its place."""
    above = place_for(env, wrapper, wrapper.neutral_level)
    return wrapper.at_level(env if above is None else above.env, wrapper.neutral_level).entries()


def insert_fault(env: gym.Env, fault: Perturbation) -> gym.Env:
    """Move a fault into another environment. Return the outermost layer of that."""
    above = place_for(env, type(fault), fault.neutral_level)
    if above is None:
        fault.env = env
        return fault
    fault.env = above.env
    above.env = fault
    return env


def with_fault(env: gym.Env, wrapper: type[Perturbation], level: float) -> tuple[gym.Env, Perturbation]:
    """The outermost environment, and the wrapper that has the level."""
    for layer in layers_of(env):
        if isinstance(layer, wrapper) and layer.takes_levels_of_ranges:
            layer.set_level(level)
            return env, layer
    above = place_for(env, wrapper, level)
    fault = wrapper.at_level(env if above is None else above.env, level)
    fault.depth = sum(isinstance(layer, Perturbation) for layer in layers_of(env))
    fault.is_in_spec = False
    if above is None:
        return fault, fault
    above.env = fault
    return env, fault
