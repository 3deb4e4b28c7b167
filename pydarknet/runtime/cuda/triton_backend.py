"""The CUDA backend with our Triton kernels in place of cuDNN's. Importing it needs Triton."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pydarknet.model.layers import Layer, Shape
from pydarknet.model.layers.activations import SLOPES
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.network import ModuleGraph
from pydarknet.runtime import devices
from pydarknet.runtime.backend import Forward
from pydarknet.runtime.cuda import kernels
from pydarknet.runtime.cuda.cuda_backend import CudaBackend
from pydarknet.runtime.portable import EachThenJoin

_CURVES = ("mish", "swish", "logistic", "relu6")


class TritonBackend(CudaBackend):
    """Runs each dense convolution, with all that follows it, and each max pool as one launch."""

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> nn.Module:
        if not FusedConv.accepts(layer):
            return super().convolution(layer, weight, bias, dtype)
        operand = devices.float_type(self.options.precision, self.device)
        return FusedConv(layer, weight, bias, dtype, operand)

    def substitute(self, layer: Layer) -> nn.Module | None:
        if type(layer) is MaxPool and not layer.maxpool_depth and not layer.antialiasing:
            return EachThenJoin(PaddedMaxPool(layer))
        return None

    def compiled(self, network: ModuleGraph) -> Forward:
        """The plain forward pass: what `torch.compile` would fuse, the kernels have fused."""
        return lambda images, _floor: network(images)


class Tile(NamedTuple):
    """The part of a convolution's matrix product that one block of threads computes."""

    pixels: int
    filters: int
    depth_bytes: int
    """How much of each window one step of the product takes."""
    warps: int
    stages: int
    """How many steps' operands are in shared memory at once."""

    def needed_for(self, pixels: int, filters: int) -> int:
        """How many tiles cover an output."""
        return math.ceil(pixels / self.pixels) * math.ceil(filters / self.filters)


_TILES = (
    Tile(pixels=128, filters=64, depth_bytes=128, warps=4, stages=3),
    Tile(pixels=64, filters=64, depth_bytes=128, warps=4, stages=4),
    Tile(pixels=128, filters=32, depth_bytes=64, warps=4, stages=3),
    Tile(pixels=64, filters=32, depth_bytes=256, warps=4, stages=4),
)
"""From the most efficient to the smallest. Each fits the shared memory of any card since Ampere."""


def _tile_for(pixels: int, filters: int, device: torch.device) -> Tile:
    """The first tile that is not too wide, and is small enough to occupy every multiprocessor."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    for tile in _TILES:
        is_narrow_enough = tile.filters < 2 * max(filters, 32)
        if is_narrow_enough and tile.needed_for(pixels, filters) >= multiprocessors:
            return tile
    return _TILES[-1]


class FusedConv(nn.Module):
    """A convolution, its bias, its activation and any residual sum, in one launch.

    Inputs and weights are multiplied as `operand`, summed in float32, and stored as `dtype`.
    """

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        operand: torch.dtype,
    ) -> None:
        super().__init__()
        self.layer = layer
        self.dtype = dtype
        weight = weight.to(operand, memory_format=torch.channels_last)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(bias, requires_grad=False)

    @staticmethod
    def accepts(layer: Convolutional) -> bool:
        """Whether every filter reads every channel, and the kernel knows the activation."""
        is_known = layer.activation in SLOPES or layer.activation in _CURVES
        return is_known and layer.groups == 1 and not layer.antialiasing

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer = self.layer
        x = x.to(self.weight.dtype)
        out = _empty_output(layer, x, self.dtype)
        residual = None if residual is None else residual.expand_as(out)
        window = _window(layer, x, out)
        tile = _tile_for(window["pixels"], layer.filters, x.device)
        kernels.convolve[(tile.needed_for(window["pixels"], layer.filters),)](
            **window,
            weight=self.weight,
            bias=self.bias,
            residual=residual,
            residual_strides=None if residual is None else residual.stride(),
            size=layer.size,
            padding=layer.dilated_padding,
            dilation=layer.window_dilation,
            filters=layer.filters,
            depth=math.prod(layer.kernel_shape[1:]),
            activation=layer.activation if layer.activation in _CURVES else "sloped",
            slope=SLOPES.get(layer.activation, 0.0),
            tile_pixels=tile.pixels,
            tile_filters=tile.filters,
            tile_depth=tile.depth_bytes // x.itemsize,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **kernels.OPTIONS,
        )
        return out


class PaddedMaxPool(nn.Module):
    """A max pool with its padding, in one launch."""

    def __init__(self, layer: MaxPool) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        out = _empty_output(self.layer, x, x.dtype)
        window = _window(self.layer, x, out)
        pixels, channels = 16, 64
        kernels.max_pool[math.ceil(window["pixels"] / pixels), math.ceil(x.shape[1] / channels)](
            **window,
            size=self.layer.window,
            padding=self.layer.paddings[0],
            tile_pixels=pixels,
            tile_channels=channels,
            **kernels.OPTIONS,
        )
        return out


def _empty_output(layer: Convolutional | MaxPool, x: Tensor, dtype: torch.dtype) -> Tensor:
    shape = len(x), *layer.output_shape(Shape(*x.shape[1:]))
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=torch.channels_last)


def _window(layer: Convolutional | MaxPool, x: Tensor, out: Tensor) -> dict[str, Any]:
    """The arguments that tell a kernel how a window slides over its input."""
    images, channels, height, width = x.shape
    out_height, out_width = out.shape[2:]
    return {
        "x": x,
        "x_strides": x.stride(),
        "out": out,
        "pixels": images * out_height * out_width,
        "channels": channels,
        "height": height,
        "width": width,
        "out_height": out_height,
        "out_width": out_width,
        "down_stride": layer.strides[0],
        "across_stride": layer.strides[1],
    }
