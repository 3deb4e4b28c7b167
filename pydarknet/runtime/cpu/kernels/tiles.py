"""Kernels for Winograd's convolutions."""

from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map, Tiles
from pydarknet.runtime.cpu.kernels.compiling import called, inlined
from pydarknet.runtime.cpu.kernels.launch import Kernel, share
from pydarknet.runtime.cpu.kernels.maps import finish
from pydarknet.runtime.cpu.kernels.product import multiply
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.simd import (
    Buffer,
    ceil_div,
    item,
    offset,
)
from pydarknet.runtime.cpu.kernels.transforms import transform_in, transform_out

CHUNK = 64
"""Channels that are transformed at once, so that a patch stays in the first cache."""
PATCH = max(scheme.side for scheme in SCHEMES) ** 2 * CHUNK
_GEOMETRY = tuple((each.side, each.tile, each.stride, len(each.kernel)) for each in SCHEMES)


@inlined
def _corner(number: int, height: int, width: int, tile: int) -> tuple[int, int, int]:
    """The image, top and left of a tile, in a map of this size."""
    down = ceil_div(height, tile)
    across = ceil_div(width, tile)
    image = number // (down * across)
    return image, number // across % down * tile, number % across * tile


@called
def _tile_in(x: Map, scheme: int, number: int, tiles: Tiles, slot: int, patch: Buffer) -> None:
    """Transform one tile: down its columns into a patch, and then along its rows."""
    side, tile, stride, _ = _GEOMETRY[scheme]
    image, top, left = _corner(number, x.height, x.width, tile * stride)
    top -= 1
    left -= 1
    rows = max(-top, 0), min(x.height - top, side)
    columns = max(-left, 0), min(x.width - left, side)
    width = columns[1] - columns[0]
    line = side * CHUNK
    for c in range(0, x.channels, CHUNK):
        length = min(CHUNK, x.channels - c)
        pixel = (image * x.height + top) * x.width + left + columns[0]
        source = item(x.buffer, pixel * x.pitch + c)
        steps = x.width * x.pitch, x.pitch
        inner = offset(patch, columns[0] * CHUNK)
        transform_in(scheme, source, steps, rows, inner, (line, CHUNK), width, length)

        out = item(tiles.buffer, slot * tiles.tile_step + c)
        out_steps = tiles.point_step, side * tiles.point_step
        transform_in(scheme, patch, (CHUNK, line), columns, out, out_steps, side, length)


@called
def _tile_out(
    products: Tiles, slot: int, scheme: int, number: int, ending: Ending, patch: Buffer
) -> None:
    """Turn one tile's products into finished pixels."""
    side, tile, _, _ = _GEOMETRY[scheme]
    out = ending.out
    image, top, left = _corner(number, out.height, out.width, tile)
    height = min(tile, out.height - top)
    width = min(tile, out.width - left)
    line = side * CHUNK
    step = products.point_step
    for c in range(0, out.channels, CHUNK):
        length = min(CHUNK, out.channels - c)
        source = item(products.buffer, slot * products.tile_step + c)
        transform_out(scheme, source, (side * step, step), patch, (line, CHUNK), side, length)
        transform_out(scheme, patch, (CHUNK, line), patch, (CHUNK, line), height, length)
        for row in range(height):
            pixel = (image * out.height + top + row) * out.width + left
            finish(offset(patch, row * line), CHUNK, ending, pixel, width, c, length)


@called
def _multiply_points(
    tiles: Tiles,
    count: int,
    scheme: int,
    weights: Buffer,
    shape: tuple[int, int, int],
    products: Tiles,
    panels: tuple[int, int],
) -> None:
    """A range of the panels of all points. `shape` is channels, filters and span."""
    side, _, _, distinct = _GEOMETRY[scheme]
    channels, filters, span = shape
    for number in range(*panels):
        point, f = divmod(number * span, filters)
        matrix = min(point // side, distinct - 1) * distinct + min(point % side, distinct - 1)
        panel = offset(weights, (matrix * filters + f) * channels)
        rows = offset(tiles.buffer, point * tiles.point_step)
        sums = offset(products.buffer, point * products.point_step + f)
        steps = tiles.tile_step, 0
        multiply(rows, steps, count, panel, (1, channels), span, sums, products.tile_step)


@Kernel
def tiles_in(
    thread: int,
    threads: int,
    x: Map,
    scheme: int,
    first: int,
    count: int,
    tiles: Tiles,
    scratch: Buffer,
) -> None:
    """Transform `count` tiles, from number `first` on."""
    for n in range(*share(count, thread, threads)):
        _tile_in(x, scheme, first + n, tiles, n, scratch)


@Kernel
def tiles_times_weights(
    thread: int,
    threads: int,
    tiles: Tiles,
    count: int,
    scheme: int,
    weights: Buffer,
    channels: int,
    filters: int,
    span: int,
    products: Tiles,
) -> None:
    """Threads divide the weights, so that each is read from memory once."""
    side = _GEOMETRY[scheme][0]
    panels = share(side * side * filters // span, thread, threads)
    _multiply_points(tiles, count, scheme, weights, (channels, filters, span), products, panels)


@Kernel
def tiles_out(
    thread: int,
    threads: int,
    products: Tiles,
    scheme: int,
    first: int,
    count: int,
    ending: Ending,
    scratch: Buffer,
) -> None:
    """Turn the products of `count` tiles, from number `first` on, into finished pixels."""
    for n in range(*share(count, thread, threads)):
        _tile_out(products, n, scheme, first + n, ending, scratch)


@Kernel
def tiles_fused(
    thread: int,
    threads: int,
    x: Map,
    scheme: int,
    count: int,
    group: int,
    weights: Buffer,
    span: int,
    ending: Ending,
    scratch: Buffer,
) -> None:
    """All three steps, for `group` tiles at a time, so that they never leave the cache."""
    points = _GEOMETRY[scheme][0] ** 2
    filters = ending.out.channels
    # Odd numbers of cache lines between points spread a tile over the cache's sets.
    tiles = Tiles(offset(scratch, PATCH), x.channels, group * x.channels + LANES)
    after_tiles = offset(tiles.buffer, points * tiles.point_step)
    products = Tiles(after_tiles, filters, group * filters + LANES)
    shape = x.channels, filters, span
    panels = 0, points * filters // span
    start, stop = share(count, thread, threads)
    for first in range(start, stop, group):
        members = min(group, stop - first)
        for n in range(members):
            _tile_in(x, scheme, first + n, tiles, n, scratch)
        _multiply_points(tiles, members, scheme, weights, shape, products, panels)
        for n in range(members):
            _tile_out(products, n, scheme, first + n, ending, scratch)
