"""The fast path's modules that need only public torch, such as folded convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.model.layers.activations import ACTIVATIONS
from pydarknet.model.layers.convolution import Convolutional


def fold(block: Any) -> tuple[Tensor, Tensor]:
    """A new kernel and bias that compute a block's convolution and batch norm together."""
    conv, norm = block.conv, block.norm
    if norm is None:
        return conv.weight.detach().clone(), conv.bias.detach().clone()
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    bias = norm.bias - scale * norm.running_mean
    return conv.weight * scale.float()[:, None, None, None], bias.float()


class FastConv(nn.Module):
    """Convolution, bias and activation, then an optional residual sum."""

    def __init__(self, layer: Convolutional, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer, dtype
        self.stride = list(layer.window_strides)
        self.padding = [layer.margin * layer.spread] * 2
        self.dilation = [layer.spread] * 2

    def finish(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        x = self.layer.blur(ACTIVATIONS[activation](x))
        return x if residual is None else x.add_(residual)


class PortableConv(FastConv):
    def __init__(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, dtype)
        self.weight = nn.Parameter(weight.to(dtype, memory_format=torch.channels_last), False)
        self.bias = nn.Parameter(bias.to(dtype), False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.layer.groups
        x = F.conv2d(x.to(self.dtype), self.weight, self.bias, *geometry)
        return self.finish(x, self.layer.activation, residual)


class InFloat32(nn.Module):
    """Runs one of the rarer layers that hold tensors, at their own precision."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.block(*(x.float() for x in inputs))


class EachThenJoin(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat([self.block(x) for x in inputs], 1)
