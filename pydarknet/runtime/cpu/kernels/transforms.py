"""Winograd's transforms along one axis, unrolled from their matrices."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.compiling import called
from pydarknet.runtime.cpu.kernels.schemes import F2, F4, F6, SCHEMES
from pydarknet.runtime.cpu.kernels.simd import FAST, FLOATS, Buffer, emit_load, emit_store

Steps = tuple[int, int]
"""From one point of a line to the next, and from one line to the next."""


def _combinations(builder: Any, matrix: np.ndarray, vectors: list[Any]) -> list[Any]:
    """LLVM code for a matrix times vectors.

    Opposite points have rows that differ only in every other sign, so the even and the odd columns
    are summed apart, once for both.
    """

    @functools.cache
    def total(terms: tuple[tuple[int, float], ...]) -> Any:
        *earlier, (column, factor) = terms
        term = builder.fmul(vectors[column], FLOATS(factor), flags=FAST)
        return builder.fadd(total(tuple(earlier)), term, flags=FAST) if earlier else term

    results = []
    for row in matrix:
        result = None
        for parity in (0, 1):
            columns = [n for n in np.flatnonzero(row) if n % 2 == parity]
            columns.sort(key=lambda n: abs(row[n]) != 1)  # A plain term first saves a product.
            if columns:
                lead = float(row[columns[0]])
                part = total(tuple((n, float(row[n]) / lead) for n in columns))
                part = builder.fmul(part, FLOATS(lead), flags=FAST)
                result = part if result is None else builder.fadd(result, part, flags=FAST)
        results.append(result)
    return results


def _transform(matrix: np.ndarray) -> Any:
    """An intrinsic. Either of its two buffers may hold bfloat16, but not both."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        from_bf16, to_bf16 = (builder.trunc(values[n], ir.IntType(1)) for n in (0, 5))
        with builder.if_else(from_bf16) as (widening, otherwise):
            with widening:
                loops(builder, values, from_bf16=True)
            with otherwise, builder.if_else(to_bf16) as (narrowing, plain):
                with narrowing:
                    loops(builder, values, to_bf16=True)
                with plain:
                    loops(builder, values)

    def loops(builder: Any, values: Any, from_bf16: bool = False, to_bf16: bool = False) -> None:
        source, step, line_step, first, last, out, out_step, out_line_step, lines, length = values
        word = step.type
        are_inside = []
        places = []
        for point in map(word, range(matrix.shape[1])):
            is_past_first = builder.icmp_signed(">=", point, first)
            is_inside = builder.and_(is_past_first, builder.icmp_signed("<", point, last))
            are_inside.append(is_inside)
            places.append(builder.mul(builder.select(is_inside, point, first), step))
        with (
            cgutils.for_range(builder, lines) as line,
            cgutils.for_range_slice(builder, word(0), length, word(LANES)) as (channel, _),
        ):
            at = builder.add(builder.mul(line.index, line_step), channel)
            to = builder.add(builder.mul(line.index, out_line_step), channel)
            vectors = []
            for is_inside, place in zip(are_inside, places, strict=True):
                vector = emit_load(builder, source, builder.add(at, place), from_bf16)
                vectors.append(builder.select(is_inside, vector, FLOATS(None)))
            for point, result in enumerate(_combinations(builder, matrix, vectors)):
                place = builder.add(to, builder.mul(word(point), out_step))
                emit_store(builder, out, place, result, to_bf16)

    typed = types.none(*[types.intp] * 10), generate
    return intrinsic(lambda _, a, b, c, d, e, f, g, h, i, j: typed)


_in_2, _in_4, _in_6, _in_polyphase = (_transform(scheme.inputs) for scheme in SCHEMES)
_out_2, _out_4, _out_6, _out_polyphase = (_transform(scheme.outputs) for scheme in SCHEMES)


@called
def transform_in(
    scheme: int,
    source: Buffer,
    steps: Steps,
    inside: tuple[int, int],
    out: Buffer,
    out_steps: Steps,
    lines: int,
    channels: int,
) -> None:
    """Several lines. Points outside the range `inside` are padding, and are not read."""
    job = source, *steps, *inside, out, *out_steps, lines, channels
    if scheme == F2:
        _in_2(*job)
    elif scheme == F4:
        _in_4(*job)
    elif scheme == F6:
        _in_6(*job)
    else:
        _in_polyphase(*job)


@called
def transform_out(
    scheme: int,
    source: Buffer,
    steps: Steps,
    out: Buffer,
    out_steps: Steps,
    lines: int,
    channels: int,
) -> None:
    """Several lines of products, to pixels."""
    job = source, *steps, 0, LANES, out, *out_steps, lines, channels
    if scheme == F2:
        _out_2(*job)
    elif scheme == F4:
        _out_4(*job)
    elif scheme == F6:
        _out_6(*job)
    else:
        _out_polyphase(*job)
