"""Convolutions in bytes, and the calibration that they need."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.network import Network
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.modules import (
    ACTIVATION_CODES,
    LANES,
    CpuConv,
    PackedConv,
    dense,
    empty_map,
    kernels_can_finish,
)

_EARLY = 3
"""The first convolutions stay floating: in yolov4-tiny they would cause half of all the error."""


@torch.inference_mode()
def measure_ranges(network: Network, batches: Iterable[Tensor]) -> dict[int, list[list[float]]]:
    """The least and greatest value of each channel that enters each inner convolution."""
    graph = network.graph
    convolutions = [layer for layer in graph.layers if isinstance(layer, Convolutional)]
    convolutions = [x for x in convolutions[_EARLY:] if x.index not in graph.results]
    if not convolutions:
        raise DarknetError(f"{graph.cfg.origin} is too shallow for int8.")
    extremes: list[list[Tensor]] = [[] for _ in convolutions]
    for images in batches:
        inputs = network.outputs(images, [layer.sources[0] for layer in convolutions])
        for seen, x in zip(extremes, inputs, strict=True):
            seen += [x.amin((0, 2, 3)), x.amax((0, 2, 3))]
    return {
        layer.index: torch.stack(torch.stack(seen).aminmax(dim=0)).tolist()
        for layer, seen in zip(convolutions, extremes, strict=True)
    }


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
        low, high = weight.new_tensor(ranges)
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
        source = dense(x), images, height, width, channels, margin, ACTIVATION_CODES[self.incoming]
        self.kernels.quantize(*source, *self.mapping, padded)
        return self.finish(self.conv(padded), self.unfused, residual)


def _rounded(weight: Tensor) -> Tensor:
    """To bytes, keeping each window's sum: neighbouring pixels are alike, so errors then cancel."""
    exact = weight.flatten(2)
    error = exact - exact.round()
    missing = error.sum(2, keepdim=True).round()
    rank = (error * missing.sign()).argsort(2, descending=True).argsort(2)
    adjusted = exact.round() + missing.sign() * (rank < missing.abs())
    return adjusted.clamp(-127, 127).view_as(weight)
