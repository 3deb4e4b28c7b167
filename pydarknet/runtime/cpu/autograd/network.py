"""A network's forward pass for training, with our kernels wherever they are quicker than torch."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.model.layers import Layer, Size
from pydarknet.model.layers.activations import SLOPES
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.dropout import Empty
from pydarknet.model.layers.joins import Route, Shortcut
from pydarknet.model.layers.resampling import Upsample
from pydarknet.network import ModuleGraph, Network, Step
from pydarknet.runtime.cpu.autograd.block import TrainedBlock, TrainedNorm
from pydarknet.runtime.cpu.autograd.convolution import TrainedDense, TrainedDepthwise
from pydarknet.runtime.cpu.autograd.light_layers import LIGHT_LAYERS
from pydarknet.runtime.cpu.autograd.pinning import pinned, threads_for
from pydarknet.runtime.cpu.autograd.stage import Stage, TrainedLayer
from pydarknet.runtime.cpu.convolutions import kernels_can_finish
from pydarknet.runtime.cpu.kernels import launch
from pydarknet.runtime.cpu.segments import Part, Single, run_parts
from pydarknet.runtime.cpu.separable import DepthwiseConv
from pydarknet.runtime.cpu.threads import exactly

LEAST_WORK = 2e7
"""The `work_of` a network's largest layer below which compiling outweighs the kernels' gain."""
_FLOPS_PER_VALUE = 100
"""The arithmetic that takes as long as torch's passes over one value of a map."""


def work_of(layer: Layer, images: int) -> int:
    """About how long a layer's forward pass takes in torch, counted in FLOPs."""
    return images * (layer.flops() + _FLOPS_PER_VALUE * layer.shape.volume)


def with_kernels(network: Network, dtype: torch.dtype, images: int) -> ModuleGraph:
    """A module that trains the network's own parameters, on mini-batches of so many images.

    Its results do not change when the caller later uses fewer threads than it has now.
    """
    return _Staged(network, dtype, images)


class _Staged(ModuleGraph):
    """Runs a network's blocks in stages. Those that a user has put hooks on are left to torch.

    A stage ends before a convolution whose maps have another size. So the backward pass frees its
    memory, and hands over its gradients, as it goes.
    """

    def __init__(self, network: Network, dtype: torch.dtype, images: int) -> None:
        super().__init__(network.blocks, network.sources, network.results)
        self._layers = network.graph.layers
        self._dtype = dtype
        self._images = images
        self._threads = torch.get_num_threads()
        is_large = any(work_of(layer, images) >= LEAST_WORK for layer in self._layers)
        self._has_kernels = is_large and launch.available()
        self._members = [(n, x) for n, block in enumerate(self.blocks) for x in block.modules()]
        self._parts: dict[Hashable, list[Part]] = {}

    def _run(self, images: Tensor, steps: list[Step], wanted: Sequence[int]) -> list[Tensor]:
        watched = frozenset(n for n, module in self._members if _has_hooks(module))
        key = tuple(wanted), watched
        if key not in self._parts:
            with exactly(self._threads):
                self._parts[key] = self._divided(steps, watched)
        return run_parts(self._parts[key], {-1: images}, wanted)

    def _divided(self, steps: list[Step], watched: frozenset[int]) -> list[Part]:
        """Divide the steps into stages, and single layers for torch."""
        free = {step.layer for step in steps if self._may_replace(step.layer)} - watched
        trained = {n: layer for n in free if (layer := self._trained(self.blocks[n]))}
        sizes = list(_convolved_sizes(self._layers))

        def kind(step: Step) -> tuple[bool, Size]:
            return step.layer in trained, sizes[step.layer]

        parts: list[Part] = []
        for (is_ours, _), run in itertools.groupby(steps, kind):
            if is_ours:
                parts.append(Stage(trained, list(run), self._dtype))
            else:
                parts += [Single(self._by_torch(step, step.layer in free), step) for step in run]
        return parts

    def _may_replace(self, index: int) -> bool:
        layer = self._layers[index]
        return self._has_kernels and not (layer.is_custom or layer.onlyforward)

    def _trained(self, block: Any) -> TrainedLayer | None:
        """What computes a whole block by our kernels, if they can."""
        layer = block.layer
        if not isinstance(layer, Convolutional):
            return next((kind(block) for kind in LIGHT_LAYERS if kind.accepts(layer)), None)
        if DepthwiseConv.accepts(layer):
            return TrainedBlock(block, TrainedDepthwise(layer, self._dtype))
        if TrainedDense.accepts(layer, self._dtype):
            return TrainedBlock(block, TrainedDense(layer, self._dtype, self._images))
        return None

    def _by_torch(self, step: Step, may_replace: bool) -> Callable[..., Tensor]:
        """A block's forward pass by torch. Our kernels may still take a convolution's norm."""
        block: Any = self.blocks[step.layer]
        layer = block.layer
        if _is_exact(layer):
            return block
        threads = threads_for(work_of(layer, self._images))
        has_norm = isinstance(layer, Convolutional) and layer.normalized
        if not (may_replace and has_norm and kernels_can_finish(layer)):
            return functools.partial(pinned, block, threads)
        convolve = functools.partial(layer.convolve, block.conv)
        finish = Stage({step.layer: TrainedNorm(block)}, [step], self._dtype)
        return lambda x: finish(pinned(convolve, threads, x))[0]


def _convolved_sizes(layers: Iterable[Layer]) -> Iterator[Size]:
    """For each layer, the size of the latest convolution's output."""
    size = 0, 0
    for layer in layers:
        if isinstance(layer, Convolutional):
            size = layer.shape.width, layer.shape.height
        yield size


def _is_exact(layer: Layer) -> bool:
    """Whether a layer only copies and adds, so that torch's threads cannot affect its rounding."""
    if type(layer) is Shortcut:
        return layer.weights_type == "none" and layer.activation in SLOPES
    return type(layer) in (Route, Upsample, Empty)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
