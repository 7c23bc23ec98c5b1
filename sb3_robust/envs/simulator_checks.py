"""Mistakes in a Simulator's functions that would train without an error, read from their bytecode."""

import dis
import itertools
import random
import warnings
from typing import Any

import numpy as np


def _draws_from_elsewhere(function: Any) -> bool:
    for load, following in itertools.pairwise(dis.get_instructions(function)):
        value = function.__globals__.get(load.argval) if load.opname == "LOAD_GLOBAL" else None
        if value is random or value is np.random or (value is np and following.argval == "random"):
            return True
    return False


def _rebinds(function: Any, name: str) -> bool:
    """Whether it assigns to the name, other than by an operator that works in place."""
    for before, store in itertools.pairwise(dis.get_instructions(function)):
        # From Python 3.13 on, one instruction may store a name and then load or store another.
        names = store.argval if isinstance(store.argval, tuple) else (store.argval,)
        stored = names[: store.opname.count("STORE_FAST") + store.opname.count("STORE_DEREF")]
        is_in_place = before.opname.startswith("INPLACE") or (before.opname == "BINARY_OP" and "=" in before.argrepr)
        if name in stored and not is_in_place:
            return True
    return False


def warn_of_mistakes(reset: Any, step: Any, legal: Any) -> None:
    for role, given, filled in (("reset", reset, 0), ("step", step, 0), ("legal", legal, 2)):
        function = getattr(given, "py_func", given)
        if not hasattr(function, "__code__") or hasattr(function, "__self__"):
            continue
        if _draws_from_elsewhere(function):
            warnings.warn(
                "The Simulator draws from np.random or random, so no seed repeats a run. Use rng.", stacklevel=3
            )
        for name in function.__code__.co_varnames[: function.__code__.co_argcount][filled : filled + 1]:
            if _rebinds(function, name):
                warnings.warn(
                    f"The Simulator's {role} assigns to {name} itself, which does not change the array that it was "
                    f"given. Write {name}[:] = ... instead.",
                    stacklevel=3,
                )
