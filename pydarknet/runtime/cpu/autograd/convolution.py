"""A convolution in training: its output, and the gradients of its input and its weights.

The first two are detection's convolutions, whose weights are packed anew before each use.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import costs
from pydarknet.runtime.cpu.autograd.weight_gradient import WeightGradient
from pydarknet.runtime.cpu.convolutions import KernelConv, epilogue_of, is_centred
from pydarknet.runtime.cpu.direct import DirectConv
from pydarknet.runtime.cpu.kernels import separable, target
from pydarknet.runtime.cpu.kernels.arguments import as_map
from pydarknet.runtime.cpu.kernels.packing import Taps
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.memory import empty_map
from pydarknet.runtime.cpu.packing import at_most
from pydarknet.runtime.cpu.selection import methods
from pydarknet.runtime.cpu.separable import DepthwiseConv
from pydarknet.runtime.cpu.threads import exactly
from pydarknet.runtime.cpu.winograd import Winograd
from pydarknet.runtime.portable import lone_convolution


class TrainedConv:
    """The base of a layer's convolution in training, without its bias, norm or activation."""

    def __init__(self, module: KernelConv) -> None:
        self.module = module
        """The forward convolution, whose own weights are on the meta device."""

    def empty_output(self, x: Tensor) -> Tensor:
        """Allocate the output for an input."""
        return self.module.empty_output(x)

    def convolve(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Compute the output, by kernels alone."""
        self.module.with_weights(Taps.of(weight))(x, out=out)

    def empty_gradients(
        self, x: Tensor, weight: Tensor, needs: tuple[bool, ...]
    ) -> tuple[Tensor | None, Tensor | None]:
        """Allocate those of the two gradients that `gradients` is to compute."""
        return empty_map(*x.shape, dtype=x.dtype), torch.empty_like(weight)

    def gradients(
        self, x: Tensor, weight: Tensor, gradient: Tensor, of_x: Any, of_weight: Any
    ) -> None:
        """From the output's gradient, compute those of the input and weights, by kernels alone."""
        raise NotImplementedError

    def input_gradient_by_torch(self, x: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        """The input's gradient, where `gradients` leaves that out."""
        raise NotImplementedError


class TrainedDense(TrainedConv):
    """A convolution in which every filter reads every channel."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype, images: int, threads: int) -> None:
        """Plan for mini-batches of so many images. What torch computes gets `threads`."""
        super().__init__(_quickest(_bare(layer), dtype, images))
        self._threads = threads
        scheme = self.module.scheme
        operand = self.module.filters.weights.dtype if scheme else dtype
        self._weight_gradient = WeightGradient(layer, scheme, operand)
        self._mirrored = None
        """The convolution that takes the output's gradient to the input's, at stride 1."""
        if layer.strides == (1, 1):
            channels = layer.inputs[0].channels
            mirrored = lone_convolution(
                layer.shape, filters=channels, size=layer.size, dilation=layer.dilation
            )
            self._mirrored = _quickest(mirrored, dtype, images)

    @staticmethod
    def accepts(layer: Convolutional, dtype: torch.dtype) -> bool:
        """Whether our kernels suit a layer, and multiply this type more quickly than torch's."""
        has_products = dtype == torch.float32 or target.multiplies(dtype)
        skips_pixels = layer.size < layer.strides[0]
        return has_products and layer.groups == 1 and is_centred(layer) and not skips_pixels

    def empty_gradients(
        self, x: Tensor, weight: Tensor, needs: tuple[bool, ...]
    ) -> tuple[Tensor | None, Tensor | None]:
        of_x = empty_map(*x.shape, dtype=x.dtype) if needs[0] and self._mirrored else None
        return of_x, torch.empty_like(weight) if needs[1] else None

    def gradients(
        self, x: Tensor, weight: Tensor, gradient: Tensor, of_x: Any, of_weight: Any
    ) -> None:
        if of_weight is not None:
            self._weight_gradient.compute(x, gradient, of_weight)
        if of_x is not None and self._mirrored:
            self._mirrored.with_weights(Taps.of(weight).flipped().transposed())(gradient, out=of_x)

    def input_gradient_by_torch(self, x: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        conv = self.module
        with exactly(self._threads):
            of_x, _, _ = torch.ops.aten.convolution_backward(
                gradient,
                x.to(conv.dtype),
                weight.to(conv.dtype),
                bias_sizes=None,
                stride=conv.stride,
                padding=conv.padding,
                dilation=conv.dilation,
                transposed=False,
                output_padding=[0, 0],
                groups=1,
                output_mask=[True, False, False],
            )
        return of_x


class TrainedDepthwise(TrainedConv):
    """A convolution with one filter for each channel."""

    module: DepthwiseConv

    def __init__(self, layer: Convolutional, dtype: torch.dtype) -> None:
        super().__init__(DepthwiseConv(_bare(layer), *_no_weights(layer), dtype))

    def gradients(
        self, x: Tensor, weight: Tensor, gradient: Tensor, of_x: Any, of_weight: Any
    ) -> None:
        conv = self.module.with_weights(Taps.of(weight).flipped())
        source = as_map(x)
        ring = conv.ring(source, source.channels)
        sums = PartialSums.over(x, weight.numel())
        separable.depthwise_gradients(
            x=source,
            gradient=as_map(gradient),
            window=conv.window,
            flipped=at_most(conv.filters, source.width),
            ring=ring,
            epilogue=epilogue_of(of_x, None),
            sums=sums,
            scratch=4 * conv.layer.size * ring.slot,
        )
        by_tap = torch.empty_like(weight)
        sums.add_up(by_tap)
        separable.by_channel(
            by_tap=by_tap, channels=len(weight), taps=conv.layer.size**2, out=of_weight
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
