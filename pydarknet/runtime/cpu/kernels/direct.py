"""Kernels for convolutions that are computed as they are defined."""

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map, Stage
from pydarknet.runtime.cpu.kernels.compiling import called, inlined
from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.maps import copy, finish
from pydarknet.runtime.cpu.kernels.product import BLOCK, multiply
from pydarknet.runtime.cpu.kernels.simd import (
    BFLOAT16_FLAG,
    Buffer,
    ceil_div,
    item,
    load,
    offset,
    splat,
    store,
)

RUN = 48
"""Pixels whose sums are finished at once. It is a multiple of every block."""


@Kernel
def pointwise(
    thread: int,
    threads: int,
    x: Map,
    images: int,
    weights: Buffer,
    span: int,
    group: int,
    ending: Ending,
    scratch: Buffer,
) -> None:
    """1x1, for `group` pixels and one panel at a time. The scratch holds sums, and then inputs."""
    pixels = images * x.height * x.width
    filters = ending.out.channels
    panels = ceil_div(filters, span)
    start, stop = share(ceil_div(pixels, group) * panels, thread, threads)
    for number in range(start, stop):
        first = number // panels * group
        f = number % panels * span
        count = min(group, pixels - first)
        rows = item(x.buffer, first * x.pitch)
        step = x.pitch
        if count % BLOCK or rows & BFLOAT16_FLAG:  # A whole block of float32 is always read.
            copied = offset(scratch, group * span)
            if number == start or f == 0:
                copy(rows, step, copied, x.channels, count, x.channels)
            rows = copied
            step = x.channels
        panel = offset(weights, f * x.channels)
        multiply(rows, (step, 0), count, panel, (1, x.channels), span, scratch, span)
        finish(scratch, span, ending, first, count, f, min(span, filters - f))


@called
def _clear(buffer: Buffer, length: int) -> None:
    for at in range(0, length, LANES):
        store(buffer, at, splat(0))


@called
def _fill(x: Map, image: int, row: int, padding: int, slot: Buffer) -> None:
    """Copy a row between the paddings of a slot. Outside the map, it is zeros."""
    inner = offset(slot, padding * x.channels)
    source = item(x.buffer, (image * x.height + row) * x.width * x.pitch)
    length = x.width * x.channels
    if not 0 <= row < x.height:
        _clear(inner, length)
    elif x.pitch == x.channels:
        copy(source, 0, inner, 0, 1, length)
    else:
        copy(source, x.pitch, inner, x.channels, x.width, x.channels)


@Kernel
def windowed(
    thread: int,
    threads: int,
    x: Map,
    images: int,
    size: int,
    stride: int,
    weights: Buffer,
    span: int,
    ending: Ending,
    slot: int,
    scratch: Buffer,
) -> None:
    """For few channels. In `size` padded rows, each row of a window is one run of memory."""
    out = ending.out
    padding = size // 2
    sums = offset(scratch, size * slot)
    depths = size, size * x.channels
    _clear(scratch, size * slot)
    for line in range(*share(images * out.height, thread, threads)):
        image, y = divmod(line, out.height)
        for i in range(size):
            _fill(x, image, y * stride - padding + i, padding, offset(scratch, i * slot))
        for left in range(0, out.width, RUN):
            count = min(RUN, out.width - left)
            rows = offset(scratch, left * stride * x.channels)
            for f in range(0, out.channels, span):
                panel = offset(weights, f * size * size * x.channels)
                multiply(rows, (stride * x.channels, slot), count, panel, depths, span, sums, span)
                length = min(span, out.channels - f)
                finish(sums, span, ending, line * out.width + left, count, f, length)


@called
def _depthwise_row(
    ring: Buffer,
    slot: int,
    top: int,
    window: tuple[int, int],
    weights: Buffer,
    ending: Ending,
    line: int,
) -> None:
    """One row of the output, from a ring of padded rows. Four columns are summed at once."""
    size, stride = window
    channels = ending.out.channels
    width = ending.out.width
    sums = offset(ring, size * slot)
    step = stride * channels
    for c in range(0, channels, LANES):
        for column in range(0, width, 4):
            first = second = third = fourth = splat(0)
            tap = c * size * size
            place = top % size
            for _ in range(size):
                at = place * slot + column * step + c
                for _ in range(size):
                    weight = load(weights, tap)
                    first = first + weight * load(ring, at)
                    second = second + weight * load(ring, at + step)
                    third = third + weight * load(ring, at + 2 * step)
                    fourth = fourth + weight * load(ring, at + 3 * step)
                    tap += LANES
                    at += channels
                place = place + 1 if place + 1 < size else 0
            store(sums, column * LANES, first)
            store(sums, (column + 1) * LANES, second)
            store(sums, (column + 2) * LANES, third)
            store(sums, (column + 3) * LANES, fourth)
        finish(sums, LANES, ending, line * width, width, c, min(LANES, channels - c))


@inlined
def _new_rows(y: int, is_first: bool, size: int, stride: int) -> tuple[int, int]:
    """The range of padded rows that output row y needs, and that the ring lacks."""
    kept = 0 if is_first or y == 0 else max(size - stride, 0)
    return y * stride + kept, y * stride + size


@Kernel
def depthwise(
    thread: int,
    threads: int,
    x: Map,
    images: int,
    size: int,
    stride: int,
    weights: Buffer,
    ending: Ending,
    slot: int,
    scratch: Buffer,
) -> None:
    """Input rows take turns in a ring of `size` padded slots. A row of sums follows it."""
    _clear(scratch, size * slot)
    start, stop = share(images * ending.out.height, thread, threads)
    for line in range(start, stop):
        image, y = divmod(line, ending.out.height)
        for row in range(*_new_rows(y, line == start, size, stride)):
            _fill(x, image, row - size // 2, size // 2, offset(scratch, row % size * slot))
        _depthwise_row(scratch, slot, y * stride, (size, stride), weights, ending, line)


@called
def _pointwise_row(
    row: Buffer, channels: int, weights: Buffer, span: int, ending: Ending, line: int, sums: Buffer
) -> None:
    out = ending.out
    for f in range(0, out.channels, span):
        panel = offset(weights, f * channels)
        multiply(row, (channels, 0), out.width, panel, (1, channels), span, sums, span)
        finish(sums, span, ending, line * out.width, out.width, f, min(span, out.channels - f))


@inlined
def _into_row(stage: Stage, row: Buffer, width: int, channels: int) -> Ending:
    return Ending(stage.bias, stage.activation, 0, 0, Map(row, 1, width, channels, channels))


@Kernel
def inverted_residual(
    thread: int,
    threads: int,
    x: Map,
    images: int,
    expand: Stage,
    wide: int,
    spatial: Stage,
    size: int,
    stride: int,
    weights: Buffer,
    span: int,
    ending: Ending,
    slot: int,
    scratch: Buffer,
) -> None:
    """1x1 to `wide` channels, depthwise, and 1x1 again, a row at a time. No wide map is made."""
    row_buffer = scratch
    ring = offset(scratch, slot)
    sums = offset(ring, size * slot)
    padding = size // 2
    filtered = _into_row(spatial, row_buffer, ending.out.width, wide)
    _clear(scratch, (size + 1) * slot)
    start, stop = share(images * ending.out.height, thread, threads)
    for line in range(start, stop):
        image, y = divmod(line, ending.out.height)
        for row in range(*_new_rows(y, line == start, size, stride)):
            inner = offset(ring, row % size * slot + padding * wide)
            if 0 <= row - padding < x.height:
                _fill(x, image, row - padding, 0, row_buffer)
                expanded = _into_row(expand, inner, x.width, wide)
                _pointwise_row(
                    row_buffer, x.channels, expand.weights, expand.span, expanded, 0, sums
                )
            else:
                _clear(inner, x.width * wide)
        _depthwise_row(ring, slot, y * stride, (size, stride), spatial.weights, filtered, 0)
        _pointwise_row(row_buffer, wide, weights, span, ending, line, sums)
