"""Kernels for batch norm with its activation in training: two passes forward, and two backward."""

from collections.abc import Iterator
from typing import NamedTuple

from pydarknet.runtime.cpu.kernels.activations import activated, derivative
from pydarknet.runtime.cpu.kernels.arguments import Map
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.maps import run_of
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tracing import (
    Index,
    Variable,
    as_int,
    ceil_div,
    loop,
    maximum,
    minimum,
    spans,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker

_RUN_VALUES = 2048
"""Values in a run of pixels. It stays in the L1 cache while its channels take their turns."""


class Norm(NamedTuple):
    """What makes `activation((x - mean) * inverse * scale + bias)`, with a value per channel."""

    mean: Buffer
    inverse: Buffer
    """The inverse of the standard deviation."""
    scale: Buffer
    bias: Buffer
    activation: str


class Running(NamedTuple):
    """A norm's running statistics."""

    mean: Buffer
    variance: Buffer
    totals: Buffer = None
    """With CmBN, the iteration's sums so far: rows of means, of mean squares and of ones."""


class _Column(NamedTuple):
    """One vector of channels, in a run of pixels."""

    c: Index
    lanes: int
    start: Index
    stop: Index

    def of(self, *per_channel: Buffer) -> list[Floats]:
        return [(values + self.c).load(self.lanes) for values in per_channel]

    def pixels(self, *maps: Map) -> Iterator[list[Buffer]]:
        """Loop over the run, with a pointer into each map. The next run is prefetched."""
        for pixel in loop(self.start, self.stop):
            for x in maps:
                self._upcoming(x, pixel).prefetch()
            yield [x.at(pixel) + self.c for x in maps]

    def _upcoming(self, x: Map, pixel: Index) -> Pointer:
        """One vector of the next run. A dense map's come in the order that memory serves best."""
        length = _run_length(x)
        if x.pitch > x.channels:
            return x.at(pixel + length) + self.c
        return x.at(self.start + length) + self.c * length + (pixel - self.start) * self.lanes


def _run_length(x: Map) -> int:
    return max(_RUN_VALUES // x.channels, 4)


def _columns(x: Map, start: Index, stop: Index) -> Iterator[_Column]:
    for first in loop(start, stop, _run_length(x)):
        for c, lanes in spans(x.channels, LANES):
            yield _Column(c, lanes, first, minimum(first + _run_length(x), stop))


def _own_columns(worker: Worker, x: Map) -> Iterator[_Column]:
    length = _run_length(x)
    for run in worker.share(ceil_div(x.pixels, length)):
        yield from _columns(x, run * length, minimum((run + 1) * length, x.pixels))


@Kernel
def moments(worker: Worker, x: Map, sums: PartialSums) -> None:
    """Sum each channel's differences from the first pixel, and then their squares.

    Squares of the values themselves would lose a small variance beside a large mean.
    """
    for start, stop, row in sums.parts_of(worker, x.pixels):
        for column in _columns(x, start, stop):
            (first,) = column.of(x.buffer)
            total, squares = (Variable(Floats.zeros(column.lanes)) for _ in range(2))
            for (source,) in column.pixels(x):
                difference = source.load(column.lanes) - first
                total.value += difference
                squares.value += difference * difference
            (row + column.c).add(total.value)
            (row + x.channels + column.c).add(squares.value)


def _gathered(totals: Pointer, step: Index, mean: Floats, square: Floats) -> tuple[Floats, Floats]:
    """Add a mini-batch to CmBN's totals, and return the iteration's mean and variance so far."""
    rows = [totals + n * step for n in range(3)]
    for row, value in zip(rows, [mean, square, Floats.zeros(mean.lanes) + 1], strict=True):
        row.add(value)
    means, squares, count = (row.load(mean.lanes) for row in rows)
    mean = means / count
    return mean, (squares / count - mean * mean).at_least(0)


@Kernel
def finish_moments(
    worker: Worker,
    first_pixel: Buffer,
    channels: Dynamic,
    count: Dynamic,
    statistics: Buffer,
    running: Running,
    momentum: float,
) -> None:
    """Turn the totals of `moments` into a row of means and one of variances, in place.

    It moves the running statistics towards them.
    """
    for _ in worker.share(1):
        for c, lanes in run_of(channels):
            places = statistics + c, statistics + channels + c
            pixels = Floats.of(count, lanes)
            offset, squares = (place.load(lanes) / pixels for place in places)
            mean = (first_pixel + c).load(lanes) + offset
            variance = squares - offset * offset
            correction = pixels / Floats.of(as_int(maximum(count - 1, 1)), lanes)
            unbiased = variance * correction
            if running.totals:
                square = (variance + mean * mean) * correction
                mean, variance = _gathered(running.totals + c, channels, mean, square)
                unbiased = variance
            places[0].store(mean)
            places[1].store(variance)
            for place, new in (running.mean + c, mean), (running.variance + c, unbiased):
                place.add((new - place.load(lanes)) * momentum)


@Kernel
def invert(worker: Worker, variance: Buffer, length: Dynamic, epsilon: float, out: Buffer) -> None:
    """The inverse of each channel's standard deviation."""
    for _ in worker.share(1):
        for c, lanes in run_of(length):
            deviation = ((variance + c).load(lanes) + epsilon).sqrt()
            (out + c).store((Floats.zeros(lanes) + 1) / deviation)


@Kernel
def normalize(worker: Worker, x: Map, norm: Norm, out: Map) -> None:
    """Normalise and activate a map."""
    for column in _own_columns(worker, x):
        mean, inverse, scale, bias = column.of(*norm[:4])
        for source, target in column.pixels(x, out):
            normal = (source.load(column.lanes) - mean) * inverse
            target.store(activated(normal * scale + bias, norm.activation))


@Kernel
def parameter_gradients(
    worker: Worker, x: Map, gradient: Map, norm: Norm, sums: PartialSums
) -> None:
    """Sum the gradients of the biases, and then those of the scales."""
    for start, stop, row in sums.parts_of(worker, x.pixels):
        for column in _columns(x, start, stop):
            mean, inverse, scale, bias = column.of(*norm[:4])
            of_bias, of_scale = (Variable(Floats.zeros(column.lanes)) for _ in range(2))
            for source, incoming in column.pixels(x, gradient):
                normal = (source.load(column.lanes) - mean) * inverse
                slope = derivative(normal * scale + bias, norm.activation)
                inner = incoming.load(column.lanes) * slope
                of_bias.value += inner
                of_scale.value += inner * normal
            (row + column.c).add(of_bias.value)
            (row + x.channels + column.c).add(of_scale.value)


@Kernel
def input_gradient(worker: Worker, x: Map, gradient: Map, norm: Norm, totals: Buffer) -> None:
    """Replace `x` by its gradient. With the parameters' `totals`, it flows through the statistics.

    Writing to another map would cost a read of that one too.
    """
    for column in _own_columns(worker, x):
        mean, inverse, scale, bias = column.of(*norm[:4])
        of_bias = of_scale = Floats.zeros(column.lanes)
        if totals:
            share = (Floats.zeros(column.lanes) + 1) / Floats.of(x.pixels, column.lanes)
            of_bias, of_scale = (each * share for each in column.of(totals, totals + x.channels))
        factor = scale * inverse
        for source, incoming in column.pixels(x, gradient):
            normal = (source.load(column.lanes) - mean) * inverse
            slope = derivative(normal * scale + bias, norm.activation)
            inner = incoming.load(column.lanes) * slope
            source.store((inner - of_bias - normal * of_scale) * factor)
