"""Dropout and max pooling under autograd, by our kernels."""

from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers import Layer
from pydarknet.model.layers.dropout import Dropout
from pydarknet.runtime.cpu.autograd.taped import pitched
from pydarknet.runtime.cpu.kernels import maps
from pydarknet.runtime.cpu.kernels.arguments import Window, as_map
from pydarknet.runtime.cpu.kernels.dropout import drop
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.light_layers import VectorMaxPool
from pydarknet.runtime.cpu.memory import dense, empty_map


class TrainedDropout:
    """Dropout whose mask is a hash of each value's place, so it need not be drawn or kept."""

    def __init__(self, block: Any) -> None:
        self._block = block

    @staticmethod
    def accepts(layer: Layer) -> bool:
        """Whether a layer drops single values, and not all of them."""
        return type(layer) is Dropout and not layer.dropblock and layer.probability < 1

    def __call__(self, x: Tensor) -> Tensor:
        if not self._block.training:
            return x
        seeds = torch.empty(LANES, dtype=torch.int32, device="cpu").random_().view(torch.float32)
        return _Drop.apply(x, seeds, self._block.layer.probability)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, seeds: Tensor, probability: float) -> Tensor:
        context.mask = seeds, probability
        return _dropped(x, seeds, probability)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _dropped(gradient, *context.mask), None, None


def _dropped(x: Tensor, seeds: Tensor, probability: float) -> Tensor:
    out = empty_map(*x.shape, dtype=x.dtype)
    drop(x=dense(x), length=x.numel(), seeds=seeds, probability=probability, out=out)
    return out


class TrainedMaxPool:
    """Max pooling that keeps no indices: its backward pass finds each maximum again."""

    def __init__(self, layer: Layer) -> None:
        self._pool = VectorMaxPool(layer)

    @staticmethod
    def accepts(layer: Any) -> bool:
        """Whether a layer pools windows that leave out no pixel."""
        is_plain = VectorMaxPool.accepts(layer) and layer.padding is None
        return is_plain and layer.window >= layer.strides[0]

    def __call__(self, x: Tensor) -> Tensor:
        return _Pool.apply(x, self._pool)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, pool: VectorMaxPool) -> Tensor:
        x = pitched(x)
        out = pool(x)
        context.save_for_backward(x, out)
        context.layer = pool.layer
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, maxima = context.saved_tensors
        layer = context.layer
        out = empty_map(*x.shape, dtype=x.dtype)
        maps.max_pool_gradient(
            x=as_map(x),
            window=Window(layer.window, layer.strides[0]),
            padding=layer.paddings[0],
            maxima=as_map(maxima),
            gradient=as_map(gradient),
            out=as_map(out),
        )
        return out, None
