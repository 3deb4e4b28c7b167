"""A vector of 16 floats for Numba kernels.

LLVM will not vectorise loops that stream many arrays at once, or that run over a few dozen
channels. With explicit vectors it only has to pick the instructions, for any CPU.

Memory is given as a buffer: a tensor's address, plus 1 if it holds bfloat16. So one compiled
kernel serves every precision. Indices count items, and are not checked against any bound.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.compiling import inlined

Buffer = int
Vector = Any
BFLOAT16_FLAG = 1
FLOAT_BYTES = 4
_FLOAT = ir.FloatType()
_WORD = ir.IntType(32)
_HALF = ir.IntType(16)
_BYTE = ir.IntType(8)
FLOATS = ir.VectorType(_FLOAT, LANES)
_WORDS = ir.VectorType(_WORD, LANES)
FAST = ("contract", "arcp", "nsz")


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_VECTOR = _VectorType("Vector")


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    return repeat(builder, context.cast(builder, value, kind, types.float32))


def repeat(builder: Any, scalar: Any) -> Any:
    """LLVM code for a scalar in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


def _lanewise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A Numba function of two vectors or scalars, from the LLVM code for two vectors."""

    @intrinsic
    def function(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

        return _VECTOR(left, right), generate

    return function


def _define(symbol: Any, instruction: str) -> None:
    function = _lanewise(lambda builder, *both: getattr(builder, instruction)(*both, flags=FAST))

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
    rint = get_or_insert_function(builder.module, ir.FunctionType(FLOATS, [FLOATS]), name)
    return builder.call(rint, [vector])


def _shift_exponent(builder: Any, vector: Any, power: Any) -> Any:
    shift = builder.shl(builder.fptosi(power, _WORDS), _WORDS(23))
    return builder.bitcast(builder.add(builder.bitcast(vector, _WORDS), shift), FLOATS)


round_product = _lanewise(lambda builder, a, b: _rounded(builder, builder.fmul(a, b)))
times_power_of_two = _lanewise(_shift_exponent)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """A number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], value)

    return _VECTOR(value), generate


@intrinsic
def swap_red_and_blue(_: Any, vector: Any) -> Any:
    """With the first and third lanes exchanged."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.shuffle_vector(values[0], values[0], _WORDS([2, 1, 0, *range(3, LANES)]))

    return _VECTOR(_VECTOR), generate


def _access(item: Any, result: Any, extra: list[Any], emit: Callable[..., Any]) -> Any:
    """A Numba function of a buffer, an index and `extra`, from LLVM code for that place."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, index, *rest = values
        start = builder.inttoptr(address, item.as_pointer())
        return emit(builder, builder.gep(start, [index]), *rest)

    typed = result(types.intp, types.intp, *extra), generate
    # Numba counts an intrinsic's parameters, so there is one for each length of `extra`.
    typers = [lambda _, a, i: typed, lambda _, a, i, x: typed, lambda _, a, i, x, y: typed]
    return intrinsic(typers[len(extra)])


def _masked(builder: Any, action: str, place: Any, lanes: Any, count: Any) -> Any:
    """Load or store the first `count` lanes only. A load takes the others from `lanes`."""
    numbers = _WORDS(list(range(LANES)))
    mask = builder.icmp_signed("<", numbers, repeat(builder, builder.trunc(count, _WORD)))
    place = builder.bitcast(place, lanes.type.as_pointer())
    is_load = action == "load"
    operands = [place, _WORD(1), mask, lanes] if is_load else [lanes, place, _WORD(1), mask]
    kind = ir.FunctionType(lanes.type if is_load else ir.VoidType(), [x.type for x in operands])
    name = f"llvm.masked.{action}.v{LANES}{lanes.type.element.intrinsic_name}.p0"
    result = builder.call(get_or_insert_function(builder.module, kind, name), operands)
    return result if is_load else None


def _reader(item: Any, widen: Callable[[Any, Any], Any]) -> Any:
    def emit(builder: Any, place: Any, count: Any) -> Any:
        zeros = ir.VectorType(item, LANES)(None)
        return widen(builder, _masked(builder, "load", place, zeros, count))

    return _access(item, _VECTOR, [types.intp], emit)


def _writer(item: Any, narrow: Callable[[Any, Any], Any]) -> Any:
    def emit(builder: Any, place: Any, vector: Any, count: Any) -> None:
        _masked(builder, "store", place, narrow(builder, vector), count)

    return _access(item, types.none, [_VECTOR, types.intp], emit)


def _from_bf16(builder: Any, lanes: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(lanes, _WORDS), _WORDS(16)), FLOATS)


def _to_bf16(builder: Any, vector: Any) -> Any:
    bits = builder.add(builder.bitcast(vector, _WORDS), _WORDS(0x8000))
    return builder.trunc(builder.lshr(bits, _WORDS(16)), ir.VectorType(_HALF, LANES))


def _to_bytes(builder: Any, vector: Any) -> Any:
    whole = builder.fptosi(_rounded(builder, vector), _WORDS)
    return builder.trunc(whole, ir.VectorType(_BYTE, LANES))


def _vector_at(builder: Any, buffer: Any, index: Any, is_bf16: bool) -> Any:
    item = _HALF if is_bf16 else _FLOAT
    address = builder.sub(buffer, buffer.type(BFLOAT16_FLAG if is_bf16 else 0))
    place = builder.gep(builder.inttoptr(address, item.as_pointer()), [index])
    return builder.bitcast(place, ir.VectorType(item, LANES).as_pointer())


def emit_load(builder: Any, buffer: Any, index: Any, is_bf16: bool) -> Any:
    """LLVM code for a whole vector, from a buffer whose precision is known."""
    lanes = builder.load(_vector_at(builder, buffer, index, is_bf16), align=2)
    return _from_bf16(builder, lanes) if is_bf16 else lanes


def emit_store(builder: Any, buffer: Any, index: Any, vector: Any, is_bf16: bool) -> None:
    """The reverse of `emit_load`."""
    lanes = _to_bf16(builder, vector) if is_bf16 else vector
    builder.store(lanes, _vector_at(builder, buffer, index, is_bf16), align=2)


def _store_first(count: int) -> Any:
    def emit(builder: Any, place: Any, vector: Any) -> None:
        lanes = builder.shuffle_vector(
            vector, vector, ir.VectorType(_WORD, count)(list(range(count)))
        )
        builder.store(lanes, builder.bitcast(place, lanes.type.as_pointer()), align=4)

    return _access(_FLOAT, types.none, [_VECTOR], emit)


def _load(builder: Any, place: Any) -> Any:
    return builder.load(builder.bitcast(place, FLOATS.as_pointer()), align=4)


def _store(builder: Any, place: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(place, FLOATS.as_pointer()), align=4)


load = _access(_FLOAT, _VECTOR, [], _load)
"""A whole vector, from float32 only. Likewise `store`."""
store = _access(_FLOAT, types.none, [_VECTOR], _store)
broadcast = _access(_FLOAT, _VECTOR, [], lambda builder, at: repeat(builder, builder.load(at)))
"""One float32 in every lane."""
integer = _access(ir.IntType(64), types.int64, [], lambda builder, at: builder.load(at))
read_bytes = _reader(_BYTE, lambda builder, lanes: builder.uitofp(lanes, FLOATS))
write_bytes = _writer(_BYTE, _to_bytes)
"""The values must already be within 0..255."""
_read_floats = _reader(_FLOAT, lambda _, x: x)
_write_floats = _writer(_FLOAT, lambda _, x: x)
_read_bf16 = _reader(_HALF, _from_bf16)
_write_bf16 = _writer(_HALF, _to_bf16)

_store_half = _store_first(LANES // 2)
store_four = _store_first(4)


@inlined
def offset(buffer: Buffer, floats: int) -> Buffer:
    """The buffer that starts so many float32 values further on."""
    return buffer + FLOAT_BYTES * floats


@inlined
def item(buffer: Buffer, index: int) -> Buffer:
    """Like `offset`, in a buffer of either precision."""
    return buffer + (FLOAT_BYTES // 2 if buffer & BFLOAT16_FLAG else FLOAT_BYTES) * index


@inlined
def ceil_div(amount: int, unit: int) -> int:
    """How many units cover an amount."""
    return (amount + unit - 1) // unit


@inlined
def read(buffer: Buffer, index: int, count: int) -> Vector:
    """The first `count` lanes from a map, and zeros in the rest."""
    if buffer & BFLOAT16_FLAG:
        return _read_bf16(buffer - BFLOAT16_FLAG, index, count)
    if count >= LANES:
        return load(buffer, index)
    return _read_floats(buffer, index, count)


@inlined
def write(buffer: Buffer, index: int, vector: Vector, count: int) -> None:
    """The first `count` lanes into a map."""
    if buffer & BFLOAT16_FLAG:
        _write_bf16(buffer - BFLOAT16_FLAG, index, vector, count)
    elif count >= LANES:
        store(buffer, index, vector)
    elif count == LANES // 2:  # Before AVX-512, AMD's masked stores are very slow.
        _store_half(buffer, index, vector)
    elif count == 4:
        store_four(buffer, index, vector)
    else:
        _write_floats(buffer, index, vector, count)
