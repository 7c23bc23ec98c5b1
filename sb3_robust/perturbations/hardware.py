"""Puts a fault next to the hardware, beneath the user's own wrappers, so that a history keeps its frames."""

from typing import Any

import gymnasium as gym

from sb3_robust.envs.perturbation import ActionPerturbation, Perturbation
from sb3_robust.envs.wrappers import layers_of, only_watches


def place_for(env: gym.Env, wrapper: Any, level: float) -> gym.Wrapper | None:
    """The innermost of the user's wrappers beneath which the fault fits, or None if it goes outside them all."""
    own = [layer for layer in layers_of(env)[:-1] if not (only_watches(layer) or isinstance(layer, Perturbation))]
    for layer in reversed(own) if wrapper.is_of_hardware else ():
        hides_masks = env.has_wrapper_attr("action_masks") and not layer.env.has_wrapper_attr("action_masks")
        if not (hides_masks and issubclass(wrapper, ActionPerturbation)):
            try:
                wrapper(layer.env, level)
            except ValueError:  # As for noise on a state that a wrapper turns into floats.
                continue
            return layer
    wrapper(env, level)
    return None


def with_fault(env: gym.Env, wrapper: Any, level: float) -> tuple[gym.Env, Perturbation]:
    """The outermost environment, and the new wrapper."""
    above = place_for(env, wrapper, level)
    fault = wrapper(env if above is None else above.env, level)
    fault.depth = sum(isinstance(layer, Perturbation) for layer in layers_of(env))
    fault.is_in_spec = False
    if above is None:
        return fault, fault
    above.env = fault
    return env, fault
