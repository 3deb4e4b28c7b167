"""The innermost matrix product: a block of rows times a panel of weights, summed in registers."""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.compiling import called
from pydarknet.runtime.cpu.kernels.simd import (
    FAST,
    FLOATS,
    Buffer,
    ceil_div,
    offset,
    repeat,
)

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
BLOCK, WIDEST = (8, 3 * LANES) if "+avx512f" in _FEATURES else (6, LANES)
"""Rows and filters at a time. Their sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.

Numba keeps compiled kernels apart by the same features.
"""


def _prefetch(builder: Any, place: Any) -> None:
    for_reading, into_level_2, data = map(ir.IntType(32), (0, 2, 1))
    arguments = place, for_reading, into_level_2, data
    kind = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, arguments)


def _product(vectors: int, block: int = BLOCK) -> Any:
    """An intrinsic for `block` rows times a panel that is `vectors` wide."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, step, line_step, panel, lines, depth, out, out_step, upcoming, pace = values

        def place(buffer: Any, index: Any, kind: Any) -> Any:
            start = builder.inttoptr(buffer, ir.FloatType().as_pointer())
            return builder.bitcast(builder.gep(start, [index]), kind.as_pointer())

        def index(scale: Any, times: int, plus: Any) -> Any:
            plus = step.type(plus) if isinstance(plus, int) else plus
            return builder.add(builder.mul(scale, step.type(times)), plus)

        pairs = [(row, vector) for row in range(block) for vector in range(vectors)]
        sums = {pair: cgutils.alloca_once_value(builder, FLOATS(None)) for pair in pairs}
        with cgutils.for_range(builder, lines) as line, cgutils.for_range(builder, depth) as loop:
            column = builder.add(builder.mul(line.index, line_step), loop.index)
            term_number = builder.add(builder.mul(line.index, depth), loop.index)
            _prefetch(builder, place(upcoming, builder.mul(term_number, pace), ir.IntType(8)))
            for (row, vector), total in sums.items():  # LLVM merges the repeated loads.
                x = builder.load(place(rows, index(step, row, column), ir.FloatType()))
                at = index(term_number, vectors * LANES, vector * LANES)
                weights = builder.load(place(panel, at, FLOATS), align=4)
                term = builder.fmul(repeat(builder, x), weights, flags=FAST)
                builder.store(builder.fadd(builder.load(total), term, flags=FAST), total)
        for (row, vector), total in sums.items():
            to = place(out, index(out_step, row, vector * LANES), FLOATS)
            builder.store(builder.load(total), to, align=4)

    return intrinsic(
        lambda _, a, b, c, d, e, f, g, h, i, j: (types.none(*[types.intp] * 10), generate)
    )


_one, _two, _three = map(_product, (1, 2, 3))
_half_one, _half_two, _half_three = (_product(vectors, BLOCK // 2) for vectors in (1, 2, 3))


@called
def multiply(
    rows: Buffer,
    steps: tuple[int, int],
    count: int,
    panel: Buffer,
    depths: tuple[int, int],
    span: int,
    out: Buffer,
    out_step: int,
) -> None:
    """out[:count, :span] = rows[:count] @ panel, for a span of 16, 32 or 48.

    A row comes in lines: `depths` is their number and their length, and `steps` leads to the next
    row and to the next line. The count is rounded up to half a block. Meanwhile, the next panel is
    fetched from memory, at a pace that ends with the last block.
    """
    step, line_step = steps
    lines, length = depths
    depth = lines * length
    upcoming = offset(panel, depth * span)
    pace = min(ceil_div(span, ceil_div(count, BLOCK)), LANES)
    for first in range(0, count, BLOCK):
        block = offset(rows, first * step)
        sums = offset(out, first * out_step)
        job = block, step, line_step, panel, lines, length, sums, out_step, upcoming, pace
        is_whole = count - first > BLOCK // 2
        if span == LANES or WIDEST == LANES:
            _one(*job) if is_whole else _half_one(*job)
        elif span == 2 * LANES:
            _two(*job) if is_whole else _half_two(*job)
        else:
            _three(*job) if is_whole else _half_three(*job)
        upcoming = offset(upcoming, depth * pace)
