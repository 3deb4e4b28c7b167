"""From the user's cfg and options to the cfg that is really trained."""

import logging
import math
from dataclasses import asdict, dataclass, replace

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.cfg import NET
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.levels import Levels
from pydarknet.training import schedule
from pydarknet.util import limits

log = logging.getLogger(__name__)
_USUAL_BATCH = 64
_USUAL_MINI_BATCH = 4
_LEAST = {"iterations": 1, "batch": 1, "subdivisions": 1, "seed": 0, "freeze": 0, "patience": 0}


@dataclass(frozen=True)
class Overrides:
    """What the user asked for beyond the cfg. A checkpoint remembers it."""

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

    def __post_init__(self) -> None:
        if self.recipe not in (None, "darknet", "fast"):
            raise DarknetError(f"A recipe is darknet or fast, not {self.recipe}.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise DarknetError(f"lr must be a number above 0, not {self.lr}.")
        for key, least in _LEAST.items():
            value = getattr(self, key)
            if value is not None and not least <= value < 2**31:
                raise DarknetError(f"{key} must be from {least} to 2 billion, not {value}.")

    def over(self, earlier: "Overrides") -> "Overrides":
        """These, and the earlier ones wherever these are silent."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        if self.recipe and self.recipe != (earlier.recipe or "darknet"):
            given.setdefault("lr", None)  # One recipe's rate means nothing to the other.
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
    graph = _resized(graph, overrides.size)
    graph = editing.with_levels(graph, overrides.levels)
    is_for_testing = graph.net.batch == 1
    graph = _with_batch(graph, overrides)
    if is_for_testing and not quiet:
        log.info(f"The cfg has batch=1, for testing: training with batch={graph.net.batch}.")
    if overrides.recipe != "fast":
        if overrides.lr:
            graph = graph.edited({NET: {"learning_rate": overrides.lr}})
        schedule.check(graph.net)
    return graph


def _resized(graph: Graph, size: Size | None) -> Graph:
    """A classifier's crops are in pixels, and follow its size."""
    resized = graph.resized(size)
    ratio = max(resized.size) / max(graph.size)
    crops = {key: getattr(graph.net, key) for key in ("min_crop", "max_crop")}
    scaled = {key: round(value * ratio) for key, value in crops.items() if value}
    return resized if graph.heads else resized.edited({NET: scaled})


def _with_batch(graph: Graph, overrides: Overrides) -> Graph:
    net = graph.net
    own_batch = _USUAL_BATCH
    mini_batch = _USUAL_MINI_BATCH
    if net.batch > 1:
        mini_batch = max(net.batch // net.subdivisions, 1)
        own_batch = min(mini_batch * net.subdivisions, net.batch)
    batch = overrides.batch or own_batch
    limits.enforce(graph.origin, batch, limits.BATCH, "images in a batch")
    subdivisions = overrides.subdivisions or fewest_subdivisions(batch, mini_batch)
    if batch % subdivisions:
        raise DarknetError(f"subdivisions={subdivisions} must divide batch={batch}.")
    changes: dict[str, object] = {"batch": batch, "subdivisions": subdivisions}
    if batch != own_batch:
        changes["learning_rate"] = net.learning_rate * batch / own_batch
    return graph.edited({NET: changes})


def fewest_subdivisions(batch: int, most_images: int) -> int:
    """That divide a batch evenly into mini-batches of at most so many images."""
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
