"""A convolutional layer as one function under autograd: convolution, norm and activation."""

from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import NORM_EPSILON
from pydarknet.runtime.cpu.autograd.convolution import TrainedConv
from pydarknet.runtime.cpu.autograd.taped import Taped, pitched
from pydarknet.runtime.cpu.kernels import normalization
from pydarknet.runtime.cpu.kernels.arguments import as_map
from pydarknet.runtime.cpu.kernels.normalization import Norm
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.kernels.tape import Arenas
from pydarknet.runtime.cpu.memory import dense, empty_map


class TrainedBlock:
    """Computes a convolutional layer's block. Without `conv`, its input is convolved already.

    `raw` is the convolution's output, `statistics` has a row of means and one of variances, and
    `of_x` is the gradient of `x`. A bias without a norm counts as a norm that changes nothing.
    """

    def __init__(self, block: Any, conv: TrainedConv | None, arenas: Arenas) -> None:
        self._block = block
        self._conv = conv
        self._taped = Taped(arenas)
        self._ones = block.conv.weight.new_ones(block.layer.filters)

    def __call__(self, x: Tensor) -> Tensor:
        conv, norm = self._block.conv, self._block.norm
        scale, bias = (self._ones, conv.bias) if norm is None else (norm.weight, norm.bias)
        weight = conv.weight if self._conv else conv.weight.detach()
        return _Function.apply(x, weight, scale, bias, self)

    @property
    def is_measuring(self) -> bool:
        """Whether the norm uses each batch's own statistics."""
        norm = self._block.norm
        return norm is not None and norm.training

    def forward(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
        """The output, and what the backward pass needs besides: `raw` and the statistics."""
        raw = self._conv.empty_output(x) if self._conv else x
        statistics = bias.new_empty(2, len(bias))
        self._taped(self._convolve_and_measure, self.is_measuring, x, weight, raw, statistics)
        self._settle(statistics, count=raw.numel() // len(bias))
        out = empty_map(*raw.shape, dtype=raw.dtype)
        self._taped(self._normalize, raw, statistics, scale, bias, out)
        return [out, raw, statistics]

    def backward(
        self, gradient: Tensor, saved: list[Tensor], is_measuring: bool, needs: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        """The gradients of `forward`'s arguments, from those arguments and its other results."""
        x, weight, _, bias, raw, _ = saved
        conv = self._conv
        of_raw = empty_map(*raw.shape, dtype=raw.dtype)
        of_norm = bias.new_empty(2, len(bias))
        of_x, of_weight = conv.empty_gradients(x, weight, needs) if conv else (None, None)
        outputs = of_raw, of_norm, of_x, of_weight
        self._taped(self._backward, is_measuring, gradient, *saved, *outputs)
        if conv is None:
            of_x = of_raw
        elif needs[0] and of_x is None:
            of_x = conv.input_gradient_by_torch(x, weight, of_raw)
        of_bias, of_scale = of_norm
        return of_x, of_weight, of_scale, of_bias

    def _settle(self, statistics: Tensor, count: int) -> None:
        """Update the running statistics, and leave in `statistics` those to normalise by."""
        norm = self._block.norm
        if norm is None:
            statistics[0] = 0
            statistics[1] = 1 - NORM_EPSILON
        elif not norm.training:
            torch.stack([norm.running_mean, norm.running_var], out=statistics)
        elif hasattr(norm, "gather"):  # Cross mini-batch normalisation.
            torch.stack(norm.gather(*statistics, count), out=statistics)
        else:
            mean, variance = statistics
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * (count / max(count - 1, 1)), norm.momentum)

    def _convolve_and_measure(
        self, is_measuring: bool, x: Tensor, weight: Tensor, raw: Tensor, statistics: Tensor
    ) -> None:
        if self._conv:
            self._conv.convolve(x, weight, raw)
        if is_measuring:
            sums = PartialSums.over(raw, statistics.numel())
            normalization.moments(x=as_map(raw), sums=sums)
            sums.add_up(statistics)
            normalization.finish_moments(x=as_map(raw), statistics=statistics)

    def _normalize(
        self, raw: Tensor, statistics: Tensor, scale: Tensor, bias: Tensor, out: Tensor
    ) -> None:
        norm = self._norm(statistics, scale, bias)
        normalization.normalize(x=as_map(raw), norm=norm, out=as_map(out))

    def _backward(self, is_measuring: bool, gradient: Tensor, *tensors: Any) -> None:
        x, weight, scale, bias, raw, statistics, of_raw, of_norm, of_x, of_weight = tensors
        given: dict[str, Any] = {"x": as_map(raw), "gradient": as_map(gradient)}
        norm = self._norm(statistics, scale, bias)
        sums = PartialSums.over(raw, of_norm.numel())
        normalization.parameter_gradients(**given, norm=norm, sums=sums)
        sums.add_up(of_norm)
        totals = of_norm if is_measuring else None
        normalization.input_gradient(**given, norm=norm, totals=totals, out=as_map(of_raw))
        if self._conv:
            self._conv.gradients(x, weight, of_raw, of_x, of_weight)

    def _norm(self, statistics: Tensor, scale: Tensor, bias: Tensor) -> Norm:
        inverse = torch.empty_like(scale)
        normalization.invert(
            variance=statistics[1], length=len(scale), epsilon=NORM_EPSILON, out=inverse
        )
        return Norm(statistics[0], inverse, scale, bias, self._block.layer.activation)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, block: TrainedBlock
    ) -> Tensor:
        arguments = pitched(x), dense(weight), scale, bias
        out, *others = block.forward(*arguments)
        context.save_for_backward(*arguments, *others)
        context.block = block
        context.is_measuring = block.is_measuring
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.block.backward(
            pitched(gradient), context.saved_tensors, context.is_measuring, context.needs_input_grad
        )
        return *gradients, None
