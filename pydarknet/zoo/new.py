"""`new`: a cfg from a base and a user's options. Its header remembers the base."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.cfg import NET, Cfg
from pydarknet.model.graph import Anchors, Graph, SizeLike
from pydarknet.model.layers.heads import OVERLAPS, Yolo
from pydarknet.model.levels import LevelsLike
from pydarknet.util import files
from pydarknet.util.locating import Locator
from pydarknet.zoo.architecture import Architecture, interpolate
from pydarknet.zoo.inserting import Insertion, with_insertions
from pydarknet.zoo.loading import is_stock_name, load_graph
from pydarknet.zoo.scales import with_scales
from pydarknet.zoo.stock import DESIGNS, STOCK

_BASE = re.compile(r"^# pydarknet base: (.+?)\s*$", re.MULTILINE)
_NEEDS = "# This model needs pydarknet: it has sections or keys that C Darknet lacks.\n"


def new_cfg(
    base: files.PathLike,
    architecture: Architecture | None = None,
    *,
    insert: Sequence[Insertion] = (),
    classes: int | None = None,
    size: SizeLike | None = None,
    channels: int | None = None,
    levels: LevelsLike | None = None,
    anchors: int | Anchors | None = None,
    masks: Sequence[int] | None = None,
    fit_anchors: Callable[[Graph, Sequence[int]], Anchors] | None = None,
    box_loss: str | None = None,
    class_loss: bool = True,
) -> str:
    """Generate a cfg's text from `base`, with the options of `pydarknet new` applied.

    `anchors` is their sizes, or how many there are to be. Then `fit_anchors` finds them, given
    each head's count, or else they are interpolated from the base's. Unasked, the base's stay,
    since its pretrained weights do best with them.
    """
    architecture = architecture or Architecture()
    graph = load_graph(base)
    is_design = is_stock_name(base) and str(base) in DESIGNS
    if architecture.changes().keys() - (set() if is_design else {"scales"}):
        name = str(base) if is_stock_name(base) else f"the file {base}"
        graph = Graph(architecture.build(name))
    graph = graph.resized(size)
    if architecture.scales is not None:
        graph = with_scales(graph, architecture.scales)
    graph = with_insertions(graph, insert)
    graph = editing.with_levels(graph, levels)
    if channels:
        graph = graph.edited({NET: {"channels": channels}})
    if classes:
        graph = editing.with_classes(graph, classes)
        graph = editing.with_advised_length(graph)
    if anchors or masks:
        if not isinstance(anchors, Sequence):
            count = anchors or sum(masks or graph.anchors_per_head)
            usual = graph.anchors_per_head if count == sum(graph.anchors_per_head) else None
            masks = list(map(len, editing.deal_anchors(count, len(graph.heads), masks or usual)))
            anchors = (
                fit_anchors(graph, masks) if fit_anchors else interpolate(graph.anchors, count)
            )
        graph = editing.with_anchors(graph, anchors, masks)
    if box_loss:
        graph = _with_box_loss(graph, box_loss)
    if not class_loss:
        graph = _without_class_loss(graph)
    return _with_header(graph, str(base))


def base_of(cfg: Cfg) -> str | Path | None:
    """The stock name or the cfg file that `new` started from, if that is still there."""
    match = _BASE.search(cfg.text)
    if match is None:
        return None
    return match[1] if match[1] in STOCK else Locator(Path(cfg.origin)).find(match[1], line=1)


def _with_box_loss(graph: Graph, kind: str) -> Graph:
    """Set each head's box loss, and rescale its weight: IoU gradients are about ten times mse's."""
    changes: dict[int, dict[str, object]] = {}
    for head in _yolo_heads(graph):
        changes[head.index] = {"iou_loss": kind}
        if (kind in OVERLAPS) != (head.iou_loss in OVERLAPS):
            changes[head.index]["iou_normalizer"] = 0.07 if kind in OVERLAPS else 0.75
    return graph.edited(changes)


def _without_class_loss(graph: Graph) -> Graph:
    if graph.classes != 1:
        raise DarknetError(
            f"--no-class-loss is for one class, not {graph.classes}: add --classes 1."
        )
    return graph.edited({head.index: {"class_loss": 0} for head in _yolo_heads(graph)})


def _yolo_heads(graph: Graph) -> list[Yolo]:
    heads = []
    for head in graph.heads:
        if not isinstance(head, Yolo):
            raise head.error(f"the loss options are for [yolo] heads, not [{head.kind}].")
        heads.append(head)
    return heads


def _with_header(graph: Graph, base: str) -> str:
    """The cfg's text under lines that name its base, and say if it needs pydarknet."""
    text = graph.cfg.text.replace(_NEEDS, "")
    needs = _NEEDS if graph.needs_pydarknet else ""
    if _BASE.search(text):
        return needs + text
    return f"# pydarknet base: {' '.join(base.splitlines())}\n{needs}\n{text}"
