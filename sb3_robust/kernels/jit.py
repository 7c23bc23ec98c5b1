"""How this package uses numba."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llvmlite import ir
from numba import njit, typeof, types
from numba.extending import intrinsic, overload

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they can do without reference counting, which would cost more than an update does.
_OPTIONS: Any = {"_nrt": False, "error_model": "numpy"}
_IMPLEMENTATIONS: dict[Callable[..., Any], dict[type, Callable[..., Any]]] = {}


def _digest_of_compiled_sources() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    return hashlib.sha256(b"".join(source for source in sources if b"kernels.jit import" in source)).hexdigest()[:12]


_DIGEST = _digest_of_compiled_sources()


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk."""
    # numba's cache watches only the function's own file, and would miss a change in what it calls.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return njit(nogil=True, **_OPTIONS)(function)


def for_types_of(compiled: Any, *arguments: Any) -> Callable[..., Any]:
    """A :func:`kernel` that does not work out its arguments' types on each call. They must stay those of these."""
    return compiled.compile(tuple(map(typeof, arguments)))


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    return njit(forceinline=True, **_OPTIONS)(function)


def generic(default: Function) -> Function:
    """
    Declare a function whose body is chosen at compile time by the class of its first argument, a NamedTuple.

    Passing functions as arguments would do the same, but numba cannot cache a kernel that takes them.
    """
    implementations = _IMPLEMENTATIONS[default] = {}

    @overload(default, strict=False, jit_options=_OPTIONS | {"forceinline": True})
    def choose(*arguments: Any) -> Callable[..., Any]:
        return implementations.get(arguments[0].instance_class, default)

    return default


def implements(declared: Callable[..., Any], owner: type) -> Callable[[Function], Function]:
    """Give the body of a :func:`generic` function for one class."""

    def register(function: Function) -> Function:
        _IMPLEMENTATIONS[declared][owner] = function
        return function

    return register


@intrinsic
def prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Start loading an entry of a flat array into the cache. It is only a hint, so the index may lie past the end."""

    def generate(target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = target.make_array(array)(target, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        for_reading, keep_close, is_data = word(0), word(3), word(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], shape)
        builder.call(function, [address, for_reading, keep_close, is_data])
        return target.get_dummy_value()

    return types.void(array, types.int64), generate
