"""Both passes of a convolutional layer: its convolution, norm and activation."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers import Shape
from pydarknet.model.layers.convolution import NORM_EPSILON
from pydarknet.runtime.cpu.autograd.convolution import TrainedConv
from pydarknet.runtime.cpu.autograd.recorded import Node
from pydarknet.runtime.cpu.autograd.stage import Pullback, TrainedLayer
from pydarknet.runtime.cpu.kernels import normalization
from pydarknet.runtime.cpu.kernels.arguments import as_map
from pydarknet.runtime.cpu.kernels.normalization import Norm, Running
from pydarknet.runtime.cpu.kernels.sums import PartialSums
from pydarknet.runtime.cpu.memory import dense, empty_map


class TrainedNorm(TrainedLayer):
    """A convolutional layer's norm and activation, for an input that is convolved already.

    The input's gradient overwrites the input, which must have no other reader. A bias without a
    norm counts as a norm that changes nothing.
    """

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._ones = block.conv.weight.new_ones(self.layer.filters)
        self._neutral_statistics = [0 * self._ones, self._ones - NORM_EPSILON]

    def tensors(self) -> list[Tensor]:
        norm = self.block.norm
        if norm is None:
            return [self._ones, self.block.conv.bias, *self._neutral_statistics]
        totals = [norm.totals] if hasattr(norm, "totals") else []  # Cross mini-batch normalisation.
        return [norm.weight, norm.bias, norm.running_mean, norm.running_var, *totals]

    def mode(self) -> Hashable:
        norm = self.block.norm
        return norm and (norm.training, norm.momentum)

    def output_shape(self, *sources: Shape) -> Shape:
        return sources[0]

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        x, scale, bias, *statistics = nodes
        running = Running(*(node.value for node in statistics))
        is_measuring = self.block.norm is not None and self.block.norm.training
        mean, variance = self._measure(x.value, running) if is_measuring else running[:2]
        inverse = torch.empty_like(variance)
        normalization.invert(
            variance=variance, length=len(variance), epsilon=NORM_EPSILON, out=inverse
        )
        norm = Norm(mean, inverse, scale.value, bias.value, self.layer.activation)
        normalization.normalize(x=as_map(x.value), norm=norm, out=as_map(out))

        def pullback(gradient: Tensor) -> None:
            given: dict[str, Any] = {"x": as_map(x.value), "gradient": as_map(gradient)}
            of_norm = mean.new_empty(2, len(mean))
            sums = PartialSums.over(x.value, of_norm.numel())
            normalization.parameter_gradients(**given, norm=norm, sums=sums)
            sums.add_up(of_norm)
            bias.gradient, scale.gradient = of_norm
            totals = of_norm if is_measuring else None
            normalization.input_gradient(**given, norm=norm, totals=totals)
            x.gradient = x.value

        return out, pullback

    def _measure(self, x: Tensor, running: Running) -> Tensor:
        """The means and the variances to normalise a batch by. It updates the running ones."""
        source = as_map(x)
        statistics = running.mean.new_empty(2, source.channels)
        sums = PartialSums.over(x, statistics.numel())
        normalization.moments(x=source, sums=sums)
        sums.add_up(statistics)
        normalization.finish_moments(
            first_pixel=x,
            channels=source.channels,
            count=source.pixels,
            statistics=statistics,
            running=running,
            momentum=self.block.norm.momentum,
        )
        return statistics


class TrainedBlock(TrainedNorm):
    """A whole convolutional layer."""

    def __init__(self, block: Any, conv: TrainedConv) -> None:
        super().__init__(block)
        self._conv = conv

    def tensors(self) -> list[Tensor]:
        return [dense(self.block.conv.weight), *super().tensors()]

    def output_shape(self, *sources: Shape) -> Shape:
        return self.layer.output_shape(*sources)

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        x, weight, *of_norm = nodes
        convolved = Node(empty_map(*out.shape, dtype=out.dtype), needs_gradient=True)
        self._conv.convolve(x.value, weight.value, convolved.value)
        _, through_norm = super().forward([convolved, *of_norm], out)

        def pullback(gradient: Tensor) -> None:
            through_norm(gradient)
            self._conv.backward(x, weight, gradient=convolved.value)

        return out, pullback
