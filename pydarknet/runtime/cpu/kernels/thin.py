"""Kernels for convolutions with few weights."""

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.maps import finish
from pydarknet.runtime.cpu.kernels.product import BLOCK, multiply
from pydarknet.runtime.cpu.kernels.simd import (
    BFLOAT16_FLAG,
    Buffer,
    ceil_div,
    load,
    offset,
    read,
    splat,
    store,
)


@Kernel
def pointwise(
    thread: int,
    threads: int,
    x: Buffer,
    pixels: int,
    channels: int,
    filters: int,
    span: int,
    weights: Buffer,
    bias: Buffer,
    activation: int,
    residual: Buffer,
    out: Buffer,
    scratch: Buffer,
) -> None:
    """1x1. The scratch holds a block's sums, and then its inputs if they need copying."""
    sums = scratch
    start, stop = share(ceil_div(pixels, BLOCK), thread, threads)
    for first in range(start * BLOCK, stop * BLOCK, BLOCK):
        count = min(BLOCK, pixels - first)
        rows = offset(x, first * channels)
        if count < BLOCK or x & BFLOAT16_FLAG:
            rows = offset(sums, BLOCK * span)
            for at in range(0, BLOCK * channels, LANES):
                store(rows, at, read(x, first * channels + at, count * channels - at))
        for f in range(0, filters, span):
            panel = offset(weights, f * channels)
            multiply(rows, channels, count, panel, channels, span, sums, span)
            for c in range(f, min(f + span, filters), LANES):
                shift = load(bias, c)
                for n in range(count):
                    value = load(sums, n * span + c - f) + shift
                    finish(value, activation, residual, out, (first + n) * filters + c, filters - c)


@Kernel
def depthwise(
    thread: int,
    threads: int,
    x: Buffer,
    images: int,
    height: int,
    width: int,
    channels: int,
    size: int,
    stride: int,
    weights: Buffer,
    bias: Buffer,
    activation: int,
    residual: Buffer,
    out: Buffer,
    out_height: int,
    out_width: int,
    pitch: int,
    scratch: Buffer,
) -> None:
    """Input rows take turns in a ring of `size` padded slots. Weights come in threes per row."""
    ring = scratch
    sums = offset(ring, size * pitch)
    padding = size // 2
    length = width * channels
    taps = 3 * ceil_div(size, 3)
    for at in range(0, size * pitch, LANES):
        store(ring, at, splat(0))
    copied = -1
    start, stop = share(images * out_height, thread, threads)
    for line in range(start, stop):
        origin = line // out_height * height
        top = line % out_height * stride - padding
        first = origin + max(top, 0)
        last = origin + min(top + size, height)
        for row in range(max(first, copied + 1), last):
            slot = row % size * pitch + padding * channels
            for at in range(0, length, LANES):
                store(ring, slot + at, read(x, row * length + at, length - at))
            copied = row
        for c in range(0, channels, LANES):
            for column in range(out_width):
                store(sums, column * LANES, load(bias, c))
            for row in range(first, last):
                for j in range(0, taps, 3):
                    tap = c * size * taps + ((row - origin - top) * taps + j) * LANES
                    u = load(weights, tap)
                    v = load(weights, tap + LANES)
                    w = load(weights, tap + 2 * LANES)
                    at = row % size * pitch + j * channels + c
                    for to in range(0, out_width * LANES, LANES):
                        total = load(sums, to) + load(ring, at) * u + load(ring, at + channels) * v
                        store(sums, to, total + load(ring, at + 2 * channels) * w)
                        at += stride * channels
            for column in range(out_width):
                to = (line * out_width + column) * channels + c
                finish(load(sums, column * LANES), activation, residual, out, to, channels - c)
