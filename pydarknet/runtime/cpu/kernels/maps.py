"""Kernels that make one pass over a map: copies, pools, activations and elementwise joins."""

import itertools
import math
from collections.abc import Callable, Iterator

from pydarknet.runtime.cpu.kernels.activations import activated, finish
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Map, Quantization, Window
from pydarknet.runtime.cpu.kernels.kernel import Kernel
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tracing import (
    Index,
    Variable,
    ceil_div,
    loop,
    maximum,
    minimum,
    select,
    spans,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker


def _bunches(channels: int) -> Iterator[list[tuple[Index, int]]]:
    """Loop over a pixel's channels, four vectors at a time, each as its first channel and lanes."""
    for start, length in spans(channels, 4 * LANES):
        yield [(start + c, min(LANES, length - c)) for c in range(0, length, LANES)]


def vectors(channels: int) -> Iterator[tuple[Index, int]]:
    """Loop over a pixel's channels by vector, yielding each one's first channel and lanes."""
    return itertools.chain.from_iterable(_bunches(channels))


def run_of(length: Index) -> Iterator[tuple[Index, int]]:
    """Loop over a run-time length by vector, and then singly. Yields each start and its lanes."""
    whole = length - length % LANES
    for start, stop, lanes in [(0, whole, LANES), (whole, length, 1)]:
        for at in loop(start, stop, lanes):
            yield at, lanes


def clear(buffer: Pointer, length: Index) -> None:
    """Fill a buffer with zeros, up to the next whole vector."""
    for at in loop(0, length, LANES):
        (buffer + at).store(Floats.zeros(LANES))


def fill_row(
    x: Map,
    image: Index,
    row: Index,
    padding: int,
    out: Pointer,
    quantization: Quantization | None = None,
    activation: str = "linear",
    pitch: int | None = None,
) -> None:
    """Copy a map's row to `out`, with zero padding on both sides.

    A row outside the map is zeros.
    """

    def write(column: Index, c: Index, value: Floats) -> None:
        if quantization:
            scale, zero_point = ((each + c).load(value.lanes) for each in quantization)
            value = value * scale + zero_point
        (out + column * (pitch or x.channels) + c).store(value)

    width = select((row >= 0) & (row < x.height), x.width, 0)
    source = x.at(x.pixel(image, row))
    is_one_run = x.pitch == x.channels == (pitch or x.channels) and not quantization
    if is_one_run and x.channels % LANES:
        for at, lanes in run_of(width * x.channels):
            write(padding, at, activated((source + at).load(lanes), activation))
    else:
        for column in loop(width):
            for c, lanes in vectors(x.channels):
                value = (source + column * x.pitch + c).load(lanes)
                write(column + padding, c, activated(value, activation))
    if padding:
        for n in loop(x.width + 2 * padding - width):
            for c, lanes in spans(x.channels, LANES):
                write(select(n < padding, n, n + width), c, Floats.zeros(lanes))


@Kernel
def quantize(
    worker: Worker, x: Map, activation: str, quantization: Quantization, padding: int, out: Map
) -> None:
    """Activate a map and quantise it to uint8, with padding around it."""
    for line in worker.share(out.images * out.height):
        image, row = divmod(line, out.height)
        to = out.at(line * out.width)
        fill_row(x, image, row - padding, padding, to, quantization, activation)


@Kernel
def activate(worker: Worker, x: Map, activation: str, epilogue: Epilogue) -> None:
    """Apply an activation and a residual to the output of one of torch's convolutions."""
    for pixel in worker.share(x.images * x.height * x.width):
        for c, lanes in spans(x.channels, LANES):
            finish((x.at(pixel) + c).load(lanes), activation, epilogue, pixel, 0, c)


@Kernel
def combine(
    worker: Worker, x: Map, other: Map, adds: bool, is_one_pixel: bool, activation: str, out: Map
) -> None:
    """Add or multiply two maps, and activate. The second may have one pixel for each image."""
    for line in worker.share(x.images * x.height):
        for pixel in loop(line * x.width, (line + 1) * x.width):
            terms = x.at(pixel), other.at(line // x.height if is_one_pixel else pixel)
            for c, lanes in spans(x.channels, LANES):
                a, b = ((term + c).load(lanes) for term in terms)
                finish(a + b if adds else a * b, activation, Epilogue(out), pixel, 0, c)


@Kernel
def add(worker: Worker, x: Map | None, other: Map | None, out: Map) -> None:
    """Add two maps. One that is None counts as zeros."""
    for pixel in worker.share(out.pixels):
        for c, lanes in spans(out.channels, LANES):
            terms = [(term.at(pixel) + c).load(lanes) for term in (x, other) if term]
            (out.at(pixel) + c).store(sum(terms, Floats.zeros(lanes)))


@Kernel
def average(worker: Worker, x: Map, out: Map) -> None:
    """Global average pooling. Summing row by row keeps the rounding error small."""
    lanes = min(LANES, x.channels)
    pieces = ceil_div(x.channels, lanes)
    for piece in worker.share(x.images * pieces):
        image = piece // pieces
        c = minimum(piece % pieces * lanes, x.channels - lanes)
        total = Variable(Floats.zeros(lanes))
        for row in loop(x.height):
            line = Variable(Floats.zeros(lanes))
            for pixel in loop(x.pixel(image, row), x.pixel(image, row + 1)):
                line.value += (x.at(pixel) + c).load(lanes)
            total.value += line.value
        (out.at(image) + c).store(total.value / Floats.of(x.height * x.width, lanes))


@Kernel
def repeat(worker: Worker, x: Map, times: int, out: Map) -> None:
    """Nearest-neighbour upsampling by `times`, which at 1 is a plain copy."""
    for line in worker.share(out.images * out.height):
        for column in loop(out.width):
            source = x.at(line // times * x.width + column // times)
            target = out.at(line * out.width + column)
            for c, lanes in vectors(x.channels):
                (target + c).store((source + c).load(lanes))


def _inside(place: Index, length: Index, window: Window, padding: int) -> tuple[Index, Index]:
    """Along one axis, the start and stop of the part of a window that lies inside the map."""
    start = place * window.stride - padding
    return maximum(start, 0), minimum(start + window.size, length)


@Kernel
def max_pool(worker: Worker, x: Map, window: Window, padding: int, out: Map) -> None:
    """Max pooling in two passes: down each column into a row of scratch, then along that row."""

    def pool(source: Pointer, step: Index, places: tuple[Index, Index], target: Pointer) -> None:
        start, stop = places
        for pieces in _bunches(x.channels):
            bests = [Variable((source + start * step + c).load(lanes)) for c, lanes in pieces]
            for place in loop(start + 1, stop):
                for best, (c, lanes) in zip(bests, pieces, strict=True):
                    best.value = best.value.at_least((source + place * step + c).load(lanes))
            for best, (c, _) in zip(bests, pieces, strict=True):
                (target + c).store(best.value)

    for line in worker.share(out.images * out.height):
        image, y = divmod(line, out.height)
        for column in loop(x.width):
            source = x.at(x.pixel(image, 0, column))
            target = worker.scratch + column * x.channels
            pool(source, x.width * x.pitch, _inside(y, x.height, window, padding), target)
        for column in loop(out.width):
            target = out.at(line * out.width + column)
            pool(worker.scratch, x.channels, _inside(column, x.width, window, padding), target)


@Kernel
def max_pool_gradient(
    worker: Worker, x: Map, window: Window, padding: int, maxima: Map, gradient: Map, out: Map
) -> None:
    """Give each window's gradient to the first of its pixels that holds the maximum."""
    size, stride = window

    def route(
        line: Index, c: Index, channels: int, write: Callable[[Pointer, Floats], None]
    ) -> None:
        image, y = divmod(line, maxima.height)
        for across in loop(maxima.width):
            pixel = line * maxima.width + across
            for first, lanes in spans(channels, LANES):
                best = (maxima.at(pixel) + c + first).load(lanes)
                left = Variable((gradient.at(pixel) + c + first).load(lanes))
                for row in loop(*_inside(y, x.height, window, padding)):
                    for column in loop(*_inside(across, x.width, window, padding)):
                        place = x.pixel(image, row, column)
                        is_best = (x.at(place) + c + first).load(lanes) >= best
                        write(out.at(place) + c + first, select(is_best, left.value, 0))
                        left.value = select(~is_best, left.value, 0)

    if size == stride:
        for line in worker.share(maxima.images * maxima.height):
            route(line, 0, x.channels, Pointer.store)
        return
    # Windows overlap, so a thread takes whole planes.
    lanes = math.gcd(x.channels, LANES)
    for plane in worker.share(x.images * (x.channels // lanes)):
        image, part = divmod(plane, x.channels // lanes)
        for pixel in loop(x.pixel(image, 0), x.pixel(image + 1, 0)):
            (out.at(pixel) + part * lanes).store(Floats.zeros(lanes))
        for line in loop(image * maxima.height, (image + 1) * maxima.height):
            route(line, part * lanes, lanes, Pointer.add)
