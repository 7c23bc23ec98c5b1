"""Dotted paths through attributes, dict keys and the entries of arrays and lists."""

import copy
import dataclasses
import inspect
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from numbers import Real

import gymnasium as gym
import numpy as np

# How far a listing looks. A longer path can still be named. A larger array, or dict with no names, is data.
_DEEPEST = 4
_MOST_ENTRIES = 200
_MOST_OBJECTS_OF_A_LIST = 8
_GYMNASIUMS_OWN = frozenset(dir(gym.Env))

Path = tuple[str, ...]


def is_number(value: object) -> bool:
    return isinstance(value, Real | np.bool_)


def _is_sequence(holder: object) -> bool:
    if isinstance(holder, np.ndarray):
        return holder.ndim > 0 and holder.dtype.kind in "biuf"
    return isinstance(holder, list | tuple)


def get(holder: object, key: Hashable) -> object:
    try:
        if hasattr(type(holder), "keys") and isinstance(holder, Mapping):  # The first test is far quicker.
            return holder[key]
        if isinstance(key, int) and isinstance(holder, np.ndarray | list | tuple):
            return holder[key]
        return getattr(holder, str(key))
    except Exception:  # Other people's attributes may compute anything. One that fails is no parameter.
        return None


def _is_settable(holder: object, name: str) -> bool:
    """A read-only property still leads to parameters if it gives the same object each time."""
    declared = getattr(type(holder), name, None)
    if not isinstance(declared, property) or declared.fset is not None:
        return True
    value = get(holder, name)
    return not (is_number(value) or isinstance(value, tuple)) and value is get(holder, name)


def _attribute_names(holder: object) -> list[str]:
    has_attributes = hasattr(holder, "__dict__") or hasattr(holder, "__slots__")
    if not has_attributes or inspect.ismodule(holder) or inspect.isroutine(holder):
        return []
    is_array = hasattr(type(holder), "__array__")
    is_box2ds = hasattr(type(holder), "thisown")
    is_mujocos = type(holder).__module__.startswith("mujoco")
    if isinstance(holder, gym.Space | type) or is_array or is_box2ds or is_mujocos:
        return []
    hidden = _GYMNASIUMS_OWN if isinstance(holder, gym.Env) else ()
    return [name for name in dir(holder) if not name.startswith("_") and name not in hidden]


def _steps_from(holder: object) -> dict[str, Hashable]:
    """From each step that a path can take to its key, index or attribute name."""
    if isinstance(holder, Mapping):
        return {str(key): key for key in holder if "." not in str(key)}
    if _is_sequence(holder):
        assert isinstance(holder, np.ndarray | list | tuple)
        names = getattr(holder, "_fields", range(len(holder)))
        return {str(name): index for index, name in enumerate(names)}
    return {name: name for name in _attribute_names(holder)}


def _can_take(holder: object, key: Hashable) -> bool:
    return isinstance(holder, Mapping) or not isinstance(key, str) or _is_settable(holder, key)


def keys_to(root: object, name: str) -> list[Hashable]:
    """The keys along a dotted name. It raises a KeyError if that leads to no number."""
    keys = []
    value = root
    for step in name.split("."):
        key = _steps_from(value)[step]
        if not _can_take(value, key):
            raise KeyError(name)
        keys.append(key)
        value = get(value, key)
    if not is_number(value):
        raise KeyError(name)
    return keys


def read_at(root: object, keys: list[Hashable]) -> object:
    value = root
    for key in keys:
        value = get(value, key)
    return value


def _with_entry(holder: object, key: Hashable, value: object) -> object:
    """The holder after the change. It is another object only if this one cannot take the value."""
    if isinstance(holder, MutableMapping):
        holder[key] = value
    elif isinstance(holder, Mapping):
        raise ValueError(f"{key} lies in a {type(holder).__name__}, which cannot be changed. Make it a dict.")
    elif isinstance(holder, tuple):
        entries = [value if index == key else entry for index, entry in enumerate(holder)]
        return getattr(holder, "_make", tuple)(entries)
    elif isinstance(holder, np.ndarray) and isinstance(key, int):
        if holder.dtype.kind in "iu" and np.any(np.mod(np.asarray(value), 1)):
            holder = holder.astype(np.float64)
        elif not holder.flags.writeable:
            holder = holder.copy()
        holder[key] = np.asarray(value)
    elif isinstance(holder, list) and isinstance(key, int):
        holder[key] = value
    elif dataclasses.is_dataclass(holder):
        object.__setattr__(holder, str(key), value)  # It may be frozen.
    else:
        setattr(holder, str(key), value)
    return holder


def write_at(root: object, keys: list[Hashable], value: object) -> object:
    """Change the root in place where that can be done, and return it."""
    if len(keys) > 1:
        inner = get(root, keys[0])
        value = write_at(inner, keys[1:], value)
        if value is inner:
            return root
    return _with_entry(root, keys[0], value)


def copied_with(root: object, keys: list[Hashable], value: object) -> object:
    """The root with another value at the end of the keys. Only the objects on the way there are copied."""
    if not keys:
        return value
    return _with_entry(copy.copy(root), keys[0], copied_with(get(root, keys[0]), keys[1:], value))


def _is_data(holder: object) -> bool:
    if isinstance(holder, Mapping):
        return len(holder) > _MOST_ENTRIES and not all(isinstance(key, str) for key in holder)
    if isinstance(holder, np.ndarray):
        return holder.size > _MOST_ENTRIES
    if isinstance(holder, list | tuple):
        return len(holder) > (_MOST_ENTRIES if holder and is_number(holder[0]) else _MOST_OBJECTS_OF_A_LIST)
    return False


def _walk(holder: object, path: Path, above: tuple[int, ...]) -> Iterator[tuple[Path, object]]:
    """Every number below ``holder``, with its path."""
    if len(path) == _DEEPEST or id(holder) in above or _is_data(holder):
        return
    for name, key in _steps_from(holder).items():
        if not _can_take(holder, key):
            continue
        value = get(holder, key)
        if is_number(value):
            yield (*path, name), value
        else:
            yield from _walk(value, (*path, name), (*above, id(holder)))


def numbers_in(root: object) -> dict[str, float]:
    """By their dotted names, the shortest first."""
    found = sorted(_walk(root, (), ()), key=lambda each: len(each[0]))
    return {".".join(path): value for path, value in found}  # type: ignore[misc]
