"""The kernel that packs a layer's weights into panels, which training does before every use."""

from typing import NamedTuple

import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.arguments import Filters
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Kernel
from pydarknet.runtime.cpu.kernels.product import panels
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tiles import point_step, square_transformed
from pydarknet.runtime.cpu.kernels.tracing import Index, ceil_div, loop, spans
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer, transposed, words_at
from pydarknet.runtime.cpu.kernels.worker import Worker
from pydarknet.runtime.cpu.memory import dense


class Taps(NamedTuple):
    """A convolution's plain float32 weights, which lie in memory as (filter, tap, channel)."""

    buffer: Buffer
    filters: int
    channels: int
    size: int
    is_flipped: bool = False
    """Whether the taps lie last first."""
    is_transposed: bool = False
    """Whether they lie as (channel, tap, filter) instead."""

    @classmethod
    def of(cls, weight: Tensor) -> "Taps":
        """Describe torch's weights of a convolution. They are copied if not channels-last."""
        filters, channels, size, _ = weight.shape
        return cls(dense(weight), filters, channels, size)

    def flipped(self) -> "Taps":
        """The same weights, with each window turned half a circle."""
        return self._replace(is_flipped=True)

    def transposed(self) -> "Taps":
        """The same weights, with filters and channels swapped."""
        return self._replace(filters=self.channels, channels=self.filters, is_transposed=True)


class Portion(NamedTuple):
    """A part of a layer's weights: the filters from one on, and a range of their channels."""

    first_filter: Index
    first_channel: Index
    channels: int


def patch_bytes(size: int) -> int:
    """Bytes of scratch that packing needs for windows of a size."""
    return 4 * size**2 * LANES**2


def matrix_words(filters: int, words: int) -> int:
    """Words from one of Winograd's matrices to the next, for filters of so many words each."""
    return point_step(filters, words, torch.float32)


def _gather(taps: Taps, f: Index, filters: int, c: Index, channels: int, patch: Pointer) -> None:
    """Copy some filters' weights for some channels into the patch, as (tap, channel, filter)."""
    count = taps.size**2
    for tap in loop(count):
        stored = count - 1 - tap if taps.is_flipped else tap
        if taps.is_transposed:
            step = count * taps.filters
            first = taps.buffer + c * step + stored * taps.filters + f
            rows = [first + n * step for n in range(channels)]
            vectors = [row.load(filters) for row in rows]
            ahead = LANES * step
        else:
            step = count * taps.channels
            first = taps.buffer + f * step + stored * taps.channels + c
            rows = [first + min(n, filters - 1) * step for n in range(LANES)]
            lanes = [min(n, channels - 1) for n in range(LANES)]
            vectors = list(transposed([row.load(channels).pick(lanes) for row in rows]))
            ahead = 2 * LANES
        for row in rows:
            (row + ahead).prefetch()
        for n in range(channels):
            (patch + (tap * LANES + n) * LANES).store(vectors[n])


def pack_panel(
    taps: Taps,
    portion: Portion,
    scheme: str,
    out: Filters,
    panel: tuple[Index, int],
    patch: Pointer,
) -> None:
    """Fill a panel's (start, width) in `out`, which is to hold one portion of the weights.

    With a scheme, they are transformed into a matrix for each of Winograd's points.
    """
    f, width = panel
    count = taps.size**2
    operand = out.weights.dtype
    in_word = 4 // operand.itemsize
    words = portion.channels // in_word
    start = words_at(out.weights, operand) + f * words * (1 if scheme else count)
    matrix_step = matrix_words(out.number, words) if scheme else words * out.span

    def load(tap: Index, channel: Index) -> Floats:
        return (patch + (tap * LANES + channel) * LANES).load(LANES)

    for c, channels in spans(portion.channels, LANES):
        for lane, filters in spans(width, LANES):
            _gather(
                taps,
                portion.first_filter + f + lane,
                filters,
                portion.first_channel + c,
                channels,
                patch,
            )
            for channel in loop(0, channels, in_word):
                line = start + (c + channel) // in_word * out.span + lane
                if not scheme:
                    for tap in loop(count):
                        for n in range(in_word):
                            (line + tap * matrix_step).store(load(tap, channel + n))
                    continue
                squares = [[load(tap, channel + n) for tap in range(count)] for n in range(in_word)]
                matrices = [square_transformed(SCHEMES[scheme].kernel, x) for x in squares]
                for point, values in enumerate(zip(*matrices, strict=True)):
                    for value in values:
                        (line + point * matrix_step).store(value)


@Kernel
def pack(worker: Worker, taps: Taps, scheme: str, filters: Filters, out: Buffer) -> None:
    """Pack all of a layer's weights into `out`, in the layout that `filters` has."""
    filters = filters._replace(weights=out)
    for number in worker.share(ceil_div(filters.number, filters.span)):
        for panel in panels(filters, number * filters.span, (number + 1) * filters.span):
            pack_panel(taps, Portion(0, 0, taps.channels), scheme, filters, panel, worker.scratch)
