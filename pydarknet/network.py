"""A graph as PyTorch modules, and the only forward loop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.graph import SizeLike
from pydarknet.model.layers import Layer, Stored
from pydarknet.model.weights import Weights
from pydarknet.util import files
from pydarknet.zoo.loading import Names, is_whole_model, load_weights

Plan = list[tuple[int, Sequence[int], list[int]]]


class Block(nn.Module):
    """The module of one cfg section. Its layer says what it holds and computes."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        for name, part in layer.parts().items():
            setattr(self, name, part)

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.layer.forward(self, *inputs)
        return output.detach() if self.layer.onlyforward else output

    def extra_repr(self) -> str:
        return f"[{self.layer.kind}] {self.layer.describe()}".strip()


class ModuleGraph(nn.Module):
    """Modules that read one another's outputs by number. -1 is the input."""

    def __init__(
        self, blocks: Iterable[nn.Module], sources: Sequence[Sequence[int]], results: Sequence[int]
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.sources, self.results = list(sources), list(results)
        self._plan = self.plan(self.results)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self._run(images, self._plan, self.results)

    def outputs(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        """The output of each section, or of the given ones, numbered as Darknet numbers them."""
        wanted = range(len(self.blocks)) if layers is None else layers
        return self._run(images, self.plan(wanted), wanted)

    def plan(self, wanted: Iterable[int]) -> Plan:
        """Each layer that `wanted` depends on, with its sources and those that it reads last."""
        needed, steps = set(wanted), []
        for index, sources in reversed(list(enumerate(self.sources))):
            if index in needed:
                steps.append((index, sources, list(set(sources) - needed)))
                needed.update(sources)
        return steps[::-1]

    def _run(self, images: Tensor, plan: Plan, wanted: Sequence[int]) -> list[Tensor]:
        blocks, live = list(self.blocks), {-1: images}
        for index, sources, spent in plan:
            live[index] = blocks[index](*[live[source] for source in sources])
            for source in spent:
                del live[source]
        return [live[index] for index in wanted]


class Network(ModuleGraph):
    """A Darknet network as a plain, trainable module.

    It takes RGB images in 0..1, NCHW, and returns the tensor that enters each head. A classifier
    returns its final output, in a list of one.
    """

    def __init__(self, model: Weights) -> None:
        graph = model.graph
        sources = [layer.sources for layer in graph.layers]
        super().__init__(map(Block, graph.layers), sources, graph.results)
        self.graph, self.names, self.seen = graph, model.names, model.seen
        self._version_in_file = model.version
        self._checked_sizes = {graph.size}
        for key, stored in graph.stored().items():
            given = model.tensors.get(key)
            self._assign(key, _initial(stored) if given is None else torch.from_numpy(given))
        for layer in graph.layers:
            if layer.owner is not None:
                sharer: Any = self.blocks[layer.index]
                owner: Any = self.blocks[layer.owner]
                sharer.conv.weight, sharer.conv.bias = owner.conv.weight, owner.conv.bias
                sharer.norm = owner.norm

    @classmethod
    def load(
        cls,
        model: files.PathLike,
        weights: files.PathLike | None = None,
        *,
        names: Names | None = None,
        size: SizeLike | None = None,
        partial: bool = False,
    ) -> Network:
        """From a cfg with or without weights, a .pt file or a catalogue name, in eval mode.

        With `partial` the weights may be a backbone, and later layers start at random.
        """
        partial = partial or (weights is None and not is_whole_model(model))
        return cls(load_weights(model, weights, names=names, size=size, partial=partial)).eval()

    def weights(self) -> Weights:
        """The current values. On the CPU they share memory with the network."""
        state = self.blocks.state_dict()
        tensors = {
            key: state[key].float().contiguous().cpu().numpy() for key in self.graph.stored()
        }
        return Weights(self.graph, tensors, self.names, self.seen, self._version_in_file)

    def save(self, path: files.PathLike, layers: int | None = None) -> None:
        """Write a .pt or .weights file, or a backbone of the first `layers` layers."""
        model = self.weights()
        (model if layers is None else model.backbone(layers)).save(path)

    def copy(self) -> Network:
        """An independent network on the CPU with the same values."""
        model = self.weights()
        tensors = {key: values.copy() for key, values in model.tensors.items()}
        return Network(dataclasses.replace(model, tensors=tensors)).train(self.training)

    def _run(self, images: Tensor, plan: Plan, wanted: Sequence[int]) -> list[Tensor]:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self.check_input(images)
        return super()._run(images, plan, wanted)

    def check_input(self, images: Tensor) -> None:
        channels = self.graph.image.channels
        if images.ndim != 4 or images.shape[1] != channels or not images.is_floating_point():
            raise DarknetError(
                f"Expected floats in 0..1 of shape (images, {channels}, height, width), "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )
        if (size := (images.shape[3], images.shape[2])) not in self._checked_sizes:
            self._checked_sizes.add(self.graph.resized(size).size)

    def _assign(self, key: str, values: Tensor) -> None:
        path, _, name = key.rpartition(".")
        module = self.blocks.get_submodule(path)
        is_learned = isinstance(getattr(module, name), nn.Parameter)
        setattr(module, name, nn.Parameter(values) if is_learned else values)


def _initial(stored: Stored) -> Tensor:
    if stored.fill is not None:
        return torch.full(stored.shape, float(stored.fill))
    bound = math.sqrt(2 / math.prod(stored.shape[1:]))
    return torch.empty(stored.shape).uniform_(-bound, bound)
