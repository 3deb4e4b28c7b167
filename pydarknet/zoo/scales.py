"""Giving any detector a finer scale, and giving heads anchors that suit their strides."""

import math
from collections.abc import Sequence

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Anchors, Graph, by_area, finest_first
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.heads import Head, MaskedHead
from pydarknet.model.layers.joins import Route
from pydarknet.zoo.writer import Output, Writer

FINEST_STRIDE = 4
LEAST_CELLS = 1.5
"""The smallest box that suits a head, in its cells. Published networks' anchors start there."""
_LEAST_WIDTH = 16


def stride_of(graph: Graph, head: Head) -> int:
    """How many of the input's pixels one of a head's cells spans."""
    return round(graph.image.width / head.shape.width)


def finest_stride(graph: Graph) -> int:
    """The stride of a detector's finest head."""
    return min(stride_of(graph, head) for head in graph.heads)


def usual_anchors(stride: int, count: int = 3) -> list[tuple[float, float]]:
    """Square anchors that suit a stride, from its smallest box up towards the next stride's."""
    sides = [round(LEAST_CELLS * stride * 2 ** (step / count)) for step in range(count)]
    return [(side, side) for side in sides]


def with_finer_anchors(by_head: Sequence[Anchors], stride: int) -> list[Anchors]:
    """Each head's anchors, finest first, once a head at half of `stride` comes before them.

    An anchor smaller than a cell grows, or it would take the boxes that the new head is for.
    """
    finest, *others = by_head
    usual = usual_anchors(stride, len(finest))
    kept = [a if math.prod(a) >= stride**2 else b for a, b in zip(finest, usual, strict=True)]
    return [usual_anchors(stride // 2), kept, *others]


def pooled(by_head: Sequence[Anchors]) -> tuple[Anchors, list[list[int]]]:
    """Heads' anchors as a cfg gives them: one list without repeats, and each head's mask."""
    anchors = by_area(dict.fromkeys(anchor for own in by_head for anchor in own))
    return anchors, [[anchors.index(anchor) for anchor in own] for own in by_head]


def anchors_by_head(graph: Graph) -> list[Anchors]:
    """Each head's anchors in network pixels, finest head first."""
    return [graph.anchors_of(head) for head in finest_first(graph.heads)]


def with_anchors_by_head(graph: Graph, by_head: Sequence[Anchors]) -> Graph:
    """Set each head's anchors, finest head first. Those that no head uses leave the cfg."""
    if not all(isinstance(head, MaskedHead) for head in graph.heads):
        anchors: Anchors = [anchor for own in by_head for anchor in own]
        return editing.with_anchors(graph, anchors, list(map(len, by_head)))
    anchors, masks = pooled(by_head)
    changes: dict[int, dict[str, object]] = {}
    for head, mask in zip(finest_first(graph.heads), masks, strict=True):
        changes[head.index] = {"mask": mask, "anchors": anchors, "num": len(anchors)}
        if len(mask) != len(head.slots):
            changes[graph.head_convolution(head).index] = {"filters": len(mask) * head.fields}
    return graph.edited(changes)


def can_go_finer(graph: Graph) -> bool:
    """Whether `with_finer_scale` can add a head to this network."""
    return (
        bool(graph.heads)
        and all(isinstance(head, MaskedHead) for head in graph.heads)
        and all(isinstance(graph.layers[i], Convolutional) and i > 0 for i in graph.results)
        and finest_stride(graph) >= 2 * FINEST_STRIDE
        and _finer_map(graph) is not None
    )


def with_scales(graph: Graph, scales: int) -> Graph:
    """Add finer scales until the network has so many heads."""
    while len(graph.heads) < scales and can_go_finer(graph):
        graph = with_finer_scale(graph)
    if len(graph.heads) != scales:
        raise DarknetError(
            f"{graph.origin} cannot have {scales} scales. A cfg file keeps its heads, and gains "
            f"finer [yolo] ones down to stride {FINEST_STRIDE}, where its backbone has such maps."
        )
    return graph


def with_finer_scale(graph: Graph) -> Graph:
    """Append a top-down neck and a head at half the finest stride. No other layer changes."""
    stride = finest_stride(graph)
    by_head = with_finer_anchors(anchors_by_head(graph), stride)
    neighbour = graph.head_convolution(finest_first(graph.heads)[0])
    features = _output(graph.layers[neighbour.sources[0]])
    detail = _finer_map(graph)
    assert detail is not None

    cfg = Writer(_neck_activation(graph, neighbour))
    cfg.count = len(graph.layers)
    cfg.heading(f"Neck, top-down, stride {stride // 2}")
    width = max(features.channels // 32 * 8, _LEAST_WIDTH)
    coarse = cfg.upsample(cfg.conv(features, width, 1))
    x = cfg.conv(cfg.route(coarse, _output(detail)), 2 * width, 3)
    last = graph.heads[-1]  # Darknet reads the settings of augmentation and NMS from the last head.
    x = cfg.bare_conv(x, len(by_head[0]) * last.fields, neighbour.activation)
    settings: dict[str, object] = {key: entry.value for key, entry in last.section.entries.items()}
    own = {"mask": list(range(len(by_head[0]))), "anchors": by_head[0], "num": len(by_head[0])}
    cfg.add(last.kind, x, **settings | own)

    text = graph.cfg.text
    newline = "\r\n" if "\r\n" in text else "\n"
    added = "\n".join(["\n", *cfg.paragraphs]).replace("\n", newline)
    return with_anchors_by_head(Graph(Cfg(text.rstrip() + added, graph.origin)), by_head)


def _output(layer: Layer) -> Output:
    return Output(layer.index, layer.shape.channels)


def _finer_map(graph: Graph) -> Layer | None:
    """The backbone's last layer with twice the finest head's resolution, if it has one."""
    finest = finest_first(graph.heads)[0]
    wanted = 2 * finest.shape.height, 2 * finest.shape.width
    found = None
    for layer in graph.layers[: graph.heads[0].index]:
        if layer.shape[1:] == wanted and not isinstance(layer, Route):
            found = layer
    return found


def _neck_activation(graph: Graph, head_convolution: Convolutional) -> str:
    """The activation of the last layer before a head that has a batch norm and is not linear."""
    for layer in reversed(graph.layers[: head_convolution.index]):
        if isinstance(layer, Convolutional) and layer.normalized and layer.activation != "linear":
            return layer.activation
    return "leaky"
