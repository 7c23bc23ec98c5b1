"""Environments often share an object, such as a config. A shift first gives its environment a copy of its own."""

import copy
import gc
from enum import Enum
from logging import Logger
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType

import gymnasium as gym
import numpy as np

_NEVER_COPIED = (type, ModuleType, FunctionType, BuiltinFunctionType, Logger, Enum, np.dtype, np.generic)
_CONSTANTS = (str, bytes, Number, NoneType)


def _objects_within(value: object, core: gym.Env) -> set[int]:
    """The ids of all that can change, and that a value refers to by any route but through the environment."""
    seen, changeable, waiting = {id(core)}, set(), [value]
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, _NEVER_COPIED + _CONSTANTS):
            seen.add(id(each))
            if not isinstance(each, tuple | frozenset):
                changeable.add(id(each))
            waiting += gc.get_referents(each)
    return changeable


def _connected_attributes(core: gym.Env, first: str) -> list[str]:
    """Those that have an object in common with the first, directly or through others."""
    within = {name: _objects_within(getattr(core, name), core) for name in [first, *vars(core)]}
    connected = [first]
    for name in connected:
        connected += [
            other for other in within if other not in connected and not within[name].isdisjoint(within[other])
        ]
    return connected


def own_copy(core: gym.Env, path: str, holder: object) -> None:
    """
    Copy the object that holds a parameter, once, with all that is connected to it, so that their links stay.

    :param path: The parameter's dotted name.
    """
    if id(holder) in vars(core).get("_ids_of_own_copies", ()):
        return
    originals = {name: getattr(core, name) for name in _connected_attributes(core, path.partition(".")[0])}
    try:
        copies = copy.deepcopy(originals, {id(core): core})
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{path} lies in an object that cannot be copied ({error}), so a shift could reach other environments. "
            "Give the environment a property that reads and sets it, and shift that."
        ) from None
    for name, value in copies.items():
        setattr(core, name, value)
    vars(core)["_ids_of_own_copies"] = vars(core).get("_ids_of_own_copies", set()) | _objects_within(copies, core)
