"""Kernels for convolutions with few weights."""

from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.maps import finish
from pydarknet.runtime.cpu.kernels.product import BLOCK, multiply
from pydarknet.runtime.cpu.kernels.simd import LANES, Buffer, load, read, splat, store


@Kernel
def pointwise(
    thread: int,
    threads: int,
    x: Buffer,
    pixels: int,
    channels: int,
    span: int,
    weights: Buffer,
    bias: Buffer,
    activation: int,
    residual: Buffer,
    out: Buffer,
    filters: int,
    sums: Buffer,
) -> None:
    """1x1. After a block's sums, the scratch has room for its inputs, if they need copying."""
    start, stop = share(-(-pixels // BLOCK), thread, threads)
    for first in range(start * BLOCK, stop * BLOCK, BLOCK):
        members, rows = min(BLOCK, pixels - first), x + 4 * first * channels
        if members < BLOCK or x & 1:
            rows = sums + 4 * BLOCK * span
            for at in range(0, BLOCK * channels, LANES):
                store(rows, at, read(x, first * channels + at, members * channels - at))
        for f in range(0, filters, span):
            multiply(
                rows, channels, members, weights + 4 * f * channels, channels, span, sums, span
            )
            for c in range(f, min(f + span, filters), LANES):
                b, to = load(bias, c), first * filters + c
                for n in range(members):
                    value = load(sums, n * span + c - f) + b
                    finish(value, activation, residual, out, to + n * filters, filters - c)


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
    tall: int,
    wide: int,
    pitch: int,
    ring: Buffer,
) -> None:
    """Input rows take turns in `size` padded slots. Each row of weights is padded to threes."""
    sums, margin, length = ring + 4 * size * pitch, size // 2, width * channels
    for at in range(0, size * pitch, LANES):
        store(ring, at, splat(0))
    start, stop = share(images * tall, thread, threads)
    copied, taps = -1, -(-size // 3) * 3
    for line in range(start, stop):
        origin, top = line // tall * height, line % tall * stride - margin
        first, last = origin + max(top, 0), origin + min(top + size, height)
        for row in range(max(first, copied + 1), last):
            slot, copied = row % size * pitch + margin * channels, row
            for at in range(0, length, LANES):
                store(ring, slot + at, read(x, row * length + at, length - at))
        for c in range(0, channels, LANES):
            for column in range(wide):
                store(sums, column * LANES, load(bias, c))
            for row in range(first, last):
                for j in range(0, taps, 3):
                    tap = c * size * taps + ((row - origin - top) * taps + j) * LANES
                    u, v, w = (
                        load(weights, tap),
                        load(weights, tap + LANES),
                        load(weights, tap + 2 * LANES),
                    )
                    at = row % size * pitch + j * channels + c
                    for to in range(0, wide * LANES, LANES):
                        total = load(sums, to) + load(ring, at) * u + load(ring, at + channels) * v
                        store(sums, to, total + load(ring, at + 2 * channels) * w)
                        at += stride * channels
            for column in range(wide):
                to = (line * wide + column) * channels + c
                finish(load(sums, column * LANES), activation, residual, out, to, channels - c)
