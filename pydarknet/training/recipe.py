"""From the user's cfg and options to the cfg that is really trained."""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.graph import Graph, format_size
from pydarknet.model.layers import Size
from pydarknet.training import schedule
from pydarknet.util import limits

log = logging.getLogger(__name__)
_USUAL_BATCH, _USUAL_MINI_BATCH = 64, 4


@dataclass
class Overrides:
    """What the user asked for beyond the cfg. A checkpoint remembers it."""

    iterations: int | None = None
    batch: int | None = None
    subdivisions: int | None = None
    size: Size | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for key, least in {"iterations": 1, "batch": 1, "subdivisions": 1, "seed": 0}.items():
            if (value := getattr(self, key)) is not None and not least <= value < 2**31:
                raise DarknetError(f"{key} must be from {least} to 2 billion, not {value}.")

    def over(self, earlier: dict) -> "Overrides":
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return Overrides(**(earlier | given))


def effective_graph(graph: Graph, classes: int, overrides: Overrides) -> Graph:
    if classes != graph.classes:
        log.info(f"The cfg has {graph.classes} classes and the data {classes}: adapting the heads.")
        graph = Graph(editing.with_advised_length(Graph(editing.with_classes(graph, classes))))
    if overrides.iterations:
        graph = Graph(editing.with_length(graph, overrides.iterations))
    graph = _with_batch(graph.resized(overrides.size), overrides)
    schedule.check(graph.net)
    return graph


def _with_batch(graph: Graph, overrides: Overrides) -> Graph:
    net = graph.net
    if net.batch == 1:
        own, mini = _USUAL_BATCH, _USUAL_MINI_BATCH
        log.info(f"The cfg has batch=1, for testing: training with batch={overrides.batch or own}.")
    else:
        mini = max(net.batch // net.subdivisions, 1)
        own = net.batch // net.subdivisions * net.subdivisions or net.batch
    batch = overrides.batch or own
    limits.enforce(graph.cfg.origin, batch, limits.BATCH, "images in a batch")
    subdivisions = overrides.subdivisions or _fewest_subdivisions(batch, mini)
    if batch % subdivisions:
        raise DarknetError(f"subdivisions={subdivisions} must divide batch={batch}.")
    changes: dict[str, object] = {"batch": batch, "subdivisions": subdivisions}
    if batch != own:
        changes["learning_rate"] = net.learning_rate * batch / own
    return Graph(graph.cfg.edited({-1: changes}))


def _fewest_subdivisions(batch: int, most_images: int) -> int:
    return batch // next(n for n in range(min(batch, most_images), 0, -1) if batch % n == 0)


def subdivisions_that_fit(graph: Graph, device: torch.device, dtype: torch.dtype) -> int:
    """The cfg's subdivisions, or more if a mini-batch at the largest size would not fit."""
    net, size = graph.net, schedule.Sizes(graph, 0).largest
    # Backward needs each convolution's output before and after its norm and activation.
    per_image = 3 * graph.resized(size).activation_bytes * dtype.itemsize // 4
    free = free_memory(device)
    room = int(0.9 * free - 6 * 4 * graph.parameters) // per_image
    if room < 1:
        raise DarknetError(
            f"One image at {format_size(size)} needs about {per_image / 1e9:.1f} GB to train, and "
            f"{free / 1e9:.1f} GB are free on {device}. Use a smaller --size, or --precision bf16."
        )
    if room >= net.batch // net.subdivisions:
        return net.subdivisions
    raised = _fewest_subdivisions(net.batch, room)
    log.warning(
        f"{net.batch // net.subdivisions} images at {format_size(size)} would not fit in the "
        f"{free / 1e9:.1f} GB that are free: raising subdivisions to {raised}."
    )
    return raised


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container's limit, where there is one.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(free, limit - psutil.Process().memory_info().rss)
    return free
