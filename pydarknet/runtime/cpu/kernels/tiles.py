"""Kernels for Winograd's F(2x2, 3x3) and F(4x4, 3x3)."""

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.maps import finish
from pydarknet.runtime.cpu.kernels.product import BLOCK, multiply
from pydarknet.runtime.cpu.kernels.simd import (
    Buffer,
    ceil_div,
    inlined,
    load,
    offset,
    read,
    splat,
    store,
    write,
)


@inlined
def _input_line(tile: int, d: Buffer, at: int, step: int, out: Buffer, to: int) -> None:
    """Winograd's input transform along one line."""
    d0 = load(d, at)
    d1 = load(d, at + step)
    d2 = load(d, at + 2 * step)
    d3 = load(d, at + 3 * step)
    if tile == 2:
        v0 = d0 - d2
        v1 = d1 + d2
        v2 = d2 - d1
        v3 = d1 - d3
    else:
        d4 = load(d, at + 4 * step)
        d5 = load(d, at + 5 * step)
        # The points 1 and -1 share an even and an odd part, and so do 2 and -2.
        even_1 = d4 - 4 * d2
        odd_1 = d3 - 4 * d1
        even_2 = d4 - d2
        odd_2 = 2 * (d3 - d1)
        v0 = 4 * d0 - 5 * d2 + d4
        v1 = even_1 + odd_1
        v2 = even_1 - odd_1
        v3 = even_2 + odd_2
        write(out, to + 4 * step, even_2 - odd_2, LANES)
        write(out, to + 5 * step, 4 * d1 - 5 * d3 + d5, LANES)
    write(out, to, v0, LANES)
    write(out, to + step, v1, LANES)
    write(out, to + 2 * step, v2, LANES)
    write(out, to + 3 * step, v3, LANES)


@inlined
def _output_line(tile: int, m: Buffer, at: int, step: int, out: Buffer, to: int) -> None:
    """Winograd's output transform along one line."""
    m0 = read(m, at, LANES)
    m1 = read(m, at + step, LANES)
    m2 = read(m, at + 2 * step, LANES)
    m3 = read(m, at + 3 * step, LANES)
    even_1 = m1 + m2
    odd_1 = m1 - m2
    if tile == 2:
        store(out, to, m0 + even_1)
        store(out, to + step, odd_1 - m3)
    else:
        m4 = read(m, at + 4 * step, LANES)
        m5 = read(m, at + 5 * step, LANES)
        even_2 = m3 + m4
        odd_2 = m3 - m4
        store(out, to, m0 + even_1 + even_2)
        store(out, to + step, odd_1 + 2 * odd_2)
        store(out, to + 2 * step, even_1 + 4 * even_2)
        store(out, to + 3 * step, odd_1 + 8 * odd_2 + m5)


@inlined
def _corner(number: int, height: int, width: int, tile: int) -> tuple[int, int, int]:
    """The image, top and left of a tile."""
    down = ceil_div(height, tile)
    across = ceil_div(width, tile)
    image = number // (down * across)
    return image, number // across % down * tile, number % across * tile


@inlined
def _tile_in(
    x: Buffer,
    height: int,
    width: int,
    channels: int,
    tile: int,
    number: int,
    out: Buffer,
    to: int,
    patch: Buffer,
) -> None:
    """Write one transformed tile as (point, channel)."""
    image, top, left = _corner(number, height, width, tile)
    side = tile + 2
    line = side * channels
    for i in range(side):
        row = top + i - 1
        at = ((image * height + row) * width + left - 1) * channels
        start = channels if left == 0 else 0
        stop = (width + 1 - left) * channels if 0 <= row < height else 0
        for c in range(0, line, LANES):
            store(patch, i * line + c, read(x, at + c, LANES) if start <= c < stop else splat(0))
    for c in range(0, line, LANES):
        _input_line(tile, patch, c, line, patch, c)
    for i in range(side):
        for c in range(i * line, i * line + channels, LANES):
            _input_line(tile, patch, c, channels, out, to + c)


@inlined
def _tile_out(
    products: Buffer,
    at: int,
    height: int,
    width: int,
    filters: int,
    tile: int,
    number: int,
    bias: Buffer,
    activation: int,
    residual: Buffer,
    out: Buffer,
    patch: Buffer,
) -> None:
    """Turn one tile's products into finished pixels."""
    image, top, left = _corner(number, height, width, tile)
    line = (tile + 2) * filters
    for c in range(0, line, LANES):
        _output_line(tile, products, at + c, line, patch, c)
    for i in range(min(tile, height - top)):
        for c in range(i * line, i * line + filters, LANES):
            _output_line(tile, patch, c, filters, patch, c)
        for j in range(min(tile, width - left)):
            to = ((image * height + top + i) * width + left + j) * filters
            for c in range(0, filters, LANES):
                value = load(patch, i * line + j * filters + c) + load(bias, c)
                finish(value, activation, residual, out, to + c, LANES)


@Kernel
def tiles_in(
    thread: int,
    threads: int,
    x: Buffer,
    height: int,
    width: int,
    channels: int,
    tile: int,
    first: int,
    count: int,
    out: Buffer,
    scratch: Buffer,
) -> None:
    """Transform `count` tiles, from number `first` on."""
    start, stop = share(count, thread, threads)
    for n in range(start, stop):
        to = n * (tile + 2) * (tile + 2) * channels
        _tile_in(x, height, width, channels, tile, first + n, out, to, scratch)


@Kernel
def tiles_times_weights(
    thread: int,
    threads: int,
    tiles: Buffer,
    count: int,
    points: int,
    channels: int,
    filters: int,
    span: int,
    weights: Buffer,
    products: Buffer,
    scratch: Buffer,
) -> None:
    """Threads divide the weights, so that each is read from memory once.

    A point's rows are copied to the scratch first, at a distance that spreads them over the cache.
    """
    start, stop = share(points * filters // span, thread, threads)
    step = channels + LANES
    for f in range(start * span, stop * span, span):
        if f == start * span or f % filters == 0:
            point = f // filters
            for n in range(BLOCK * ceil_div(count, BLOCK)):
                at = (n * points + point) * channels
                lanes = LANES if n < count else 0
                for c in range(0, channels, LANES):
                    store(scratch, n * step + c, read(tiles, at + c, lanes))
        panel = offset(weights, f * channels)
        multiply(scratch, step, count, panel, channels, span, offset(products, f), points * filters)


@Kernel
def tiles_out(
    thread: int,
    threads: int,
    products: Buffer,
    height: int,
    width: int,
    filters: int,
    tile: int,
    first: int,
    count: int,
    bias: Buffer,
    activation: int,
    residual: Buffer,
    out: Buffer,
    scratch: Buffer,
) -> None:
    """Turn the products of `count` tiles, from number `first` on, into finished pixels."""
    start, stop = share(count, thread, threads)
    for n in range(start, stop):
        at = n * (tile + 2) * (tile + 2) * filters
        _tile_out(
            products,
            at,
            height,
            width,
            filters,
            tile,
            first + n,
            bias,
            activation,
            residual,
            out,
            scratch,
        )


@Kernel
def tiles_fused(
    thread: int,
    threads: int,
    x: Buffer,
    height: int,
    width: int,
    channels: int,
    filters: int,
    count: int,
    group: int,
    span: int,
    weights: Buffer,
    bias: Buffer,
    activation: int,
    residual: Buffer,
    out: Buffer,
    scratch: Buffer,
) -> None:
    """All three steps for 4x4 tiles, `group` at a time, so that they never leave the cache."""
    depth = 36 * channels
    breadth = 36 * filters
    tiles = scratch
    products = offset(tiles, group * depth)
    patch = offset(products, group * breadth)
    for at in range(0, group * depth, LANES):  # Stale values in a part-filled block could be slow.
        store(tiles, at, splat(0))
    start, stop = share(count, thread, threads)
    for first in range(start, stop, group):
        members = min(group, stop - first)
        for n in range(members):
            _tile_in(x, height, width, channels, 4, first + n, tiles, n * depth, patch)
        for point in range(36):
            for f in range(point * filters, (point + 1) * filters, span):
                rows = offset(tiles, point * channels)
                panel = offset(weights, f * channels)
                multiply(rows, depth, members, panel, channels, span, offset(products, f), breadth)
        for n in range(members):
            _tile_out(
                products,
                n * breadth,
                height,
                width,
                filters,
                4,
                first + n,
                bias,
                activation,
                residual,
                out,
                patch,
            )
