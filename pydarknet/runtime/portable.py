"""The inference engine's modules that need only public torch, such as folded convolutions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Shape
from pydarknet.model.layers.activations import ACTIVATIONS
from pydarknet.model.layers.convolution import NORM_EPSILON, Convolutional
from pydarknet.model.weights import Tensors
from pydarknet.zoo.writer import section_text


def lone_convolution(source: Shape, **keys: int) -> Convolutional:
    """A linear convolution with "same" padding and these cfg keys, that is part of no network."""
    net = section_text("net", source._asdict())
    section = section_text("conv", {"activation": "linear", "pad": 1, **keys})
    (layer,) = Graph(Cfg(net + section)).layers
    assert isinstance(layer, Convolutional)
    return layer


def fold(layer: Convolutional, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """A new kernel and bias that compute a layer's convolution and batch norm together."""
    owner = layer.index if layer.owner is None else layer.owner

    def stored(name: str) -> Tensor:
        return torch.from_numpy(tensors[f"{owner}.{name}"])

    if not layer.normalized:
        return stored("conv.weight").clone(), stored("conv.bias").clone()
    deviation = (stored("norm.running_var").double() + NORM_EPSILON).sqrt()
    scale = stored("norm.weight").double() / deviation
    bias = stored("norm.bias") - scale * stored("norm.running_mean")
    return stored("conv.weight") * scale.float()[:, None, None, None], bias.float()


class FoldedConv(nn.Module):
    """Convolution, bias and activation, then an optional residual sum."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer = layer
        self.dtype = dtype
        self.stride = list(layer.window_strides)
        self.padding = [layer.dilated_padding] * 2
        self.dilation = [layer.window_dilation] * 2

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        """Apply the activation, any antialiasing and the residual. It may overwrite `x`."""
        x = self.layer.blur(ACTIVATIONS[activation](x))
        return x if residual is None else x.add_(residual)


class PortableConv(FoldedConv):
    """A folded convolution by `F.conv2d`, which runs on any device."""

    def __init__(
        self,
        layer: Convolutional,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        layout: torch.memory_format,
    ) -> None:
        super().__init__(layer, dtype)
        weight = weight.to(dtype, memory_format=layout)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(bias.to(dtype), requires_grad=False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.finish(self.convolve(x.to(self.dtype)), self.layer.activation, residual)

    def convolve(self, x: Tensor) -> Tensor:
        """Convolve and add the bias, without the activation."""
        return F.conv2d(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.layer.groups,
        )


class InFloat32(nn.Module):
    """Runs a layer in float32 at any precision: for layers with weights other than convolutions."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.block(*(x.float() for x in inputs))


class EachThenJoin(nn.Module):
    """Runs a pooling layer on each source of a route, which leaves less to copy."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs = [self.block(x) for x in inputs]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
