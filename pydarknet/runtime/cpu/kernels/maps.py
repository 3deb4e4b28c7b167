"""Kernels that make one pass over a map."""

import math

from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.simd import (
    LANES,
    Buffer,
    Vector,
    broadcast,
    inlined,
    integer,
    load,
    maximum,
    minimum,
    read,
    read_bytes,
    round_product,
    splat,
    store,
    swap_red_and_blue,
    times_power_of_two,
    write,
    write_bytes,
)

MISH = -1


@inlined
def activated(x: Vector, activation: int) -> Vector:
    """`activation` is a slope below zero in thousandths, or -1 for mish, or -2 for swish."""
    if activation >= 0:
        return maximum(x, x * (activation * 0.001))
    # The exponential, to float32's precision. Past -80..20 both functions are straight.
    bounded = minimum(maximum(x, -80), 20)
    power = round_product(bounded, 1 / math.log(2))
    r = bounded - power * 0.693359375 + power * 2.12194440e-4  # ln 2: an exact part, and the rest
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    e = times_power_of_two(series, power)
    n = e * (e + 2) if activation == MISH else e + e  # tanh(softplus x) is n / (n + 2).
    return x * (n / (n + 2))


@inlined
def finish(x: Vector, activation: int, residual: Buffer, out: Buffer, to: int, count: int) -> None:
    """Activate, add the residual unless its buffer is 0, and write."""
    x = activated(x, activation)
    write(out, to, x + read(residual, to, count) if residual else x, count)


@Kernel
def activate(
    thread: int, threads: int, size: int, activation: int, residual: Buffer, x: Buffer
) -> None:
    """In place."""
    start, stop = share(size // LANES, thread, threads)
    for at in range(start * LANES, stop * LANES, LANES):
        finish(read(x, at, LANES), activation, residual, x, at, LANES)


@Kernel
def quantize(
    thread: int,
    threads: int,
    x: Buffer,
    images: int,
    height: int,
    width: int,
    channels: int,
    margin: int,
    activation: int,
    scale: Buffer,
    zero: Buffer,
    out: Buffer,
) -> None:
    """Bytes of activated x * scale + zero, by channel, inside a margin that holds `zero`."""
    tall, wide = height + 2 * margin, width + 2 * margin
    start, stop = share(images * tall, thread, threads)
    for line in range(start, stop):
        image, row = line // tall, line % tall - margin
        for column in range(-margin, width + margin):
            at = ((image * height + row) * width + column) * channels
            to = (line * wide + column + margin) * channels
            inside = 0 <= row < height and 0 <= column < width
            for c in range(0, channels, LANES):
                value = activated(read(x, at + c, LANES), activation) if inside else splat(0)
                value = value * load(scale, c) + load(zero, c)
                write_bytes(out, to + c, minimum(maximum(value, 0), 255), LANES)


@Kernel
def max_pool(
    thread: int,
    threads: int,
    x: Buffer,
    images: int,
    height: int,
    width: int,
    channels: int,
    size: int,
    stride: int,
    margin: int,
    out: Buffer,
    tall: int,
    wide: int,
    columns: Buffer,
) -> None:
    """Down each column into a row of scratch, then along that."""
    start, stop = share(images * tall, thread, threads)
    for line in range(start, stop):
        image, top, pitch = line // tall, line % tall * stride - margin, width * channels
        for at in range(0, pitch, LANES):
            best = splat(-math.inf)
            for row in range(max(top, 0), min(top + size, height)):
                best = maximum(best, read(x, (image * height + row) * pitch + at, pitch - at))
            store(columns, at, best)
        for column in range(wide):
            left, to = column * stride - margin, (line * wide + column) * channels
            for c in range(0, channels, LANES):
                best = splat(-math.inf)
                for j in range(max(left, 0), min(left + size, width)):
                    best = maximum(best, load(columns, j * channels + c))
                write(out, to + c, best, channels - c)


@Kernel
def resample(
    thread: int,
    threads: int,
    pixels: Buffer,
    pitch: int,
    channels: int,
    tops: Buffer,
    bottoms: Buffer,
    downs: Buffer,
    tall: int,
    lefts: Buffer,
    rights: Buffer,
    acrosses: Buffer,
    wide: int,
    out: Buffer,
    out_pitch: int,
    line: Buffer,
) -> None:
    """Blend BGR bytes into RGB floats in 0..1. See `media.fitting.taps`."""
    start, stop = share(tall, thread, threads)
    for y in range(start, stop):
        top, bottom, down = (
            integer(tops, y) * pitch,
            integer(bottoms, y) * pitch,
            broadcast(downs, y),
        )
        for at in range(0, pitch + LANES, LANES):
            upper = read_bytes(pixels, top + at, pitch - at)
            lower = read_bytes(pixels, bottom + at, pitch - at)
            store(line, at, (upper + down * (lower - upper)) * (1 / 255))
        for x in range(wide):
            left, right = (
                load(line, integer(lefts, x) * channels),
                load(line, integer(rights, x) * channels),
            )
            value = left + broadcast(acrosses, x) * (right - left)
            value = swap_red_and_blue(value) if channels > 1 else value
            write(out, y * out_pitch + x * channels, value, channels)
