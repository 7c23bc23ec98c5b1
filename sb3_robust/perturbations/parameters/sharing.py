"""Environments often share an object, such as a config. A shift first gives its environment a copy of its own."""

import copy
import gc
from enum import Enum
from logging import Logger
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType

import gymnasium as gym
import numpy as np

from sb3_robust.perturbations.parameters.recipes import Recipe

_NEVER_COPIED = (type, ModuleType, FunctionType, BuiltinFunctionType, Logger, Enum, np.dtype, np.generic)
_CONSTANTS = (str, bytes, Number, NoneType)


def _hangs_up(value: object) -> bool:
    """A copy of such an object would close their common connection as soon as either is dropped."""
    return hasattr(type(value), "__del__")


def _is_tied_to_another(value: object) -> bool:
    """Writing into a copy of it would not reach the connection, or the engine's memory that it is a view of."""
    return _hangs_up(value) or (isinstance(value, np.ndarray) and value.base is not None)


def _objects_within(value: object, core: gym.Env) -> dict[int, object]:
    """By id, all that can change, and that a value refers to by any route but through the environment."""
    seen = {id(core)}
    changeable = {}
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, _NEVER_COPIED + _CONSTANTS):
            continue
        seen.add(id(each))
        if not isinstance(each, tuple | frozenset):
            changeable[id(each)] = each
        if not _hangs_up(each):
            waiting += gc.get_referents(each)
    return changeable


def _connected_attributes(core: gym.Env, first: str, value: object) -> list[str]:
    """Those that have an object in common with the first, directly or through others."""
    attributes = {name: each for name, each in vars(core).items() if not isinstance(each, Recipe)}
    within = {name: _objects_within(each, core).keys() for name, each in (attributes | {first: value}).items()}
    connected = [first]
    for name in connected:
        for other in within:
            if other not in connected and not within[name].isdisjoint(within[other]):
                connected.append(other)
    return connected


def own_copy(core: gym.Env, path: str, first_step: object, holder: object) -> None:
    """
    Copy the object that holds a parameter, once, with all that is connected to it, so that their links stay.

    :param path: The parameter's dotted name.
    :param first_step: The environment's attribute at which that starts.
    """
    owned = vars(core).setdefault("_ids_of_own_copies", set())
    if id(holder) in owned or _is_tied_to_another(first_step) or _is_tied_to_another(holder):
        return
    names = _connected_attributes(core, path.partition(".")[0], first_step)
    originals = {name: getattr(core, name) for name in names}
    not_copied = {key: each for key, each in _objects_within(originals, core).items() if _hangs_up(each)}
    try:
        copies = copy.deepcopy(originals, {id(core): core, **not_copied})
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{path} lies in an object that cannot be copied ({error}), so a shift could reach other environments. "
            "Give the environment a property that reads and sets it, and shift that."
        ) from None
    for name, value in copies.items():
        declared = getattr(type(core), name, None)
        if not isinstance(declared, property) or declared.fset is not None:
            setattr(core, name, value)
    owned.update(_objects_within(copies, core))
