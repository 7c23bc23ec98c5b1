"""Any environment's numbers and switches, by dotted paths through its attributes and dict keys."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.perturbations.parameters.base import Parameter
from sb3_robust.perturbations.parameters.sharing import own_copy

# How far a listing looks. A longer path can still be named. A larger dict with no names is data, such as a table.
_DEEPEST, _LARGEST_DICT = 4, 200
_GYMNASIUMS_OWN = frozenset(dir(gym.Env))


def _is_number(value: object) -> bool:
    return isinstance(value, Real | np.bool_)


def _names_in(holder: object) -> dict[str, Any]:
    """From each step that a path can take to its key or attribute name."""
    if isinstance(holder, Mapping):
        return {str(key): key for key in holder if "." not in str(key)}
    has_attributes = hasattr(holder, "__dict__") or hasattr(holder, "__slots__")
    if not has_attributes or inspect.ismodule(holder) or inspect.isroutine(holder):
        return {}
    is_array, is_box2ds = hasattr(type(holder), "__array__"), hasattr(type(holder), "thisown")
    if isinstance(holder, gym.Space | tuple | type) or is_array or is_box2ds:
        return {}
    hidden = _GYMNASIUMS_OWN if isinstance(holder, gym.Env) else ()

    def can_be_set(name: str) -> bool:
        declared = getattr(type(holder), name, None)
        return not isinstance(declared, property) or declared.fset is not None

    return {name: name for name in dir(holder) if not name.startswith("_") and name not in hidden and can_be_set(name)}


def _get(holder: Any, key: Any) -> Any:
    try:
        return holder[key] if isinstance(holder, Mapping) else getattr(holder, key)
    except Exception:  # Other people's attributes may compute anything. One that fails is no parameter.
        return None


def _is_data(holder: object) -> bool:
    is_large = isinstance(holder, Mapping) and len(holder) > _LARGEST_DICT
    return is_large and not all(isinstance(key, str) for key in holder)  # type: ignore[attr-defined]


def _walk(holder: object, path: tuple[str, ...], above: tuple[int, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value below ``holder``, with its path."""
    if len(path) == _DEEPEST or id(holder) in above or _is_data(holder):
        return
    for name, key in _names_in(holder).items():
        yield (*path, name), (value := _get(holder, key))
        if not _is_number(value):
            yield from _walk(value, (*path, name), (*above, id(holder)))


def values_of(core: gym.Env) -> dict[str, Any]:
    found = sorted((each for each in _walk(core, (), ()) if _is_number(each[1])), key=lambda each: len(each[0]))
    return {".".join(path): value for path, value in found}


class Attribute(Parameter):
    """Making one raises a KeyError if the path leads to no number."""

    def __init__(self, core: gym.Env, name: str) -> None:
        self._keys, value = [], core
        for step in name.split("."):
            self._keys.append(_names_in(value)[step])
            value = _get(value, self._keys[-1])
        if not _is_number(value):
            raise KeyError(name)
        super().__init__(core, name)

    def _holder(self) -> Any:
        return functools.reduce(_get, self._keys[:-1], self.core)

    def read(self) -> Any:
        return _get(self._holder(), self._keys[-1])

    def _write(self, value: float) -> None:
        if len(self._keys) > 1:
            own_copy(self.core, self.name, self._holder())
        self.write_in_place(value)

    def write_in_place(self, value: float) -> None:
        holder, key = self._holder(), self._keys[-1]
        if isinstance(holder, MutableMapping):
            holder[key] = value
        elif isinstance(holder, Mapping):
            raise ValueError(f"{self.name} lies in a {type(holder).__name__}, which cannot be changed. Make it a dict.")
        elif dataclasses.is_dataclass(holder):
            object.__setattr__(holder, key, value)  # It may be frozen.
        else:
            setattr(holder, key, value)
