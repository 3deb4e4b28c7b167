"""Applying the user's training options, such as batch, size and iterations, to a cfg."""

import logging
import math
from dataclasses import asdict, dataclass, replace

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.cfg import NET
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.levels import Levels
from pydarknet.util import limits

log = logging.getLogger(__name__)
_USUAL_BATCH = 64
_USUAL_MINI_BATCH = 4
_LEAST = {"iterations": 1, "batch": 1, "subdivisions": 1, "seed": 0, "freeze": 0, "patience": 0}


@dataclass(frozen=True)
class Overrides:
    """The training options that override the cfg, or None where unset. Checkpoints store them."""

    iterations: int | None = None
    batch: int | None = None
    subdivisions: int | None = None
    size: Size | None = None
    seed: int | None = None
    levels: Levels | None = None
    recipe: str | None = None
    lr: float | None = None
    freeze: int | None = None
    patience: int | None = None
    tensorboard: str | None = None
    precision: str | None = None
    known_classes: int | None = None
    """With `--add-classes`, how many the weights had. `freeze` is then how many layers they had."""
    has_extra_loss: bool | None = None
    """Whether the run has an `extra_loss`. A checkpoint cannot store the function itself."""
    always_validates: bool | None = None
    """Whether validation images are held out even from a .data file.

    The recipe decides when the run begins. It is stored so that resuming never changes the split.
    """
    keeps_groups: bool | None = None
    """Whether video frames and augmented copies are held out in groups, as in every new run."""

    def __post_init__(self) -> None:
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise DarknetError(f"lr must be a number above 0, not {self.lr}.")
        for key, least in _LEAST.items():
            value = getattr(self, key)
            if value is not None and not least <= value < 2**31:
                raise DarknetError(f"{key} must be from {least} to 2 billion, not {value}.")

    def over(self, earlier: "Overrides") -> "Overrides":
        """Merge these options with a resumed run's `earlier` ones, which fill in those unset."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        if self.recipe and self.recipe != (earlier.recipe or "darknet"):
            given.setdefault("lr", None)  # One recipe's rate means nothing to the other.
        if earlier.has_extra_loss and not self.has_extra_loss:
            raise DarknetError(
                "This run was trained with an extra_loss, which its checkpoint cannot hold. Resume "
                "it from Python with that extra_loss, or start a new run from its weights with "
                "--clear."
            )
        return replace(earlier, **given)


def effective_graph(graph: Graph, classes: int, overrides: Overrides) -> Graph:
    """Adapt a cfg to the data's number of classes and the user's options, logging key changes."""
    if classes != graph.classes:
        log.info(f"The cfg has {graph.classes} classes and the data {classes}: adapting the heads.")
        graph = editing.with_classes(graph, classes)
        graph = editing.with_advised_length(graph)
    if overrides.iterations:
        graph = editing.with_length(graph, overrides.iterations)
    graph = _resized(graph, overrides.size)
    graph = editing.with_levels(graph, overrides.levels)
    is_for_testing = graph.net.batch == 1
    graph = _with_batch(graph, overrides)
    if is_for_testing:
        log.info(f"The cfg has batch=1, for testing: training with batch={graph.net.batch}.")
    return graph


def own_batch(graph: Graph) -> tuple[int, int]:
    """A cfg's batch and mini-batch sizes, or 64 and 4 if it has batch=1 for testing."""
    net = graph.net
    if net.batch == 1:
        return _USUAL_BATCH, _USUAL_MINI_BATCH
    mini_batch = max(net.batch // net.subdivisions, 1)
    return min(mini_batch * net.subdivisions, net.batch), mini_batch


def _resized(graph: Graph, size: Size | None) -> Graph:
    """Set a graph's input size, and scale a classifier's `min_crop` and `max_crop` with it."""
    resized = graph.resized(size)
    ratio = max(resized.size) / max(graph.size)
    crops = {key: getattr(graph.net, key) for key in ("min_crop", "max_crop")}
    scaled = {key: round(value * ratio) for key, value in crops.items() if value}
    return resized if graph.heads else resized.edited({NET: scaled})


def _with_batch(graph: Graph, overrides: Overrides) -> Graph:
    usual_batch, mini_batch = own_batch(graph)
    batch = overrides.batch or usual_batch
    limits.enforce(graph.origin, batch, limits.BATCH, "images in a batch")
    subdivisions = overrides.subdivisions or fewest_subdivisions(batch, mini_batch)
    if batch % subdivisions:
        raise DarknetError(f"subdivisions={subdivisions} must divide batch={batch}.")
    changes: dict[str, object] = {"batch": batch, "subdivisions": subdivisions}
    if batch != usual_batch:
        changes["learning_rate"] = graph.net.learning_rate * batch / usual_batch
    return graph.edited({NET: changes})


def fewest_subdivisions(batch: int, most_images: int) -> int:
    """The fewest subdivisions that split a batch into equal mini-batches of up to `most_images`."""
    return batch // next(n for n in range(min(batch, most_images), 0, -1) if batch % n == 0)


def mini_batch_size(graph: Graph, processes: int) -> int:
    """The number of images in a mini-batch, when `processes` share each batch.

    Every process runs the same number of mini-batches, so they may be smaller than the cfg's.
    """
    net = graph.net
    count = math.lcm(net.subdivisions, processes)
    if net.batch % count:
        raise DarknetError(
            f"batch={net.batch} cannot be shared evenly by {processes} processes with "
            f"subdivisions={net.subdivisions}. Make it a multiple of {count}."
        )
    return net.batch // count
