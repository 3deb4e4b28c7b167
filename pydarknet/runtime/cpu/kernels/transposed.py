"""The kernel for a strided convolution's input gradient, which is a transposed convolution.

It is as if zeros were put between the pixels, which are then convolved at stride 1. The output
pixels of one phase, which is their place within a stride, meet those zeros with the same taps.
"""

from collections.abc import Iterator

import torch

from pydarknet.runtime.cpu.kernels.activations import finish
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Filters, Map, Window
from pydarknet.runtime.cpu.kernels.kernel import Kernel
from pydarknet.runtime.cpu.kernels.maps import clear
from pydarknet.runtime.cpu.kernels.product import Accumulators, Rows, panels
from pydarknet.runtime.cpu.kernels.tracing import Index, ceil_div, loop, minimum, select, when
from pydarknet.runtime.cpu.kernels.vectors import Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker

_BLOCKS_IN_BAND = 16
"""Register blocks that use a panel of weights while it is in the cache."""
Place = tuple[Index, Index, Index]
"""A pixel's image, row and column."""


def _places(x: Map, first: Index, count: int) -> Iterator[Place]:
    """The places of some consecutive pixels. Only the first takes divisions, which are slow."""
    line, column = divmod(first, x.width)
    image, row = divmod(line, x.height)
    for _ in range(count):
        yield image, row, column
        row = select(column + 1 < x.width, row, row + 1)
        column = select(column + 1 < x.width, column + 1, 0)
        image = select(row < x.height, image, image + 1)
        row = select(row < x.height, row, 0)


def _taps(phase: Index, window: Window, dilation: int) -> Iterator[tuple[Index, Index]]:
    """Along one axis, loop over the taps that meet pixels, with how far off those pixels are."""
    size, stride = window
    reach = size // 2 * dilation
    for tap in loop(size):
        # Adding whole strides keeps the dividend from being negative.
        shift, rest = divmod(phase + tap * dilation - reach + reach * stride, stride)
        with when(rest < 1):
            yield tap, shift - reach


def _pixel_or_zeros(x: Map, image: Index, row: Index, column: Index, zeros: Pointer) -> Pointer:
    is_inside = (image < x.images) & (row >= 0) & (row < x.height)
    is_inside &= (column >= 0) & (column < x.width)
    return x.at(x.pixel(image, row, column)).only_if(is_inside, zeros)


@Kernel
def transposed(
    worker: Worker, x: Map, window: Window, dilation: int, filters: Filters, epilogue: Epilogue
) -> None:
    """Convolve a map, as if its pixels were a stride apart. The scratch must hold one of them."""
    size, stride = window
    out = epilogue.out
    words = x.channels * x.buffer.dtype.itemsize // 4
    zeros = worker.scratch
    clear(zeros, words)

    def convolve_block(first: Index, phase: Index, f: Index, width: int) -> None:
        down, across = divmod(phase, stride)
        places = list(_places(x, first, filters.rows))
        panel = filters.weights.view(torch.float32) + f * size**2 * words
        sums = Accumulators(filters.rows, width, filters.weights.dtype)
        for i, rows_off in _taps(down, window, dilation):
            for j, columns_off in _taps(across, window, dilation):
                pixels = [
                    _pixel_or_zeros(x, image, row + rows_off, column + columns_off, zeros)
                    for image, row, column in places
                ]
                weights = panel + (i * size + j) * words * filters.span
                sums.add(Rows(pixels), weights, filters.span, words)
        for n, c, total in sums:
            image, row, column = places[n]
            row, column = row * stride + down, column * stride + across
            with when((image < out.images) & (row < out.height) & (column < out.width)):
                finish(total, "linear", epilogue, out.pixel(image, row, column), 0, f + c)

    length = _BLOCKS_IN_BAND * filters.rows
    count = ceil_div(filters.number, filters.span)
    for piece in worker.share(ceil_div(x.pixels, length) * count):
        band, number = divmod(piece, count)
        start = band * length
        for panel in panels(filters, number * filters.span, (number + 1) * filters.span):
            for phase in loop(stride**2):
                for first in loop(start, minimum(start + length, x.pixels), filters.rows):
                    convolve_block(first, phase, *panel)
