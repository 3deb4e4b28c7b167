"""The innermost matrix product: a block of rows times a panel of weights, summed in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pydarknet.runtime.kernels.simd import FAST, FLOATS, LANES, Buffer, inlined, repeat

BLOCK = 8
"""Rows at a time. With three vectors of filters, their sums fill 24 of AVX-512's 32 registers."""


def _product(vectors: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, step, panel, depth, out, out_step = values

        def place(buffer: Any, index: Any, kind: Any) -> Any:
            start = builder.inttoptr(buffer, ir.FloatType().as_pointer())
            return builder.bitcast(builder.gep(start, [index]), kind.as_pointer())

        def index(scale: Any, times: int, plus: Any) -> Any:
            plus = step.type(plus) if isinstance(plus, int) else plus
            return builder.add(builder.mul(scale, step.type(times)), plus)

        pairs = [(row, vector) for row in range(BLOCK) for vector in range(vectors)]
        sums = {pair: cgutils.alloca_once_value(builder, FLOATS(None)) for pair in pairs}
        with cgutils.for_range(builder, depth) as loop:
            for (row, vector), total in sums.items():  # LLVM merges the repeated loads.
                x = builder.load(place(rows, index(step, row, loop.index), ir.FloatType()))
                at = index(loop.index, vectors * LANES, vector * LANES)
                weights = builder.load(place(panel, at, FLOATS), align=4)
                term = builder.fmul(repeat(builder, x), weights, flags=FAST)
                builder.store(builder.fadd(builder.load(total), term, flags=FAST), total)
        for (row, vector), total in sums.items():
            to = place(out, index(out_step, row, vector * LANES), FLOATS)
            builder.store(builder.load(total), to, align=4)

    return intrinsic(lambda _, a, b, c, d, e, f: (types.none(*[types.intp] * 6), generate))


_one, _two, _three = map(_product, (1, 2, 3))


@inlined
def multiply(
    rows: Buffer, step: int, panel: Buffer, depth: int, span: int, out: Buffer, out_step: int
) -> None:
    """out[row, :span] = rows[row, :depth] @ panel[:depth, :span], for a span of 16, 32 or 48."""
    if span == LANES:
        _one(rows, step, panel, depth, out, out_step)
    elif span == 2 * LANES:
        _two(rows, step, panel, depth, out, out_step)
    else:
        _three(rows, step, panel, depth, out, out_step)
