"""Both passes of the layers without weights: dropout, max pools, routes and shortcuts."""

from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers import Shape
from pydarknet.model.layers.dropout import Dropout
from pydarknet.runtime.cpu.autograd.recorded import Node
from pydarknet.runtime.cpu.autograd.stage import Pullback, TrainedLayer
from pydarknet.runtime.cpu.kernels import maps
from pydarknet.runtime.cpu.kernels.arguments import Window, as_map
from pydarknet.runtime.cpu.kernels.dropout import drop
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.light_layers import VectorMaxPool, VectorRoute
from pydarknet.runtime.rewrite import is_plain_join, is_plain_sum


class TrainedDropout(TrainedLayer):
    """Dropout whose mask is a hash of each value's place, so it need not be drawn or kept."""

    @staticmethod
    def accepts(layer: Any) -> bool:
        """Whether a layer drops single values, and not all of them."""
        return type(layer) is Dropout and not layer.dropblock and layer.probability < 1

    def tensors(self) -> list[Tensor]:
        seeds = torch.empty(LANES, dtype=torch.int32, device="cpu").random_()
        return [seeds.view(torch.float32)]

    def mode(self) -> bool:
        return self.block.training

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        x, seeds = nodes
        if not self.block.training:
            return x.value, x.add_gradient

        def dropped(values: Tensor, out: Tensor) -> Tensor:
            probability = self.layer.probability
            drop(x=as_map(values), seeds=seeds.value, probability=probability, out=as_map(out))
            return out

        def pullback(gradient: Tensor) -> None:
            x.add_gradient(dropped(gradient, x.empty_gradient()))

        return dropped(x.value, out), pullback


class TrainedMaxPool(TrainedLayer):
    """Max pooling that keeps no indices: its backward pass finds each maximum again."""

    @staticmethod
    def accepts(layer: Any) -> bool:
        """Whether a layer pools windows that leave out no pixel."""
        is_plain = VectorMaxPool.accepts(layer) and layer.padding is None
        return is_plain and layer.window >= layer.strides[0]

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        (x,) = nodes
        layer = self.layer

        def pullback(gradient: Tensor) -> None:
            of_x = x.empty_gradient()
            maps.max_pool_gradient(
                x=as_map(x.value),
                window=Window(layer.window, layer.strides[0]),
                padding=layer.paddings[0],
                maxima=as_map(out),
                gradient=as_map(gradient),
                out=as_map(of_x),
            )
            x.add_gradient(of_x)

        return VectorMaxPool(layer)(x.value, out=out), pullback


class TrainedRoute(TrainedLayer):
    """A route of whole maps. Their gradients are slices of its own."""

    accepts = staticmethod(is_plain_join)

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        inputs = [x.value for x in nodes]

        def pullback(gradient: Tensor) -> None:
            parts = gradient.split([x.shape[1] for x in inputs], 1)
            for x, part in zip(nodes, parts, strict=True):
                x.add_gradient(part)

        joined = VectorRoute(self.layer)(*inputs, out=out) if len(inputs) > 1 else inputs[0]
        return joined, pullback


class TrainedSlice(TrainedLayer):
    """A route that takes one group of a map's channels."""

    @staticmethod
    def accepts(layer: Any) -> bool:
        """Whether a layer is such a route."""
        return VectorRoute.accepts(layer) and layer.groups > 1

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        (x,) = nodes
        groups = self.layer.groups

        def pullback(gradient: Tensor) -> None:
            total = x.empty_gradient()
            for n, part in enumerate(total.chunk(groups, 1)):
                earlier = None if x.gradient is None else as_map(x.gradient.chunk(groups, 1)[n])
                more = as_map(gradient) if n == self.layer.group_id else None
                maps.add(x=earlier, other=more, out=as_map(part))
            x.gradient = total

        return self.layer.forward(self.block, x.value), pullback


class TrainedSum(TrainedLayer):
    """A shortcut that only adds, so both of its inputs get its own gradient."""

    accepts = staticmethod(is_plain_sum)

    def output_shape(self, *sources: Shape) -> Shape:
        if len(set(sources)) > 1:
            raise self.layer.misfit("Its inputs differ in size.")
        return sources[0]

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        x, other = nodes

        def pullback(gradient: Tensor) -> None:
            x.add_gradient(gradient)
            other.add_gradient(gradient)

        maps.add(x=as_map(x.value), other=as_map(other.value), out=as_map(out))
        return out, pullback


LIGHT_LAYERS = (TrainedDropout, TrainedMaxPool, TrainedRoute, TrainedSlice, TrainedSum)
