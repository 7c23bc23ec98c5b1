"""
Many float32 numbers that kernels hold in the processor's vector registers, and compute with at once.

numba vectorises a plain loop, but does not keep its sums in registers, which a matrix product needs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sb3_robust.kernels.jit import inline

_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_HAS_WIDE_REGISTERS = "+avx512f" in (binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES)
N_LANES = 64 if _HAS_WIDE_REGISTERS else 16
"""So many that four sums fill half of the registers."""
_VECTOR = ir.VectorType(ir.FloatType(), N_LANES)
_CACHE_LINE = 64


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def padded(width: int) -> int:
    """The next multiple of ``N_LANES``."""
    return -(-width // N_LANES) * N_LANES


def aligned_zeros(*shape: int) -> np.ndarray:
    """Of float32. A load that straddles two cache lines takes twice as long."""
    size = int(np.prod(shape))
    memory = np.zeros(size + _CACHE_LINE // 4, np.float32)
    first = -memory.ctypes.data % _CACHE_LINE // 4
    return memory[first : first + size].reshape(shape)


def _pointer(target: BaseContext, builder: ir.IRBuilder, kind: Any, values: Sequence[ir.Value]) -> ir.Value:
    matrix = target.make_array(kind)(target, builder, values[0])
    entry = cgutils.get_item_pointer(target, builder, kind, matrix, values[1:3])
    return builder.bitcast(entry, _VECTOR.as_pointer())


@intrinsic
def _load(_context: object, matrix: types.Array, row: types.Integer, column: types.Integer) -> Any:
    def generate(
        target: BaseContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(_pointer(target, builder, matrix, values), align=4)

    return _LANES(matrix, types.intp, types.intp), generate


@intrinsic
def _store(_context: object, matrix: types.Array, row: types.Integer, column: types.Integer, lanes: Any) -> Any:
    def generate(
        target: BaseContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        builder.store(values[3], _pointer(target, builder, matrix, values), align=4)
        return target.get_dummy_value()

    return types.void(matrix, types.intp, types.intp, _LANES), generate


@intrinsic
def _spread(_context: object, number: types.Number) -> Any:
    def generate(
        _target: BaseContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        first = builder.insert_element(_VECTOR(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), N_LANES)(None))

    return _LANES(types.float32), generate


@intrinsic
def _total(_context: object, lanes: Any) -> Any:
    def generate(
        _target: BaseContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        shape = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        add_up = cgutils.get_or_insert_function(builder.module, shape, f"llvm.vector.reduce.fadd.v{N_LANES}f32")
        return builder.call(add_up, [ir.FloatType()(0), values[0]], fastmath=("reassoc",))

    return types.float32(_LANES), generate


def _define(operation: Callable[..., Any], build: Callable[[Any, Any, Any], Any]) -> None:
    @type_callable(operation)
    def declare(_context: object) -> Any:
        return lambda left, right: _LANES if left == right == _LANES else None

    @lower_builtin(operation, _LanesType, _LanesType)
    def generate(
        _target: BaseContext, builder: ir.IRBuilder, _signature: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        return build(builder, *values)


# "contract" lets a product and a sum become one instruction.
_define(operator.add, lambda builder, left, right: builder.fadd(left, right, flags=("contract",)))
_define(operator.sub, lambda builder, left, right: builder.fsub(left, right, flags=("contract",)))
_define(operator.mul, lambda builder, left, right: builder.fmul(left, right, flags=("contract",)))
_define(operator.truediv, lambda builder, left, right: builder.fdiv(left, right))
_define(operator.gt, lambda builder, left, right: builder.uitofp(builder.fcmp_ordered(">", left, right), _VECTOR))


def lower(left: Any, right: Any) -> Any:
    """In each lane. A NaN on the left stays."""


def higher(left: Any, right: Any) -> Any:
    """In each lane. A NaN on the left stays."""


_define(lower, lambda builder, left, right: builder.select(builder.fcmp_ordered("<", right, left), right, left))
_define(higher, lambda builder, left, right: builder.select(builder.fcmp_ordered(">", right, left), right, left))

load: Any = _load
"""``load(matrix, row, column)``: the lanes that start there."""
store: Any = _store
"""``store(matrix, row, column, lanes)``"""
spread: Any = _spread
"""``spread(number)``: the same in each lane."""
total: Any = _total
"""``total(lanes)``: their sum."""


@inline
def tanh(lanes: Any) -> Any:
    """A rational function that is fitted to it, to float32 rounding."""
    x = lower(higher(lanes, spread(-9.0)), spread(9.0))
    square = x * x
    above = spread(2.06612607e-05) + square * spread(1.34198198e-08)
    above = spread(1.0) + square * (spread(0.133839802) + square * (spread(0.00349899595) + square * above))
    below = spread(0.000329103817) + square * spread(7.80472839e-07)
    below = spread(1.0) + square * (spread(0.467173016) + square * (spread(0.0258902059) + square * below))
    return x * above / below
