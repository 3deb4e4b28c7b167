"""Max pooling by our own kernel."""

from typing import Any, TypeGuard

from torch import Tensor, nn

from pydarknet.model.layers import Layer, Shape
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.memory import dense, empty_map


class VectorMaxPool(nn.Module):
    """torch's pooling also finds each maximum's index, which makes it several times slower."""

    only_kernels = True

    def __init__(self, layer: MaxPool, kernels: Any) -> None:
        super().__init__()
        self.layer = layer
        self.kernels = kernels

    @staticmethod
    def accepts(layer: Layer) -> TypeGuard[MaxPool]:
        """Whether the kernel can compute a layer."""
        return (
            isinstance(layer, MaxPool)
            and not (layer.maxpool_depth or layer.antialiasing)
            and layer.strides[0] == layer.strides[1]
        )

    def forward(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        shape = self.layer.output_shape(Shape(channels, height, width))
        out = empty_map(images, *shape, dtype=x.dtype)
        self.kernels.max_pool(
            x=dense(x),
            images=images,
            height=height,
            width=width,
            channels=channels,
            size=self.layer.window,
            stride=self.layer.strides[0],
            padding=self.layer.paddings[0],
            out=out,
            out_height=shape.height,
            out_width=shape.width,
            scratch=width * channels + LANES,
        )
        return out
