"""Direct convolutions on the CPU: oneDNN's, and our kernels for layers with few weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.kernels import ACTIVATION_CODES, LANES
from pydarknet.runtime.cpu.memory import dense, empty_map
from pydarknet.runtime.portable import FoldedConv


def panels(values: Tensor, span: int) -> Tensor:
    """As (panel of `span` filters, weight, filter in the panel), padded with zeros."""
    rows = values.reshape(len(values), -1)
    missing = -len(rows) % span
    if missing:
        rows = F.pad(rows, (0, 0, 0, missing))
    return rows.unflatten(0, (-1, span)).transpose(1, 2).contiguous()


def kernels_can_finish(layer: Convolutional) -> bool:
    """Whether the kernels know all that follows a layer's sums."""
    return layer.activation in ACTIVATION_CODES and not layer.antialiasing


def as_residual(residual: Tensor | None, out: Tensor) -> Tensor | int:
    """A residual as the kernels take it: laid out like their output, or 0."""
    return 0 if residual is None else dense(residual.expand_as(out))


class CpuConv(FoldedConv):
    """One algorithm for convolving on the CPU."""

    needs: tuple[str, ...] = ()
    """The kernels that it cannot do without."""
    only_kernels = False
    """Whether, given dense maps, it leaves no work to torch. Then it can join a chain."""
    growth = 0.0
    """How much more memory its weights take than the layer's own, as a share of those."""

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype)
        self.kernels = kernels
        self.activation_code = ACTIVATION_CODES.get(layer.activation)
        self.pack(weight, bias)

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        """Whether this algorithm can compute a layer."""
        return True

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        """Keep the folded weights, in the form that the algorithm reads."""
        raise NotImplementedError

    def best_span(self) -> int:
        """The widest panel among those that need the least padding."""
        spans = range(self.kernels.WIDEST, 0, -LANES)
        return min(spans, key=lambda span: -self.layer.filters % span)

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        suits_kernel = self.layer.filters % LANES == 0 and kernels_can_finish(self.layer)
        needs_kernel = activation != "linear" and suits_kernel
        if not (needs_kernel and self.kernels and self.kernels.activate.compiles()):
            return super().finish(x, activation, residual)
        x = dense(x)
        self.kernels.activate(
            x=x, size=x.numel(), activation=self.activation_code, residual=as_residual(residual, x)
        )
        return x


class PackedConv(CpuConv):
    """oneDNN's convolution, which takes any layer."""

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        layer = self.layer
        is_fused = layer.activation in onednn.FUSED
        self.unfused = "linear" if is_fused else layer.activation
        self.conv = onednn.Convolution(
            weight.to(self.dtype),
            bias,
            input_shape=(1, *layer.inputs[0]),
            activation=layer.activation if is_fused else "linear",
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=layer.groups,
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.conv(dense(x.to(self.dtype)))
        return self.finish(x, self.unfused, residual)


class PointwiseConv(CpuConv):
    """For small 1x1 layers, where oneDNN's set-up outweighs its work."""

    needs = ("pointwise",)
    only_kernels = True

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        return (
            layer.size == 1
            and layer.side_padding == 0
            and layer.groups == 1
            and layer.strides == (1, 1)
            and kernels_can_finish(layer)
        )

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        self.span = self.best_span()
        self.weights = panels(weight, self.span)
        self.bias = panels(bias, self.span)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images, channels, height, width = x.shape
        out = empty_map(images, self.layer.filters, height, width, dtype=self.dtype)
        self.kernels.pointwise(
            x=dense(x),
            pixels=images * height * width,
            channels=channels,
            filters=self.layer.filters,
            span=self.span,
            weights=self.weights,
            bias=self.bias,
            activation=self.activation_code,
            residual=as_residual(residual, out),
            out=out,
            scratch=self.kernels.BLOCK * (self.span + channels) + LANES,
        )
        return out


class DepthwiseConv(CpuConv):
    """For layers with one filter per channel."""

    needs = ("depthwise",)
    only_kernels = True

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        down, across = layer.strides
        return (
            layer.groups == layer.filters
            and layer.groups == layer.inputs[0].channels
            and layer.size == 2 * layer.side_padding + 1
            and layer.window_dilation == 1
            and down == across
            and kernels_can_finish(layer)
        )

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        in_threes = F.pad(weight, (0, -self.layer.size % 3))
        self.weights = panels(in_threes, LANES)
        self.bias = panels(bias, LANES)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images, channels, height, width = x.shape
        size = self.layer.size
        stride = self.stride[0]
        out_height = math.ceil(height / stride)
        out_width = math.ceil(width / stride)
        out = empty_map(images, channels, out_height, out_width, dtype=self.dtype)
        # A padded row, with room for the taps that fill up to three and for a vector past its end.
        pitch = ((width + size + 2) * channels // LANES + 2) * LANES
        self.kernels.depthwise(
            x=dense(x),
            images=images,
            height=height,
            width=width,
            channels=channels,
            size=size,
            stride=stride,
            weights=self.weights,
            bias=self.bias,
            activation=self.activation_code,
            residual=as_residual(residual, out),
            out=out,
            out_height=out_height,
            out_width=out_width,
            pitch=pitch,
            scratch=size * pitch + out_width * LANES,
        )
        return out
