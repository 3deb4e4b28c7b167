"""Kernels for convolutions that are computed as they are defined."""

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map
from pydarknet.runtime.cpu.kernels.compiling import called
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
    """Input rows take turns in a ring of `size` padded slots. Four columns are summed at once."""
    out = ending.out
    channels = x.channels
    padding = size // 2
    sums = offset(scratch, size * slot)
    step = stride * channels
    _clear(scratch, size * slot)
    start, stop = share(images * out.height, thread, threads)
    for line in range(start, stop):
        image, y = divmod(line, out.height)
        top = y * stride
        kept = 0 if line == start or y == 0 else max(size - stride, 0)
        for row in range(top + kept, top + size):
            _fill(x, image, row - padding, padding, offset(scratch, row % size * slot))
        for c in range(0, channels, LANES):
            for column in range(0, out.width, 4):
                a = b = d = e = splat(0)
                tap = c * size * size
                place = top % size
                for _ in range(size):
                    corner = place * slot + column * step + c
                    for at in range(corner, corner + size * channels, channels):
                        weight = load(weights, tap)
                        a = a + weight * load(scratch, at)
                        b = b + weight * load(scratch, at + step)
                        d = d + weight * load(scratch, at + 2 * step)
                        e = e + weight * load(scratch, at + 3 * step)
                        tap += LANES
                    place = place + 1 if place + 1 < size else 0
                store(sums, column * LANES, a)
                store(sums, (column + 1) * LANES, b)
                store(sums, (column + 2) * LANES, d)
                store(sums, (column + 3) * LANES, e)
            finish(sums, LANES, ending, line * out.width, out.width, c, min(LANES, channels - c))
