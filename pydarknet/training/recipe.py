"""Training recipes, which choose the loss, optimiser, schedule and augmentation strength."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch

from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.model.cfg import NET
from pydarknet.model.graph import Graph
from pydarknet.network import Network
from pydarknet.runtime.devices import Precision
from pydarknet.training import schedule
from pydarknet.training.loss import Loss
from pydarknet.training.optimizer import Optimizer
from pydarknet.training.overrides import Overrides, effective_graph, own_batch


class Recipe:
    """Darknet's training recipe, which follows the cfg.

    Other recipes subclass it. `graph` has the run's options applied, and `images` is the number of
    training images.
    """

    name = "darknet"
    if_diverged = "Lower learning_rate, or raise burn_in."
    if_slow = "--recipe fast, fewer --iterations or --epochs"
    always_validates = False
    """Whether it holds out validation images even from a .data file, which Darknet would not."""
    copies_of_weights = 6
    """How many weight-sized buffers training needs, for the memory estimate.

    It counts the gradients, the optimiser's state and checkpoints that are being written.
    """

    def __init__(self, graph: Graph, overrides: Overrides | None = None, images: int = 1) -> None:
        self.graph = graph
        self.images = images
        self.overrides = overrides or Overrides()
        self.sizes = schedule.Sizes(graph, self.overrides.seed or 0)
        self.fitness = "map" if graph.heads else "top1"
        """The name of the validation score that selects the `_best` weights."""

    @classmethod
    def plan(
        cls,
        given: Graph,
        classes: int,
        overrides: Overrides,
        samples: Sequence[Sample],
        *,
        epochs: float | None,
        is_pretrained: bool,
    ) -> Self:
        """The recipe for a run on these training images, with the user's cfg and options."""
        last = max((layer.index for layer in given.layers if layer.stored()), default=0)
        if (overrides.freeze or 0) > last:
            raise DarknetError(
                f"--freeze leaves nothing to train: for {given.origin}, {last} at most."
            )
        if epochs:
            batch = cls._batch(given, overrides)
            overrides = replace(overrides, iterations=math.ceil(epochs * len(samples) / batch))
        overrides = cls._completed(given, overrides, samples, is_pretrained)
        graph = effective_graph(given, classes, overrides)
        return cls(cls._scheduled(graph, overrides), overrides, len(samples))

    def applied_to(self, graph: Graph) -> Graph:
        """Apply this run's options to another graph with the same classes, such as a pruned one."""
        return self._scheduled(
            effective_graph(graph, graph.classes, self.overrides), self.overrides
        )

    def for_graph(self, graph: Graph) -> Self:
        """A copy of this recipe for an edited graph, such as one with more subdivisions."""
        overrides = self.overrides
        if graph.net.subdivisions != self.graph.net.subdivisions:
            overrides = replace(overrides, subdivisions=graph.net.subdivisions)
        return type(self)(graph, overrides, self.images)

    @classmethod
    def usual_precision(cls, device: torch.device) -> Precision:
        """The precision to train in on a device, where the user has chosen none."""
        return "fp32"

    @classmethod
    def _batch(cls, given: Graph, overrides: Overrides) -> int:
        return overrides.batch or own_batch(given)[0]

    @classmethod
    def _completed(
        cls, given: Graph, overrides: Overrides, samples: Sequence[Sample], is_pretrained: bool
    ) -> Overrides:
        """The options, with the recipe's own choices where the user made none."""
        return overrides

    @classmethod
    def _scheduled(cls, graph: Graph, overrides: Overrides) -> Graph:
        """The cfg with the learning rate that the recipe will read from it."""
        if overrides.lr:
            graph = graph.edited({NET: {"learning_rate": overrides.lr}})
        schedule.check(graph.net)
        return graph

    @property
    def peak_rate(self) -> float:
        """The learning rate that the schedule scales."""
        return self.graph.net.learning_rate

    def loss(self, network: Network, compile: bool) -> Loss:
        """Create the loss that this recipe trains with."""
        return Loss(network, compile=compile)

    def optimizer(self, network: Network) -> Optimizer:
        """Create the optimiser that this recipe trains with."""
        return Optimizer(network, self.overrides.freeze or 0)

    def augmentation(self, n: int) -> float:
        """The augmentation's strength in iteration n, where 1 is the cfg's."""
        return 1

    def measures(self, n: int) -> bool:
        """Whether accuracy is measured after iteration n."""
        net = self.graph.net
        return n % max(100, 4 * self.images // net.batch) == 0 and n >= net.burn_in
