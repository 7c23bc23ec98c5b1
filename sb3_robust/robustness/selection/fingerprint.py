"""Checksums of settings, code and environments, so that a kept run is never reused after a change."""

import dis
import hashlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.common.user_code import is_users
from sb3_robust.envs.global_streams import keeping_global_streams, seed_global_streams
from sb3_robust.envs.independence import seeded_episode
from sb3_robust.envs.wrappers import layers_of
from sb3_robust.perturbations.parameters import list_parameters
from sb3_robust.perturbations.parameters.paths import is_number

_N_EPISODES = 3


def _names_read(code: CodeType) -> list[str]:
    """The outer variables that some code reads. One that it assigns or appends to is a tally, and no setting."""
    steps = list(dis.get_instructions(code))
    read = []
    tallies = set()
    for step, following in itertools.pairwise(steps):
        if step.opname.endswith(("_GLOBAL", "_DEREF", "_CLOSURE")):
            read.append(step.argval)
            if step.opname.startswith("STORE") or following.argval in ("append", "add"):
                tallies.add(step.argval)
    read += [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_read(inner)]
    return [name for name in dict.fromkeys(read) if name not in tallies]


def _parts_of_function(function: FunctionType) -> list[Any]:
    if function.__closure__:
        closure = inspect.getclosurevars(function).nonlocals
    else:
        closure = {}
    if is_users(function.__module__):
        outer = function.__globals__ | dict(closure)
    else:
        outer = dict(closure)
    values = [outer[name] for name in _names_read(function.__code__) if name in outer]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, values]


def _parts_of_module(module: Any) -> list[Any]:
    """The user's own module is known by its source, and by that of the user's modules that it draws on."""
    path = Path(getattr(module, "__file__", None) or "")
    if module.__name__ == "__main__" or not (is_users(module.__name__) and path.is_file()):
        return [module.__name__]
    used = [inspect.getmodule(each) for each in vars(module).values() if callable(each) or inspect.ismodule(each)]
    return [path.read_bytes(), *(each for each in used if each and is_users(each.__name__))]


def _parts_of(value: Any) -> list[Any]:
    if type(value).__module__.startswith("numba"):
        value = getattr(value, "py_func", value)
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, list | tuple | set | frozenset):
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        return list(value)
    if isinstance(value, np.ndarray):
        return [value.shape, value.tolist() if value.dtype == object else value.tobytes()]
    if isinstance(value, gym.Space):  # It has a random stream, which moves.
        return [repr(value)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return [*_parts_of_function(value), sys.modules.get(value.__module__)]
    if inspect.ismodule(value):
        return _parts_of_module(value)
    if isinstance(value, type):
        if not is_users(value.__module__):
            return [value.__module__, value.__qualname__]
        members = {name: each for name, each in vars(value).items() if inspect.isfunction(each) or name[0] != "_"}
        return [value.__bases__, members, sys.modules.get(value.__module__)]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    try:
        return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
    except Exception:  # It cannot be pickled, as a lock or an open file cannot, and so holds no setting.
        return []


def digest(*values: Any) -> str:
    """A checksum that is the same in another process. Pickles are not: they hold ids and line numbers."""
    checksum = hashlib.sha256()
    waiting = [values]
    seen: dict[int, Any] = {}  # It keeps them alive, so that no id comes up twice.
    while waiting:
        value = waiting.pop()
        if value is None or isinstance(value, str | bytes | int | float | complex):
            checksum.update(value if isinstance(value, bytes) else repr(value).encode())
        elif isinstance(value, tuple) or id(value) not in seen:
            seen[id(value)] = value
            parts = _parts_of(value)
            checksum.update(f"{type(value).__name__} of {len(parts)}".encode())
            waiting += parts
    return checksum.hexdigest()[:12]


def _traits_of(make_env: Callable[[], gym.Env]) -> dict[object, str]:
    """A checksum of each wrapper's numbers, of each parameter, and of some seeded steps."""
    with closing(make_env()) as env, keeping_global_streams():
        traits: dict[object, object] = dict(list_parameters(env).items())
        for depth, layer in enumerate(layers_of(env)):
            traits[depth] = type(layer)
            traits |= {(depth, name): value for name, value in vars(layer).items() if is_number(value)}
        traits["entry point"] = modules_named_in(getattr(env.unwrapped.spec, "entry_point", None))
        seed_global_streams(0)
        traits["seeded steps"] = [list(seeded_episode(env.unwrapped, seed)) for seed in range(_N_EPISODES)]
        return {name: digest(value) for name, value in traits.items()}


def fingerprint(make_env: Callable[[], gym.Env]) -> str:
    """What it makes shows a change in a data file, which the code does not. What differs each time is left out."""
    first = _traits_of(make_env)
    second = _traits_of(make_env)
    return digest(make_env, {name: value for name, value in first.items() if second.get(name) == value})


def modules_named_in(value: object) -> list[Any]:
    """The imported modules that a config or an entry point names, as for a ball or a callback."""
    names = re.findall(r"([\w.]+)[.:]\w+", repr(value))
    return [sys.modules[name] for name in names if name in sys.modules]
