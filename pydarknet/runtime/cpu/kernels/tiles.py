"""Winograd's transforms: from a map to tiles, and from their products to a map."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pydarknet.runtime.cpu.kernels.activations import finish
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Filters, Map
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Dynamic
from pydarknet.runtime.cpu.kernels.maps import clear
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES, Scheme, Transform
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tracing import (
    Index,
    Int,
    ceil_div,
    loop,
    minimum,
    select,
    when,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer
from pydarknet.runtime.cpu.memory import CACHE_LINE

_CHUNK = 64
"""The most channels that are transformed at once, so that a tile stays in the L1 cache."""
PATCH_BYTES = 4 * _CHUNK * (max(scheme.side for scheme in SCHEMES.values()) ** 2 + 1)
"""Bytes of scratch for one half-transformed tile, and for a pixel of zeros as its padding."""


class Tiles(NamedTuple):
    """A buffer of transformed tiles or of their products, indexed by point, tile and channel."""

    buffer: Buffer
    step: int
    """Items from one tile to the next."""
    point_step: Dynamic

    def at(self, point: Index, tile: Index) -> Pointer:
        """Inside a kernel, the pointer to a tile's channels at one point."""
        return self.buffer + point * self.point_step + tile * self.step


def point_step[N: (int, Int)](tiles: N, step: int, dtype: torch.dtype) -> N:
    """Items from one point to the next: an odd number of cache lines, to spread over the sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(tiles * step, line) | 1) * line


def prepare(scratch: Pointer) -> None:
    """Write the pixel of zeros into a thread's scratch. Call it before the first `tile_in`."""
    clear(scratch, _CHUNK)


def transformed(matrix: np.ndarray, vectors: Sequence[Floats]) -> list[Floats]:
    """Multiply a list of vectors by a constant matrix.

    Opposite points have rows that differ only in every other sign, so the even and the odd columns
    are summed apart, once for both.
    """

    @functools.cache
    def total(terms: tuple[tuple[int, float], ...]) -> Floats:
        *earlier, (column, factor) = terms
        term = vectors[column] * factor
        return total(tuple(earlier)) + term if earlier else term

    results = []
    for row in matrix.round(12):
        parts = []
        for parity in (0, 1):
            columns = [n for n in np.flatnonzero(row) if n % 2 == parity]
            columns.sort(key=lambda n: abs(row[n]) != 1)  # A plain term first saves a product.
            if columns:
                lead = float(row[columns[0]])
                parts.append(total(tuple((n, round(row[n] / lead, 9)) for n in columns)) * lead)
        results.append(sum(parts[1:], parts[0]))
    return results


def square_transformed(matrix: np.ndarray, square: Sequence[Floats]) -> Iterator[Floats]:
    """Multiply a square of vectors by a constant matrix on both sides. Both go row by row."""
    side = matrix.shape[1]
    columns = [transformed(matrix, square[j::side]) for j in range(side)]
    for row in zip(*columns, strict=True):
        yield from transformed(matrix, row)


def _along(matrix: np.ndarray, source: Pointer, step: Index, out: Pointer, out_step: Index) -> None:
    vectors = [(source + n * step).load(LANES) for n in range(matrix.shape[1])]
    for n, result in enumerate(transformed(matrix, vectors)):
        (out + n * out_step).store(result)


def _corner(number: Index, x: Map, length: int) -> tuple[Index, Index, Index]:
    """The image, top row and left column of the tile with this number, for tiles of a length."""
    line, across = divmod(number, ceil_div(x.width, length))
    image, down = divmod(line, ceil_div(x.height, length))
    return image, down * length, across * length


def tile_in(
    x: Map, transform: Transform, number: Index, tiles: Tiles, slot: Index, scratch: Pointer
) -> None:
    """Transform one tile of a map, by columns and then rows. It prefetches the next.

    A tile past the last is zeros.
    """
    matrix, length, padding = transform
    points, side = matrix.shape
    chunk = math.gcd(x.channels, _CHUNK)
    zeros = scratch.view(x.buffer.dtype)
    patch = scratch + _CHUNK
    image, top, left = _corner(number, x, length)
    width = select(image < x.images, x.width, 0)
    for first in loop(0, x.channels, chunk):
        for j in loop(side):
            column = left + j - padding
            height = select((column >= 0) & (column < width), x.height, 0)
            pixels = []
            for i in range(side):
                row = top + (i - padding)
                pixel = x.at(x.pixel(image, row, column)) + first
                pixels.append(pixel.only_if((row >= 0) & (row < height), zeros))
            for c in loop(0, chunk, LANES):
                for pixel in pixels:
                    (pixel + c + length * x.pitch).prefetch()
                vectors = [(pixel + c).load(LANES) for pixel in pixels]
                for i, result in enumerate(transformed(matrix, vectors)):
                    (patch + j * chunk + c + i * side * chunk).store(result)
        for line in loop(points):
            out = tiles.at(line * points, slot) + first
            for c in loop(0, chunk, LANES):
                source = patch + line * side * chunk + c
                _along(matrix, source, chunk, out + c, tiles.point_step)
                for n in range(points):
                    (out + c + tiles.step + n * tiles.point_step).prefetch()


def _pooled(rows: list[list[Floats]]) -> list[Floats]:
    """The maximum of each square of pixels in some rows. One row is left as it is."""
    side = len(rows)
    squares = ([x for row in rows for x in row[n : n + side]] for n in range(0, len(rows[0]), side))
    return [functools.reduce(Floats.at_least, square) for square in squares]


def tile_out(
    products: Tiles,
    slot: Index,
    scheme: Scheme,
    number: Index,
    filters: Filters,
    low: Index,
    epilogue: Epilogue,
    scratch: Pointer,
) -> None:
    """Winograd's output transform and the epilogue of one tile, for the filters from `low` on."""
    out = epilogue.out
    points = scheme.points
    chunk = math.gcd(products.step, _CHUNK)
    patch = scratch + _CHUNK
    pool = epilogue.pool
    image, top, left = _corner(number, out, scheme.tile // pool)

    def pixels_of(line: Pointer) -> list[Floats]:
        vectors = [(line + j * chunk).load(LANES) for j in range(points)]
        return transformed(scheme.outputs, vectors)

    for first in loop(0, products.step, chunk):
        for j in loop(points):
            source = products.at(j, slot) + first
            for c in loop(0, chunk, LANES):
                step = points * products.point_step
                _along(scheme.outputs, source + c, step, patch + j * chunk + c, points * chunk)
        for i in loop(minimum(scheme.tile // pool, out.height - top)):
            pixel = out.pixel(image, top + i, left)
            for c in loop(0, chunk, LANES):
                lines = (patch + (i * pool + n) * points * chunk + c for n in range(pool))
                totals = _pooled(list(map(pixels_of, lines)))
                f = low + first + c
                bias = (filters.bias + f).load(LANES)
                for n, total in enumerate(totals):
                    with when(left + n < out.width):
                        finish(total + bias, filters.activation, epilogue, pixel, n, f)
