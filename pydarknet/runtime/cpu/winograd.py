"""3x3 convolutions with a fraction of the multiplications."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu.convolutions import KernelConv
from pydarknet.runtime.cpu.direct import is_centred
from pydarknet.runtime.cpu.kernels import tiles as kernels
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tiles import PATCH_BYTES, Tiles, point_step
from pydarknet.runtime.cpu.memory import CACHE_LINE, empty_map, long_lived
from pydarknet.runtime.cpu.packing import best_block, filters_of, panels

T: Any = dict(
    group=0,
    part=0,
    streams=None,
    band=192,
    narrow=os.environ.get("NARROW", "2,polyphase 2").split(","),
)


def count_tiles(scheme: str, height: int, width: int) -> int:
    """How many cover one image's output."""
    tile = SCHEMES[scheme].tile
    return math.ceil(height / tile) * math.ceil(width / tile)


class Winograd(KernelConv):
    """A 3x3 convolution as one matrix product per point of a transformed tile."""

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        operand: torch.dtype,
        scheme: str,
    ) -> None:
        super().__init__(layer, dtype)
        self.scheme = scheme
        self.operand = operand
        block = best_block(self.tiles_at_once(), layer.filters)
        taps = torch.stack([panels(x, block.span, operand) for x in weight.flatten(2).unbind(2)])
        transform = weight.new_tensor(SCHEMES[scheme].kernel)
        transform = torch.kron(transform, transform)
        weights = long_lived(len(transform) * taps.shape[1] * operand.itemsize).view(operand)
        if operand == torch.float32:
            torch.mm(transform, taps, out=weights.view(len(transform), -1))
        else:
            weights.copy_((transform @ taps).flatten())
        self.filters = filters_of(layer, weights, bias, block)

    @staticmethod
    def accepts(layer: Convolutional, operand: torch.dtype, scheme: str) -> bool:
        """Whether it can compute a layer."""
        fits = layer.size == 3 and layer.strides[0] == SCHEMES[scheme].stride
        is_whole = layer.inputs[0].channels % LANES == 0 and layer.filters % LANES == 0
        is_exact = operand == torch.float32 or scheme in T["narrow"]
        return fits and is_whole and is_exact and layer.groups == 1 and is_centred(layer)

    def tiles_at_once(self) -> int:
        return count_tiles(self.scheme, *self.layer.shape[1:])

    def part(self, most: int) -> int:
        """The most filters at a time that are whole panels and divide the layer's, or else all."""
        number, span = self.filters.number, self.filters.span
        parts = [n for n in range(span, max(most, span) + 1, span) if number % n == 0]
        return max(parts, default=number)

    def products_bytes(self, tiles: int, part: int) -> int:
        return 4 * SCHEMES[self.scheme].points ** 2 * point_step(tiles, part, torch.float32)


class FusedWinograd(Winograd):
    """For many tiles."""

    def tiles_at_once(self) -> int:
        return math.ceil(super().tiles_at_once() / torch.get_num_threads())

    def compute(self, x: Map, ending: Ending) -> None:
        out = ending.out
        rows = self.filters.rows
        group = rows * (T["group"] or 4)
        part = self.part(T["part"] or 64)
        tiles_bytes = (
            SCHEMES[self.scheme].side ** 2
            * point_step(group, x.channels, self.operand)
            * self.operand.itemsize
        )
        kernels.winograd(
            x=x,
            scheme=self.scheme,
            count=out.images * count_tiles(self.scheme, out.height, out.width),
            group=group,
            filters=self.filters,
            part=part,
            streams=self.filters.weights.nbytes > 200_000 if T["streams"] is None else T["streams"],
            ending=ending,
            scratch=PATCH_BYTES + self.products_bytes(group, part) + tiles_bytes,
        )


class StreamedWinograd(Winograd):
    """For few tiles and weights that come from memory. Tiles go through in bands."""

    def compute(self, x: Map, ending: Ending) -> None:
        out = ending.out
        threads = torch.get_num_threads()
        total = out.images * count_tiles(self.scheme, out.height, out.width)
        band = math.ceil(total / math.ceil(total / T["band"]))
        part = self.part(T["part"] or 64)
        groups = math.ceil(threads / (out.channels // part))
        rows = self.filters.rows
        group = rows * math.ceil(band / groups / rows)
        for first in range(0, total, band):
            count = min(band, total - first)
            tile_step = x.channels + CACHE_LINE // self.operand.itemsize
            step = point_step(count + rows, tile_step, self.operand)
            buffer: Any = empty_map(1, 1, SCHEMES[self.scheme].side ** 2, step, dtype=self.operand)
            tiles = Tiles(buffer, tile_step, step)
            kernels.transform_tiles(
                x=x, scheme=self.scheme, first=first, count=count, tiles=tiles, scratch=PATCH_BYTES
            )
            kernels.convolve_tiles(
                tiles=tiles,
                channels=x.channels,
                scheme=self.scheme,
                first=first,
                count=count,
                group=group,
                filters=self.filters,
                part=part,
                ending=ending,
                scratch=PATCH_BYTES + self.products_bytes(group, part),
            )
