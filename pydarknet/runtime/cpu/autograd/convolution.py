"""A convolution in training: its output, and the gradients of its input and its weights.

At stride 1, the first two are detection's convolutions. Weights are packed anew before each use.
"""

import sys

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import costs
from pydarknet.runtime.cpu.autograd.recorded import Node
from pydarknet.runtime.cpu.autograd.weight_gradient import WeightGradient
from pydarknet.runtime.cpu.convolutions import KernelConv, epilogue_of, is_centred
from pydarknet.runtime.cpu.direct import DirectConv
from pydarknet.runtime.cpu.kernels import separable, target
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Map, Window, as_map
from pydarknet.runtime.cpu.kernels.direct import Gate
from pydarknet.runtime.cpu.kernels.packing import Taps
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.kernels.transposed import transposed
from pydarknet.runtime.cpu.packing import at_most
from pydarknet.runtime.cpu.selection import methods
from pydarknet.runtime.cpu.separable import DepthwiseConv
from pydarknet.runtime.cpu.winograd import Winograd
from pydarknet.runtime.portable import lone_convolution


class TrainedConv:
    """The base of a layer's convolution in training, without its bias, norm or activation."""

    def __init__(self, module: KernelConv) -> None:
        self.module = module
        """The forward convolution, whose own weights are on the meta device."""

    def convolve(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Compute the output."""
        self.module.with_weights(Taps.of(weight))(x, out=out)

    def backward(self, x: Node, weight: Node, gradient: Tensor) -> None:
        """From the output's gradient, set that of the weights and add to that of the input."""
        raise NotImplementedError


class TrainedDense(TrainedConv):
    """A convolution in which every filter reads every channel."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype, images: int) -> None:
        """Plan for mini-batches of so many images."""
        super().__init__(_quickest(_bare(layer), dtype, images))
        scheme = self.module.scheme
        operand = self.module.filters.weights.dtype if scheme else dtype
        self._weight_gradient = WeightGradient(layer, scheme, operand)
        self._mirrored = _mirrored(layer, dtype, images)

    @staticmethod
    def accepts(layer: Convolutional, dtype: torch.dtype) -> bool:
        """Whether our kernels suit a layer, and multiply this type more quickly than torch's."""
        has_products = dtype == torch.float32 or target.multiplies(dtype)
        stride = layer.strides[0]
        fills_words = layer.filters * dtype.itemsize % 4 == 0
        suits_stride = stride == 1 or (stride <= layer.size and fills_words)
        return has_products and layer.groups == 1 and is_centred(layer) and suits_stride

    def backward(self, x: Node, weight: Node, gradient: Tensor) -> None:
        if weight.needs_gradient:
            weight.gradient = torch.empty_like(weight.value)
            self._weight_gradient.compute(x.value, gradient, weight.gradient)
        if x.needs_gradient:
            conv = self._mirrored.with_weights(Taps.of(weight.value).flipped().transposed())
            x.gradient = conv(gradient, residual=x.gradient, out=x.empty_gradient())


class _Transposed(DirectConv):
    """A layer of stride 1, for an input whose pixels count as `stride` apart."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype, stride: int) -> None:
        super().__init__(layer, *_no_weights(layer), dtype, operand=dtype)
        self._spacing = stride

    def compute(self, x: Map, epilogue: Epilogue, gate: Gate | None = None) -> None:
        transposed(
            x=x,
            window=Window(self.layer.size, self._spacing),
            dilation=self.layer.window_dilation,
            filters=self.filters,
            epilogue=epilogue,
            scratch=4 * x.channels,
        )


class TrainedDepthwise(TrainedConv):
    """A convolution with one filter for each channel."""

    module: DepthwiseConv

    def __init__(self, layer: Convolutional, dtype: torch.dtype) -> None:
        super().__init__(DepthwiseConv(_bare(layer), *_no_weights(layer), dtype))

    def backward(self, x: Node, weight: Node, gradient: Tensor) -> None:
        conv = self.module.with_weights(Taps.of(weight.value).flipped())
        source = as_map(x.value)
        ring = conv.ring(source, source.channels)
        sums = PartialSums.over(x.value, weight.value.numel())
        of_x = x.empty_gradient()
        separable.depthwise_gradients(
            x=source,
            gradient=as_map(gradient),
            window=conv.window,
            flipped=at_most(conv.filters, source.width),
            ring=ring,
            epilogue=epilogue_of(of_x, residual=x.gradient),
            sums=sums,
            scratch=4 * conv.layer.size * ring.slot,
        )
        x.gradient = of_x
        by_tap = torch.empty_like(weight.value)
        sums.add_up(by_tap)
        weight.gradient = torch.empty_like(by_tap)
        separable.by_channel(
            by_tap=by_tap, channels=len(by_tap), taps=conv.layer.size**2, out=weight.gradient
        )


def _no_weights(layer: Convolutional) -> tuple[Tensor, Tensor]:
    """Weights on the meta device, and a bias of zeros."""
    weight = torch.empty(layer.kernel_shape, dtype=torch.float32, device="meta")
    return weight, torch.zeros(layer.filters, dtype=torch.float32, device="cpu")


def _bare(layer: Convolutional) -> Convolutional:
    """The same convolution with no activation."""
    return lone_convolution(
        layer.inputs[0],
        filters=layer.filters,
        size=layer.size,
        stride=layer.strides[0],
        dilation=layer.dilation,
        groups=layer.groups,
    )


def _mirrored(layer: Convolutional, dtype: torch.dtype, images: int) -> KernelConv:
    """The convolution that takes the gradient of a layer's output to that of its input."""
    channels = layer.inputs[0].channels
    mirrored = lone_convolution(
        layer.shape, filters=channels, size=layer.size, dilation=layer.dilation
    )
    stride = layer.strides[0]
    if stride > 1:
        return _Transposed(mirrored, dtype, stride)
    return _quickest(mirrored, dtype, images)


def _quickest(layer: Convolutional, dtype: torch.dtype, images: int) -> KernelConv:
    """The quickest module for a layer, with its weights on the meta device."""
    possible = [x for x in methods(layer, [torch.float32, dtype]) if x.algorithm != "depthwise"]
    algorithm, operand, scheme = min(
        possible, key=lambda method: costs.training_seconds(layer, method, images)
    )
    weight, bias = _no_weights(layer)
    if not scheme:
        return DirectConv(layer, weight, bias, dtype, operand)
    fused_threads = sys.maxsize if algorithm == "fused" else 0
    return Winograd(layer, weight, bias, dtype, operand, scheme, fused_threads, images)
