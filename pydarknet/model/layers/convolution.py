"""Convolution, and the normalisation and activation that can also stand alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydarknet.model import keys
from pydarknet.model.layers.activations import ACTIVATIONS, is_elementwise
from pydarknet.model.layers.base import Layer, Shape, Stored
from pydarknet.model.layers.deferred import F, nn, torch
from pydarknet.model.ties import Channels, Ties

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

NORM_EPSILON = 1e-5


def batch_norm(channels: int) -> nn.BatchNorm2d:
    """A batch norm module with the epsilon and momentum that Darknet uses on a GPU."""
    return nn.BatchNorm2d(channels, eps=NORM_EPSILON, momentum=0.01)


def norm_tensors(channels: int) -> list[Stored]:
    """A batch norm's tensors, in the order of a .weights file."""
    fills = {"bias": 0, "weight": 1, "running_mean": 0, "running_var": 1}
    return [Stored(f"norm.{name}", (channels,), fill) for name, fill in fills.items()]


class Sliding(Layer):
    """The base of convolution and pooling. With `antialiasing`, a blur takes the stride instead."""

    stride = keys.integer(1, least=1)
    stride_x = keys.integer(0, least=1)
    stride_y = keys.integer(0, least=1)
    antialiasing = keys.integer(0)

    @property
    def strides(self) -> tuple[int, int]:
        """The vertical and horizontal strides."""
        return self.stride_y or self.stride, self.stride_x or self.stride

    @property
    def window_strides(self) -> tuple[int, int]:
        """The strides of the window itself, before any blur."""
        return (1, 1) if self.antialiasing else self.strides

    def slide(self, source: Shape, channels: int, growth: int) -> Shape:
        """The output's shape, where `growth` is the total padding less the window's size."""
        if self.antialiasing == 2:
            growth -= 1  # This blur has no padding.
        down, across = self.strides
        height = (source.height + growth) // down + 1
        width = (source.width + growth) // across + 1
        return Shape(channels, height, width)

    def blur(self, x: Tensor) -> Tensor:
        """Antialias and stride, if the cfg asks for it."""
        if not self.antialiasing:
            return x
        if self.antialiasing != 2:  # Two 2x2 means in a row are the (1, 2, 1) kernel.
            x = F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), kernel_size=2, stride=1)
        return F.avg_pool2d(x, kernel_size=2, stride=self.strides)


class Convolutional(Sliding, names="convolutional conv"):
    """Convolution, then batch norm or a bias, then an activation."""

    ignored = keys.names("bin_output dot angle stream wait_stream")
    untrained = Layer.untrained | keys.names("assisted_excitation grad_centr reverse")
    refused: ClassVar[dict[str, str]] = {
        **Layer.refused,
        **dict.fromkeys(["xnor", "binary"], "XNOR and binary networks"),
        **dict.fromkeys(["sway", "rotate", "stretch", "stretch_sway"], "deformed kernels"),
        "coordconv": "coordinate channels",
    }

    filters = keys.integer(1, least=1)
    size = keys.integer(1, least=1)
    groups = keys.integer(1, least=1)
    dilation = keys.integer(1, least=1)
    pad = keys.flag()
    padding = keys.integer(0)
    activation = keys.word("logistic", ACTIVATIONS)
    batch_normalize = keys.integer(0)
    cbn = keys.flag()
    share_index = keys.references()
    flipped = keys.flag()

    @property
    def normalized(self) -> bool:
        """Whether a batch norm follows."""
        return bool(self.batch_normalize or self.cbn)

    @property
    def side_padding(self) -> int:
        """The padding on each side, before dilation. `pad` is a flag that overrides `padding`."""
        return self.size // 2 if self.pad else self.padding

    @property
    def window_dilation(self) -> int:
        """The effective dilation. Darknet ignores that of a 1x1 kernel."""
        return self.dilation if self.size > 1 else 1

    @property
    def dilated_padding(self) -> int:
        """The zero padding on each side of the input, after dilation."""
        return self.side_padding * self.window_dilation

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """The weight tensor's shape: filters, input channels per group, height and width."""
        return self.filters, self.inputs[0].channels // self.groups, self.size, self.size

    def find_owner(self, earlier: Sequence[Layer]) -> int | None:
        if not self.share_index:
            return None
        (index,) = self.resolve("share_index", self.share_index, most=1)
        other = earlier[index]
        is_alike = (
            isinstance(other, Convolutional)
            and other.kernel_shape == self.kernel_shape
            and other.normalized == self.normalized
        )
        if not is_alike:
            message = f"layer {other.index} is not a convolution of this shape to share with."
            raise self.error(message, "share_index")
        return other.index if other.owner is None else other.owner

    def output_shape(self, source: Shape) -> Shape:
        if source.channels % self.groups or self.filters % self.groups:
            raise self.error(
                f"groups={self.groups} must divide both the {source.channels} input channels "
                f"and the {self.filters} filters.",
                "groups",
            )
        if self.window_dilation > 1 and 2 * self.side_padding != self.size - 1:
            raise self.error("dilation needs an odd size and pad=1.", "dilation")
        if self.dilated_padding > 1 << 16:
            raise self.error("the padding is larger than any map.", "padding")
        return self.slide(source, self.filters, 2 * self.side_padding - self.size)

    def stored(self) -> list[Stored]:
        if self.owner is not None:
            return []
        kernel = Stored("conv.weight", self.kernel_shape, flipped=self.flipped)
        if self.normalized:
            return [*norm_tensors(self.filters), kernel]
        return [Stored("conv.bias", (self.filters,), 0), kernel]

    def parts(self) -> dict[str, Any]:
        conv = nn.Conv2d(
            self.inputs[0].channels,
            self.filters,
            self.size,
            self.window_strides,
            padding=self.dilated_padding,
            dilation=self.window_dilation,
            groups=self.groups,
            bias=not self.normalized,
            device="meta",
        )
        return {"conv": conv, "norm": batch_norm(self.filters) if self.normalized else None}

    def forward(self, block: Any, x: Tensor) -> Tensor:
        x = self.convolve(block.conv, x)
        if self.normalized:
            x = block.norm(x)
        return self.blur(ACTIVATIONS[self.activation](x))

    def convolve(self, conv: nn.Conv2d, x: Tensor) -> Tensor:
        """Run the block's convolution alone, without its norm and activation."""
        down, across = self.window_strides
        skips_pixels = self.size == 1 and self.side_padding == 0 and max(down, across) > 1
        if skips_pixels and x.is_cpu and not torch.compiler.is_exporting():
            # With AVX2, torch 2.13 corrupts the heap in a strided 1x1 layer's backward pass.
            return F.conv2d(x[:, :, ::down, ::across], conv.weight, conv.bias, groups=self.groups)
        return conv(x)

    @property
    def mixes_channels(self) -> bool:
        return self.groups == 1 or self.groups < self.inputs[0].channels

    def tie_channels(self, ties: Ties, /, *inputs: Channels) -> Channels:
        (source,) = inputs
        if self.mixes_channels:
            output = ties.new(self.filters)
            ties.tie_groups(source, self.groups)
            ties.tie_groups(output, self.groups)
        else:
            output = [channel for channel in source for _ in range(self.filters // self.groups)]
        if self.owner is not None:
            ties.tie(output, ties.outputs[self.owner])
            if self.kernel_shape[1] > 1:
                (theirs,) = ties.inputs[self.owner]
                ties.tie(source, theirs)
            else:  # One of the two may be depthwise, and the other have a single input.
                ties.keep(output)
        if not is_elementwise(self.activation):
            ties.keep(output)
        return output

    def narrowed_keys(self, source: np.ndarray, output: np.ndarray) -> dict[str, object]:
        groups = {} if self.mixes_channels else {"groups": source.sum()}
        return {"filters": output.sum(), **groups}

    def narrowed(self, values: np.ndarray, source: np.ndarray, output: np.ndarray) -> np.ndarray:
        if values.ndim == 1 or not self.mixes_channels:
            return values[output]
        return values[output][:, source[: values.shape[1]]]

    def flops(self) -> int:
        positions = self.shape.height * self.shape.width
        if self.antialiasing:
            positions *= math.prod(self.strides)
        return 2 * math.prod(self.kernel_shape) * positions

    def describe(self) -> str:
        text = f"{self.size}x{self.size}/{max(self.strides)} {self.activation}"
        if self.groups > 1:
            text += f" groups {self.groups}"
        if self.window_dilation > 1:
            text += f" dilation {self.window_dilation}"
        return text


class BatchNorm(Layer, names="batchnorm"):
    """A batch norm on its own."""

    @property
    def is_channelwise(self) -> bool:
        return True

    def stored(self) -> list[Stored]:
        return norm_tensors(self.shape.channels)

    def parts(self) -> dict[str, Any]:
        return {"norm": batch_norm(self.shape.channels)}

    def forward(self, block: Any, x: Tensor) -> Tensor:
        return block.norm(x)


class Activation(Layer, names="activation"):
    """An activation on its own."""

    activation = keys.word("linear", ACTIVATIONS)

    @property
    def is_channelwise(self) -> bool:
        return is_elementwise(self.activation)

    def forward(self, block: Any, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x)

    def describe(self) -> str:
        return self.activation
