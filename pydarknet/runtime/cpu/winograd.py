"""3x3 convolutions with a fraction of the multiplications."""

import math
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.convolutions import (
    CACHE_BYTES,
    KernelConv,
    Rates,
    kernels_can_finish,
    panels,
)
from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map, Tiles
from pydarknet.runtime.cpu.kernels.schemes import F2, SCHEMES
from pydarknet.runtime.cpu.memory import dense, empty_map, long_lived

_BAND_BYTES = 4 << 20
_GROUP_BYTES = 400 << 10
_SHARED_CACHE_BYTES = 12 << 20
_FLOPS_PER_TRANSFORM = 32


class Winograd(KernelConv):
    """A 3x3 convolution as one matrix product per point of a transformed tile."""

    def __init__(self, *arguments: Any, scheme: int) -> None:
        self.scheme = scheme
        self.points = SCHEMES[scheme].side ** 2
        super().__init__(*arguments)

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype, scheme: int = F2) -> bool:
        return (
            layer.size == 3
            and layer.side_padding == 1
            and layer.window_dilation == 1
            and layer.groups == 1
            and layer.strides == (SCHEMES[scheme].stride,) * 2
            and layer.inputs[0].channels % LANES == 0
            and layer.filters % LANES == 0
            and kernels_can_finish(layer)
        )

    @classmethod
    def weight_bytes(cls, layer: Convolutional, scheme: int = F2) -> int:
        return 4 * len(SCHEMES[scheme].kernel) ** 2 * layer.inputs[0].channels * layer.filters

    @classmethod
    def estimate(
        cls, layer: Convolutional, dtype: torch.dtype, rates: Rates, scheme: int = F2
    ) -> float:
        filters, height, width = layer.shape
        channels = layer.inputs[0].channels
        tile = SCHEMES[scheme].tile
        tiles = math.ceil(height / tile) * math.ceil(width / tile)
        points = (tiles + -tiles % 4) * SCHEMES[scheme].side ** 2
        weight_bytes = cls.weight_bytes(layer, scheme)
        flops = 2 * points * channels * filters
        products = rates.overlapped(flops, weight_bytes)
        values = points * (channels + filters)
        transforms = _FLOPS_PER_TRANSFORM * values / rates.flops
        return products + transforms + cls.traffic(tiles, values, weight_bytes) / rates.cache_bytes

    @classmethod
    def traffic(cls, tiles: int, values: int, weight_bytes: int) -> float:
        """The bytes that go between the cores' own caches and the shared one."""
        raise NotImplementedError

    def pack(self, weight: Tensor) -> None:
        self.span = self.best_span()
        transform = weight.new_tensor(SCHEMES[self.scheme].kernel)
        taps = panels(weight, self.span).view(-1, 9, self.span).transpose(0, 1).flatten(1)
        self.weights = long_lived(self.weight_bytes(self.layer, self.scheme)).view(torch.float32)
        """By point, panel, channel and filter."""
        torch.mm(torch.kron(transform, transform), taps, out=self.weights.view(-1, taps.shape[1]))

    def count_tiles(self, images: int, out: Map) -> int:
        """How many tiles cover a batch."""
        tile = SCHEMES[self.scheme].tile
        return images * math.ceil(out.height / tile) * math.ceil(out.width / tile)


class FusedWinograd(Winograd):
    """In one kernel, for layers whose weights stay in cache."""

    needs = ("tiles_fused",)

    @classmethod
    def traffic(cls, tiles: int, values: int, weight_bytes: int) -> float:
        passes = max(tiles / 48, 2) if weight_bytes > CACHE_BYTES else 0
        return passes * weight_bytes * (1 if weight_bytes < _SHARED_CACHE_BYTES else 4)

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        floats = self.points * (x.channels + ending.out.channels)
        block = self.kernels.BLOCK
        group = block * min(max(_GROUP_BYTES // (4 * floats * block), 2), 4)
        self.kernels.tiles_fused(
            x=x,
            scheme=self.scheme,
            count=self.count_tiles(images, ending.out),
            group=group,
            weights=self.weights,
            span=self.span,
            ending=ending,
            scratch=self.kernels.PATCH + group * floats + 2 * LANES * self.points,
        )


class StreamedWinograd(Winograd):
    """For few tiles and weights that come from memory. Tiles go through in bands."""

    needs: tuple[str, ...] = ("tiles_in", "tiles_times_weights", "tiles_out")

    @classmethod
    def traffic(cls, tiles: int, values: int, weight_bytes: int) -> float:
        return 24 * values  # Written, read, and once more on the other core, in float32.

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        patch = self.kernels.PATCH
        for first, count in self.bands(self.count_tiles(images, ending.out)):
            band = {"scheme": self.scheme, "first": first, "count": count, "scratch": patch}
            tiles = self.empty_tiles(count, x.channels)
            self.kernels.tiles_in(x=x, tiles=tiles, **band)
            self.kernels.tiles_out(products=self.multiply(tiles, count), ending=ending, **band)

    def multiply(self, tiles: Tiles, count: int) -> Tiles:
        """The products of a band."""
        products = self.empty_tiles(count, self.layer.filters)
        self.kernels.tiles_times_weights(
            tiles=tiles,
            count=count,
            scheme=self.scheme,
            weights=self.weights,
            channels=self.layer.inputs[0].channels,
            filters=self.layer.filters,
            span=self.span,
            products=products,
        )
        return products

    def bands(self, tiles: int) -> list[tuple[int, int]]:
        """The first tile and the count of each band. They are about equal."""
        floats = self.points * (self.layer.inputs[0].channels + self.layer.filters)
        most = max(_BAND_BYTES // (4 * floats), 192)
        step = math.ceil(tiles / math.ceil(tiles / most))
        return [(first, min(step, tiles - first)) for first in range(0, tiles, step)]

    def empty_tiles(self, count: int, channels: int) -> Tiles:
        """With room for a whole last block, at distances that spread them over the cache."""
        tile_step = channels + LANES
        point_step = (count + -count % self.kernels.BLOCK) * tile_step + LANES
        buffer: Any = empty_map(1, 1, self.points, point_step, dtype=torch.float32)
        return Tiles(buffer, tile_step, point_step)


class Bf16Winograd(StreamedWinograd):
    """The products are oneDNN's grouped 1x1 convolution. Larger tiles would lose too many bits."""

    needs = ("tiles_in", "tiles_out")
    only_kernels = False

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype, scheme: int = F2) -> bool:
        is_possible = dtype == torch.bfloat16 and onednn.available()
        return is_possible and super().accepts(layer, dtype, scheme)

    @classmethod
    def estimate(
        cls, layer: Convolutional, dtype: torch.dtype, rates: Rates, scheme: int = F2
    ) -> float:
        return super().estimate(layer, dtype, rates, scheme) / 2 + 1 / rates.calls

    def pack(self, weight: Tensor) -> None:
        _, height, width = self.layer.shape
        _, count = self.bands(math.ceil(height / 2) * math.ceil(width / 2))[0]
        channels = weight.shape[1]
        transform = weight.new_tensor(SCHEMES[self.scheme].kernel)
        points = torch.kron(transform, transform) @ weight.reshape(-1, 9).T
        kernel = points.reshape(-1, channels, 1, 1).to(self.dtype)
        input_shape = 1, self.points * channels, 1, count
        self.conv = onednn.Convolution(kernel, None, input_shape, groups=self.points)

    def empty_tiles(self, count: int, channels: int) -> Tiles:
        buffer: Any = empty_map(1, self.points * channels, 1, count, dtype=self.dtype)
        return Tiles(buffer, self.points * channels, channels)

    def multiply(self, tiles: Tiles, count: int) -> Tiles:
        source: Any = tiles.buffer
        products: Any = dense(self.conv(source))
        return Tiles(products, self.points * self.layer.filters, self.layer.filters)
