"""`--recipe fast`: Darknet's deltas, weighted anew, under Adam.

docs/training.md has the ablation that each part has passed.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn

from pydarknet.data.samples import Sample
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.network import Network
from pydarknet.training.loss import Loss
from pydarknet.training.optimizer import Optimizer
from pydarknet.training.overrides import Overrides
from pydarknet.training.recipe import Recipe
from pydarknet.training.schedule import Sizes

BATCH = 16
RATE_PER_BOX = 7e-5
"""The rate grows with the root of the boxes in a batch, as their gradient's noise falls."""
MOST_RATE = 2e-3
BOX_GAIN = 3
MOST_CLASS_GAIN = 6
"""Factors on the deltas. That of the classes is their number, up to this."""
WARM_UP = 0.08
COOL_DOWN = 0.5
"""Shares of the run."""
AUGMENTATION = 0.5
LATE_AUGMENTATION = 0.15
LATE = 0.3
NORM_MOMENTUM = 0.05
PATIENCE = 10
_MEASUREMENTS = 20
_LEAST_PERIOD = 50


def defaults(samples: Sequence[Sample], batch: int | None, is_pretrained: bool) -> Overrides:
    """What the recipe picks from the data, unless it is told. A checkpoint remembers them."""
    batch = batch or BATCH
    epochs = 160 / len(samples) ** 0.25
    images = max(epochs * len(samples), 4800) * (1 if is_pretrained else 4)
    boxes = batch * sum(len(sample.labels) for sample in samples) / len(samples)
    rate = min(RATE_PER_BOX * math.sqrt(boxes), MOST_RATE) if is_pretrained else MOST_RATE
    return Overrides(
        iterations=_LEAST_PERIOD * math.ceil(images / batch / _LEAST_PERIOD),
        batch=batch,
        recipe="fast",
        lr=float(f"{rate:.2g}"),
    )


class FastRecipe(Recipe):
    """It takes the cfg's kinds of augmentation and its deltas, and nothing of its schedule."""

    name = "fast"
    if_diverged = "Give a lower --lr."
    copies_of_weights = 9

    def __init__(self, graph: Graph, overrides: Overrides) -> None:
        super().__init__(graph, overrides)
        self.sizes = Sizes(graph, seed=0, is_fixed=True)
        self.patience = PATIENCE if overrides.patience is None else overrides.patience
        self.merit = "ap" if graph.heads else "top1"

    @property
    def peak_rate(self) -> float:
        return self.overrides.lr or MOST_RATE

    def loss(self, network: Network, compile: bool) -> Loss:
        loss = Loss(network, compile=compile)
        loss.reweigh(box=BOX_GAIN, classes=min(self.graph.classes, MOST_CLASS_GAIN))
        return loss

    def optimizer(self, network: Network) -> Optimizer:
        return _Adam(network, self.overrides.freeze or 0, self.peak_rate)

    def augmentation(self, n: int) -> float:
        is_late = n > (1 - LATE) * self.graph.net.max_batches
        return LATE_AUGMENTATION if is_late else AUGMENTATION

    def measures(self, n: int, images: int) -> bool:
        return n % max(self.graph.net.max_batches // _MEASUREMENTS, _LEAST_PERIOD) == 0


class _Adam(Optimizer):
    def __init__(self, network: Network, freeze: int, peak_rate: float) -> None:
        super().__init__(network, freeze)
        self._peak_rate = peak_rate
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = NORM_MOMENTUM

    def rate(self, n: int) -> float:
        length = self._net.max_batches
        rising = n / (WARM_UP * length)
        falling = (length - n + 1) / (COOL_DOWN * length)
        return self._peak_rate * min(rising, 1, falling)

    def _stops_backward(self, layer: Layer, n: int) -> bool:
        return layer.stopbackward == 1  # A later thaw is counted in the cfg's own iterations.

    def _is_held_back(self, layer: Layer, n: int) -> bool:
        return False

    def _move_average(self, n: int) -> None:
        """The rate's fall to zero does the same."""

    def _make_torch_optimizer(self) -> torch.optim.Optimizer:
        members = defaultdict(list)
        for key, parameter in self.parameters.items():
            members[self._owners[key].learning_rate].append(parameter)
        groups = [{"params": parameters, "share": share} for share, parameters in members.items()]
        return torch.optim.Adam(groups, betas=(0.9, 0.99))
