"""The kernel for the gradient of a convolution's weights: a product summed over the whole batch.

Its items are output pixels or, with a Winograd scheme, tiles. A thread stages a group of items: the
input's as a row of columns each, and the output gradient's for a strip of filters at a time.
"""

from typing import NamedTuple

import torch

from pydarknet.runtime.cpu.kernels.arguments import Map, Window
from pydarknet.runtime.cpu.kernels.kernel import Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.product import Accumulators
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tiles import (
    PATCH_BYTES,
    Tiles,
    point_step,
    prepare,
    square_transformed,
    tile_in,
)
from pydarknet.runtime.cpu.kernels.tracing import (
    Condition,
    Index,
    ceil_div,
    loop,
    minimum,
    select,
    spans,
    when,
)
from pydarknet.runtime.cpu.kernels.vectors import Pointer, words_at
from pydarknet.runtime.cpu.kernels.worker import Worker
from pydarknet.runtime.cpu.memory import CACHE_LINE

STRIP = 64
"""How many filters go through at a time."""


class GradientPlan(NamedTuple):
    """A layer's constants: its window, its method, and its register block of filters by columns."""

    window: Window
    dilation: int
    scheme: str
    operand: torch.dtype
    columns: int
    """The input's channels or, without a scheme, those of a whole window."""
    rows: int
    span: int

    @property
    def points(self) -> int:
        """How many products an item has a share in."""
        return SCHEMES[self.scheme].side ** 2 if self.scheme else 1

    @property
    def in_word(self) -> int:
        """How many items' values share a word."""
        return 4 // self.operand.itemsize


class Division(NamedTuple):
    """How the work is divided, besides the parts of the items that `PartialSums` has."""

    items: Dynamic
    group: Dynamic
    """How many items are staged at once. They fill whole words."""
    groups: Dynamic
    """How many groups each part has."""
    shares: Dynamic
    """Among how many threads the filters are shared out."""


def _layout(plan: GradientPlan, group: Dynamic) -> list[tuple[int, Dynamic]]:
    """The steps of the three `Tiles` in the scratch: inputs, gradients and products."""
    words = group // plan.in_word
    columns, filters = (point_step(1, n, torch.float32) for n in (plan.columns, STRIP))
    shapes = (words, columns), (words, filters), (STRIP, plan.span)
    return [(step, point_step(count, step, torch.float32)) for count, step in shapes]


def scratch_bytes(plan: GradientPlan, group: int) -> int:
    """The bytes that a thread needs."""
    return PATCH_BYTES + 4 * plan.points * sum(step for _, step in _layout(plan, group))


def _buffers(scratch: Pointer, plan: GradientPlan, group: Index) -> list[Tiles]:
    start = scratch + PATCH_BYTES // 4
    buffers = []
    for step, between_points in _layout(plan, group):
        buffers.append(Tiles(start, step, between_points))
        start += plan.points * between_points
    return buffers


def _copy(x: Map, pixel: Index, is_inside: Condition, ahead: Index, out: Pointer) -> None:
    """Copy a pixel's channels, or zeros, and prefetch those that lie `ahead` pixels on."""
    source = x.at(select(is_inside, pixel, 0))
    for c, lanes in spans(x.channels, LANES):
        (source + ahead * x.pitch + c).prefetch()
        (out + c).store(select(is_inside, (source + c).load(lanes), 0))


def _copy_window(x: Map, plan: GradientPlan, pixel: Index, group: Index, out: Pointer) -> None:
    """Copy the window that makes an output pixel, tap by tap."""
    size, stride = plan.window
    line, across = divmod(pixel, ceil_div(x.width, stride))
    image, down = divmod(line, ceil_div(x.height, stride))
    for i in loop(size):
        row = down * stride + (i - size // 2) * plan.dilation
        width = select((image < x.images) & (row >= 0) & (row < x.height), x.width, 0)
        for j in range(size):
            column = across * stride + (j - size // 2) * plan.dilation
            is_inside = (column >= 0) & (column < width)
            tap = out + (i * size + j) * x.channels
            _copy(x, x.pixel(image, row, column), is_inside, group * stride, tap)


def _stage(
    x: Map,
    is_input: bool,
    plan: GradientPlan,
    items: tuple[Index, Index],
    out: Tiles,
    scratch: Pointer,
) -> None:
    """Stage the items of the input or of the gradient from a first one on, for a count of words."""
    first, words = items
    count = words * plan.in_word
    out = out._replace(buffer=words_at(out.buffer, plan.operand))
    for n in loop(count):
        slot = n // plan.in_word
        if plan.scheme:
            scheme = SCHEMES[plan.scheme]
            transform = scheme.of_inputs if is_input else scheme.of_gradients
            tile_in(x, transform, first + n, out, slot, scratch)
        elif is_input and plan.window != (1, 1):
            _copy_window(x, plan, first + n, count, out.at(0, slot))
        else:
            _copy(x, first + n, first + n < x.pixels, count, out.at(0, slot))


def _gradient_point(plan: GradientPlan, point: Index) -> Index:
    """The point of the gradient's tile that meets a point of the input's."""
    if not plan.scheme:
        return 0
    scheme = SCHEMES[plan.scheme]
    i, j = divmod(point, scheme.side)
    return i % scheme.points * scheme.points + j % scheme.points


def _multiply(
    buffers: list[Tiles], plan: GradientPlan, words: Index, filters: int, panel: tuple[Index, int]
) -> None:
    """Sum the products of a strip of filters with a panel's (start, width), at every point."""
    inputs, gradients, products = buffers
    c, width = panel
    line = CACHE_LINE // 4
    for point in loop(plan.points):
        right = inputs.at(point, 0) + c
        left = gradients.at(_gradient_point(plan, point), 0)
        next_right = inputs.at(0, 0) + c + plan.span
        next_right = next_right.only_if(point + 1 >= plan.points, right + inputs.point_step)
        next_left = gradients.at(_gradient_point(plan, (point + 1) % plan.points), 0)
        for f, rows in spans(filters, plan.rows):
            # Each block fetches one cache line of every item, for the next point.
            block = f // plan.rows
            upcoming = next_right + block % ceil_div(width, line) * line
            upcoming_left = next_left + block % ceil_div(filters, line) * line
            sums = Accumulators(rows, width, plan.operand)
            for word in loop(words):
                (upcoming + word * inputs.step).prefetch()
                if plan.scheme:
                    (upcoming_left + word * gradients.step).prefetch()
                first = left + word * gradients.step + f
                sums.step([first + n for n in range(rows)], right + word * inputs.step)
            for n, lane, total in sums:
                (products.at(point, f + n) + lane).store(total)


def _write(
    products: Tiles,
    plan: GradientPlan,
    filters: int,
    width: int,
    out: Pointer,
    zeros: Pointer,
    adds: Condition,
) -> None:
    """Turn a block of products into gradients of taps, and store them or add them to `out`."""
    taps = plan.window.size**2 if plan.scheme else 1
    for f in loop(filters):
        for c, lanes in spans(width, LANES):
            totals = [(products.at(point, f) + c).load(lanes) for point in range(plan.points)]
            if plan.scheme:
                totals = list(square_transformed(SCHEMES[plan.scheme].kernel_by_input.T, totals))
            for tap, total in enumerate(totals):
                target = out + (f * taps + tap) * plan.columns + c
                (target + plan.span).prefetch()
                target.store(total + target.only_if(adds, zeros).load(lanes))


@Kernel
def weight_gradient(
    worker: Worker,
    x: Map,
    gradient: Map,
    plan: GradientPlan,
    division: Division,
    sums: PartialSums,
) -> None:
    """For each part of the batch, the weights' gradient as (filter, tap, channel)."""
    items, group, groups, shares = division
    buffers = _buffers(worker.scratch, plan, group)
    inputs, gradients, products = buffers
    strips = ceil_div(gradient.channels, STRIP)
    filter_step = plan.window.size**2 * x.channels
    prepare(worker.scratch)
    for piece in worker.share(sums.parts * shares):
        part, share = divmod(piece, shares)
        low, high = (strips * n // shares * STRIP for n in (share, share + 1))
        for number in loop(groups):
            first = minimum((part * groups + number) * group, items)
            words = ceil_div(minimum(group, items - first), plan.in_word)
            _stage(x, True, plan, (first, words), inputs, worker.scratch)
            for f, filters in spans(gradient.channels, STRIP):
                with when((low <= f) & (high > f)):
                    strip = gradient._replace(buffer=gradient.buffer + f, channels=filters)
                    _stage(strip, False, plan, (first, words), gradients, worker.scratch)
                    for c, width in spans(plan.columns, plan.span):
                        _multiply(buffers, plan, words, filters, (c, width))
                        out = sums.buffer + part * sums.step + f * filter_step + c
                        _write(products, plan, filters, width, out, worker.scratch, number > 0)
