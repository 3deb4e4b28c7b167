"""Kernels for Winograd's convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pydarknet.runtime.cpu.kernels.activations import finish
from pydarknet.runtime.cpu.kernels.arguments import Buffer, Ending, Filters, Map
from pydarknet.runtime.cpu.kernels.kernel import Kernel, Worker
from pydarknet.runtime.cpu.kernels.maps import clear
from pydarknet.runtime.cpu.kernels.product import Stream, Sums
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES, Scheme
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tracing import (
    Dynamic,
    ceil_div,
    loop,
    minimum,
    select,
    spans,
    when,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer
from pydarknet.runtime.cpu.memory import CACHE_LINE

_CHUNK = 64
"""The most channels that are transformed at once, so that a patch stays in the first cache."""
PATCH_BYTES = 4 * _CHUNK * (max(scheme.side for scheme in SCHEMES.values()) ** 2 + 1)
"""With a pixel of zeros."""


class Tiles(NamedTuple):
    """Transformed tiles, or their products: by point, tile and channel."""

    buffer: Buffer
    tile_step: int
    point_step: Dynamic


def point_step(tiles: Any, tile_step: int, dtype: torch.dtype) -> Any:
    """An odd number of cache lines, which spreads a tile's points over the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(tiles * tile_step, line) | 1) * line


def _transformed(matrix: np.ndarray, vectors: Sequence[Floats]) -> list[Floats]:
    """A matrix times vectors.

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


def _along(matrix: np.ndarray, source: Pointer, step: Any, out: Pointer, out_step: Any) -> None:
    vectors = [(source + n * step).load(LANES) for n in range(matrix.shape[1])]
    for n, result in enumerate(_transformed(matrix, vectors)):
        (out + n * out_step).store(result)


def _corner(number: Any, x: Map, length: int) -> tuple[Any, Any, Any]:
    """The image, top and left of a tile that has this length in a map."""
    line, across = divmod(number, ceil_div(x.width, length))
    image, down = divmod(line, ceil_div(x.height, length))
    return image, down * length, across * length


def _tile_in(
    x: Map, scheme: Scheme, number: Any, tiles: Tiles, slot: Any, scratch: Pointer
) -> None:
    """Transform one tile: down its columns into a patch, and then along its rows."""
    side = scheme.side
    chunk = math.gcd(x.channels, _CHUNK)
    zeros = scratch.view(x.buffer.dtype)
    patch = scratch + _CHUNK
    image, top, left = _corner(number, x, scheme.tile * scheme.stride)
    for first in loop(0, x.channels, chunk):
        for j in loop(side):
            column = left + j - 1
            height = select((column >= 0) & (column < x.width), x.height, 0)
            pixels = []
            for i in range(side):
                row = top + (i - 1)
                pixel = x.at(x.pixel(image, row, column)) + first
                pixels.append(pixel.only_if((row >= 0) & (row < height), zeros))
            for c in loop(0, chunk, LANES):
                vectors = [(pixel + c).load(LANES) for pixel in pixels]
                for i, result in enumerate(_transformed(scheme.inputs, vectors)):
                    (patch + j * chunk + c + i * side * chunk).store(result)
        for i in loop(side):
            out = tiles.buffer + i * side * tiles.point_step + slot * tiles.tile_step + first
            for c in loop(0, chunk, LANES):
                source = patch + i * side * chunk + c
                _along(scheme.inputs, source, chunk, out + c, tiles.point_step)


def _tile_out(
    products: Tiles,
    slot: Any,
    scheme: Scheme,
    number: Any,
    filters: Filters,
    low: Any,
    ending: Ending,
    scratch: Pointer,
) -> None:
    """Turn one tile's products into finished pixels, for the filters from `low` on."""
    out = ending.out
    points = scheme.points
    chunk = math.gcd(products.tile_step, _CHUNK)
    patch = scratch + _CHUNK
    image, top, left = _corner(number, out, scheme.tile)
    for first in loop(0, products.tile_step, chunk):
        for j in loop(points):
            source = products.buffer + j * products.point_step + slot * products.tile_step + first
            for c in loop(0, chunk, LANES):
                step = points * products.point_step
                _along(scheme.outputs, source + c, step, patch + j * chunk + c, points * chunk)
        for i in loop(minimum(scheme.tile, out.height - top)):
            pixel = out.pixel(image, top + i, left)
            for c in loop(0, chunk, LANES):
                line = patch + i * points * chunk + c
                vectors = [(line + j * chunk).load(LANES) for j in range(points)]
                f = low + first + c
                bias = (filters.bias + f).load(LANES)
                for n, total in enumerate(_transformed(scheme.outputs, vectors)):
                    with when(left + n < out.width):
                        finish(total + bias, filters.activation, ending, pixel, n, f)


def _multiply(
    tiles: Tiles,
    count: Any,
    scheme: Scheme,
    filters: Filters,
    low: Any,
    products: Tiles,
    channels: int,
    streams: bool,
) -> None:
    """Every point's sums, for as many filters from `low` on as the products have room for."""
    points = scheme.points
    words = channels * tiles.buffer.dtype.itemsize // 4
    padded = ceil_div(filters.number, filters.span) * filters.span
    blocks = ceil_div(count, filters.rows)

    def terms(point: Any) -> Any:
        """How many inputs go to a point along an axis."""
        return select(point < scheme.side - points, 2, 1) if scheme.side > points else 1

    def panel(point: Any, down: Any, across: Any, f: Any) -> Pointer:
        i, j = divmod(point, points)
        row = minimum(i + down * points, points)
        column = minimum(j + across * points, points)
        matrix = row * len(scheme.kernel) + column
        return filters.weights.view(torch.float32) + (matrix * padded + low + f) * words

    for point in loop(points**2):
        i, j = divmod(point, points)
        for f, width in spans(products.tile_step, filters.span):
            is_last = f + filters.span >= products.tile_step
            following = select(is_last, point + 1, point), select(is_last, 0, f + filters.span)
            for block in loop(blocks):
                first = block * filters.rows
                sums = Sums(filters, width)
                for down in loop(terms(i)):
                    for across in loop(terms(j)):
                        source = (i + down * points) * scheme.side + j + across * points
                        start = tiles.buffer + source * tiles.point_step + first * tiles.tile_step
                        rows = [start + n * tiles.tile_step for n in range(filters.rows)]
                        after = panel(following[0], down, across, following[1])
                        upcoming = (
                            Stream.of(after, filters.span, words, block, blocks)
                            if streams
                            else None
                        )
                        sums.add(rows, panel(point, down, across, f), words, upcoming)
                out = products.buffer + point * products.point_step + first * products.tile_step + f
                for n, c, total in sums:
                    (out + (n * products.tile_step + c)).store(total)


@Kernel
def transform_tiles(
    worker: Worker, x: Map, scheme: str, first: Dynamic, count: Dynamic, tiles: Tiles
) -> None:
    """Some tiles, for all threads to read."""
    clear(worker.scratch, _CHUNK)
    for n in worker.share(count):
        _tile_in(x, SCHEMES[scheme], first + n, tiles, n, worker.scratch)


@Kernel
def convolve_tiles(
    worker: Worker,
    tiles: Tiles,
    channels: int,
    scheme: str,
    first: Dynamic,
    count: Dynamic,
    group: Dynamic,
    filters: Filters,
    part: int,
    ending: Ending,
) -> None:
    """Threads take different `part`s of the filters, so that each weight is fetched once."""
    step = point_step(group, part, torch.float32)
    products = Tiles(worker.scratch + PATCH_BYTES // 4, part, step)
    groups = ceil_div(count, group)
    for piece in worker.share(filters.number // part * groups):
        low = piece // groups * part
        start = piece % groups * group
        members = minimum(group, count - start)
        own = tiles._replace(buffer=tiles.buffer + start * tiles.tile_step)
        _multiply(own, members, SCHEMES[scheme], filters, low, products, channels, True)
        for n in loop(members):
            number = first + start + n
            _tile_out(products, n, SCHEMES[scheme], number, filters, low, ending, worker.scratch)


@Kernel
def winograd(
    worker: Worker,
    x: Map,
    scheme: str,
    count: Dynamic,
    group: int,
    filters: Filters,
    part: int,
    streams: bool,
    ending: Ending,
) -> None:
    """Threads take different tiles, a `group` at a time, so that those never leave their cache."""
    matrices = SCHEMES[scheme]
    operand = filters.weights.dtype
    products = Tiles(
        worker.scratch + PATCH_BYTES // 4, part, point_step(group, part, torch.float32)
    )
    after_products = products.buffer + matrices.points**2 * products.point_step
    tiles = Tiles(after_products.view(operand), x.channels, point_step(group, x.channels, operand))
    clear(worker.scratch, _CHUNK)
    start, stop = worker.part(count)
    for first in loop(start, stop, group):
        members = minimum(group, stop - first)
        for n in loop(members):
            _tile_in(x, matrices, first + n, tiles, n, worker.scratch)
        for low in loop(0, filters.number, part):
            _multiply(tiles, members, matrices, filters, low, products, x.channels, streams)
            for n in loop(members):
                _tile_out(products, n, matrices, first + n, filters, low, ending, worker.scratch)
