"""The CPU's convolutions: packed, thin, Winograd and int8."""

import functools
import importlib
import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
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
_ACTIVATIONS = {name: round(1000 * slope) for name, slope in SLOPES.items()} | {
    "mish": -1,
    "swish": -2,
}
"""As the kernels take them."""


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


def empty_map(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def dense(x: Tensor) -> Tensor:
    """The memory layout that the kernels assume."""
    return x.contiguous(memory_format=torch.channels_last)


def _panels(values: Tensor, span: int) -> Tensor:
    """As (panel of `span` filters, weight, filter in the panel), padded with zeros."""
    padded = F.pad(values.reshape(len(values), -1), (0, 0, 0, -len(values) % span))
    return padded.unflatten(0, (-1, span)).transpose(1, 2).contiguous()


def _span(filters: int) -> int:
    """The widest panel among those that need the least padding."""
    return min((3 * LANES, 2 * LANES, LANES), key=lambda span: -filters % span)


def _transformed(weight: Tensor, tile: int) -> Tensor:
    """A 3x3 kernel as (point and filter, channel)."""
    transform = torch.tensor(_POINTS[tile])
    points = torch.kron(transform, transform) @ weight.reshape(-1, 9).T
    return points.reshape(-1, weight.shape[1])


def _rounded(weight: Tensor) -> Tensor:
    """To bytes, keeping each window's sum: neighbouring pixels are alike, so errors then cancel."""
    exact = weight.flatten(2)
    error = exact - exact.round()
    missing = error.sum(2, keepdim=True).round()
    rank = (error * missing.sign()).argsort(2, descending=True).argsort(2)
    adjusted = exact.round() + missing.sign() * (rank < missing.abs())
    return adjusted.clamp(-127, 127).view_as(weight)


def kernels_can_finish(layer: Convolutional) -> bool:
    return layer.activation in _ACTIVATIONS and not layer.antialiasing


class CpuConv(FastConv):
    def __init__(self, layer: Convolutional, dtype: torch.dtype, kernels: Any) -> None:
        super().__init__(layer, dtype)
        self.kernels, self.code = kernels, _ACTIVATIONS.get(layer.activation)

    def ending(self, residual: Tensor | None, out: Tensor) -> tuple[Any, ...]:
        """How a kernel finishes its sums, and where it writes them."""
        return self.code, 0 if residual is None else dense(residual.expand_as(out)), out

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        is_whole = self.layer.filters % LANES == 0 and kernels_can_finish(self.layer)
        if activation == "linear" or not (self.kernels and is_whole):
            return super().finish(x, activation, residual)
        self.kernels.activate(x.numel(), *self.ending(residual, x := dense(x)))
        return x


class PackedConv(CpuConv):
    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        fused = layer.activation if layer.activation in onednn.FUSED else "linear"
        self.unfused = "linear" if fused == layer.activation else layer.activation
        geometry = self.stride, self.padding, self.dilation, layer.groups
        shape = 1, *layer.inputs[0]
        self.conv = onednn.Convolution(weight.to(dtype), bias, shape, fused, *geometry)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.finish(self.conv(dense(x.to(self.dtype))), self.unfused, residual)


class PointwiseConv(CpuConv):
    """For small 1x1 layers, where oneDNN's set-up outweighs its work."""

    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        plain = layer.size, layer.margin, layer.groups, *layer.strides
        return plain == (1, 0, 1, 1, 1) and kernels_can_finish(layer)

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        span = _span(layer.filters)
        self.values = span, _panels(weight, span), _panels(bias, span)
        self.scratch = kernels.BLOCK * (span + layer.inputs[0].channels) + LANES

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), filters = x.shape, self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        source = dense(x), images * height * width, channels, *self.values
        self.kernels.pointwise(*source, *self.ending(residual, out), filters, scratch=self.scratch)
        return out


class DepthwiseConv(CpuConv):
    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        is_plain = (
            layer.size == 2 * layer.margin + 1 and layer.spread == len(set(layer.strides)) == 1
        )
        is_depthwise = layer.groups == layer.filters == layer.inputs[0].channels
        return is_plain and is_depthwise and kernels_can_finish(layer)

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        self.values = _panels(F.pad(weight, (0, -layer.size % 3)), LANES), _panels(bias, LANES)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), size, stride = x.shape, self.layer.size, self.stride[0]
        tall, wide = -(-height // stride), -(-width // stride)
        pitch = ((width + size + 2) * channels // LANES + 2) * LANES
        out = empty_map(images, channels, tall, wide, dtype=self.dtype)
        source = dense(x), images, height, width, channels, size, stride, *self.values
        target = *self.ending(residual, out), tall, wide, pitch
        self.kernels.depthwise(*source, *target, scratch=size * pitch + wide * LANES)
        return out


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
        self.tile, self.bias = tile, bias
        points, (channels, height, width) = (tile + 2) ** 2, layer.inputs[0]
        self.depth = points * channels
        self.band = max(BAND_BYTES // (points * (channels + layer.filters) * dtype.itemsize), 256)
        shape = 1, self.depth, 1, self._bands(1, height, width)[0][1]
        kernel = _transformed(weight, tile)[..., None, None].to(dtype)
        self.conv = onednn.Convolution(kernel, None, shape, groups=points)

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
            products = dense(self.conv(tiles))
            kernels.tiles_out(
                products, height, width, filters, *band, *ending, scratch=36 * filters
            )
        return out


class FusedWinogradConv(CpuConv):
    """Winograd in one kernel, for layers whose weights stay in cache."""

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        span = _span(layer.filters)
        self.values = span, _panels(_transformed(weight, 4), span), bias
        self.group = kernels.BLOCK * (1 if weight[..., 0, 0].numel() <= 64 * 64 else 3)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), filters = x.shape, self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
        source = dense(x), height, width, channels, filters, tiles, self.group, *self.values
        scratch = 36 * (self.group + 1) * (channels + filters)
        self.kernels.tiles_fused(*source, *self.ending(residual, out), scratch=scratch)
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
        kernels: Any,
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
        weight = _rounded(weight / scales[:, None, None, None])
        bias = bias - scales * (weight.sum((2, 3)).double() @ zero.double()).float()
        self.mapping, self.incoming, self.unfused = (1 / steps, zero), "linear", layer.activation
        channels, height, width = layer.inputs[0]
        shape = 1, channels, height + 2 * self.padding[0], width + 2 * self.padding[0]
        self.conv = onednn.Int8Convolution(
            weight.to(torch.int8), scales, bias, shape, self.stride, self.dilation, dtype
        )

    def adopt_activation(self, source: nn.Module) -> None:
        """As a convolution's only reader, activate its output while quantising, to save a pass."""
        if isinstance(source, PackedConv | Int8Conv) and kernels_can_finish(source.layer):
            self.incoming, source.unfused = source.unfused, "linear"

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), margin = x.shape, self.padding[0]
        padded = empty_map(
            images, channels, height + 2 * margin, width + 2 * margin, dtype=torch.uint8
        )
        source = dense(x), images, height, width, channels, margin, _ACTIVATIONS[self.incoming]
        self.kernels.quantize(*source, *self.mapping, padded)
        return self.finish(self.conv(padded), self.unfused, residual)


class VectorMaxPool(nn.Module):
    """torch's pooling also finds each maximum's index, which makes it several times slower."""

    @staticmethod
    def accepts(layer: Layer) -> bool:
        return (
            isinstance(layer, MaxPool)
            and not (layer.maxpool_depth or layer.antialiasing)
            and layer.strides[0] == layer.strides[1]
        )

    def __init__(self, layer: MaxPool, kernels: Any) -> None:
        super().__init__()
        self.layer, self.kernels = layer, kernels
        self.window = layer.window, layer.strides[0], layer.margins[0]

    def forward(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        shape = self.layer.output_shape(Shape(channels, height, width))
        out = empty_map(images, *shape, dtype=x.dtype)
        source = dense(x), images, height, width, channels, *self.window
        self.kernels.max_pool(*source, out, *shape[1:], scratch=width * channels + LANES)
        return out
