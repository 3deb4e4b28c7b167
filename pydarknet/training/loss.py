"""Deltas, which are negative gradients at the heads, presented as a loss."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.network import Network
from pydarknet.training.deltas.base import Delta
from pydarknet.training.deltas.classes import ClassLoss
from pydarknet.training.deltas.gaussian import GaussianDelta
from pydarknet.training.deltas.region import WARM_UP_IMAGES, RegionDelta
from pydarknet.training.deltas.yolo import YoloDelta
from pydarknet.util.iterables import next_power_of_two

_DELTAS: dict[str, type[Delta]] = {
    "yolo": YoloDelta,
    "Gaussian_yolo": GaussianDelta,
    "region": RegionDelta,
}


class Loss(nn.Module):
    """A scalar with Darknet's reported value, whose gradient at each head is -delta / len(head).

    It serves every kind of head, and classifiers. After a call, `box`, `objectness` and `classes`
    hold the parts that add up to it. For `[region]`, it reads `network.seen` at each call. With
    `compile`, its arithmetic goes through `torch.compile`.
    """

    def __init__(self, network: Network | Graph, *, compile: bool = False) -> None:
        super().__init__()
        self.graph = network.graph if isinstance(network, Network) else network
        # In a list, the network stays out of this module's parameters.
        self._networks = [network] if isinstance(network, Network) else []
        self._class_loss = None if self.graph.heads else ClassLoss(self.graph)
        alike = defaultdict(list)
        for number, head in enumerate(self.graph.heads):
            kind = _DELTAS[head.kind]
            alike[kind, kind.shared_settings(head)].append(number)
        self._groups = list(alike.values())
        """The heads that are taken at once, which is usually all of them."""
        self._deltas = nn.ModuleList(
            kind([self.graph.heads[number] for number in group])
            for (kind, _), group in alike.items()
        )
        self._compile = compile
        self._device = torch.device("cpu")
        self.box = self.objectness = self.classes = torch.zeros(())

    def reweigh(self, box: float, classes: float) -> None:
        """Scale the heads' box and class deltas. `[region]` then skips its warm-up too."""
        self._networks.clear()
        for module in self._deltas:
            assert isinstance(module, Delta)
            module.reweigh(box, classes)

    def forward(self, heads: Sequence[Tensor], truth: Tensor, size: Size | None = None) -> Tensor:
        """Rows of `truth` are image, class, then x, y, w and h as fractions of the input.

        For a classifier, `truth` may be one class number per image. `size` is the input's width
        and height. By default, it follows from the heads.
        """
        device = heads[0].device
        images = len(heads[0])
        if device != self._device:
            self._device = device
            self.to(device)
        truth = torch.as_tensor(truth)
        if self._class_loss and truth.shape == (images,):
            numbers = torch.arange(images, device=truth.device)
            truth = F.pad(torch.stack([numbers, truth], 1).float(), (0, 4), value=1)
        truth = self._checked(truth, images).to(device, torch.float32)
        if self._class_loss:
            cost, pull = self._class_loss(heads[0], truth)
            parts = F.pad(cost[None], (2, 0))
        else:
            parts, pull = self._of_heads(heads, truth, size or self._input_size(heads))
        self.box, self.objectness, self.classes = parts / images
        return (parts.sum() - (pull - pull.detach())) / images

    def _of_heads(
        self, heads: Sequence[Tensor], truth: Tensor, size: Size
    ) -> tuple[Tensor, Tensor]:
        """The costs, as a mean over the heads, and a scalar whose gradient is the deltas."""
        if self._compile:  # Rows of no size count for nothing, and spare most recompiling.
            rows = next_power_of_two(max(len(truth), 32))
            truth = F.pad(truth, (0, 0, 0, rows - len(truth)))
        compute = _compiled() if self._compile else Delta.forward
        costs = []
        pulls = []
        for group, module in zip(self._groups, self._deltas, strict=True):
            assert isinstance(module, Delta)
            if isinstance(module, RegionDelta):
                module.is_warming_up = any(x.seen < WARM_UP_IMAGES for x in self._networks)
            maps = [heads[number] for number in group]
            with torch.no_grad():
                layout = module.layout(maps, size)
                deltas, cost = compute(module, [x.detach().float() for x in maps], truth, layout)
            costs.append(cost)
            pulls += [(delta * x).sum() for delta, x in zip(deltas, maps, strict=True)]
        return torch.stack(costs).sum(0) / len(heads), torch.stack(pulls).sum()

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
    return torch.compile(Delta.forward)
