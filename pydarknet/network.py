"""A graph as PyTorch modules, and the loop that runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model import formats
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.layers import Layer, custom
from pydarknet.model.weights import Weights
from pydarknet.util import files
from pydarknet.util.replacing import ANYTHING
from pydarknet.zoo.initialization import initialized
from pydarknet.zoo.loading import Names, is_whole_model, load_weights
from pydarknet.zoo.transfer import transferred


class Block(nn.Module):
    """The module of one cfg section. Its layer says what it holds and computes."""

    def __init__(self, layer: Layer, tensors: Mapping[str, np.ndarray]) -> None:
        """Build the layer's module, sharing memory with that layer's arrays in `tensors`."""
        super().__init__()
        self.layer = layer
        if layer.follows_parts:
            self._fill_parts(tensors)
        else:
            self._fill_listed(tensors)

    def _fill_parts(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Load the tensors that the parts have. Those that they share stay shared."""
        for name, tensor in custom.add_parts(self.layer, self).items():
            values = torch.from_numpy(tensors[f"{self.layer.index}.{name}"])
            if values.shape != tensor.shape:
                raise self.layer.error(
                    f"[{self.layer.kind}] makes {name} of shape {tuple(tensor.shape)}, but its "
                    f"weights have {tuple(values.shape)}."
                )
            tensor.data = values.to(tensor.dtype)

    def _fill_listed(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Load the tensors that the layer lists in `stored`, into parts that may have no values."""
        layer = self.layer
        for name, part in layer.parts().items():
            setattr(self, name, part)
        for stored in layer.stored():
            values = torch.from_numpy(tensors[f"{layer.index}.{stored.name}"])
            path, _, name = stored.name.rpartition(".")
            module = self.get_submodule(path)
            is_learned = isinstance(getattr(module, name), nn.Parameter)
            setattr(module, name, nn.Parameter(values) if is_learned else values)
        stored_names = {stored.name for stored in layer.stored()}
        for name, _ in self.named_parameters() if layer.owner is None else ():
            if name not in stored_names:
                raise layer.error(
                    f"[{layer.kind}] has the parameter {name}, which would not be saved. List it "
                    f"in {type(layer).__name__}.stored."
                )

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.layer.is_custom:
            output = custom.checked_forward(self.layer, self, inputs)
        else:
            output = self.layer.forward(self, *inputs)
        return output.detach() if self.layer.onlyforward else output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Block:
        """Convert the tensors, as for `to`. Those of a user's layer never become channels-last.

        That would break its calls of `view`, and is an error for 3-D kernels.
        """

        def in_plain_layout(x: Tensor) -> Tensor:
            return fn(x.flatten()).view(x.shape) if x.ndim > 3 else fn(x)

        return super()._apply(in_plain_layout if self.layer.is_custom else fn, recurse)

    def extra_repr(self) -> str:
        return f"[{self.layer.kind}] {self.layer.describe()}".strip()


class Step(NamedTuple):
    """One step of a forward pass: a layer to run, its inputs, and what can then be freed."""

    layer: int
    sources: Sequence[int]
    spent: list[int]
    """The sources whose outputs can be freed, since no later step reads them."""


class ModuleGraph(nn.Module):
    """A graph of modules that read earlier modules' outputs by index. -1 is the input."""

    def __init__(
        self, blocks: Iterable[nn.Module], sources: Sequence[Sequence[int]], results: Sequence[int]
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.sources = list(sources)
        self.results = list(results)
        self._steps = self.plan(self.results)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Run a batch of NCHW images, and return the outputs of the result layers.

        For a `Network`, those are the tensors that enter the heads, or a classifier's output.
        """
        return self._run(images, self._steps, self.results)

    def outputs(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        """Run a batch of `images`, and return the outputs of `layers`, by default of every layer.

        Layers are numbered as Darknet numbers them.
        """
        wanted = range(len(self.blocks)) if layers is None else layers
        return self._run(images, self.plan(wanted), wanted)

    def plan(self, wanted: Iterable[int]) -> list[Step]:
        """The steps that compute the `wanted` layers, in order, skipping those not needed."""
        needed = set(wanted)
        steps = []
        for layer, sources in reversed(list(enumerate(self.sources))):
            if layer in needed:
                steps.append(Step(layer, sources, spent=list(set(sources) - needed)))
                needed.update(sources)
        return steps[::-1]

    def _run(self, images: Tensor, steps: list[Step], wanted: Sequence[int]) -> list[Tensor]:
        blocks = list(self.blocks)
        is_strict = layout_for(images.device) == torch.contiguous_format
        live = {-1: _contiguous(images) if is_strict else images}
        for layer, sources, spent in steps:
            output = blocks[layer](*[live[source] for source in sources])
            live[layer] = _contiguous(output) if is_strict else output
            for source in spent:
                del live[source]
        return [live[layer] for layer in wanted]


def layout_for(device: torch.device) -> torch.memory_format:
    """The memory format for a device. Apple's MPS has misread slices and channels-last tensors."""
    return torch.channels_last if device.type in ("cpu", "cuda") else torch.contiguous_format


def _contiguous(x: Tensor) -> Tensor:
    """Make a feature map contiguous, and its gradient too."""
    x = x.contiguous()
    if x.requires_grad and not x.is_leaf:
        x.register_hook(Tensor.contiguous)
    return x


class InputCheck:
    """Refuses a batch that a graph cannot take. It remembers the sizes that have passed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sizes = {graph.size}

    def __call__(self, images: Tensor) -> None:
        channels = self._graph.image.channels
        if images.ndim != 4 or images.shape[1] != channels or not images.is_floating_point():
            raise DarknetError(
                f"Expected floats in 0..1 of shape (images, {channels}, height, width), "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )
        height, width = images.shape[2:]
        if (width, height) not in self._sizes:
            self._graph.resized((width, height))
            self._sizes.add((width, height))


class Network(ModuleGraph):
    """A Darknet network as a plain, trainable PyTorch module. Make one with `Network.load`.

    It takes RGB images in 0..1, NCHW, and returns the tensor that enters each head. A classifier
    returns its final output, in a list of one.

    Args:
        weights: A graph with every layer's tensors, as the `weights` method returns.
    """

    def __init__(self, weights: Weights) -> None:
        weights.require_whole()
        graph = weights.graph
        super().__init__(
            blocks=[Block(layer, weights.tensors) for layer in graph.layers],
            sources=[layer.sources for layer in graph.layers],
            results=graph.results,
        )
        self.graph = graph
        """The parsed cfg: its layers, with their shapes and settings."""
        self.names = weights.names
        """The class names, or None if they are unknown."""
        self.seen = weights.seen
        """How many images the network has been trained on."""
        self._header_version = weights.version
        self._check_input = InputCheck(graph)
        for layer in graph.layers:
            if layer.owner is not None:
                _share(self.blocks[layer.owner], self.blocks[layer.index])

    @classmethod
    def load(
        cls,
        model: files.PathLike,
        weights: files.PathLike | None = None,
        *,
        names: Names | None = None,
        size: SizeLike | None = None,
        partial: bool = False,
        transfer: bool = False,
    ) -> Network:
        """Load a network, in eval mode.

        Args:
            model: A cfg, a .pt file or a catalogue name.
            weights: The weights file. A cfg without one starts every layer at random.
            names: The class names, or a file of them.
            size: The input size, in place of the cfg's.
            partial: Let the weights be a backbone. Later layers then start at random.
            transfer: Carry over the layers of `weights` that have a counterpart in this cfg, as
                `train` does. With `names`, the heads are adapted to those classes.
        """
        if transfer:
            return cls(transferred(model, weights, names, size)).eval()
        partial = partial or (weights is None and not is_whole_model(model))
        loaded = load_weights(model, weights, names=names, size=size, partial=partial)
        return cls(initialized(loaded)).eval()

    def weights(self) -> Weights:
        """The current weights as NumPy arrays.

        On the CPU they may share memory with the network.
        """
        state = self.blocks.state_dict()
        tensors = {
            key: state[key].float().contiguous().cpu().numpy() for key in self.graph.stored()
        }
        return Weights(self.graph, tensors, self.names, self.seen, self._header_version)

    def save(self, path: files.PathLike, layers: int | None = None) -> None:
        """Save to `path` as .pt or .weights. With `layers`, save a backbone of that many layers.

        As `torch.save` does, it replaces the file that is there.
        """
        weights = self.weights()
        formats.save(weights if layers is None else weights.backbone(layers), path, ANYTHING)

    def copy(self) -> Network:
        """An independent network on the CPU with the same values."""
        return Network(self.weights().copy()).train(self.training)

    def _run(self, images: Tensor, steps: list[Step], wanted: Sequence[int]) -> list[Tensor]:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self._check_input(images)
        return super()._run(images, steps, wanted)


def _share(owner: Any, sharer: Any) -> None:
    sharer.conv.weight = owner.conv.weight
    sharer.conv.bias = owner.conv.bias
    sharer.norm = owner.norm
