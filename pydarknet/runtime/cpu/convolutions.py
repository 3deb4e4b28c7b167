"""Direct convolutions on the CPU: torch's, and our own kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydarknet.model.layers import Shape
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.kernels import ACTIVATION_CODES, LANES
from pydarknet.runtime.cpu.kernels.arguments import Ending, Map, as_map
from pydarknet.runtime.cpu.memory import dense, empty_map
from pydarknet.runtime.portable import FoldedConv

CACHE_BYTES = 512 << 10
"""What stays near one core."""


class Rates(NamedTuple):
    """Per second on two Zen 5 cores, for estimates. Only their ratios matter."""

    flops: float
    memory_bytes: float = 30e9
    cache_bytes: float = 150e9
    """From the cache that cores share."""
    calls: float = 12e3
    """Of torch, each with the segments that it parts and the routes that must then be copied."""

    @classmethod
    def of(cls, kernels: Any) -> "Rates":
        """With or without AVX-512."""
        return cls(flops=440e9 if kernels.WIDEST > LANES else 220e9)

    def overlapped(self, flops: float, weight_bytes: float) -> float:
        """The seconds for products whose weights are fetched meanwhile."""
        seconds = flops / self.flops, weight_bytes / self.memory_bytes
        return max(seconds) + min(seconds) / 4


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


class CpuConv(FoldedConv):
    """One algorithm for convolving on the CPU."""

    needs: tuple[str, ...] = ()
    """The kernels that it cannot do without."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype, kernels: Any) -> None:
        super().__init__(layer, dtype)
        self.kernels = kernels

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        """Whether this algorithm can compute a layer."""
        return True

    @classmethod
    def weight_bytes(cls, layer: Convolutional) -> int:
        """The memory that its weights take, at most."""
        return 4 * math.prod(layer.kernel_shape)

    @classmethod
    def estimate(cls, layer: Convolutional, dtype: torch.dtype, rates: Rates) -> float:
        """About how many seconds it takes."""
        return rates.overlapped(layer.flops(), cls.weight_bytes(layer))

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        suits_kernel = self.layer.filters % LANES == 0 and kernels_can_finish(self.layer)
        needs_kernel = activation != "linear" and suits_kernel
        if not (needs_kernel and self.kernels and self.kernels.activate.compiles()):
            return super().finish(x, activation, residual)
        x = dense(x)
        self.kernels.activate(
            x=x,
            size=x.numel(),
            activation=ACTIVATION_CODES[activation],
            residual=0 if residual is None else dense(residual.expand_as(x)),
        )
        return x


class TorchConv(CpuConv):
    """Takes any layer. On x86, it is oneDNN's with the weights packed once."""

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        is_fused = layer.activation in onednn.FUSED and onednn.available()
        self.unfused = "linear" if is_fused else layer.activation
        geometry: dict[str, Any] = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": layer.groups,
        }
        self.conv: Any
        if onednn.available():
            activation = layer.activation if is_fused else "linear"
            input_shape = 1, *layer.inputs[0]
            self.conv = onednn.Convolution(
                weight.to(dtype), bias, input_shape, activation, **geometry
            )
        else:
            kernel = dense(weight.to(dtype))
            self.conv = functools.partial(F.conv2d, weight=kernel, bias=bias.to(dtype), **geometry)

    @classmethod
    def estimate(cls, layer: Convolutional, dtype: torch.dtype, rates: Rates) -> float:
        seconds = super().estimate(layer, dtype, rates) * dtype.itemsize / 4
        copying = dtype.itemsize * layer.shape.volume / rates.cache_bytes
        return seconds + copying + 1 / rates.calls

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.conv(dense(x.to(self.dtype)))
        return self.finish(x, self.unfused, residual)


class KernelConv(CpuConv):
    """Our own, whose sums are always float32. It can write into a part of a wider map."""

    only_kernels = True
    """Whether it leaves no work to torch, so that it can join a segment."""

    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype, kernels: Any
    ) -> None:
        super().__init__(layer, dtype, kernels)
        self.bias: Any = F.pad(bias, (0, LANES))
        self.pack(weight)

    def pack(self, weight: Tensor) -> None:
        """Keep the folded weights, in the form that the kernel reads."""
        self.span = self.best_span()
        self.weights = panels(weight.permute(0, 2, 3, 1), self.span)

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        """Call the kernels."""
        raise NotImplementedError

    def output_shape(self, source: Shape) -> Shape:
        """For an input of any size."""
        return self.layer.output_shape(source)

    def best_span(self) -> int:
        """The widest panel among those that need the least padding."""
        spans = range(self.kernels.WIDEST, 0, -LANES)
        return min(spans, key=lambda span: -self.layer.filters % span)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        images, *shape = x.shape
        if out is None:
            out = empty_map(images, *self.output_shape(Shape(*shape)), dtype=self.dtype)
        addend = Map(0, 0, 0, 0, 0) if residual is None else as_map(residual.expand_as(out))
        activation = ACTIVATION_CODES[self.layer.activation]
        ending = Ending(self.bias, activation, addend.buffer, addend.pitch, as_map(out))
        self.compute(as_map(x), images, ending)
        return out


def _is_centred(layer: Convolutional) -> bool:
    down, across = layer.strides
    is_plain = layer.size == 2 * layer.side_padding + 1 and layer.window_dilation == 1
    return is_plain and down == across and kernels_can_finish(layer)


class PointwiseConv(KernelConv):
    """For 1x1 layers."""

    needs = ("pointwise",)

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        is_pointwise = layer.size == 1 and layer.strides == (1, 1)
        return is_pointwise and layer.groups == 1 and _is_centred(layer)

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        # Weights that do not stay in cache should pass by as few times as can be.
        block = self.kernels.BLOCK
        most = self.kernels.RUN * (1 if self.weights.nbytes <= CACHE_BYTES / 4 else 4)
        blocks = math.ceil(images * x.height * x.width / block)
        group = block * math.ceil(blocks / math.ceil(blocks * block / most))
        self.kernels.pointwise(
            x=x,
            images=images,
            weights=self.weights,
            span=self.span,
            group=group,
            ending=ending,
            scratch=group * (self.span + x.channels) + LANES,
        )


class WindowedConv(KernelConv):
    """For layers with few channels, such as the first."""

    needs = ("windowed",)

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        stays_in_cache = cls.weight_bytes(layer) <= CACHE_BYTES
        return layer.groups == 1 and _is_centred(layer) and stays_in_cache

    def slot(self, x: Map) -> int:
        """A padded row, with room for the windows of a whole last block and a vector more."""
        columns = x.width + self.layer.size + self.kernels.BLOCK * self.stride[0]
        return (columns * x.channels // LANES + 2) * LANES

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        self.kernels.windowed(
            x=x,
            images=images,
            size=self.layer.size,
            stride=self.stride[0],
            weights=self.weights,
            span=self.span,
            ending=ending,
            slot=self.slot(x),
            scratch=self.layer.size * self.slot(x) + self.kernels.RUN * self.span,
        )


class DepthwiseConv(WindowedConv):
    """For layers with one filter per channel."""

    needs = ("depthwise",)

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        is_depthwise = layer.groups == layer.filters and layer.groups == layer.inputs[0].channels
        return is_depthwise and _is_centred(layer)

    def best_span(self) -> int:
        return LANES

    def compute(self, x: Map, images: int, ending: Ending) -> None:
        self.kernels.depthwise(
            x=x,
            images=images,
            size=self.layer.size,
            stride=self.stride[0],
            weights=self.weights,
            ending=ending,
            slot=self.slot(x),
            scratch=self.layer.size * self.slot(x) + (ending.out.width + 4) * LANES,
        )
