"""Darknet's deltas, which are negative gradients at the heads, presented as a loss."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import Yolo
from pydarknet.network import Network
from pydarknet.training.yolo_delta import YoloDelta, shared_settings
from pydarknet.util.iterables import next_power_of_two


def trainable_heads(graph: Graph) -> list[Yolo]:
    """The graph's heads, if all of them can be trained."""
    if not graph.heads:
        raise DarknetError(f"{graph.origin} is a classifier; only detectors can be trained.")
    heads = []
    for head in graph.heads:
        if not isinstance(head, Yolo):
            raise head.error(f"[{head.kind}] heads cannot be trained yet, only [yolo].")
        if len(head.counters_per_class) not in (0, head.classes):
            raise head.error(f"expected {head.classes} counters.", "counters_per_class")
        heads.append(head)
    return heads


class Loss(nn.Module):
    """A scalar with Darknet's reported value, whose gradient at each head is -delta / len(head).

    After a call, `box`, `objectness` and `classes` hold the parts that add up to it. With
    `compile`, its arithmetic goes through `torch.compile`.
    """

    def __init__(self, network: Network | Graph, *, compile: bool = False) -> None:
        super().__init__()
        self.graph = network.graph if isinstance(network, Network) else network
        heads = trainable_heads(self.graph)
        alike = defaultdict(list)
        for number, head in enumerate(heads):
            alike[shared_settings(head)].append(number)
        self._groups = list(alike.values())
        """The heads that are taken at once, which is usually all of them."""
        self._deltas = nn.ModuleList(YoloDelta([heads[n] for n in group]) for group in self._groups)
        self._compile = compile
        self._device = torch.device("cpu")
        self.box = self.objectness = self.classes = torch.zeros(())

    def forward(self, heads: Sequence[Tensor], truth: Tensor, size: Size | None = None) -> Tensor:
        """Rows of `truth` are image, class, then x, y, w and h as fractions of the input.

        `size` is the input's width and height. By default, it follows from the heads.
        """
        device = heads[0].device
        images = len(heads[0])
        if device != self._device:
            self._device = device
            self.to(device)
        truth = self._checked(torch.as_tensor(truth), images).to(device, torch.float32)
        if self._compile:  # Rows of no size count for nothing, and spare most recompiling.
            rows = next_power_of_two(max(len(truth), 32))
            truth = F.pad(truth, (0, 0, 0, rows - len(truth)))
        size = size or self._input_size(heads)

        costs = []
        pulls = []
        for group, module in zip(self._groups, self._deltas, strict=True):
            assert isinstance(module, YoloDelta)
            maps = [heads[number] for number in group]
            compute = _compiled() if self._compile else YoloDelta.forward
            with torch.no_grad():
                layout = module.layout(maps, size)
                deltas, cost = compute(module, [x.detach().float() for x in maps], truth, layout)
            costs.append(cost)
            pulls += [(delta * x).sum() for delta, x in zip(deltas, maps, strict=True)]
        parts = torch.stack(costs).sum(0) / (images * len(heads))
        self.box, self.objectness, self.classes = parts
        pull = torch.stack(pulls).sum() / -images
        return parts.sum() + (pull - pull.detach())

    def _input_size(self, heads: Sequence[Tensor]) -> Size:
        """From the finest head, and its stride at the cfg's size."""
        pairs = zip(self.graph.heads, heads, strict=True)
        head, x = max(pairs, key=lambda pair: pair[0].shape.width)
        width, height = self.graph.size
        return x.shape[3] * width // head.shape.width, x.shape[2] * height // head.shape.height

    def _checked(self, truth: Tensor, images: int) -> Tensor:
        if not truth.numel():
            return truth.reshape(0, 6)
        is_valid = truth.ndim == 2 and truth.shape[1] == 6
        if is_valid and truth.is_cpu:  # Elsewhere, looking would stall the device.
            lowest = truth.new_tensor([0, 0, -2, -2, 0, 0])
            bounds = truth.new_tensor([images, self.graph.classes, 2, 2, 2, 2])
            is_valid = bool(((truth >= lowest) & (truth < bounds)).all())
        if not is_valid:
            raise DarknetError(
                f"Expected truth rows of image (below {images}), class (below "
                f"{self.graph.classes}), then x, y, width and height as fractions of the image."
            )
        return truth


@functools.cache
def _compiled() -> Callable[..., tuple[list[Tensor], Tensor]]:
    return torch.compile(YoloDelta.forward)
