"""Kernels that make one pass over a map."""

import math

from pydarknet.runtime.cpu.kernels import LANES, LOGISTIC, MISH, SLOPE_UNIT
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map
from pydarknet.runtime.cpu.kernels.compiling import called, inlined
from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.simd import (
    BFLOAT16_FLAG,
    Buffer,
    Vector,
    broadcast,
    ceil_div,
    integer,
    item,
    load,
    maximum,
    minimum,
    read,
    read_bytes,
    round_product,
    splat,
    store,
    store_four,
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
    if activation == LOGISTIC:
        return e / (e + 1)
    n = e * (e + 2) if activation == MISH else e + e  # tanh(softplus x) is n / (n + 2).
    return x * (n / (n + 2))


@called
def finish(
    sums: Buffer, step: int, ending: Ending, pixel: int, pixels: int, channel: int, channels: int
) -> None:
    """Add the bias, activate, add the residual and write, for some channels of some pixels."""
    out = item(ending.out.buffer, pixel * ending.out.pitch + channel)
    pitch = ending.out.pitch
    activation = ending.activation
    residual = item(ending.residual, pixel * ending.residual_pitch + channel)
    is_plain = not (ending.residual or out & BFLOAT16_FLAG)
    for c in range(0, channels, LANES):
        bias = load(ending.bias, channel + c)
        lanes = channels - c
        if is_plain and activation >= 0 and lanes >= LANES:  # The usual case, free of branches.
            for n in range(pixels):
                store(out, n * pitch + c, activated(load(sums, n * step + c) + bias, activation))
            continue
        if not ending.residual and activation >= 0 and lanes >= LANES:  # Likewise in bfloat16.
            for n in range(pixels):
                value = activated(load(sums, n * step + c) + bias, activation)
                write(out, n * pitch + c, value, LANES)
            continue
        for n in range(pixels):
            value = activated(load(sums, n * step + c) + bias, activation)
            if ending.residual:
                value = value + read(residual, n * ending.residual_pitch + c, lanes)
            write(out, n * pitch + c, value, lanes)


@called
def copy(source: Buffer, step: int, out: Buffer, out_step: int, runs: int, length: int) -> None:
    """Several runs of items, between buffers of either precision."""
    for n in range(runs):
        for c in range(0, length, LANES):
            write(out, n * out_step + c, read(source, n * step + c, length - c), length - c)


@Kernel
def activate(
    thread: int, threads: int, x: Buffer, size: int, activation: int, residual: Buffer
) -> None:
    """In place, on a dense map. The residual is added unless its buffer is 0."""
    start, stop = share(size // LANES, thread, threads)
    for at in range(start * LANES, stop * LANES, LANES):
        value = activated(read(x, at, LANES), activation)
        write(x, at, value + read(residual, at, LANES) if residual else value, LANES)


@Kernel
def repeat(thread: int, threads: int, x: Map, images: int, out: Map) -> None:
    """Copy a map into one whose sides are a whole number of times as long."""
    times = out.width // x.width
    for line in range(*share(images * out.height, thread, threads)):
        source = item(x.buffer, line // times * x.width * x.pitch)
        for first in range(times):
            target = item(out.buffer, (line * out.width + first) * out.pitch)
            copy(source, x.pitch, target, times * out.pitch, x.width, x.channels)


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
    x: Map,
    images: int,
    size: int,
    stride: int,
    padding: int,
    out: Map,
    scratch: Buffer,
) -> None:
    """Down each column into a row of scratch, then along that."""
    step = ceil_div(x.channels, LANES) * LANES
    for line in range(*share(images * out.height, thread, threads)):
        image, y = divmod(line, out.height)
        top = y * stride - padding
        for row in range(max(top, 0), min(top + size, x.height)):
            pixels = item(x.buffer, (image * x.height + row) * x.width * x.pitch)
            is_first = row == max(top, 0)
            for column in range(x.width):
                for c in range(0, x.channels, LANES):
                    value = read(pixels, column * x.pitch + c, x.channels - c)
                    to = column * step + c
                    store(scratch, to, value if is_first else maximum(value, load(scratch, to)))
        for column in range(out.width):
            left = max(column * stride - padding, 0)
            right = min(column * stride - padding + size, x.width)
            to = (line * out.width + column) * out.pitch
            for c in range(0, x.channels, LANES):
                best = load(scratch, left * step + c)
                for j in range(left + 1, right):
                    best = maximum(best, load(scratch, j * step + c))
                write(out.buffer, to + c, best, x.channels - c)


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
            if (out_width - x) * channels >= 4:  # The next pixels will write over the surplus.
                store_four(out, y * out_pitch + x * channels, value)
            else:
                write(out, y * out_pitch + x * channels, value, channels)
