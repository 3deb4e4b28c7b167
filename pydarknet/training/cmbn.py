"""Cross mini-batch normalisation (`cbn=1`): statistics gathered over an iteration so far."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.network import Network


class CmBN(nn.Module):
    """Batch norm whose statistics are averaged over the iteration's mini-batches so far.

    It replaces a batch norm module, and shares its parameters and running statistics.
    """

    running_mean: Tensor
    running_var: Tensor
    totals: Tensor

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps
        self.momentum = norm.momentum
        self.register_buffer("running_mean", norm.running_mean)
        self.register_buffer("running_var", norm.running_var)
        # Sums of the means and of the mean squares, and the number of mini-batches in them.
        self.register_buffer("totals", norm.running_mean.new_zeros(3, len(norm.weight)), False)

    def restart(self) -> None:
        """Reset the accumulated statistics, at the start of an iteration."""
        self.totals.zero_()

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            variance, mean = torch.var_mean(x.detach().float(), (0, 2, 3), correction=0)
            mean, variance = self.gather(mean, variance, count=x.numel() // x.shape[1])
            return _Normalize.apply(x, mean, variance, self.weight, self.bias, self.eps)
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )

    def gather(self, mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Add the statistics of `count` values per channel, and return the iteration's so far."""
        square = (variance + mean**2) * (count / max(count - 1, 1))
        self.totals += torch.stack([mean, square, torch.ones_like(mean)])
        mean, square = self.totals[:2] / self.totals[2]
        variance = (square - mean**2).clamp(min=0)
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance, self.momentum)
        return mean, variance


class _Normalize(torch.autograd.Function):
    """Batch norm with given statistics, whose backward pass treats them as this mini-batch's."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        eps: float,
    ) -> Tensor:
        context.save_for_backward(x, mean, (variance + eps).rsqrt(), scale)
        return F.batch_norm(x, mean, variance, scale, bias, eps=eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *per_channel = context.saved_tensors
        mean, inverse, scale = (values[:, None, None] for values in per_channel)
        normal = (x - mean) * inverse
        gradient = gradient.float()
        count = x.numel() // x.shape[1]
        d_bias = gradient.sum((0, 2, 3), keepdim=True)
        d_scale = (gradient * normal).sum((0, 2, 3), keepdim=True)
        d_x = scale * inverse * (gradient - (d_bias + normal * d_scale) / count)
        return d_x.to(x.dtype), None, None, d_scale.flatten(), d_bias.flatten(), None


def install(network: Network) -> list[CmBN]:
    """Replace batch norm by `CmBN` wherever the cfg asks for it, and return the new modules."""
    installed = []
    blocks: list[Any] = list(network.blocks)
    for block in blocks:
        layer = block.layer
        if isinstance(layer, Convolutional) and (layer.cbn or layer.batch_normalize == 2):
            block.norm = CmBN(block.norm)
            installed.append(block.norm)
    return installed
