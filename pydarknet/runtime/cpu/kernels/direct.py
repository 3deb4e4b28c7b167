"""The kernel for direct convolution, in float32, bfloat16 or int8."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from pydarknet.runtime.cpu.kernels.activations import finish
from pydarknet.runtime.cpu.kernels.arguments import (
    Epilogue,
    Filters,
    Map,
    Quantization,
    Window,
)
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Constants, Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.maps import fill_row
from pydarknet.runtime.cpu.kernels.product import Accumulators, Rows, Stream, panels
from pydarknet.runtime.cpu.kernels.tracing import (
    Index,
    Variable,
    blocks,
    ceil_div,
    loop,
    minimum,
    spans,
    when,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer, everywhere
from pydarknet.runtime.cpu.kernels.worker import Worker

Totals = Iterator[tuple[int, int, Floats]]
"""A register block's vectors before the activation, each after its row and its first filter."""
_GATE_MARGIN = 0.01
"""How far under the floor a logit must be to fail, which allows for any later rounding."""


class Partition(NamedTuple):
    """How threads split a convolution: into bands of pixels, times parts of the filters."""

    band: Dynamic
    parts: Dynamic
    streams_weights: bool
    """Whether the weights are too large for the cache, and so are prefetched from memory."""


class Staging(NamedTuple):
    """How a band's input rows are copied to the scratch: padded, and in the operands' type."""

    corners: Constants
    """For each output pixel of a band, the offset of its window in the staged rows."""
    quantization: Quantization | None
    dilation: int
    groups: int


class Gate(NamedTuple):
    """A test of a head's objectness, which spares the other filters for pixels that fail it."""

    filters: Filters
    """The objectness filter of each anchor."""
    first: int
    step: int
    """Where objectness is among the output's channels: the first, and the step to the next."""
    floor: Buffer
    """The logit that objectness must pass."""


class Operands(NamedTuple):
    """Where the inputs of a block of pixels are: in `lines` runs of `words` each."""

    rows: Callable[[Index], Rows]
    words: int
    lines: int = 1
    offset: Callable[[Index, Index], Index] = lambda line, f: 0
    """From a row's start to one of its runs, for the panel that starts at filter `f`."""
    steps: tuple[Index, Index] = 0, 0
    """From one window to the next below it, and to the next beside it."""


def in_place(x: Map, count: int, is_near: bool = False) -> Operands:
    """A 1x1 convolution's operands, read from the map. One that `is_near` needs no prefetching."""

    def rows(first: Index) -> Rows:
        block = Rows.evenly(x.at(first), x.pitch, count)
        return Rows(block.starts) if is_near else block

    return Operands(rows, words=x.channels * x.buffer.dtype.itemsize // 4)


def convolve_block(
    operands: Operands,
    filters: Filters,
    epilogue: Epilogue,
    first: Index,
    panel: tuple[Index, int],
    upcoming: Stream | None = None,
) -> None:
    """Convolve one register block: the pixels from `first` on, by a panel's (start, width)."""
    f, _ = panel
    sums = functools.partial(_sums, operands, filters, first, panel, upcoming)
    totals = sums() if epilogue.pool == 1 else _pooled(sums, epilogue.pool, operands.steps)
    for n, c, total in totals:
        finish(total, filters.activation, epilogue, first, n, f + c)


def _pooled(sums: Callable[[Index], Totals], side: int, steps: tuple[Index, Index]) -> Totals:
    """The greatest of a block's sums over a square of windows."""
    down, across = steps
    bests = [(n, c, Variable(total)) for n, c, total in sums(0)]
    for place in loop(1, side * side):
        row, column = divmod(place, side)
        others = sums(row * down + column * across)
        for (_, _, best), (_, _, other) in zip(bests, others, strict=True):
            best.value = best.value.at_least(other)
    return ((n, c, best.value) for n, c, best in bests)


def _sums(
    operands: Operands,
    filters: Filters,
    first: Index,
    panel: tuple[Index, int],
    upcoming: Stream | None = None,
    shift: Index = 0,
) -> Totals:
    """One register block's sums, for windows that are moved by `shift` items."""
    f, width = panel
    _, words, lines, offset, _ = operands
    weights = filters.weights.view(torch.float32) + f * lines * words
    bias = None if filters.scales else filters.bias + f
    sums = Accumulators(filters.rows, width, filters.weights.dtype, bias)
    rows = operands.rows(first)
    for line in loop(lines):
        stream = upcoming and upcoming._replace(start=upcoming.start + line * words * upcoming.pace)
        items = offset(line, f) + shift
        moved = rows._replace(starts=[row + items for row in rows.starts])
        sums.add(moved, weights + line * words * filters.span, filters.span, words, stream)
    for n, c, total in sums:
        if filters.scales:
            scale = (filters.scales + f + c).load(total.lanes)
            total = total.from_int32() * scale + (filters.bias + f + c).load(total.lanes)
        yield n, c, total


def convolve_pixels(
    operands: Operands, filters: Filters, epilogue: Epilogue, start: Index, stop: Index
) -> None:
    """Convolve a range of pixels with all the filters, whose weights stay in cache."""
    for first in blocks(start, stop, filters.rows):
        for panel in spans(filters.number, filters.span):
            convolve_block(operands, filters, epilogue, first, panel)


def _convolve_gated(
    operands: Operands, filters: Filters, gate: Gate, epilogue: Epilogue, start: Index, stop: Index
) -> None:
    """Convolve the blocks of pixels in which some objectness passes, and mark the others."""
    anchors = gate.filters.number
    test = gate.filters._replace(rows=filters.rows)
    floor = gate.floor.broadcast(anchors) - _GATE_MARGIN
    failing = Floats.zeros(1) - math.inf
    for first in blocks(start, stop, filters.rows):
        fails = [total < floor for _, _, total in _sums(operands, test, first, (0, anchors))]
        is_empty = everywhere(functools.reduce(operator.and_, fails))
        with when(is_empty):
            for n, anchor in itertools.product(range(filters.rows), range(anchors)):
                (epilogue.out.at(first + n) + (gate.first + anchor * gate.step)).store(failing)
        with when(~is_empty):
            convolve_pixels(operands, filters, epilogue, first, first + filters.rows)


@Kernel
def direct(
    worker: Worker,
    x: Map,
    window: Window,
    filters: Filters,
    epilogue: Epilogue,
    partition: Partition,
    staging: Staging | None,
    gate: Gate | None,
) -> None:
    """Direct convolution. Without `staging`, it is 1x1 and reads its input in place."""
    out = epilogue.out
    pixels = out.height * out.width
    bands = ceil_div(pixels, partition.band)
    for piece in worker.share(partition.parts * out.images * bands):
        part, number = divmod(piece, out.images * bands)
        image, band = divmod(number, bands)
        stop = image * pixels + minimum((band + 1) * partition.band, pixels)
        start = minimum(image * pixels + band * partition.band, stop - filters.rows)
        operands = in_place(x, filters.rows)
        if staging:
            operands = _staged(x, window, filters, staging, epilogue, (start, stop), worker.scratch)
        if gate:
            _convolve_gated(operands, filters, gate, epilogue, start, stop)
            continue
        if not partition.streams_weights:
            convolve_pixels(operands, filters, epilogue, start, stop)
            continue

        count = ceil_div(filters.number, filters.span)
        low, high = (count * n // partition.parts * filters.span for n in (part, part + 1))
        depth = operands.lines * operands.words
        for f, width in panels(filters, low, high):
            following = filters.weights.view(torch.float32) + (f + filters.span) * depth
            for first in blocks(start, stop, filters.rows):
                place = ceil_div(first - start, filters.rows), ceil_div(stop - start, filters.rows)
                upcoming = Stream.of(following, filters.span, depth, *place)
                convolve_block(operands, filters, epilogue, first, (f, width), upcoming)


def _staged(
    x: Map,
    window: Window,
    filters: Filters,
    staging: Staging,
    epilogue: Epilogue,
    band: tuple[Index, Index],
    scratch: Pointer,
) -> Operands:
    """Copy a band's input rows to the scratch, padded and as the operands' type."""
    out = epilogue.out
    start, stop = band
    size, stride = window
    dilation = staging.dilation
    padding = size // 2 * dilation
    first_line = start // out.width
    image, top = divmod(first_line, out.height)
    lines = (stop - 1) // out.width - first_line
    staged = scratch.view(filters.weights.dtype)
    line_step = (x.width + 2 * padding) * x.channels
    windows = (lines + 1) * epilogue.pool
    for row in loop((windows - 1) * stride + 2 * padding + 1):
        source_row = top * epilogue.pool * stride - padding + row
        fill_row(x, image, source_row, padding, staged + row * line_step, staging.quantization)

    def rows(first: Index) -> Rows:
        corners = staging.corners + (first - first_line * out.width)
        return Rows([staged + (corners + n).integer() for n in range(filters.rows)])

    channels = x.channels // staging.groups
    words = channels * staged.dtype.itemsize // 4
    steps = stride * line_step, stride * x.channels
    if dilation == staging.groups == 1:  # Each row of a window is one run.
        return Operands(rows, size * words, size, lambda line, _: line * line_step, steps)

    def offset(tap: Index, f: Index) -> Index:
        row, column = divmod(tap, size)
        group = f // (filters.number // staging.groups)
        return dilation * (row * line_step + column * x.channels) + group * channels

    return Operands(rows, words, size * size, offset, steps)
