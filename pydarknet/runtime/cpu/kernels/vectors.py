"""Float vectors and typed pointers for kernels. No index is checked against any bound."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from llvmlite import ir

from pydarknet.runtime.cpu.kernels.target import IS_ARM, IS_X86
from pydarknet.runtime.cpu.kernels.tracing import (
    WORD,
    Condition,
    Index,
    Int,
    Value,
    as_int,
    builder,
    intrinsic,
    operator,
    select,
)

ROUNDER = 1.5 * 2**23
"""A number whose addition rounds a small float to an integer, left in the lowest bits."""
_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_FLUSH_TO_ZERO = 0x8040
"""The bits of x86's MXCSR register that flush denormal results and operands to zero."""
_FAST = ("contract", "nsz")
_DOT_PRODUCTS = {
    torch.bfloat16: "llvm.x86.avx512bf16.dpbf16ps",
    torch.uint8: "llvm.x86.avx512.vpdpbusd",
}


class Floats(Value):
    """A run-time vector of float32, with any number of lanes. LLVM picks the instructions."""

    __add__ = __radd__ = operator("fadd", *_FAST)
    __mul__ = __rmul__ = operator("fmul", *_FAST)
    __sub__ = operator("fsub", *_FAST)
    __truediv__ = operator("fdiv", *_FAST)

    @classmethod
    def zeros(cls, lanes: int) -> "Floats":
        """A vector of zeros."""
        return cls(ir.VectorType(_FLOAT, lanes)(None))

    @classmethod
    def of(cls, number: Int, lanes: int) -> "Floats":
        """A vector with an integer's value in every lane."""
        value = builder().sitofp(number.code, _FLOAT)
        return cls(builder().bitcast(value, ir.VectorType(_FLOAT, 1))).pick([0] * lanes)

    @property
    def lanes(self) -> int:
        """The number of floats in the vector."""
        return self.code.type.count

    def compare(self, symbol: str, other: Value | float) -> Int:
        return Int(builder().fcmp_ordered(symbol, self.code, self.like(other)))

    def at_least(self, floor: "Floats | float") -> "Floats":
        """The greater of two values, lane by lane."""
        return select(self > floor, self, floor)

    def at_most(self, ceiling: "Floats | float") -> "Floats":
        """The lesser of two values, lane by lane."""
        return select(self < ceiling, self, ceiling)

    def sqrt(self) -> "Floats":
        """The square root, lane by lane."""
        return Floats(intrinsic(f"llvm.sqrt.v{self.lanes}f32", self.code.type, self.code))

    def pick(self, lanes: Iterable[int], following: "Floats | None" = None) -> "Floats":
        """Shuffle: a vector of the chosen lanes, in the given order, of this and a second one."""
        numbers = list(lanes)
        mask = ir.VectorType(_INT32, len(numbers))(numbers)
        second = self if following is None else following
        return Floats(builder().shuffle_vector(self.code, second.code, mask))

    def bits(self) -> Int:
        """Reinterpret the floats' bits as int32 lanes."""
        return Int(builder().bitcast(self.code, ir.VectorType(_INT32, self.lanes)))

    @classmethod
    def from_bits(cls, bits: Int) -> "Floats":
        """Reinterpret int32 lanes' bits as floats."""
        return cls(builder().bitcast(bits.code, ir.VectorType(_FLOAT, bits.code.type.count)))

    def from_int32(self) -> "Floats":
        """Convert lanes that hold int32 sums to floats of the same values."""
        return Floats(builder().sitofp(self.bits().code, self.code.type))

    def plus_products(self, x: "Floats", weights: "Floats", operand: torch.dtype) -> "Floats":
        """Multiply `x` by `weights`, and add that to this accumulator.

        Each lane holds one float32, two bfloat16 or four bytes. int8 products accumulate as int32.
        """
        if operand == torch.float32:
            return self + x * weights
        name = f"{_DOT_PRODUCTS[operand]}.{32 * self.lanes}"
        total = self.bits() if operand == torch.uint8 else self
        result = intrinsic(name, total.code.type, total.code, x.bits().code, weights.bits().code)
        return Floats.from_bits(Int(result))


def transposed(rows: Sequence[Floats]) -> Sequence[Floats]:
    """The columns of a square of vectors, by interleaving its two halves again and again."""
    half = len(rows) // 2
    zipped = [lane + offset for lane in range(2 * half) for offset in (0, 2 * half)]
    ends = zipped[: 2 * half], zipped[2 * half :]
    for _ in range(half.bit_length()):
        rows = [rows[n].pick(end, rows[n + half]) for n in range(half) for end in ends]
    return rows


@contextmanager
def without_denormals() -> Iterator[None]:
    """Flush denormal floats to zero meanwhile.

    Dead channels are full of them, and they stall x86.
    """
    if not IS_X86:
        yield
        return
    usual = builder().alloca(_INT32)
    flushing = builder().alloca(_INT32)
    intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), usual)
    builder().store((Int(builder().load(usual)) | _FLUSH_TO_ZERO).code, flushing)
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), flushing)
    yield
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), usual)


def everywhere(condition: Int) -> Int:
    """Whether a comparison of vectors holds in every lane."""
    lanes = condition.code.type.count
    return Int(intrinsic(f"llvm.vector.reduce.and.v{lanes}i1", ir.IntType(1), condition.code))


def pause() -> None:
    """Tell the CPU that this is a turn of a busy wait, which then takes some tens of cycles."""
    if IS_X86:
        intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        intrinsic("llvm.aarch64.isb", ir.VoidType(), _INT32(15))


@dataclass(frozen=True)
class Pointer:
    """A run-time pointer to items of one dtype. Loads widen them to floats, and stores narrow."""

    code: ir.Value
    dtype: torch.dtype

    @classmethod
    def at(cls, address: Int, dtype: torch.dtype) -> "Pointer":
        """The pointer with this address."""
        return cls(builder().inttoptr(address.code, ir.PointerType()), dtype)

    @property
    def _item(self) -> ir.Type:
        return _FLOAT if self.dtype == torch.float32 else ir.IntType(8 * self.dtype.itemsize)

    def __add__(self, items: Index) -> "Pointer":
        code = builder().gep(self.code, [as_int(items).code], source_etype=self._item)
        return replace(self, code=code)

    def view(self, dtype: torch.dtype) -> "Pointer":
        """The same address, as a pointer to another dtype."""
        return Pointer(self.code, dtype)

    def only_if(self, condition: Condition, otherwise: "Pointer") -> "Pointer":
        """This pointer where the condition holds, else the other, without a branch."""
        return Pointer(select(condition, Value(self.code), Value(otherwise.code)).code, self.dtype)

    def integer(self) -> Int:
        """Load one signed integer."""
        code = builder().load(self.code, typ=self._item)
        return Int(builder().sext(code, WORD))

    def atomic_load(self) -> Int:
        """Load an int64 counter, and see all that other threads wrote before they added to it."""
        return Int(builder().load_atomic(self.code, "acquire", align=8, typ=WORD))

    def atomic_add(self, amount: Index) -> Int:
        """Add to an int64 counter that threads share, and return the value that it had."""
        return Int(builder().atomic_rmw("add", self.code, as_int(amount).code, "acq_rel"))

    def load(self, lanes: int) -> Floats:
        """Load a vector of exactly `lanes` items, as floats."""
        items = builder().load(self.code, typ=ir.VectorType(self._item, lanes), align=1)
        if self.dtype == torch.uint8:
            return Floats(builder().uitofp(items, ir.VectorType(_FLOAT, lanes)))
        if self.dtype == torch.bfloat16:
            halves = Int(builder().zext(items, ir.VectorType(_INT32, lanes)))
            return Floats.from_bits(halves << 16)
        return Floats(items)

    def broadcast(self, lanes: int) -> Floats:
        """Load one item into every lane of a vector."""
        return self.load(1).pick([0] * lanes)

    def store(self, x: Floats) -> None:
        """Store a vector, rounded to the nearest values of the pointer's dtype."""
        kind = ir.VectorType(self._item, x.lanes)
        items = x.code
        if self.dtype == torch.uint8:
            rounded = x.at_least(0).at_most(255) + ROUNDER
            items = builder().trunc(rounded.bits().code, kind)
        elif self.dtype == torch.bfloat16:
            items = builder().trunc(_bfloat16_bits(x).code, kind)
        builder().store(items, self.code, align=1)

    def add(self, x: Floats) -> None:
        """Add a vector to the items that are here."""
        self.store(self.load(x.lanes) + x)

    def prefetch(self) -> None:
        """Prefetch this address into the L2 cache. An invalid address does no harm."""
        for_reading, into_level_2, data = map(_INT32, (0, 2, 1))
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self.code, for_reading, into_level_2, data)


class PairPointer(Pointer):
    """A pointer to words of two bfloat16, for dot products. Two stores in a row fill a word."""

    def store(self, x: Floats) -> None:
        earlier = self.load(x.lanes).bits() >> 16
        super().store(Floats.from_bits(earlier | (_bfloat16_bits(x) << 16)))


def words_at(buffer: Pointer, operand: torch.dtype) -> Pointer:
    """A pointer that fills a buffer with words of operands, each from one store or from two."""
    kind = PairPointer if operand == torch.bfloat16 else Pointer
    return kind(buffer.code, torch.float32)


def _bfloat16_bits(x: Floats) -> Int:
    return (x.bits() + 0x8000) >> 16
