"""A vector of 16 floats for Numba kernels.

LLVM will not vectorise loops that stream many arrays at once, or that run over a few dozen
channels. With explicit vectors it only has to pick the instructions, for any CPU. Arrays are
flat, and may hold float32, bfloat16 (as int16) or uint8.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_FAST = ("contract", "arcp", "nsz")


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _VectorType("Vector")


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


def _lanewise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A Numba function of two vectors or scalars, from the LLVM code for two vectors."""

    @intrinsic
    def function(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            return emit(builder, *(_spread(context, builder, *pair) for pair in pairs))

        return _VECTOR(left, right), generate

    return function


def _define(symbol: Any, instruction: str) -> None:
    function = _lanewise(lambda builder, *both: getattr(builder, instruction)(*both, flags=_FAST))

    @overload(symbol)
    def select(left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            return function(left, right)

        return apply if _VECTOR in (left, right) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _rounded(builder: Any, vector: Any) -> Any:
    name = f"llvm.rint.v{LANES}f32"
    rint = get_or_insert_function(builder.module, ir.FunctionType(_FLOATS, [_FLOATS]), name)
    return builder.call(rint, [vector])


def _shift_exponent(builder: Any, vector: Any, power: Any) -> Any:
    shift = builder.shl(builder.fptosi(power, _WORDS), _WORDS(23))
    return builder.bitcast(builder.add(builder.bitcast(vector, _WORDS), shift), _FLOATS)


round_product = _lanewise(lambda builder, a, b: _rounded(builder, builder.fmul(a, b)))
times_power_of_two = _lanewise(_shift_exponent)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _spread(context, builder, values[0], value)

    return _VECTOR(value), generate


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    lanes = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    return builder.bitcast(start, lanes.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.load(_address(context, builder, array, *values), align=1)
        if array.dtype == types.float32:
            return lanes
        return builder.bitcast(builder.shl(builder.zext(lanes, _WORDS), _WORDS(16)), _FLOATS)

    return _VECTOR(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Round to the array's type. For uint8 the values must already be within 0..255."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = values[2]
        if array.dtype == types.uint8:
            lanes = builder.fptosi(_rounded(builder, lanes), _WORDS)
        elif array.dtype == types.int16:
            bits = builder.add(builder.bitcast(lanes, _WORDS), _WORDS(0x8000))
            lanes = builder.lshr(bits, _WORDS(16))
        if array.dtype != types.float32:
            lanes = builder.trunc(lanes, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        builder.store(lanes, _address(context, builder, array, *values[:2]), align=1)

    return types.none(array, types.intp, _VECTOR), generate
