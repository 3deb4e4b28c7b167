"""`--recipe fast`: Adam with a short schedule, on Darknet's gradients with other loss weights.

docs/training.md has its figures and its ablation.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from pydarknet.data.samples import Sample
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.network import Network
from pydarknet.runtime.devices import Precision, fastest_float
from pydarknet.training.loss import Loss
from pydarknet.training.optimizer import Optimizer
from pydarknet.training.overrides import Overrides
from pydarknet.training.recipe import Recipe
from pydarknet.training.schedule import Sizes

BATCH = 16
RATE_PER_BOX = 7e-5
"""The peak learning rate, as a factor on the square root of the number of boxes in a batch.

More boxes make the gradient less noisy.
"""
MOST_RATE = 2e-3
BOX_GAIN = 3
"""The weight of the box gradients."""
MOST_CLASS_GAIN = 6
"""The cap on the class gradients' weight, which is otherwise the number of classes."""
WARM_UP = 0.08
"""The first fraction of the run, over which the learning rate rises linearly."""
COOL_DOWN = 0.5
"""The last fraction of the run, over which the learning rate falls linearly towards zero."""
SHORT_EPOCHS = 20
"""The number of epochs above which a run gets a lower learning rate and more augmentation.

A longer run could overfit, and forget what was pretrained.
"""
LEAST_AUGMENTATION = 0.5
LATE = 0.3
LATE_AUGMENTATION = 0.3
"""The factor on the augmentation's strength in the last `LATE` fraction of the run."""
NORM_MOMENTUM = 0.05
_MEASUREMENTS = 20
_LEAST_PERIOD = 50
_LEAST_SEEN = 4800


def usual_length(images: int, batch: int, is_pretrained: bool) -> int:
    """The fast recipe's default number of iterations. Larger data sets get fewer epochs."""
    epochs = 160 / images**0.25
    seen = max(epochs * images, _LEAST_SEEN) * (1 if is_pretrained else 4)
    return _LEAST_PERIOD * math.ceil(seen / batch / _LEAST_PERIOD)


def usual_rate(
    samples: Sequence[Sample], batch: int, iterations: int, is_pretrained: bool
) -> float:
    """The fast recipe's default peak learning rate, to two significant digits."""
    if not is_pretrained:
        return MOST_RATE
    boxes = batch * sum(len(sample.labels) for sample in samples) / len(samples)
    epochs = iterations * batch / len(samples)
    caution = min(max(SHORT_EPOCHS / epochs, 0.25), 1)
    return float(f"{min(RATE_PER_BOX * math.sqrt(boxes * caution), MOST_RATE):.2g}")


class FastRecipe(Recipe):
    """The fast training recipe: Adam, linear warm-up and decay, and a fixed input size.

    It keeps the cfg's kinds of augmentation and its loss, and ignores the cfg's schedule.
    """

    name = "fast"
    if_diverged = "Give a lower --lr."
    if_slow = "fewer --iterations or --epochs"
    always_validates = True
    copies_of_weights = 9

    def __init__(self, graph: Graph, overrides: Overrides, images: int) -> None:
        super().__init__(graph, overrides, images)
        self.sizes = Sizes(graph, seed=0, is_fixed=True)
        self.fitness = "ap" if graph.heads else "top1"

    @classmethod
    def usual_precision(cls, device: torch.device) -> Precision:
        return fastest_float(device)

    @classmethod
    def _batch(cls, given: Graph, overrides: Overrides) -> int:
        return overrides.batch or BATCH

    @classmethod
    def _completed(
        cls, given: Graph, overrides: Overrides, samples: Sequence[Sample], is_pretrained: bool
    ) -> Overrides:
        batch = cls._batch(given, overrides)
        length = overrides.iterations or usual_length(len(samples), batch, is_pretrained)
        lr = overrides.lr or usual_rate(samples, batch, length, is_pretrained)
        return replace(overrides, batch=batch, iterations=length, lr=lr)

    @classmethod
    def _scheduled(cls, graph: Graph, overrides: Overrides) -> Graph:
        return graph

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
        net = self.graph.net
        epochs = net.max_batches * net.batch / self.images
        strength = min(LEAST_AUGMENTATION * max(epochs / SHORT_EPOCHS, 1), 1)
        return strength * LATE_AUGMENTATION if n > (1 - LATE) * net.max_batches else strength

    def measures(self, n: int) -> bool:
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
        return layer.stopbackward == 1  # Larger values assume the cfg's schedule, so are ignored.

    def _is_held_back(self, layer: Layer, n: int) -> bool:
        return False

    def _move_average(self, n: int) -> None:
        """Keep no moving average of the weights: the learning rate's decay has the same effect."""

    def _make_torch_optimizer(self) -> torch.optim.Optimizer:
        members = defaultdict(list)
        for key, parameter in self.parameters.items():
            members[self._owners[key].learning_rate].append(parameter)
        groups = [{"params": parameters, "share": share} for share, parameters in members.items()]
        return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=self.is_fused)
