"""Keeps compiled kernels on disk, and never takes a stale or a wrong one from there."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from numba import config, njit
from numba.core import event
from numba.core.caching import IndexDataCacheFile

Function = TypeVar("Function", bound=Callable[..., Any])


def files_with_kernels(package: Path) -> list[Path]:
    """The files that compiled code is made from: those that import the decorators of ``jit.py``, and that file."""
    files = []
    for path in sorted(package.rglob("*.py")):
        if path.name == "jit.py" or b"sb3_robust.kernels.jit import" in path.read_bytes():
            files.append(path)
    return files


def digest_of_sources(package: Path) -> str:
    """numba's cache watches only a kernel's own file, and would miss a change in what it calls or in its options."""
    sources = b"".join(path.read_bytes() for path in files_with_kernels(package))
    return hashlib.sha256(sources + repr(config.BOUNDSCHECK).encode()).hexdigest()[:12]  # type: ignore[attr-defined]


_DIGEST = digest_of_sources(Path(__file__).parent.parent)


class _Announcer(event.Listener):
    """Explains the one long wait, to someone who is watching."""

    has_spoken = False

    def on_start(self, started: event.Event) -> None:
        is_ours = started.data["dispatcher"].py_func.__qualname__.endswith(_DIGEST)
        if is_ours and not self.has_spoken and sys.stderr is not None and sys.stderr.isatty():
            self.has_spoken = True
            print("sb3_robust is compiling its kernels. That takes some seconds, once.", file=sys.stderr, flush=True)

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _Announcer())


class _KeyedFiles:
    """
    Stores each kernel with the types that it was compiled for, and checks them on loading.

    numba numbers a function's files without a lock. Two processes that compile it for different types at once, as a
    sweep's do, can take the same number, and its index then leads to the other's code for good.
    """

    def __init__(self, files: IndexDataCacheFile) -> None:
        self._files = files
        self.flush = files.flush

    def save(self, key: Hashable, compiled: object) -> None:
        # On a full disk the kernel still runs, and the next process compiles it again.
        with contextlib.suppress(OSError):
            self._files.save(key, (key, compiled))

    def load(self, key: Hashable) -> object:
        found_key, compiled = self._files.load(key) or (None, None)
        if found_key != key:
            return None
        return compiled


def cached(function: Function, **options: Any) -> Function:
    """Compile on first use with numba's ``options``, and keep the result on disk."""
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    try:
        dispatcher: Any = njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return njit(**options)(function)
    dispatcher._cache._cache_file = _KeyedFiles(dispatcher._cache._cache_file)
    return dispatcher
