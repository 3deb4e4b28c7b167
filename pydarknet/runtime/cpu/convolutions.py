"""Base classes of the CPU's convolution modules, and the module that calls torch's."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from pydarknet.model.layers import Shape
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.kernels import maps
from pydarknet.runtime.cpu.kernels.activations import ACTIVATIONS
from pydarknet.runtime.cpu.kernels.arguments import Epilogue, Filters, Map, Window, as_map
from pydarknet.runtime.cpu.kernels.packing import Taps, pack, patch_bytes
from pydarknet.runtime.cpu.memory import dense, empty_map
from pydarknet.runtime.portable import FoldedConv, PortableConv


def kernels_can_finish(layer: Convolutional) -> bool:
    """Whether our kernels can apply a layer's epilogue: a known activation, and no antialiasing."""
    return layer.activation in ACTIVATIONS and not layer.antialiasing


def is_centred(layer: Convolutional) -> bool:
    """Whether a layer suits our kernels: "same" padding, equal strides and a known epilogue."""
    down, across = layer.strides
    return layer.size == 2 * layer.side_padding + 1 and down == across and kernels_can_finish(layer)


def epilogue_of(out: Tensor, residual: Tensor | None) -> Epilogue:
    """Describe a convolution's output map and optional residual as a kernel's `Epilogue`."""
    addend = None if residual is None else as_map(residual.expand_as(out))
    return Epilogue(as_map(out), addend, ahead=8)


class LibraryConv(FoldedConv):
    """A convolution by torch. With `has_kernels`, one pass of ours adds activation and residual."""

    unfused: str
    """The activation that torch's operator does not apply itself, or "linear"."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype, has_kernels: bool) -> None:
        super().__init__(layer, dtype)
        self._finishes_by_kernel = has_kernels and kernels_can_finish(layer)

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        if activation == "linear" or not self._finishes_by_kernel:
            return super().finish(x, activation, residual)
        x = dense(x)
        maps.activate(x=as_map(x), activation=activation, epilogue=epilogue_of(x, residual))
        return x


class TorchConv(LibraryConv):
    """torch's convolution, for any layer. On x86, it is oneDNN's with the weights packed once."""

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        has_kernels: bool,
    ) -> None:
        super().__init__(layer, dtype, has_kernels)
        is_fused = layer.activation in onednn.FUSED and onednn.available()
        self.unfused = "linear" if is_fused else layer.activation
        self.conv: Callable[[Tensor], Tensor]
        if onednn.available():
            self.conv = onednn.Convolution(
                weight.to(dtype),
                bias,
                input_shape=(1, *layer.inputs[0]),
                activation=layer.activation if is_fused else "linear",
                stride=self.stride,
                padding=self.padding,
                dilation=self.dilation,
                groups=layer.groups,
            )
        else:
            self.conv = PortableConv(layer, weight, bias, dtype, torch.channels_last).convolve

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.conv(dense(x.to(self.dtype)))
        return self.finish(x, self.unfused, residual)


class KernelConv(FoldedConv):
    """A convolution by our own kernels. It can write into a channel slice of a wider map."""

    filters: Filters
    scheme = ""
    """The name of its Winograd scheme, if it has one."""
    only_kernels = True
    """Marks a module that calls no torch operator, so that a `Tape` can record it."""

    @property
    def window(self) -> Window:
        """The layer's kernel size and stride."""
        return Window(self.layer.size, self.stride[0])

    def output_shape(self, source: Shape) -> Shape:
        """The shape of the output for an input's, which need not be of the cfg's size."""
        return self.layer.output_shape(source)

    def empty_output(self, x: Tensor) -> Tensor:
        """Allocate the output map for an input."""
        images, *shape = x.shape
        return empty_map(images, *self.output_shape(Shape(*shape)), dtype=self.dtype)

    def compute(self, x: Map, epilogue: Epilogue) -> None:
        """Convolve `x` into the epilogue's output map."""
        raise NotImplementedError

    def with_weights(self, taps: Taps) -> Self:
        """A copy with these weights, of a module whose own are on the meta device."""
        conv = copy.copy(self)
        conv.filters = self._packed(taps, torch.empty_like(self.filters.weights, device="cpu"))
        return conv

    def _packed(self, taps: Taps, weights: Tensor) -> Filters:
        filters = self.filters._replace(weights=weights)
        pack(
            taps=taps,
            scheme=self.scheme,
            filters=filters,
            out=weights,
            scratch=patch_bytes(taps.size),
        )
        return filters

    def forward(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.empty_output(x) if out is None else out
        self.compute(as_map(x), epilogue_of(out, residual))
        return out
