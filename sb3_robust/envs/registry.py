"""Carries Gymnasium's ids to another process, which has none of those that the user's script has registered."""

import pickle
from contextlib import suppress

import cloudpickle
import gymnasium as gym


def registered_specs() -> dict[str, bytes]:
    specs = {}
    for name, spec in gym.registry.items():
        with suppress(TypeError, ValueError, pickle.PicklingError):
            specs[name] = cloudpickle.dumps(spec)
    return specs


def register_specs(specs: dict[str, bytes]) -> None:
    for name, pickled in specs.items():
        with suppress(Exception):  # This process cannot import what it names, and may not need it.
            gym.registry[name] = cloudpickle.loads(pickled)
