"""3x3 convolutions with a quarter, or four ninths, of the multiplications."""

import math
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.modules import (
    LANES,
    CpuConv,
    dense,
    empty_map,
    kernels_can_finish,
    panels,
)

_POINTS = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}
"""Winograd's kernel transform, by tile size."""
_BAND_BYTES = 4 << 20


def _transformed(weight: Tensor, tile: int) -> Tensor:
    """A 3x3 kernel as (point and filter, channel)."""
    transform = weight.new_tensor(_POINTS[tile])
    points = torch.kron(transform, transform) @ weight.reshape(-1, 9).T
    return points.reshape(-1, weight.shape[1])


class WinogradConv(CpuConv):
    """A 3x3 convolution as one product per point of a transformed tile.

    The products are one grouped 1x1 convolution. Tiles go through in bands that stay in cache.
    """

    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        plain = (layer.size, layer.margin, layer.spread, layer.groups, *layer.strides)
        aligned = layer.inputs[0].channels % LANES == layer.filters % LANES == 0
        return plain == (3, 1, 1, 1, 1, 1) and aligned and kernels_can_finish(layer)

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        kernels: Any,
        tile: int,
    ) -> None:
        super().__init__(layer, dtype, kernels)
        self.tile, self.points, self.bias = tile, (tile + 2) ** 2, bias
        self.depth = self.points * layer.inputs[0].channels
        tile_bytes = (self.depth + self.points * layer.filters) * dtype.itemsize
        self.band = max(_BAND_BYTES // tile_bytes, 256)
        self._pack(_transformed(weight, tile))

    def _pack(self, kernel: Tensor) -> None:
        shape = 1, self.depth, 1, self._bands(1, *self.layer.inputs[0][1:])[0][1]
        kernel = kernel[..., None, None].to(self.dtype)
        self.conv = onednn.Convolution(kernel, None, shape, groups=self.points)

    def _multiply(self, tiles: Tensor) -> Tensor:
        return dense(self.conv(tiles))

    def _bands(self, images: int, height: int, width: int) -> list[tuple[int, int]]:
        tiles = images * math.ceil(height / self.tile) * math.ceil(width / self.tile)
        step = math.ceil(tiles / math.ceil(tiles / self.band))
        return [(first, min(step, tiles - first)) for first in range(0, tiles, step)]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), filters, x = x.shape, self.layer.filters, dense(x)
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        ending, kernels = (self.bias, *self.ending(residual, out)), self.kernels
        for first, count in self._bands(images, height, width):
            tiles, band = (
                empty_map(1, self.depth, 1, count, dtype=self.dtype),
                (self.tile, first, count),
            )
            kernels.tiles_in(x, height, width, channels, *band, tiles, scratch=self.depth)
            products = self._multiply(tiles)
            kernels.tiles_out(
                products, height, width, filters, *band, *ending, scratch=36 * filters
            )
        return out


class StreamedWinogradConv(WinogradConv):
    """Float32 products that fetch their weights ahead, for few tiles and weights out of cache."""

    only_kernels = True

    def _pack(self, kernel: Tensor) -> None:
        self.values = self.span, panels(kernel, self.span)

    def _multiply(self, tiles: Tensor) -> Tensor:
        count, channels, filters = tiles.shape[3], self.layer.inputs[0].channels, self.layer.filters
        room = count + self.kernels.BLOCK
        products = empty_map(1, self.points * filters, 1, room, dtype=torch.float32)
        job = tiles, count, self.points, channels, filters, *self.values, products
        self.kernels.tiles_times_weights(*job, scratch=room * (channels + LANES))
        return products


class FusedWinogradConv(CpuConv):
    """Winograd in one kernel, for layers whose weights stay in cache."""

    only_kernels = True

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        self.values = self.span, panels(_transformed(weight, 4), self.span), bias
        self.group = kernels.BLOCK * (1 if weight[..., 0, 0].numel() <= 64 * 64 else 3)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), filters = x.shape, self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
        source = dense(x), height, width, channels, filters, tiles, self.group, *self.values
        scratch = 36 * (self.group + 1) * (channels + filters)
        self.kernels.tiles_fused(*source, *self.ending(residual, out), scratch=scratch)
        return out
