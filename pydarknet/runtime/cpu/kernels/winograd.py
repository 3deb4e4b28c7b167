"""Kernels for Winograd's convolutions: one matrix product for each point of a transformed tile."""

import math
from typing import NamedTuple

import torch

from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Filters, Map
from pydarknet.runtime.cpu.kernels.kernel import Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.maps import clear
from pydarknet.runtime.cpu.kernels.packing import Portion, Taps, matrix_words, pack_panel
from pydarknet.runtime.cpu.kernels.product import Accumulators, Rows, Stream
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.tiles import (
    PATCH_BYTES,
    Tiles,
    point_step,
    prepare,
    tile_in,
    tile_out,
)
from pydarknet.runtime.cpu.kernels.tracing import Index, ceil_div, loop, minimum, select, spans
from pydarknet.runtime.cpu.kernels.vectors import Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker

_PACKED_BYTES = 256
"""Bytes of each filter, at each point, that are transformed at a time."""


class WinogradPlan(NamedTuple):
    """A Winograd layer's constants: its scheme, its channels, and how its filters are split."""

    scheme: str
    channels: int
    part: int
    """How many filters go through at a time."""
    streams_weights: bool
    """Whether the weights are too large for the cache, and so are prefetched from memory."""


def products_bytes(plan: WinogradPlan, group: int) -> int:
    """Bytes of scratch for the products of a group of tiles, and for the transforms."""
    points = SCHEMES[plan.scheme].points
    return PATCH_BYTES + 4 * points**2 * point_step(group, plan.part, torch.float32)


def _products(scratch: Pointer, plan: WinogradPlan, group: Dynamic) -> Tiles:
    return Tiles(scratch + PATCH_BYTES // 4, plan.part, point_step(group, plan.part, torch.float32))


def _multiply(
    tiles: Tiles,
    count: Index,
    plan: WinogradPlan,
    filters: Filters,
    low: Index,
    products: Tiles,
    adds: bool = False,
) -> None:
    """Multiply `count` tiles by the weights at every point, for the filters' part from `low` on.

    If it `adds`, the products hold those of other channels already.
    """
    scheme = SCHEMES[plan.scheme]
    points = scheme.points
    words = plan.channels * tiles.buffer.dtype.itemsize // 4
    blocks = ceil_div(count, filters.rows)

    def inputs(place: Index) -> Index:
        """How many inputs add into this point along one axis: two in a polyphase scheme."""
        return select(place < scheme.side - points, 2, 1) if scheme.side > points else 1

    def panel(point: Index, f: Index, down: Index, across: Index) -> Pointer:
        i, j = divmod(point, points)
        row = minimum(i + down * points, points)
        column = minimum(j + across * points, points)
        matrix = row * len(scheme.kernel) + column
        start = matrix * matrix_words(filters.number, words) + (low + f) * words
        return filters.weights.view(torch.float32) + start

    def multiply_block(point: Index, f: Index, block: Index) -> Accumulators:
        i, j = divmod(point, points)
        is_last = f + filters.span >= plan.part
        following = select(is_last, point + 1, point), select(is_last, 0, f + filters.span)
        sums = Accumulators(filters.rows, filters.span, filters.weights.dtype)
        for down in loop(inputs(i)):
            for across in loop(inputs(j)):
                source = (i + down * points) * scheme.side + j + across * points
                rows = Rows.evenly(tiles.at(source, block * filters.rows), tiles.step, filters.rows)
                upcoming = None
                if plan.streams_weights:
                    after = panel(*following, down, across)
                    upcoming = Stream.of(after, filters.span, words, block, blocks)
                sums.add(rows, panel(point, f, down, across), filters.span, words, upcoming)
        return sums

    for point in loop(points**2):
        for f, _ in spans(plan.part, filters.span):
            for block in loop(blocks):
                out = products.at(point, block * filters.rows) + f
                for n, c, total in multiply_block(point, f, block):
                    target = out + (n * products.step + c)
                    if adds:
                        (target + filters.rows * products.step).prefetch()
                        total += target.load(total.lanes)
                    target.store(total)


def packed_depth(channels: int, operand: torch.dtype) -> int:
    """How many channels' weights a thread transforms at a time. They stay in its own cache."""
    return math.gcd(channels, _PACKED_BYTES // operand.itemsize)


def _pack_and_multiply(
    tiles: Tiles,
    count: Index,
    plan: WinogradPlan,
    filters: Filters,
    low: Index,
    products: Tiles,
    taps: Taps,
    scratch: Pointer,
) -> None:
    """Like `_multiply`, by plain weights, which are transformed a few channels at a time."""
    depth = packed_depth(plan.channels, tiles.buffer.dtype)
    weights = products.at(SCHEMES[plan.scheme].points ** 2, 0).view(tiles.buffer.dtype)
    part = filters._replace(weights=weights, number=plan.part)
    shallow = plan._replace(channels=depth, streams_weights=False)
    clear(products.buffer, SCHEMES[plan.scheme].points ** 2 * products.point_step)
    for c in loop(0, plan.channels, depth):
        for panel in spans(plan.part, filters.span):
            pack_panel(taps, Portion(low, c, depth), plan.scheme, part, panel, scratch)
        _multiply(
            tiles._replace(buffer=tiles.buffer + c), count, shallow, part, 0, products, adds=True
        )


@Kernel
def transform_tiles(
    worker: Worker, x: Map, scheme: str, first: Dynamic, count: Dynamic, tiles: Tiles
) -> None:
    """Transform `count` input tiles into a buffer that all threads will read."""
    prepare(worker.scratch)
    for n in worker.share(count):
        tile_in(x, SCHEMES[scheme].of_inputs, first + n, tiles, n, worker.scratch)


@Kernel
def convolve_tiles(
    worker: Worker,
    tiles: Tiles,
    first: Dynamic,
    count: Dynamic,
    group: Dynamic,
    plan: WinogradPlan,
    filters: Filters,
    epilogue: Epilogue,
    taps: Taps | None,
) -> None:
    """Finish a convolution of transformed tiles. Threads split the filters, to fetch each once.

    With `taps`, each thread transforms its part of those into its scratch, and multiplies by that.
    """
    scheme = SCHEMES[plan.scheme]
    products = _products(worker.scratch, plan, group)
    groups = ceil_div(count, group)
    for piece in worker.share(filters.number // plan.part * groups):
        low = piece // groups * plan.part
        start = piece % groups * group
        members = minimum(group, count - start)
        own_tiles = tiles._replace(buffer=tiles.at(0, start))
        if taps:
            _pack_and_multiply(
                own_tiles, members, plan, filters, low, products, taps, worker.scratch
            )
        else:
            _multiply(own_tiles, members, plan, filters, low, products)
        for n in loop(members):
            tile_out(products, n, scheme, first + start + n, filters, low, epilogue, worker.scratch)


@Kernel
def fused(
    worker: Worker,
    x: Map,
    count: Dynamic,
    group: int,
    plan: WinogradPlan,
    filters: Filters,
    epilogue: Epilogue,
) -> None:
    """A whole Winograd convolution. Threads split the tiles, and keep each `group` in cache."""
    scheme = SCHEMES[plan.scheme]
    operand = filters.weights.dtype
    products = _products(worker.scratch, plan, group)
    after_products = (worker.scratch + products_bytes(plan, group) // 4).view(operand)
    tiles = Tiles(after_products, x.channels, point_step(group, x.channels, operand))
    prepare(worker.scratch)
    for first, stop in worker.claims(count, group):
        members = stop - first
        for n in loop(members):
            tile_in(x, scheme.of_inputs, first + n, tiles, n, worker.scratch)
        for low in loop(0, filters.number, plan.part):
            _multiply(tiles, members, plan, filters, low, products)
            for n in loop(members):
                tile_out(products, n, scheme, first + n, filters, low, epilogue, worker.scratch)
