"""
Calls from a cached kernel to code that it has never seen: a user's function, or one of NumPy's generators.

The kernel holds only an address, so it is compiled once for all of them. This is the one file that relies on numba's
calling convention and on its layout of a Generator.
"""

import ctypes
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
from llvmlite import ir
from numba import njit, typeof, types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.np.random.generator_core import next_uint32

from sb3_robust.kernels.jit import inline

VECTOR = types.float64[::1]
INTEGERS = types.int64[::1]
FLAGS = types.boolean[::1]
GENERATOR: Any = typeof(np.random.default_rng(0))

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# Never emptied: a kernel may still hold the address of any of these.
_COMPILED: dict[Hashable, Callable[..., Any]] = {}


class CompileError(ValueError):
    """numba cannot compile a user's function."""


@functools.cache
def address_of(compiled: Any, signature: Signature) -> int:
    """Where a numba function starts, compiled for ``signature``. It holds in this process only: never save it."""
    if signature.args not in compiled.overloads:
        compiled.compile(signature)
    result = compiled.overloads[signature.args]
    assert result.signature == signature
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def caller(signature: Signature) -> Any:
    """Make ``call(address, arguments)`` for kernels. What the function raises passes through them."""

    @intrinsic
    def call(_context: object, address: Any, arguments: Any) -> Any:
        def generate(
            target: CPUContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]
        ) -> ir.Value:
            convention = target.call_conv
            shape = convention.get_function_type(signature.return_type, signature.args)
            given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, signature.args, strict=True)
            status, result = convention.call_function(
                builder,
                builder.inttoptr(values[0], shape.as_pointer()),
                signature.return_type,
                signature.args,
                [target.cast(builder, value, own_type, wanted_type) for value, own_type, wanted_type in given],
            )
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        return signature.return_type(types.int64, arguments), generate

    return call


def _names_in(code: CodeType) -> set[str]:
    """The globals and the attributes that some code names, in nested functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _fingerprint(function: FunctionType) -> bytes:
    """numba freezes the globals that a function reads, and modules' constants, so those are part of what it is."""
    names = sorted(_names_in(function.__code__))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [each for each in values if inspect.ismodule(each)]
    for module in modules:
        found = [vars(module)[name] for name in names if name in vars(module)]
        modules += [each for each in found if inspect.ismodule(each) and each not in modules]
        values += [each for each in found if not callable(each)]
    # A helper that is already compiled is not pickled: that would copy it.
    constants = [getattr(each, "py_func", each) for each in values if not inspect.ismodule(each)]
    return hashlib.sha256(cloudpickle.dumps((function.__defaults__, constants))).digest()


def compile_users(function: Callable[..., Any], signature: Signature) -> Any:
    """A user's function with every index checked, compiled once in a process. It may raise :class:`CompileError`."""
    plain = getattr(function, "py_func", function)
    name = getattr(plain, "__name__", repr(plain))
    if not inspect.isfunction(plain):
        raise CompileError(f"numba cannot compile {name}: it is not a plain function.")
    try:
        key = (plain.__code__, signature, _fingerprint(plain))
        if key not in _COMPILED:
            compiled = njit(boundscheck=True)(plain)
            compiled.compile(signature)
            compiled.disable_compile()
            _COMPILED[key] = compiled
    except Exception as error:  # numba's errors have no common base.
        lines = re.sub(r"\x1b\[\d*m", "", str(error)).splitlines()
        telling_lines = [line.strip() for line in lines if line.strip() and "mode pipeline" not in line]
        reason = " ".join(telling_lines[:3])
        raise CompileError(f"numba cannot compile {name}: {reason}") from None
    return _COMPILED[key]


def generator_address(generator: np.random.Generator) -> int:
    """That of NumPy's ``bitgen_t``. The caller keeps the generator alive."""
    return _capsule_pointer(generator.bit_generator.capsule, b"BitGenerator")


@intrinsic
def _generator_at(_context: object, address: Any) -> Any:
    def generate(target: CPUContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]) -> ir.Value:
        words = builder.inttoptr(values[0], cgutils.intp_t.as_pointer())
        generator = cgutils.create_struct_proxy(GENERATOR)(target, builder)
        bits_type = target.data_model_manager[GENERATOR].get_member_fe_type("bit_generator")
        bits = cgutils.create_struct_proxy(bits_type)(target, builder)
        for place, field in enumerate(("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")):
            setattr(bits, field, builder.load(builder.gep(words, [ir.IntType(32)(place)])))
        bits.state_address = bits.state
        bits.bit_generator = values[0]
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return GENERATOR(types.int64), generate


generator_at: Any = _generator_at
"""In a kernel, the Generator at a :func:`generator_address`. Its draws move the real one."""


@inline
def integer_below(generator: Any, count: int) -> int:
    """What ``generator.integers(count)`` gives, by Lemire's method as in NumPy. numba's own allocates."""
    if count == 1:
        return 0
    threshold = (0x100000000 - count) % count
    while True:
        product: Any = np.int64(next_uint32(generator.bit_generator)) * count
        if product & 0xFFFFFFFF >= threshold:
            return product >> 32
