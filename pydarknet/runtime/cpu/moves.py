"""Layers that only pick and move values, by our own kernels. Each can write into a wider map."""

from typing import Any

from torch import Tensor, nn

from pydarknet.model.layers import Layer, Shape
from pydarknet.model.layers.joins import Route
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.model.layers.resampling import Upsample
from pydarknet.runtime.cpu.kernels import maps
from pydarknet.runtime.cpu.kernels.arguments import Window, as_map
from pydarknet.runtime.cpu.memory import empty_map


class Move(nn.Module):
    """Does the same to each of its inputs, and lays the results side by side."""

    only_kernels = True

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    @staticmethod
    def accepts(layer: Layer) -> bool:
        """Whether it can compute a layer."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor, out: Tensor | None = None) -> Tensor:
        widths = [x.shape[1] for x in inputs]
        if out is None:
            images, *shape = inputs[0].shape
            _, height, width = self.layer.output_shape(Shape(*shape))
            dtype = max((x.dtype for x in inputs), key=lambda dtype: dtype.itemsize)
            out = empty_map(images, sum(widths), height, width, dtype=dtype)
        for x, part in zip(inputs, out.split(widths, 1), strict=True):
            self.move(x, part)
        return out

    def move(self, x: Tensor, out: Tensor) -> None:
        """Write one input's result."""
        maps.repeat(x=as_map(x), times=out.shape[2] // x.shape[2], out=as_map(out))


class VectorUpsample(Move):
    """Repeats each pixel."""

    @staticmethod
    def accepts(layer: Layer) -> bool:
        return isinstance(layer, Upsample) and layer.stride > 0 and layer.scale == 1


class VectorRoute(Move):
    """Copies only those inputs that were not written in their place."""

    @staticmethod
    def accepts(layer: Layer) -> bool:
        return isinstance(layer, Route) and (layer.groups == 1 or len(layer.sources) == 1)

    def forward(self, *inputs: Tensor, out: Tensor | None = None) -> Tensor:
        if self.layer.groups > 1:
            inputs = (self.layer.forward(None, *inputs),)
            if out is None:
                return inputs[0]
        return super().forward(*inputs, out=out)

    def move(self, x: Tensor, out: Tensor) -> None:
        if x.data_ptr() != out.data_ptr():
            super().move(x, out)


class VectorMaxPool(Move):
    """torch's pooling also finds each maximum's index, which makes it several times slower."""

    @staticmethod
    def accepts(layer: Layer) -> bool:
        return (
            isinstance(layer, MaxPool)
            and not (layer.maxpool_depth or layer.antialiasing)
            and layer.strides[0] == layer.strides[1]
        )

    def move(self, x: Tensor, out: Tensor) -> None:
        _, channels, _, width = x.shape
        maps.max_pool(
            x=as_map(x),
            window=Window(self.layer.window, self.layer.strides[0]),
            padding=self.layer.paddings[0],
            out=as_map(out),
            scratch=4 * width * channels,
        )


MOVES = (VectorUpsample, VectorRoute, VectorMaxPool)
