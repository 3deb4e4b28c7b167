"""Numba loops around oneDNN's matrix products. Maps are flat, channels-last arrays."""

import math
from typing import Any

import numpy as np
from numba import njit, prange

from pydarknet.runtime.simd import (
    LANES,
    load,
    maximum,
    minimum,
    round_product,
    splat,
    store,
    times_power_of_two,
)

Array = np.ndarray
Vector = Any
Dims = tuple[int, int, int]
Taps = tuple[Array, Array, Array]
LEAKY, MISH, SWISH = range(3)

_inlined = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, _nrt=False)
_kernel = njit(parallel=True, nogil=True, cache=True, error_model="numpy")


@_inlined
def _exp(x: Vector) -> Vector:
    """To float32's precision, for x within -80..20: beyond that, mish and swish are straight."""
    x = minimum(maximum(x, -80), 20)
    power = round_product(x, 1 / math.log(2))
    r = x - power * 0.693359375 + power * 2.12194440e-4  # ln 2, in an exact part and the rest
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return times_power_of_two(series, power)


@_inlined
def _finish(x: Vector, activation: tuple[int, float], residual: Array, index: int) -> Vector:
    kind, slope = activation
    if kind == LEAKY:
        x = maximum(x, x * slope)
    else:
        e = _exp(x)
        n = e * (e + 2)  # tanh(softplus x) is n / (n + 2).
        x = x * (n / (n + 2) if kind == MISH else e / (e + 1))
    return x + load(residual, index) if residual.size else x


@_kernel
def activate(x: Array, activation: tuple[int, float], residual: Array) -> None:
    """In place, then add `residual` unless it is empty."""
    for step in prange(x.size // LANES):
        index = np.intp(step) * LANES
        store(x, index, _finish(load(x, index), activation, residual, index))


@_inlined
def _spread(tile: int, d: Array, at: int, step: int, out: Array, to: int, stride: int) -> None:
    """Winograd's input transform along one line."""
    d0, d1, d2, d3 = load(d, at), load(d, at + step), load(d, at + 2 * step), load(d, at + 3 * step)
    if tile == 2:
        for i, value in enumerate((d0 - d2, d1 + d2, d2 - d1, d1 - d3)):
            store(out, to + i * stride, value)
        return
    d4, d5 = load(d, at + 4 * step), load(d, at + 5 * step)
    a, b, c, e = d4 - 4 * d2, d3 - 4 * d1, d4 - d2, 2 * (d3 - d1)
    ends = 4 * d0 - 5 * d2 + d4, 4 * d1 - 5 * d3 + d5
    for i, value in enumerate((ends[0], a + b, a - b, c + e, c - e, ends[1])):
        store(out, to + i * stride, value)


@_inlined
def _gather(tile: int, m: Array, at: int, step: int, out: Array, to: int, stride: int) -> None:
    """Winograd's output transform along one line."""
    m0, m1, m2, m3 = load(m, at), load(m, at + step), load(m, at + 2 * step), load(m, at + 3 * step)
    a, b = m1 + m2, m1 - m2
    if tile == 2:
        store(out, to, m0 + a)
        store(out, to + stride, b - m3)
        return
    m4, m5 = load(m, at + 4 * step), load(m, at + 5 * step)
    c, d = m3 + m4, m3 - m4
    for i, value in enumerate((m0 + a + c, b + 2 * d, a + 4 * c, b + 8 * d + m5)):
        store(out, to + i * stride, value)


@_inlined
def _corner(number: int, height: int, width: int, tile: int) -> tuple[int, int, int]:
    """The image, top and left of a tile."""
    down, across = -(-height // tile), -(-width // tile)
    return number // (down * across), number // across % down * tile, number % across * tile


@_kernel
def spread_tiles(x: Array, shape: Dims, tile: int, first: int, out: Array, threads: int) -> None:
    """Fill `out`, as (tile, point, channel), with transformed tiles from number `first` on."""
    height, width, channels = shape
    side = tile + 2
    line, count = side * channels, out.size // (side * side * channels)
    for thread in prange(threads):
        patch = np.empty(side * line, np.float32)
        for number in range(
            count * np.intp(thread) // threads, count * (np.intp(thread) + 1) // threads
        ):
            image, top, left = _corner(first + number, height, width, tile)
            for i in range(side):
                row = top + i - 1
                at = ((image * height + row) * width + left - 1) * channels
                start = channels if left == 0 else 0
                stop = (width + 1 - left) * channels if 0 <= row < height else 0
                for c in range(0, line, LANES):
                    store(patch, i * line + c, load(x, at + c) if start <= c < stop else splat(0))
            for c in range(0, line, LANES):
                _spread(tile, patch, c, line, patch, c, line)
            for i in range(side):
                to = (number * side + i) * line
                for c in range(0, channels, LANES):
                    _spread(tile, patch, i * line + c, channels, out, to + c, channels)


@_kernel
def gather_tiles(
    products: Array,
    shape: Dims,
    tile: int,
    first: int,
    bias: Array,
    activation: tuple[int, float],
    residual: Array,
    out: Array,
    threads: int,
) -> None:
    """Turn the products of tiles from number `first` on into finished pixels of `out`."""
    height, width, channels = shape
    side = tile + 2
    line, count = side * channels, products.size // (side * side * channels)
    for thread in prange(threads):
        patch = np.empty(tile * line, np.float32)
        for number in range(
            count * np.intp(thread) // threads, count * (np.intp(thread) + 1) // threads
        ):
            image, top, left = _corner(first + number, height, width, tile)
            for c in range(0, line, LANES):
                _gather(tile, products, number * side * line + c, line, patch, c, line)
            for i in range(min(tile, height - top)):
                for c in range(i * line, i * line + channels, LANES):
                    _gather(tile, patch, c, channels, patch, c, channels)
                for j in range(min(tile, width - left)):
                    to = ((image * height + top + i) * width + left + j) * channels
                    for c in range(0, channels, LANES):
                        value = load(patch, i * line + j * channels + c) + load(bias, c)
                        store(out, to + c, _finish(value, activation, residual, to + c))


@_kernel
def quantize(x: Array, shape: Dims, margin: int, scale: Array, zero: Array, out: Array) -> None:
    """Bytes of x * scale + zero, by channel, inside a margin that holds `zero`."""
    height, width, channels = shape
    tall, wide = height + 2 * margin, width + 2 * margin
    for line in prange(out.size // (wide * channels)):
        image, row = np.intp(line) // tall, np.intp(line) % tall - margin
        for column in range(-margin, width + margin):
            at = ((image * height + row) * width + column) * channels
            to = (np.intp(line) * wide + column + margin) * channels
            inside = 0 <= row < height and 0 <= column < width
            for c in range(0, channels, LANES):
                value = (load(x, at + c) if inside else splat(0)) * load(scale, c) + load(zero, c)
                store(out, to + c, minimum(maximum(value, 0), 255))


@_kernel
def max_pool(x: Array, shape: Dims, window: Dims, out: Array, pooled: tuple[int, int]) -> None:
    """`window` is the size, the stride and the margin before the map."""
    (height, width, channels), (size, stride, margin), (tall, wide) = shape, window, pooled
    for line in prange(out.size // (wide * channels)):
        image, top = np.intp(line) // tall, np.intp(line) % tall * stride - margin
        for column in range(wide):
            left, to = column * stride - margin, (np.intp(line) * wide + column) * channels
            for c in range(0, channels, LANES):
                best = splat(-np.inf)
                for i in range(max(top, 0), min(top + size, height)):
                    for j in range(max(left, 0), min(left + size, width)):
                        best = maximum(
                            best, load(x, ((image * height + i) * width + j) * channels + c)
                        )
                store(out, to + c, best)


@_kernel
def resample(pixels: Array, rows: Taps, columns: Taps, corner: tuple[int, int], out: Array) -> None:
    """Blend BGR bytes into RGB floats in 0..1, from `corner` on. See `media.fitting.taps`."""
    (tops, bottoms, downs), (lefts, rights, acrosses) = rows, columns
    channels, scale = pixels.shape[2], np.float32(1 / 255)
    for y in prange(len(tops)):
        top, bottom, down = pixels[tops[y]], pixels[bottoms[y]], downs[y]
        line = out[corner[0] + np.intp(y), corner[1] :]
        for x in range(len(lefts)):
            left, right, across = np.uintp(lefts[x]), np.uintp(rights[x]), acrosses[x]
            for c in range(channels):
                a, b = np.float32(top[left, c]), np.float32(top[right, c])
                d, e = np.float32(bottom[left, c]), np.float32(bottom[right, c])
                upper, lower = a + across * (b - a), d + across * (e - d)
                swapped = 2 - c if channels > 1 and c < 3 else c
                line[x, np.uintp(swapped)] = (upper + down * (lower - upper)) * scale
