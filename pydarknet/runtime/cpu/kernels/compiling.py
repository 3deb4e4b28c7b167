"""Python functions as C functions, kept on disk."""

import functools
import hashlib
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

inlined = njit(
    forceinline=True,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)
"""For small functions, which become part of each caller."""


def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


_DIGEST = _source_digest()


def compile_function(function: Callable[..., None], name: str, kinds: Sequence[Any]) -> Any:
    """It takes arguments of these Numba types, and returns nothing."""
    # Numba watches only a function's own file, but it names the cache after the function.
    function.__qualname__ = f"{name}_{_DIGEST}"
    compiler = functools.partial(cfunc, types.void(*kinds), error_model="numpy", _nrt=False)
    try:
        return compiler(cache=True)(function)
    except (RuntimeError, OSError):  # Nowhere is writable, as in a read-only container.
        return compiler(cache=False)(function)


def called(function: Callable[..., None]) -> Any:
    """For larger functions. Called by name, each is optimised once and not in every caller."""
    kinds = list(parameter_types(function).values())
    compiled = compile_function(function, function.__name__, kinds)
    symbol = f"pydarknet_{function.__qualname__}"
    binding.add_symbol(symbol, compiled.address)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = cgutils.unpack_tuple(builder, values[0])
        kind = ir.FunctionType(context.get_value_type(types.void), [x.type for x in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), arguments)

    call = intrinsic(lambda _, *given: (types.none(types.StarArgTuple.from_types(kinds)), generate))
    call.compiled = compiled  # The code lives as long as this does.
    return call


def parameter_types(function: Any) -> dict[str, Any]:
    """Numba's types for a function's annotations, which are whole numbers and tuples of them."""
    hints = typing.get_type_hints(function)
    return {name: _numba_type(hint) for name, hint in hints.items() if name != "return"}


def _numba_type(hint: Any) -> Any:
    if hint is int:
        return types.intp
    if typing.get_origin(hint) is tuple:
        return types.Tuple(list(map(_numba_type, typing.get_args(hint))))
    return types.BaseTuple.from_types(list(parameter_types(hint).values()), hint)
