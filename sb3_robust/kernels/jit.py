"""How this package uses numba."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, typeof, types
from numba.core.base import BaseContext
from numba.extending import intrinsic, overload, register_jitable

from sb3_robust.kernels.cache import Function, cached

if config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("sb3_robust cannot run with NUMBA_DISABLE_JIT=1: parts of it exist only compiled. Unset it.")

# Kernels never allocate, so they can do without reference counting, which would cost more than an update does.
_OPTIONS: Any = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINE_OPTIONS = _OPTIONS | {"forceinline": True}
_IMPLEMENTATIONS: dict[Callable[..., Any], dict[type, Callable[..., Any]]] = {}
_ENTRY_POINTS: dict[Hashable, Callable[..., Any]] = {}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, or that another kernel calls by its address."""
    return cached(function, nogil=True, **_OPTIONS)


def _type_key(value: object) -> Hashable:
    """Equal only for values of one numba type, and far quicker to work out than that type."""
    if isinstance(value, tuple):
        return type(value), *map(_type_key, value)
    if type(value) is np.ndarray:
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable
    if isinstance(value, float):
        return float
    return typeof(value)


def for_types_of(compiled: Any, *arguments: object) -> Callable[..., Any]:
    """A :func:`kernel` that does not work out its arguments' types on each call. They must stay those of these."""
    key = (compiled, _type_key(arguments))
    if key not in _ENTRY_POINTS:
        _ENTRY_POINTS[key] = compiled.compile(tuple(map(typeof, arguments)))
    return _ENTRY_POINTS[key]


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it. Called from Python, it stays the plain function."""
    return register_jitable(**_INLINE_OPTIONS)(function)


def generic(default: Function) -> Function:
    """
    Declare a function whose body is chosen at compile time by the class of its first argument, a NamedTuple.

    Passing functions as arguments would do the same, but numba cannot cache a kernel that takes them.
    """
    implementations: dict[type, Callable[..., Any]] = {}
    _IMPLEMENTATIONS[default] = implementations

    @overload(default, strict=False, jit_options=_INLINE_OPTIONS)
    def choose(*arguments: Any) -> Callable[..., Any]:
        return implementations.get(arguments[0].instance_class, default)

    return default


def implements(declared: Callable[..., Any], *owners: type) -> Callable[[Function], Function]:
    """Give the body of a :func:`generic` function for some classes."""

    def register(function: Function) -> Function:
        _IMPLEMENTATIONS[declared].update(dict.fromkeys(owners, function))
        return function

    return register


@intrinsic
def prefetch(_context: object, array: Any, index: Any) -> Any:
    """Start loading an entry of a flat array into the cache. It is only a hint, so the index may lie past the end."""

    def generate(
        target: BaseContext, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        data = target.make_array(array)(target, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        for_reading = word(0)
        keep_close = word(3)
        is_data = word(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], shape)
        builder.call(function, [address, for_reading, keep_close, is_data])
        return target.get_dummy_value()

    return types.void(array, types.int64), generate
