"""Recognises other libraries' objects without importing those libraries, and stands in for parts of them."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager


def class_path(instance: object) -> str:
    """The module and the name of an object's exact class."""
    return f"{type(instance).__module__}.{type(instance).__qualname__}"


def inherits_from(instance: object, *paths: str) -> bool:
    """``isinstance``, for classes that are given as :func:`class_path` spells them."""
    return any(f"{kind.__module__}.{kind.__qualname__}" in paths for kind in type(instance).__mro__)


def has_own_methods(instance: object) -> bool:
    """Whether a method has been replaced on the object."""
    kind: type = type(instance)
    return not _methods_of(kind).isdisjoint(vars(instance))


@functools.cache
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while, where a library offers no argument or method to override."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
