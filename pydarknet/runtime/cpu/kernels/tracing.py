"""Whole numbers and control flow for kernels. docs/kernels.md is the guide.

A kernel is a Python function that runs once, while it is traced, and so writes LLVM's IR. The type
of a number says when it is known:

    int     While tracing. It is a constant of the machine code, and `range` over it is unrolled.
    Int     Only when the machine code runs. Use `loop` and `when`, not `range` and `if`.
    Index   Either, for helpers that serve both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import overload

from llvmlite import ir

WORD = ir.IntType(64)
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


class Value:
    """A value that is known only when the kernel runs. It wraps the LLVM value that computes it."""

    def __init__(self, code: ir.Value) -> None:
        self.code = code

    def like(self, other: Value | float) -> ir.Value:
        """The LLVM value of an operand. A Python number becomes a constant of this value's type."""
        return other.code if isinstance(other, Value) else self.code.type(other)

    def compare(self, symbol: str, other: Value | float) -> Int:
        """Compare with another value, which gives a condition for `when` and `select`."""
        raise NotImplementedError

    def __lt__(self, other: Value | float) -> Int:
        return self.compare("<", other)

    def __le__(self, other: Value | float) -> Int:
        return self.compare("<=", other)

    def __gt__(self, other: Value | float) -> Int:
        return self.compare(">", other)

    def __ge__(self, other: Value | float) -> Int:
        return self.compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the kernel runs. Use `when` or `select`.")


def operator[V: Value](
    instruction: str, *flags: str, reflected: bool = False
) -> Callable[[V, V | float], V]:
    """Make an arithmetic method of `Value` that emits one LLVM instruction."""

    def method(self: V, other: V | float) -> V:
        operands = [self.code, self.like(other)]
        if reflected:
            operands.reverse()
        return type(self)(getattr(builder(), instruction)(*operands, flags=flags))

    return method


class Int(Value):
    """A run-time integer or condition. Division is only for numbers that are not negative."""

    __add__ = __radd__ = operator("add")
    __mul__ = __rmul__ = operator("mul")
    __sub__ = operator("sub")
    __rsub__ = operator("sub", reflected=True)
    __floordiv__ = operator("udiv")
    __rfloordiv__ = operator("udiv", reflected=True)
    __mod__ = operator("urem")
    __rmod__ = operator("urem", reflected=True)
    __lshift__ = operator("shl")
    __rshift__ = operator("lshr")
    __and__ = __rand__ = operator("and_")
    __or__ = __ror__ = operator("or_")
    __xor__ = operator("xor")

    def compare(self, symbol: str, other: Value | float) -> Int:
        return Int(builder().icmp_signed(symbol, self.code, self.like(other)))

    def __divmod__(self, other: Index) -> tuple[Int, Int]:
        return self // other, self % other

    def __invert__(self) -> Int:
        return Int(builder().not_(self.code))

    def in_lanes(self, lanes: int) -> Int:
        """A vector with this integer's lowest 32 bits in every lane."""
        item = ir.IntType(32)
        one = builder().bitcast(builder().trunc(self.code, item), ir.VectorType(item, 1))
        return Int(builder().shuffle_vector(one, one, ir.VectorType(item, lanes)([0] * lanes)))


Index = int | Int
"""A whole number that may be known while tracing, or only at run time."""
Condition = bool | Int


class Variable[V: "Value"]:
    """A mutable run-time value, such as a sum that a loop carries from one turn to the next."""

    def __init__(self, start: V) -> None:
        self._kind = type(start)
        entry = ir.IRBuilder()
        entry.position_at_start(builder().function.entry_basic_block)
        self._place = entry.alloca(start.code.type)
        self.value = start

    @property
    def value(self) -> V:
        return self._kind(builder().load(self._place))

    @value.setter
    def value(self, new: V) -> None:
        builder().store(new.code, self._place)


def as_int(x: Index) -> Int:
    """A whole number as an `Int`, whether it is one already or a Python constant."""
    return x if isinstance(x, Int) else Int(WORD(x))


@overload
def select[V: "Value"](condition: Condition, chosen: V, otherwise: V | float) -> V: ...
@overload
def select(condition: Condition, chosen: int, otherwise: Index) -> Index: ...
def select(condition: Condition, chosen: Value | int, otherwise: Value | float) -> Value | float:
    """`chosen` where the condition holds, else `otherwise`, without a branch."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    value = chosen if isinstance(chosen, Value) else as_int(chosen)
    return type(value)(builder().select(condition.code, value.code, value.like(otherwise)))


def minimum(a: Index, b: Index) -> Index:
    """The lesser of two whole numbers."""
    return select(a < b, a, b)


def maximum(a: Index, b: Index) -> Index:
    """The greater of two whole numbers."""
    return select(a > b, a, b)


@overload
def ceil_div(amount: int, unit: int) -> int: ...
@overload
def ceil_div(amount: Int, unit: Index) -> Int: ...
@overload
def ceil_div(amount: Index, unit: Index) -> Index: ...
def ceil_div(amount: Index, unit: Index) -> Index:
    """A quotient that is rounded up: how many units cover an amount."""
    return (amount + unit - 1) // unit


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    """An `if` in the machine code: the body runs only where the condition holds."""
    code = condition.code if isinstance(condition, Int) else ir.IntType(1)(condition)
    with builder().if_then(code):
        yield


def loop(start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
    """A `range` that becomes a loop in the machine code. Python traces its body once at most."""
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
        yield from range(start, stop, step)
        return
    start = as_int(start)
    before = builder().block
    body = builder().append_basic_block()
    after = builder().append_basic_block()
    builder().cbranch((start < stop).code, body, after)
    builder().position_at_end(body)
    index = builder().phi(WORD)
    index.add_incoming(start.code, before)
    yield Int(index)
    following = Int(index) + step
    index.add_incoming(following.code, builder().block)
    builder().cbranch((following < stop).code, body, after)
    builder().position_at_end(after)


def below(limit: Index, read: Callable[..., Int], *arguments: Index) -> Iterator[Int]:
    """A `while` in the machine code: it yields `read(*arguments)` until that reaches `limit`."""
    test = builder().append_basic_block()
    body = builder().append_basic_block()
    after = builder().append_basic_block()
    builder().branch(test)
    builder().position_at_end(test)
    value = read(*arguments)
    builder().cbranch((value < limit).code, body, after)
    builder().position_at_end(body)
    yield value
    builder().branch(test)
    builder().position_at_end(after)


def spans(total: int, step: int) -> Iterator[tuple[Index, int]]:
    """Loop over a range in steps, yielding start and length.

    A short last step gets its own code.
    """
    whole = total - total % step
    for start in loop(0, whole, step):
        yield start, step
    if whole < total:
        yield whole, total - whole


def unrolled(total: int, times: int) -> Iterator[Index]:
    """A `loop` over `range(total)` whose body is unrolled `times` times."""
    for start, length in spans(total, times):
        yield from (start + n for n in range(length))


def blocks(start: Index, stop: Index, length: int) -> Iterator[Index]:
    """Loop over the starts of full-length blocks that cover a range. The last may overlap."""
    for first in loop(start, stop, length):
        yield minimum(first, stop - length)


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic by name."""
    module = builder().module
    kind = ir.FunctionType(result, [x.type for x in arguments])
    function = module.globals.get(name) or ir.Function(module, kind, name)
    return builder().call(function, arguments)


def call(address: Int, *arguments: Index) -> Int:
    """Call the C function at an address. For a void function, ignore the int that is returned."""
    kind = ir.FunctionType(ir.IntType(32), [WORD] * len(arguments))
    function = builder().inttoptr(address.code, kind.as_pointer())
    result = builder().call(function, [as_int(x).code for x in arguments])
    return Int(builder().sext(result, WORD))


def trace(body: Callable[..., None], name: str) -> str:
    """Trace a Python function of `Int`s into the LLVM IR of a C function with this name."""
    module = ir.Module()
    parameters = [WORD] * body.__code__.co_argcount
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    function.attributes.add("nounwind")
    variables = function.append_basic_block()
    start = function.append_basic_block()
    ir.IRBuilder(variables).branch(start)
    token = _builder.set(ir.IRBuilder(start))
    try:
        body(*map(Int, function.args))
        builder().ret_void()
    finally:
        _builder.reset(token)
    return str(module)
