"""Modules for the CPU, over oneDNN and the Numba kernels."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.layers import Layer, Shape
from pydarknet.model.layers.activations import SLOPES
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.portable import FastConv

CPU, LANES = torch.device("cpu"), 16
ACTIVATION_CODES = {name: round(1000 * slope) for name, slope in SLOPES.items()} | {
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
    return importlib.import_module("pydarknet.runtime.cpu.kernels")


def empty_map(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=CPU, memory_format=torch.channels_last)


def dense(x: Tensor) -> Tensor:
    """The memory layout that the kernels assume."""
    return x.contiguous(memory_format=torch.channels_last)


def panels(values: Tensor, span: int) -> Tensor:
    """As (panel of `span` filters, weight, filter in the panel), padded with zeros."""
    rows, missing = values.reshape(len(values), -1), -len(values) % span
    padded = F.pad(rows, (0, 0, 0, missing)) if missing else rows
    return padded.unflatten(0, (-1, span)).transpose(1, 2).contiguous()


def kernels_can_finish(layer: Convolutional) -> bool:
    return layer.activation in ACTIVATION_CODES and not layer.antialiasing


class CpuConv(FastConv):
    only_kernels = False
    """Whether, given dense maps, it leaves no work to torch. Then it can join a chain."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype, kernels: Any) -> None:
        super().__init__(layer, dtype)
        self.kernels, self.code = kernels, ACTIVATION_CODES.get(layer.activation)

    @property
    def span(self) -> int:
        """The widest panel among those that need the least padding."""
        return min(range(self.kernels.WIDEST, 0, -LANES), key=lambda n: -self.layer.filters % n)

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

    only_kernels = True

    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        plain = layer.size, layer.margin, layer.groups, *layer.strides
        return plain == (1, 0, 1, 1, 1) and kernels_can_finish(layer)

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        span = self.span
        self.values = span, panels(weight, span), panels(bias, span)
        self.scratch = kernels.BLOCK * (span + layer.inputs[0].channels) + LANES

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), filters = x.shape, self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        source = dense(x), images * height * width, channels, *self.values
        self.kernels.pointwise(*source, *self.ending(residual, out), filters, scratch=self.scratch)
        return out


class DepthwiseConv(CpuConv):
    only_kernels = True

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
        self.values = panels(F.pad(weight, (0, -layer.size % 3)), LANES), panels(bias, LANES)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (images, channels, height, width), size, stride = x.shape, self.layer.size, self.stride[0]
        tall, wide = -(-height // stride), -(-width // stride)
        pitch = ((width + size + 2) * channels // LANES + 2) * LANES
        out = empty_map(images, channels, tall, wide, dtype=self.dtype)
        source = dense(x), images, height, width, channels, size, stride, *self.values
        target = *self.ending(residual, out), tall, wide, pitch
        self.kernels.depthwise(*source, *target, scratch=size * pitch + wide * LANES)
        return out


class VectorMaxPool(nn.Module):
    """torch's pooling also finds each maximum's index, which makes it several times slower."""

    only_kernels = True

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
