"""`train --prune`: pruning the least important channels, and reporting the gain and the cost."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.data.loader import Batches, BatchRequest
from pydarknet.data.samples import Sample
from pydarknet.data.training_set import Scenes
from pydarknet.errors import DarknetError
from pydarknet.inference.classifier import Classifier
from pydarknet.inference.detector import Detector
from pydarknet.inference.timing import time_in_turns
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.runtime.distributed import ProcessGroup
from pydarknet.training.checkpoints import Checkpoints
from pydarknet.training.overrides import mini_batch_size
from pydarknet.training.planning import Plan
from pydarknet.training.recipe import Recipe
from pydarknet.training.step import seeded
from pydarknet.training.validation import Scores, validate
from pydarknet.util import progress
from pydarknet.zoo.narrowing import Units

log = logging.getLogger(__name__)
ROUNDS = 10
"""The number of pruning rounds. Channels are ranked anew in each, as those left gain importance."""
IMAGES_PER_ROUND = 64
_TOLERABLE_LOSS = 0.03


def pruned_start(
    original: Weights, share: float, plan: Plan, checkpoints: Checkpoints, group: ProcessGroup
) -> Weights:
    """The pruned weights to fine-tune or, if the run resumes, only the pruned network's graph."""
    recipe = plan.recipe
    narrow = checkpoints.resumed and checkpoints.backup.trained_graph()
    if narrow:
        return Weights(recipe.applied_to(narrow))
    return pruned(original.copy(), share, recipe, plan.samples, group)


def pruned(
    weights: Weights, share: float, recipe: Recipe, samples: Sequence[Sample], group: ProcessGroup
) -> Weights:
    """Remove the least important channels until at most `share` of the FLOPs is left.

    The result needs fine-tuning.
    """
    whole = weights.graph.flops
    units = Units(weights.graph)
    least = units.narrowed(weights, units.choose(np.zeros(units.count), 0)).graph.flops / whole
    if least > share:
        raise DarknetError(
            f"{weights.graph.origin} cannot be pruned below {least + 0.005:.2f} of its arithmetic."
        )
    batches = Batches(Scenes(samples, weights.graph), recipe.overrides.seed or 0)
    for number in progress.track(range(1, ROUNDS + 1), "Pruning", ROUNDS, group.leads):
        units = Units(weights.graph)
        network = Network(weights).to(group.device)
        importance = group.mean(_importance(network, units, recipe, batches, number, group))
        if not importance.isfinite().all():
            raise DarknetError("These weights give a loss that is not finite on this data.")
        is_kept = units.choose(importance.cpu().numpy(), whole * share ** (number / ROUNDS))
        weights = units.narrowed(network.weights(), is_kept)
    log.info(f"Pruned to {weights.graph.flops / whole:.1%} of the arithmetic.")
    return weights


def _importance(
    network: Network,
    units: Units,
    recipe: Recipe,
    batches: Batches,
    round_: int,
    group: ProcessGroup,
) -> Tensor:
    """The Taylor importance of each unit, which is a set of channels that are pruned together.

    It is the squared first-order change in an image's loss if the unit were zero, summed over
    images.
    """
    device = group.device
    graph = network.graph
    size = mini_batch_size(graph, group.size)
    loss = recipe.loss(network.train(), compile=False)
    effects = torch.zeros(size, units.count, device=device)
    total = torch.zeros(units.count, device=device)

    def watch(places: Tensor, _: object, __: object, output: Tensor) -> None:
        values = output.detach()  # A hook that holds its own tensor is never freed.

        def add(gradient: Tensor) -> None:
            effects.index_add_(1, places, (gradient * values).sum((2, 3)))

        if output.requires_grad:
            output.register_hook(add)

    with ExitStack() as stack:
        for layer in graph.layers:
            if layer.mixes_channels or layer.stored():
                places = torch.from_numpy(units.of_layer[layer.index]).to(device)
                hook = network.blocks[layer.index].register_forward_hook(partial(watch, places))
                stack.enter_context(hook)
        starts = range(group.rank * size, IMAGES_PER_ROUND + group.rank * size, size * group.size)
        # Iterations count from 1, so iteration 0 has scenes that training will not see again.
        slots = [range(round_ * 10_000 + n, round_ * 10_000 + n + size) for n in starts]
        requests = (BatchRequest(0, each, graph.size, recipe.augmentation(1)) for each in slots)
        stack.enter_context(seeded(device, batches.seed, 0, round_))
        for batch in stack.enter_context(batches.loading(requests)):
            images, truth = batch.to(device)
            loss(network(images), truth, graph.size).backward()
            total += effects.square().sum(0)
            effects.zero_()
    return total


class Figures(NamedTuple):
    """One model's FLOPs, file size, latency and accuracy, in a `PruningReport`."""

    flops: int
    bytes: int
    milliseconds: float
    """The median latency on this machine, from an image in memory to its result."""
    scores: Scores
    """The validation scores by name. Empty if there are no validation images."""


class PruningReport(NamedTuple):
    """A model's FLOPs, size, latency and accuracy before pruning and after fine-tuning."""

    before: Figures
    after: Figures

    @property
    def warning(self) -> str | None:
        """A warning if accuracy fell by more than 3 points or was not measured, or else None."""
        if not self.before.scores:
            return "There are no validation images, so what pruning cost in accuracy is unknown."
        key, name = ("map", "mAP50") if "map" in self.before.scores else ("top1", "Top-1 accuracy")
        fall = self.before.scores[key] - self.after.scores[key]
        if fall <= _TOLERABLE_LOSS:
            return None
        gentler = (self.after.flops / self.before.flops) ** 0.5
        return (
            f"{name} fell by {100 * fall:.1f} points. Try a gentler share, such as --prune "
            f"{gentler:.2f}, or train for longer."
        )


def compare(models: Sequence[Weights], plan: Plan, device: torch.device) -> PruningReport:
    """Measure the FLOPs, size, latency and accuracy of the original and the pruned model."""
    kind = Detector if models[0].graph.heads else Classifier
    predictors = [kind(weights, device=device) for weights in models]
    times = time_in_turns(predictors, [sample.path for sample in plan.samples])
    figures = [
        Figures(
            flops=weights.graph.flops,
            bytes=20 + 4 * weights.graph.parameters,
            milliseconds=milliseconds,
            scores=validate(weights, plan.validation, device) if plan.validation else {},
        )
        for weights, milliseconds in zip(models, times, strict=True)
    ]
    report = PruningReport(*figures)
    if report.warning:
        log.warning(report.warning)
    return report
