"""From the user's cfg and options to the cfg that is really trained."""

import logging
import math
from dataclasses import asdict, dataclass, replace

import torch

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.cfg import NET
from pydarknet.model.graph import Graph, format_size
from pydarknet.model.layers import Size
from pydarknet.model.levels import Levels
from pydarknet.runtime.devices import free_memory
from pydarknet.training import schedule
from pydarknet.training.distributed import ProcessGroup
from pydarknet.util import limits

log = logging.getLogger(__name__)
_USUAL_BATCH = 64
_USUAL_MINI_BATCH = 4


@dataclass(frozen=True)
class Overrides:
    """What the user asked for beyond the cfg. A checkpoint remembers it."""

    iterations: int | None = None
    batch: int | None = None
    subdivisions: int | None = None
    size: Size | None = None
    seed: int | None = None
    levels: Levels | None = None

    def __post_init__(self) -> None:
        for key, least in {"iterations": 1, "batch": 1, "subdivisions": 1, "seed": 0}.items():
            value = getattr(self, key)
            if value is not None and not least <= value < 2**31:
                raise DarknetError(f"{key} must be from {least} to 2 billion, not {value}.")

    def over(self, earlier: "Overrides") -> "Overrides":
        """These, and the earlier ones wherever these are silent."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return replace(earlier, **given)

    @classmethod
    def between(cls, given: Graph, trained: Graph) -> "Overrides":
        """Those that make the one cfg train as the other did."""
        usual = effective_graph(given, trained.classes, cls(trained.net.max_batches), quiet=True)
        is_advised = given.classes != trained.classes
        unasked = editing.with_advised_length(usual) if is_advised else given
        has_own_length = trained.net.max_batches != unasked.net.max_batches
        return cls(
            iterations=trained.net.max_batches if has_own_length else None,
            batch=trained.net.batch,
            subdivisions=trained.net.subdivisions,
            size=trained.size,
            levels=trained.net.levels,
        )


def effective_graph(graph: Graph, classes: int, overrides: Overrides, quiet: bool = False) -> Graph:
    """The cfg for the data's classes and the user's options. It says what it adapts."""
    if classes != graph.classes:
        if not quiet:
            log.info(
                f"The cfg has {graph.classes} classes and the data {classes}: adapting the heads."
            )
        graph = editing.with_classes(graph, classes)
        graph = editing.with_advised_length(graph)
    if overrides.iterations:
        graph = editing.with_length(graph, overrides.iterations)
    graph = graph.resized(overrides.size)
    graph = editing.with_levels(graph, overrides.levels)
    is_for_testing = graph.net.batch == 1
    graph = _with_batch(graph, overrides)
    if is_for_testing and not quiet:
        log.info(f"The cfg has batch=1, for testing: training with batch={graph.net.batch}.")
    schedule.check(graph.net)
    return graph


def _with_batch(graph: Graph, overrides: Overrides) -> Graph:
    net = graph.net
    own_batch = _USUAL_BATCH
    mini_batch = _USUAL_MINI_BATCH
    if net.batch > 1:
        mini_batch = max(net.batch // net.subdivisions, 1)
        own_batch = min(mini_batch * net.subdivisions, net.batch)
    batch = overrides.batch or own_batch
    limits.enforce(graph.origin, batch, limits.BATCH, "images in a batch")
    subdivisions = overrides.subdivisions or _fewest_subdivisions(batch, mini_batch)
    if batch % subdivisions:
        raise DarknetError(f"subdivisions={subdivisions} must divide batch={batch}.")
    changes: dict[str, object] = {"batch": batch, "subdivisions": subdivisions}
    if batch != own_batch:
        changes["learning_rate"] = net.learning_rate * batch / own_batch
    return graph.edited({NET: changes})


def _fewest_subdivisions(batch: int, most_images: int) -> int:
    return batch // next(n for n in range(min(batch, most_images), 0, -1) if batch % n == 0)


def mini_batch_size(graph: Graph, processes: int) -> int:
    """Each process runs as many mini-batches as the next, so they may be smaller than the cfg's."""
    net = graph.net
    count = math.lcm(net.subdivisions, processes)
    if net.batch % count:
        raise DarknetError(
            f"batch={net.batch} cannot be shared evenly by {processes} processes with "
            f"subdivisions={net.subdivisions}. Make it a multiple of {count}."
        )
    return net.batch // count


def subdivisions_that_fit(graph: Graph, group: ProcessGroup, dtype: torch.dtype) -> int:
    """The cfg's subdivisions, or more if a mini-batch at the largest size would not fit."""
    size = schedule.Sizes(graph, seed=0).largest
    # Backward needs each convolution's output before and after its norm and activation.
    per_image = 3 * graph.resized(size).activation_bytes * dtype.itemsize // 4
    copies = 6 if group.size == 1 else 7  # Of the weights. Processes exchange theirs in buckets.
    free = free_memory(group.device)
    if group.device.type != "cuda":
        free //= group.local_size
    room = int(0.9 * free - copies * 4 * graph.parameters) // per_image
    if room < 1:
        raise DarknetError(
            f"One image at {format_size(size)} needs about {per_image / 1e9:.1f} GB to train, and "
            f"{free / 1e9:.1f} GB are free on {group.device}. Use a smaller --size, or "
            "--precision bf16."
        )
    mini_batch = mini_batch_size(graph, group.size)
    if room >= mini_batch:
        return graph.net.subdivisions
    raised = group.size * _fewest_subdivisions(graph.net.batch // group.size, room)
    log.warning(
        f"{mini_batch} images at {format_size(size)} would not fit in the {free / 1e9:.1f} GB that "
        f"are free: raising subdivisions to {raised}."
    )
    return raised
