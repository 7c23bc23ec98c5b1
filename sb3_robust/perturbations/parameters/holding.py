"""Holds parameters at their values through a ``reset`` that would put back its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import gymnasium as gym


@contextmanager
def held_by(core: gym.Env, put_back: Callable[[], object]) -> Iterator[None]:
    """
    Call ``put_back`` before the environment reads any of its attributes.

    What ``reset`` derives from a parameter, and the first observation, then show the value that is held.
    """
    own_class = type(core)
    is_putting_back = False

    def read_attribute(env: gym.Env, name: str) -> object:
        nonlocal is_putting_back
        if not is_putting_back:
            is_putting_back = True
            try:
                put_back()
            finally:
                is_putting_back = False
        return own_class.__getattribute__(env, name)

    holding_class = type(own_class.__name__, (own_class,), {"__getattribute__": read_attribute, "__slots__": ()})
    object.__setattr__(core, "__class__", holding_class)
    try:
        yield
    finally:
        object.__setattr__(core, "__class__", own_class)
