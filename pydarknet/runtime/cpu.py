"""The CPU's convolutions: packed, Winograd and int8."""

import functools
import importlib
import math
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.layers import Layer, Shape
from pydarknet.layers.activations import SLOPES
from pydarknet.layers.convolution import Convolutional
from pydarknet.layers.pooling import MaxPool
from pydarknet.runtime import onednn
from pydarknet.runtime.folded import FastConv

LANES = 16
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
BAND_BYTES = 4 << 20


def load_kernels(required: bool = False) -> ModuleType | None:
    """The Numba kernels, if Numba can use OpenMP: its other thread pools fight with torch's."""
    kernels = _import_kernels()
    if required and not kernels:
        raise DarknetError("int8 needs Numba's OpenMP threads. On Debian, install libgomp1.")
    return kernels


@functools.cache
def _import_kernels() -> ModuleType | None:
    try:
        importlib.import_module("numba.np.ufunc.omppool")
    except ImportError:
        return None
    import numba

    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.get_num_threads()  # Starts the pool, which resets OpenMP's thread count.
    torch.set_num_threads(threads)
    if numba.threading_layer() != "omp":
        return None
    return importlib.import_module("pydarknet.runtime.kernels")


def flat(x: Tensor) -> np.ndarray:
    """A map's channels-last memory as an array. NumPy has no bfloat16, so that is int16."""
    x = x.permute(0, 2, 3, 1)
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy().reshape(-1)


def empty_map(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


class CpuConv(FastConv):
    def __init__(
        self, layer: Convolutional, dtype: torch.dtype, kernels: ModuleType | None
    ) -> None:
        super().__init__(layer, dtype)
        self.kernels = kernels
        self._nothing = flat(empty_map(0, 1, 1, 1, dtype=dtype))

    def prepared(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous(memory_format=torch.channels_last)

    def ending(
        self, activation: str, residual: Tensor | None
    ) -> tuple[tuple[int, float], np.ndarray]:
        """An activation and a residual as the kernels take them."""
        code = {"mish": 1, "swish": 2}.get(activation, 0), SLOPES.get(activation, 1.0)
        return code, self._nothing if residual is None else flat(self.prepared(residual))

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        if activation != "linear" and self.kernels and kernels_can_finish(self.layer):
            x = self.prepared(x)
            self.kernels.activate(flat(x), *self.ending(activation, residual))
            return x
        return super().finish(x, activation, residual)


def kernels_can_finish(layer: Convolutional) -> bool:
    known = layer.activation in (*SLOPES, "mish", "swish")
    return known and layer.filters % LANES == 0 and not layer.antialiasing


class PackedConv(CpuConv):
    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        kernels: ModuleType | None,
    ) -> None:
        super().__init__(layer, dtype, kernels)
        is_fused = layer.activation in onednn.FUSED
        fused, self.unfused = (
            (layer.activation, "linear") if is_fused else ("linear", layer.activation)
        )
        geometry = self.stride, self.padding, self.dilation, layer.groups
        self.conv = onednn.Convolution(
            weight.to(dtype), bias, (1, *layer.inputs[0]), fused, *geometry
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.finish(self.conv(self.prepared(x)), self.unfused, residual)


class WinogradConv(CpuConv):
    """A 3x3 convolution as one product per point of a transformed tile.

    The products are one grouped 1x1 convolution. Tiles go through in bands that stay in cache.
    """

    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        plain = (layer.size, layer.margin, layer.spread, layer.groups, *layer.strides)
        aligned = layer.inputs[0].channels % LANES == 0
        return plain == (3, 1, 1, 1, 1, 1) and aligned and kernels_can_finish(layer)

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        kernels: ModuleType | None,
        tile: int,
    ) -> None:
        super().__init__(layer, dtype, kernels)
        self.tile, self.bias = tile, bias.numpy()
        points, (channels, height, width) = (tile + 2) ** 2, layer.inputs[0]
        transform = torch.tensor(_POINTS[tile])
        spread = torch.kron(transform, transform) @ weight.reshape(-1, 9).T
        self.depth = points * channels
        tile_bytes = points * (channels + layer.filters) * dtype.itemsize
        self.band = max(BAND_BYTES // tile_bytes, 256)
        shape = 1, self.depth, 1, self._bands(1, height, width)[0][1]
        kernel = spread.reshape(-1, channels, 1, 1).to(dtype)
        self.conv = onednn.Convolution(kernel, None, shape, groups=points)

    def _bands(self, images: int, height: int, width: int) -> list[tuple[int, int]]:
        tiles = images * math.ceil(height / self.tile) * math.ceil(width / self.tile)
        step = math.ceil(tiles / math.ceil(tiles / self.band))
        return [(first, min(step, tiles - first)) for first in range(0, tiles, step)]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        assert self.kernels
        (images, channels, height, width), filters = x.shape, self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        source, target, threads = flat(self.prepared(x)), flat(out), torch.get_num_threads()
        ending = self.bias, *self.ending(self.layer.activation, residual), target, threads
        for first, count in self._bands(images, height, width):
            tiles, where = empty_map(1, self.depth, 1, count, dtype=self.dtype), (self.tile, first)
            self.kernels.spread_tiles(
                source, (height, width, channels), *where, flat(tiles), threads
            )
            self.kernels.gather_tiles(
                flat(self.conv(tiles)), (height, width, filters), *where, *ending
            )
        return out


class Int8Conv(CpuConv):
    """Quantises its input with a scale and a zero point per channel. Its output is floating."""

    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        return layer.groups == 1 and layer.inputs[0].channels % LANES == 0

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        kernels: ModuleType | None,
        ranges: list[list[float]],
    ) -> None:
        super().__init__(layer, dtype, kernels)
        low, high = torch.tensor(ranges)
        low, spans = low.clamp(max=0), (high.clamp(min=0) - low.clamp(max=0)).clamp(min=1e-6)
        # Halfway to one range for all channels: a few images understate a quiet channel's range.
        steps = (spans * spans.max()).sqrt() / 255
        zero = (-low / spans * 255).round()
        weight = weight * steps[:, None, None]
        scales = (weight.abs().amax((1, 2, 3)) / 127).clamp(min=1e-20)
        weight = (weight / scales[:, None, None, None]).round()
        bias = bias - scales * (weight.sum((2, 3)).double() @ zero.double()).float()
        self.mapping = (1 / steps).numpy(), zero.numpy()
        channels, height, width = layer.inputs[0]
        shape = 1, channels, height + 2 * self.padding[0], width + 2 * self.padding[0]
        self.conv = onednn.Int8Convolution(
            weight.to(torch.int8), scales, bias, shape, self.stride, self.dilation, dtype
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        assert self.kernels
        (images, channels, height, width), margin = x.shape, self.padding[0]
        padded = empty_map(
            images, channels, height + 2 * margin, width + 2 * margin, dtype=torch.uint8
        )
        self.kernels.quantize(
            flat(self.prepared(x)), (height, width, channels), margin, *self.mapping, flat(padded)
        )
        return self.finish(self.conv(padded), self.layer.activation, residual)


class VectorMaxPool(nn.Module):
    """torch's pooling also finds each maximum's index, which makes it several times slower."""

    @staticmethod
    def accepts(layer: Layer) -> bool:
        return (
            isinstance(layer, MaxPool)
            and not (layer.maxpool_depth or layer.antialiasing)
            and layer.strides[0] == layer.strides[1]
            and layer.shape.channels % LANES == 0
        )

    def __init__(self, layer: MaxPool, kernels: ModuleType) -> None:
        super().__init__()
        self.layer, self.kernels = layer, kernels
        self.window = layer.window, layer.strides[0], layer.margins[0]

    def forward(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        shape = self.layer.output_shape(Shape(channels, height, width))
        out = empty_map(images, *shape, dtype=x.dtype)
        self.kernels.max_pool(flat(x), (height, width, channels), self.window, flat(out), shape[1:])
        return out
