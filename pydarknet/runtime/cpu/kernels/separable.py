"""Kernels for depthwise convolutions, alone or between two 1x1 layers, a row at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pydarknet.runtime.cpu.kernels.activations import finish
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Filters, Map, Window
from pydarknet.runtime.cpu.kernels.direct import convolve_pixels, in_place
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.maps import clear, fill_row
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.kernels.target import LANES, REGISTERS
from pydarknet.runtime.cpu.kernels.tracing import (
    Index,
    Variable,
    as_int,
    blocks,
    loop,
    select,
    spans,
    when,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker


class Ring(NamedTuple):
    """The layout of a ring buffer of padded input rows, with a slot for each row of the window."""

    pitch: int
    slot: Dynamic
    """Floats from one row to the next."""


def _output_rows(
    lines: Iterator[Index],
    slots: Pointer,
    window: Window,
    ring: Ring,
    out: Map,
    fill: Callable[[Index, Index, Pointer], None],
) -> Iterator[tuple[Index, Index]]:
    """Loop over some output rows, calling `fill` for the input rows that the ring lacks.

    Yields each row's first pixel, and the padded input row at the top of its windows.
    """
    size, stride = window
    following = Variable(as_int(0))  # The row that can use what the ring holds.
    for line in lines:
        image, y = divmod(line, out.height)
        top = y * stride
        kept = select(following.value.compare("==", line) & (y > 0), max(size - stride, 0), 0)
        following.value = as_int(line + 1)
        for row in loop(top + kept, top + size):
            fill(image, row - size // 2, slots + row % size * ring.slot)
        yield line * out.width, top


def _filter_row(
    slots: Pointer,
    ring: Ring,
    top: Index,
    window: Window,
    filters: Filters,
    epilogue: Epilogue,
    at: Index,
) -> None:
    """Convolve one output row, from pixel `at` on. Each input is loaded once for all its taps."""
    size, stride = window
    columns = range(filters.rows)
    for column in blocks(0, epilogue.out.width, filters.rows):
        for c, lanes in spans(filters.number, filters.span):
            sums = [Variable((filters.bias + c).load(lanes)) for _ in columns]
            for i in loop(size):
                line = slots + (top + i) % size * ring.slot + column * stride * ring.pitch + c
                taps = filters.weights + c * size * size + i * size * filters.span
                weights = [(taps + j * filters.span).load(lanes) for j in range(size)]
                for place in range(columns[-1] * stride + size):
                    value = (line + place * ring.pitch).load(lanes)
                    for n in columns:
                        if 0 <= (j := place - n * stride) < size:
                            sums[n].value += value * weights[j]
            for n in columns:
                finish(sums[n].value, filters.activation, epilogue, at + column, n, c)


@Kernel
def depthwise(
    worker: Worker, x: Map, window: Window, filters: Filters, ring: Ring, epilogue: Epilogue
) -> None:
    """Convolve each channel with its own filter."""

    def fill(image: Index, row: Index, slot: Pointer) -> None:
        fill_row(x, image, row, window.size // 2, slot, pitch=ring.pitch)

    lines = worker.share(epilogue.out.images * epilogue.out.height)
    for pixel, top in _output_rows(lines, worker.scratch, window, ring, epilogue.out, fill):
        _filter_row(worker.scratch, ring, top, window, filters, epilogue, pixel)


def _correlate_row(
    slots: Pointer, ring: Ring, top: Index, size: int, x: Map, at: Index, sums: Pointer
) -> None:
    """For each tap and channel, add the products of a row of `x` with the ring to `sums`."""
    for c, lanes in spans(x.channels, LANES):
        for first, count in spans(size, max((REGISTERS - 4) // size, 1)):
            lines = [slots + (top + first + i) % size * ring.slot + c for i in range(count)]
            taps = [line + j * ring.pitch for line in lines for j in range(size)]
            totals = [Variable(Floats.zeros(lanes)) for _ in taps]
            for column in loop(x.width):
                # The next row is fetched in the order of its addresses.
                (x.at(at + x.width) + c * x.width + column * lanes).prefetch()
                value = (x.at(at + column) + c).load(lanes)
                for tap, total in zip(taps, totals, strict=True):
                    total.value += value * (tap + column * ring.pitch).load(lanes)
            for n, total in enumerate(totals):
                (sums + (first * size + n) * x.channels + c).add(total.value)


@Kernel
def depthwise_gradients(
    worker: Worker,
    x: Map,
    gradient: Map,
    window: Window,
    flipped: Filters,
    ring: Ring,
    epilogue: Epilogue,
    sums: PartialSums,
) -> None:
    """A depthwise layer's backward pass: the gradients of `x`, and of the flipped taps.

    With zeros put between its pixels, the output's gradient is convolved as if at stride 1.
    """
    size, stride = window
    unstrided = Window(size, 1)

    def fill(image: Index, row: Index, slot: Pointer) -> None:
        if stride == 1:
            fill_row(gradient, image, row, size // 2, slot, pitch=ring.pitch)
            return
        clear(slot, ring.slot)
        with when((row >= 0) & (row % stride < 1)):
            first = slot + size // 2 * ring.pitch
            fill_row(gradient, image, row // stride, 0, first, pitch=stride * ring.pitch)

    for start, stop, totals in sums.parts_of(worker, x.images * x.height):
        for pixel, top in _output_rows(loop(start, stop), worker.scratch, unstrided, ring, x, fill):
            _filter_row(worker.scratch, ring, top, unstrided, flipped, epilogue, pixel)
            _correlate_row(worker.scratch, ring, top, size, x, pixel, totals)


@Kernel
def by_channel(
    worker: Worker, by_tap: Buffer, channels: Dynamic, taps: Dynamic, out: Buffer
) -> None:
    """Reorder the gradient of the flipped taps as torch has a depthwise layer's weights."""
    for _ in worker.share(1):
        for c in loop(channels):
            for tap in loop(taps):
                (out + c * taps + tap).store((by_tap + (taps - 1 - tap) * channels + c).load(1))


@Kernel
def inverted_residual(
    worker: Worker,
    x: Map,
    expand: Filters,
    window: Window,
    spatial: Filters,
    project: Filters,
    ring: Ring,
    epilogue: Epilogue,
) -> None:
    """A 1x1, a depthwise and a 1x1 convolution, row by row, so that no wide map is written."""
    width = epilogue.out.width
    padding = window.size // 2 * ring.pitch
    wide_row = worker.scratch + window.size * ring.slot

    def as_row(first: Pointer, pixel: Index, channels: int = spatial.number) -> Map:
        """View a row of scratch as a map, whose pixel of this number is at `first`."""
        return Map(first + (0 - pixel) * ring.pitch, 1, 1, width, channels, ring.pitch)

    def fill(image: Index, row: Index, slot: Pointer) -> None:
        is_inside = (row >= 0) & (row < x.height)
        with when(is_inside):
            start = x.pixel(image, row)
            source = x
            if x.buffer.dtype != expand.weights.dtype:
                converted = wide_row.view(expand.weights.dtype)
                fill_row(x, image, row, 0, converted, pitch=ring.pitch)
                source = as_row(converted, start, x.channels)
            expanded = Epilogue(as_row(slot + padding, start))
            convolve_pixels(
                in_place(source, expand.rows, is_near=True),
                expand,
                expanded,
                start,
                start + x.width,
            )
        with when(~is_inside):
            clear(slot, ring.slot)

    clear(worker.scratch, window.size * ring.slot)
    lines = worker.share(epilogue.out.images * epilogue.out.height)
    for pixel, top in _output_rows(lines, worker.scratch, window, ring, epilogue.out, fill):
        filtered = as_row(wide_row.view(project.weights.dtype), pixel)
        _filter_row(worker.scratch, ring, top, window, spatial, Epilogue(filtered), pixel)
        convolve_pixels(
            in_place(filtered, project.rows, is_near=True), project, epilogue, pixel, pixel + width
        )
