"""A network's forward pass for training, with our kernels wherever they are quicker than torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.model.layers import Layer
from pydarknet.model.layers.activations import SLOPES
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.dropout import Empty
from pydarknet.model.layers.joins import Route, Shortcut
from pydarknet.model.layers.resampling import Upsample
from pydarknet.network import ModuleGraph, Network
from pydarknet.runtime.cpu.autograd.block import TrainedBlock
from pydarknet.runtime.cpu.autograd.convolution import TrainedDense, TrainedDepthwise
from pydarknet.runtime.cpu.autograd.light_layers import TrainedDropout, TrainedMaxPool
from pydarknet.runtime.cpu.autograd.pinning import pinned, threads_for
from pydarknet.runtime.cpu.convolutions import kernels_can_finish
from pydarknet.runtime.cpu.kernels import launch
from pydarknet.runtime.cpu.kernels.tape import Arenas
from pydarknet.runtime.cpu.separable import DepthwiseConv

Forward = Callable[..., Tensor]
LEAST_WORK = 2e7
"""The `work_of` a layer below which Python's time, and compiling, outweigh a kernel's gain."""
_FLOPS_PER_VALUE = 100
"""The arithmetic that takes as long as torch's passes over one value of a map."""


def work_of(layer: Layer, images: int) -> int:
    """About how long a layer's forward pass takes in torch, counted in FLOPs."""
    return images * (layer.flops() + _FLOPS_PER_VALUE * layer.shape.volume)


def with_kernels(network: Network, dtype: torch.dtype, images: int) -> ModuleGraph:
    """A module that trains the network's own parameters, on mini-batches of so many images.

    Its results do not change when the caller later uses fewer threads than it has now.
    """
    arenas = Arenas()
    blocks = [_StandIn(block, dtype, images, arenas) for block in network.blocks]
    return ModuleGraph(blocks, network.sources, network.results)


class _StandIn(nn.Module):
    """Computes what a block does. If a user has put hooks on that block, it calls the block."""

    def __init__(self, block: Any, dtype: torch.dtype, images: int, arenas: Arenas) -> None:
        super().__init__()
        self.block = block
        layer = block.layer
        self._plain = block.__call__
        if not _is_exact(layer):
            self._plain = functools.partial(pinned, block, threads_for(work_of(layer, images)))
        self._parts = list(block.modules())
        self._quick: Forward = self._plain
        if launch.available() and not layer.onlyforward:
            self._quick = _by_kernels(block, dtype, images, arenas) or self._plain

    def forward(self, *inputs: Tensor) -> Tensor:
        is_watched = any(map(_has_hooks, self._parts))
        return self._plain(*inputs) if is_watched else self._quick(*inputs)


def _by_kernels(block: Any, dtype: torch.dtype, images: int, arenas: Arenas) -> Forward | None:
    """A block's forward pass by our kernels, or None if it is left to torch."""
    layer = block.layer
    work = work_of(layer, images)
    if layer.is_custom:
        return None
    if TrainedDropout.accepts(layer):
        return TrainedDropout(block)
    if work < LEAST_WORK:
        return None
    if TrainedMaxPool.accepts(layer):
        return TrainedMaxPool(layer)
    if not isinstance(layer, Convolutional) or not kernels_can_finish(layer):
        return None
    if DepthwiseConv.accepts(layer):
        return TrainedBlock(block, TrainedDepthwise(layer, dtype), arenas)
    threads = threads_for(work)
    if TrainedDense.accepts(layer, dtype):
        return TrainedBlock(block, TrainedDense(layer, dtype, images, threads), arenas)
    if not layer.normalized:
        return None
    convolve = functools.partial(layer.convolve, block.conv)
    finish = TrainedBlock(block, None, arenas)
    return lambda x: finish(pinned(convolve, threads, x))


def _is_exact(layer: Layer) -> bool:
    """Whether a layer only copies and adds, so that torch's threads cannot affect its rounding."""
    if type(layer) is Shortcut:
        return layer.weights_type == "none" and layer.activation in SLOPES
    return type(layer) in (Route, Upsample, Empty)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
