"""Whole numbers and control flow for kernels.

A kernel is a Python function that runs once, and so writes LLVM's code. What Python knows by then,
such as a number of channels, is a constant in that code, and a `range` over it is unrolled. What is
known only later is an `Int`, and takes `loop` and `when` in place of `range` and `if`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

from llvmlite import ir

WORD = ir.IntType(64)
Dynamic = Annotated[Any, "A whole number that may change from call to call. Kernels get an `Int`."]
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


class Value:
    """Something that the kernel will compute."""

    def __init__(self, code: ir.Value) -> None:
        self.code = code

    def like(self, other: Any) -> ir.Value:
        """The code of another value, or of a Python number as a constant of this one's type."""
        return other.code if isinstance(other, Value) else self.code.type(other)

    def compare(self, symbol: str, other: Any) -> "Int":
        """A condition, for `when` and `select`."""
        raise NotImplementedError

    def __lt__(self, other: Any) -> "Int":
        return self.compare("<", other)

    def __le__(self, other: Any) -> "Int":
        return self.compare("<=", other)

    def __gt__(self, other: Any) -> "Int":
        return self.compare(">", other)

    def __ge__(self, other: Any) -> "Int":
        return self.compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the kernel runs. Use `when` or `select`.")


def operator(instruction: str, *flags: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    """A method of a `Value` that is one of LLVM's instructions."""

    def method(self: Value, other: Any) -> Value:
        operands = [self.code, self.like(other)]
        if reflected:
            operands.reverse()
        return type(self)(getattr(builder(), instruction)(*operands, flags=flags))

    return method


class Int(Value):
    """A whole number, or a condition. Division is only for numbers that are not negative."""

    __add__ = __radd__ = operator("add")
    __mul__ = __rmul__ = operator("mul")
    __sub__ = operator("sub")
    __rsub__ = operator("sub", reflected=True)
    __floordiv__ = operator("udiv")
    __mod__ = operator("urem")
    __lshift__ = operator("shl")
    __rshift__ = operator("lshr")
    __and__ = operator("and_")
    __or__ = operator("or_")

    def compare(self, symbol: str, other: Any) -> "Int":
        return Int(builder().icmp_signed(symbol, self.code, self.like(other)))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __invert__(self) -> "Int":
        return Int(builder().not_(self.code))


class Variable:
    """A value that a loop carries from one turn to the next."""

    def __init__(self, start: Value) -> None:
        self._kind = type(start)
        entry = ir.IRBuilder()
        entry.position_at_start(builder().function.entry_basic_block)
        self._place = entry.alloca(start.code.type)
        self.value = start

    @property
    def value(self) -> Any:
        return self._kind(builder().load(self._place))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.code, self._place)


def as_value(x: Any) -> Any:
    """A Python number as an `Int`, and any other value as it is."""
    return x if isinstance(x, Value) else Int(WORD(x))


def select(condition: Int | bool, chosen: Any, otherwise: Any) -> Any:
    """One of two values, without a branch."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    chosen = as_value(chosen)
    return type(chosen)(builder().select(condition.code, chosen.code, chosen.like(otherwise)))


def minimum(a: Any, b: Any) -> Any:
    """Of numbers, or lane by lane."""
    return select(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    """Of numbers, or lane by lane."""
    return select(a > b, a, b)


def ceil_div(amount: Any, unit: Any) -> Any:
    """How many units cover an amount."""
    return (amount + unit - 1) // unit


@contextmanager
def when(condition: Int) -> Iterator[None]:
    """An `if` for the kernel's own run."""
    with builder().if_then(condition.code):
        yield


def loop(start: Any, stop: Any = None, step: int = 1) -> Iterator[Any]:
    """A `range` for the kernel's own run. Python goes through its body once at most."""
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
        yield from range(start, stop, step)
        return
    start = as_value(start)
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


def spans(total: int, step: int) -> Iterator[tuple[Any, int]]:
    """The start and length of each piece of a run. A short last piece gets its own code."""
    whole = total - total % step
    for start in loop(0, whole, step):
        yield start, step
    if whole < total:
        yield whole, total - whole


def unrolled(total: int, times: int) -> Iterator[Any]:
    """A `loop` whose body is written out so many times."""
    for start, length in spans(total, times):
        yield from (start + n for n in range(length))


def blocks(start: Any, stop: Any, length: int) -> Iterator[Any]:
    """The starts of whole blocks that cover a range. The last steps back, to end with it."""
    for first in loop(start, stop, length):
        yield minimum(first, stop - length)


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call one of LLVM's own functions."""
    module = builder().module
    kind = ir.FunctionType(result, [x.type for x in arguments])
    function = module.globals.get(name) or ir.Function(module, kind, name)
    return builder().call(function, arguments)


def call(address: Int, *arguments: Any) -> Int:
    """The C function at an address, which gives an int. A missing result does no harm."""
    kind = ir.FunctionType(ir.IntType(32), [WORD] * len(arguments))
    function = builder().inttoptr(address.code, kind.as_pointer())
    result = builder().call(function, [as_value(x).code for x in arguments])
    return Int(builder().sext(result, WORD))


def trace(body: Callable[..., None], name: str) -> str:
    """LLVM's code for a C function of whole numbers."""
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
