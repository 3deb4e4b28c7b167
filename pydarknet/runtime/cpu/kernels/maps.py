"""Kernels that make one pass over a map."""

import math

from pydarknet.runtime.cpu.kernels import LANES, MISH, SLOPE_UNIT
from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.simd import (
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


@inlined
def activated(x: Vector, activation: int) -> Vector:
    """`activation` is one of `ACTIVATION_CODES`."""
    if activation >= 0:
        return maximum(x, x * (activation * SLOPE_UNIT))
    # The exponential, to float32's precision. Past -80..20 mish and swish are straight.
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
    if residual:
        x = x + read(residual, to, count)
    write(out, to, x, count)


@Kernel
def activate(
    thread: int, threads: int, x: Buffer, size: int, activation: int, residual: Buffer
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
    padding: int,
    activation: int,
    scale: Buffer,
    zero_point: Buffer,
    out: Buffer,
) -> None:
    """Bytes of activated x * scale + zero_point, by channel, inside a padding of zero points."""
    out_height = height + 2 * padding
    out_width = width + 2 * padding
    start, stop = share(images * out_height, thread, threads)
    for line in range(start, stop):
        image = line // out_height
        row = line % out_height - padding
        for column in range(-padding, width + padding):
            at = ((image * height + row) * width + column) * channels
            to = (line * out_width + column + padding) * channels
            is_inside = 0 <= row < height and 0 <= column < width
            for c in range(0, channels, LANES):
                value = activated(read(x, at + c, LANES), activation) if is_inside else splat(0)
                value = value * load(scale, c) + load(zero_point, c)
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
    padding: int,
    out: Buffer,
    out_height: int,
    out_width: int,
    scratch: Buffer,
) -> None:
    """Down each column into a row of scratch, then along that."""
    pitch = width * channels
    start, stop = share(images * out_height, thread, threads)
    for line in range(start, stop):
        image = line // out_height
        top = line % out_height * stride - padding
        for at in range(0, pitch, LANES):
            best = splat(-math.inf)
            for row in range(max(top, 0), min(top + size, height)):
                best = maximum(best, read(x, (image * height + row) * pitch + at, pitch - at))
            store(scratch, at, best)
        for column in range(out_width):
            left = column * stride - padding
            to = (line * out_width + column) * channels
            for c in range(0, channels, LANES):
                best = splat(-math.inf)
                for j in range(max(left, 0), min(left + size, width)):
                    best = maximum(best, load(scratch, j * channels + c))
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
    out_height: int,
    lefts: Buffer,
    rights: Buffer,
    acrosses: Buffer,
    out_width: int,
    out: Buffer,
    out_pitch: int,
    scratch: Buffer,
) -> None:
    """Blend BGR bytes into RGB floats in 0..1: two rows into scratch, then along that."""
    start, stop = share(out_height, thread, threads)
    for y in range(start, stop):
        top = integer(tops, y) * pitch
        bottom = integer(bottoms, y) * pitch
        down = broadcast(downs, y)
        for at in range(0, pitch + LANES, LANES):
            upper = read_bytes(pixels, top + at, pitch - at)
            lower = read_bytes(pixels, bottom + at, pitch - at)
            store(scratch, at, (upper + down * (lower - upper)) * (1 / 255))
        for x in range(out_width):
            left = load(scratch, integer(lefts, x) * channels)
            right = load(scratch, integer(rights, x) * channels)
            value = left + broadcast(acrosses, x) * (right - left)
            if channels > 1:
                value = swap_red_and_blue(value)
            write(out, y * out_pitch + x * channels, value, channels)
