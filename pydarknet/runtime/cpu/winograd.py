"""Winograd's 3x3 convolution, which needs a fraction of the direct one's multiplications."""

import copy
from typing import Self

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu.convolutions import KernelConv, is_centred
from pydarknet.runtime.cpu.kernels import winograd as kernels
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Map
from pydarknet.runtime.cpu.kernels.packing import Taps, matrix_words
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tiles import PATCH_BYTES, Tiles, point_step
from pydarknet.runtime.cpu.kernels.tracing import ceil_div
from pydarknet.runtime.cpu.memory import CACHE_LINE, empty_map, long_lived
from pydarknet.runtime.cpu.packing import CACHED_WEIGHT_BYTES, SPANS, best_block, filters_of

_MOST_FILTERS = 64
_BLOCKS_IN_GROUP = 4
"""Register blocks in a group of tiles. The group's products stay in a core's own cache."""
MOST_IN_BAND = 192


def count_tiles(scheme: str, height: int, width: int) -> int:
    """How many of a scheme's tiles cover one image's output."""
    tile = SCHEMES[scheme].tile
    return ceil_div(height, tile) * ceil_div(width, tile)


class Winograd(KernelConv):
    """Winograd's convolution, whose transformed tiles and weights have the type `operand`.

    It is fused on up to `fused_threads` threads, and streamed on more. Both give the same values.
    Its register block suits a batch of `images`.
    """

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        operand: torch.dtype,
        scheme: str,
        fused_threads: int,
        images: int = 1,
    ) -> None:
        super().__init__(layer, dtype)
        self.scheme = scheme
        self.operand = operand
        parts = [n for n in range(LANES, _MOST_FILTERS + 1, LANES) if layer.filters % n == 0]
        spans = [span for span in SPANS if span in parts]
        self._fused_threads = fused_threads
        self._taps: Taps | None = None
        """Weights that the streamed form transforms as it goes, since all at once fit no cache."""
        tiles = images * count_tiles(scheme, *layer.shape[1:])
        block = best_block(ceil_div(tiles, 2) if fused_threads else tiles, layer.filters, spans)
        weights = torch.empty(self._bytes_of(*weight.shape[:2]), dtype=torch.uint8, device="meta")
        weights = weights.view(operand)
        self.filters = filters_of(layer, weights, bias, block)
        if not weight.is_meta:
            self.filters = self._packed(Taps.of(weight), long_lived(weights.nbytes).view(operand))
        self.plan = kernels.WinogradPlan(
            scheme,
            channels=layer.inputs[0].channels,
            part=max(n for n in parts if n % block.span == 0),
            streams_weights=weights.nbytes > CACHED_WEIGHT_BYTES,
        )

    @staticmethod
    def accepts(layer: Convolutional, scheme: str) -> bool:
        """Whether a scheme suits a layer: 3x3 at its stride, with whole vectors of channels."""
        fits = layer.size == 3 and layer.strides[0] == SCHEMES[scheme].stride
        is_whole = layer.inputs[0].channels % LANES == 0 and layer.filters % LANES == 0
        return (
            fits and is_whole and layer.groups == layer.window_dilation == 1 and is_centred(layer)
        )

    def _bytes_of(self, filters: int, channels: int) -> int:
        """The bytes of transformed weights, for so many filters and channels."""
        words = channels * self.operand.itemsize // 4
        return 4 * len(SCHEMES[self.scheme].kernel) ** 2 * matrix_words(filters, words)

    def with_weights(self, taps: Taps) -> Self:
        if self._fused_threads:
            return super().with_weights(taps)
        conv = copy.copy(self)
        conv._taps = taps
        return conv

    def compute(self, x: Map, epilogue: Epilogue) -> None:
        is_fused = torch.get_num_threads() <= self._fused_threads
        convolve = self._fused if is_fused else self._streamed
        convolve(x, epilogue)

    def _fused(self, x: Map, epilogue: Epilogue) -> None:
        """Each thread transforms and multiplies its own tiles. Best for large maps."""
        group = self.filters.rows * _BLOCKS_IN_GROUP
        tiles = SCHEMES[self.scheme].side ** 2 * point_step(group, x.channels, self.operand)
        kernels.fused(
            x=x,
            count=self._count(epilogue),
            group=group,
            plan=self.plan,
            filters=self.filters,
            epilogue=epilogue,
            scratch=kernels.products_bytes(self.plan, group) + tiles * self.operand.itemsize,
        )

    def _streamed(self, x: Map, epilogue: Epilogue) -> None:
        """Threads share the transformed tiles and split the filters. Best for large weights."""
        total = self._count(epilogue)
        band = ceil_div(total, ceil_div(total, MOST_IN_BAND))
        group = self._group(band)
        step = x.channels + CACHE_LINE // self.operand.itemsize  # Spreads them over the cache.
        points = point_step(band + self.filters.rows, step, self.operand)
        buffer = empty_map(1, 1, SCHEMES[self.scheme].side ** 2, points, dtype=self.operand)
        tiles = Tiles(buffer, step, points)
        scratch = kernels.products_bytes(self.plan, group)
        if self._taps:
            scratch += self._bytes_of(
                self.plan.part, kernels.packed_depth(x.channels, self.operand)
            )
        for first in range(0, total, band):
            count = min(band, total - first)
            kernels.transform_tiles(
                x=x, scheme=self.scheme, first=first, count=count, tiles=tiles, scratch=PATCH_BYTES
            )
            kernels.convolve_tiles(
                tiles=tiles,
                first=first,
                count=count,
                group=group,
                plan=self.plan,
                filters=self.filters,
                epilogue=epilogue,
                taps=self._taps,
                scratch=scratch,
            )

    def _count(self, epilogue: Epilogue) -> int:
        """How many tiles a batch has."""
        out, pool = epilogue.out, epilogue.pool
        return out.images * count_tiles(self.scheme, out.height * pool, out.width * pool)

    def _group(self, band: int) -> int:
        """How many tiles a thread takes at once: the whole band, unless threads would be idle."""
        blocks = ceil_div(band, self.filters.rows)
        parts = self.filters.number // self.plan.part

        def cost(length: int) -> int:
            turns = ceil_div(parts * ceil_div(blocks, length), torch.get_num_threads())
            return turns * (length + 1)  # Fetching the weights takes about as long as a block.

        return self.filters.rows * min(range(1, blocks + 1), key=cost)
