"""A run of layers as one function under autograd, so that Python has no work between them."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pydarknet.model.layers import Shape
from pydarknet.network import Step
from pydarknet.runtime.cpu.autograd.recorded import Backward, Node, Recorded
from pydarknet.runtime.cpu.memory import dense, empty_map
from pydarknet.runtime.cpu.segments import Maps, Part, homes_in_routes
from pydarknet.runtime.cpu.threads import exactly
from pydarknet.runtime.rewrite import is_plain_join

Pullback = Callable[[Tensor], None]
"""Calls the kernels that take the gradient of a layer's output to its inputs and parameters."""


class TrainedLayer:
    """The base of the classes that compute a block's two passes by nothing but kernels."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.layer = block.layer

    def tensors(self) -> list[Tensor]:
        """The dense tensors that the next pass takes besides its maps, such as parameters."""
        return []

    def mode(self) -> Hashable:
        """The block's settings that decide which kernels are called."""
        return None

    def output_shape(self, *sources: Shape) -> Shape:
        """The shape of the output for those of the inputs, which need not be the cfg's."""
        return self.layer.output_shape(*sources)

    def forward(self, nodes: list[Node], out: Tensor) -> tuple[Tensor, Pullback]:
        """Compute the output from the nodes of the maps, followed by those of `tensors`.

        It is `out`, unless a view of an input will do.
        """
        raise NotImplementedError


class Stage(Part):
    """Layers whose passes are recorded once for each shape and mode, and then replayed."""

    def __init__(
        self, layers: Mapping[int, TrainedLayer], steps: Sequence[Step], dtype: torch.dtype
    ) -> None:
        super().__init__(steps)
        self._steps = steps
        self._layers = {step.layer: layers[step.layer] for step in steps}
        self._dtype = dtype
        self._threads = torch.get_num_threads()
        """The team that the work is divided for. A smaller one replays the same tapes."""
        self._recorded: dict[Hashable, Recorded] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        maps = [dense(x.to(self._dtype)) for x in inputs]
        by_layer = [layer.tensors() for layer in self._layers.values()]
        tensors = [*maps, *itertools.chain(*by_layer)]
        needs = tuple(x.requires_grad for x in tensors)
        modes = tuple(layer.mode() for layer in self._layers.values())
        key = tuple(x.shape for x in maps), needs, modes
        if key not in self._recorded:
            passes = functools.partial(self._passes, list(map(len, by_layer)))
            with exactly(self._threads):
                self._recorded[key] = Recorded(passes, tensors, needs)
        return self._recorded[key](*tensors)

    def _passes(self, counts: list[int], given: list[Node]) -> tuple[list[Node], Backward]:
        """Call the kernels, given the input maps and then so many tensors for each layer."""
        unread = iter(given)
        nodes = {source: next(unread) for source in self.sources}
        outputs = self._empty_outputs({source: node.value for source, node in nodes.items()})
        pullbacks = []
        for (layer, sources, _), count in zip(self._steps, counts, strict=True):
            arguments = [*(nodes[source] for source in sources), *itertools.islice(unread, count)]
            value, pullback = self._layers[layer].forward(arguments, outputs[layer])
            nodes[layer] = Node(value, any(node.needs_gradient for node in arguments))
            pullbacks.append((nodes[layer], pullback))

        def backward() -> None:
            for node, pullback in reversed(pullbacks):
                if node.needs_gradient and node.gradient is not None:
                    pullback(node.gradient)

        return [nodes[layer] for layer in self.results], backward

    def _empty_outputs(self, inputs: Maps) -> Maps:
        """Allocate each layer's output, which is a slice of a route's map if one reads it."""
        maps = dict(inputs)
        images = len(maps[self.sources[0]])
        for layer, sources, _ in self._steps:
            shapes = (Shape(*maps[source].shape[1:]) for source in sources)
            shape = self._layers[layer].output_shape(*shapes)
            maps[layer] = empty_map(images, *shape, dtype=self._dtype)
        routes = [step for step in self._steps if is_plain_join(self._layers[step.layer].layer)]
        return maps | homes_in_routes(routes, maps, outside=self.sources)
