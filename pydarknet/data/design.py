"""`new --data`: the scales and anchors that a data set's boxes need, and advice when they lack."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydarknet.data import anchors as fitting
from pydarknet.data.formats import reader_for
from pydarknet.data.samples import Sample, all_labels, extents_of
from pydarknet.errors import DarknetError, quote
from pydarknet.model.cfg import Cfg, format_value
from pydarknet.model.graph import Anchors, Graph, finest_first, format_size
from pydarknet.util import files
from pydarknet.zoo import scales
from pydarknet.zoo.architecture import Architecture
from pydarknet.zoo.loading import load_graph
from pydarknet.zoo.new import new_cfg

log = logging.getLogger(__name__)
_NOTABLE = 0.1
"""The share of the boxes that is worth a scale."""
_LEAST_IOU = 0.25
"""An anchor serves a box that it overlaps by this much: one with half or twice its sides."""
_MOST_UNSERVED = 0.25
"""The share of a head's boxes that its pretrained anchors may fail to serve, and still be kept."""
_SIZE_STEP = 32


class Boxes:
    """A data set's boxes, as large as a network sees them."""

    def __init__(self, samples: Sequence[Sample], graph: Graph) -> None:
        self.extents = extents_of(list(samples), graph.size, graph.net.letter_box)
        """Each box's width and height, in network pixels."""
        self._sizes = np.sqrt(self.extents.prod(1))
        self._classes = all_labels(samples)[:, 0].astype(int)

    def share_below(self, pixels: float) -> float:
        """The share of the boxes with less area than a square of this side."""
        return float(np.mean(self._sizes < pixels))

    def too_small_for(self, stride: float) -> bool:
        """Whether they need a finer head than one of this stride.

        They do if a tenth of them are below what suits it. mAP weighs rare classes like the rest,
        so they also do if, in the mean over classes, a tenth are smaller than one cell.
        """
        counts = np.bincount(self._classes)
        lost = np.bincount(self._classes, self._sizes < stride)[counts > 0] / counts[counts > 0]
        return max(self.share_below(scales.LEAST_CELLS * stride), lost.mean()) > _NOTABLE


def designed_cfg(
    base: files.PathLike,
    data: files.PathLike,
    architecture: Architecture | None = None,
    *,
    classes: int | None = None,
    **options: Any,
) -> str:
    """The text of `new_cfg`, with a data set's classes, and scales and anchors for its boxes.

    Scales, anchors and masks that the caller gives are left as given. It logs what it chose.
    """
    original = load_graph(base, warn=False)
    reader = reader_for(data, classifier=not original.heads)
    known = reader.classes() or classes
    if known is None:
        raise DarknetError(f"{data} does not say how many classes it has. Add --classes.")
    if classes not in (None, known):
        raise DarknetError(f"{data} has {known} classes, not the {classes} of --classes.")

    def samples_for(graph: Graph) -> list[Sample]:
        samples = fitting.training_samples(reader, graph.net.levels, needs_sizes=True)
        if not len(all_labels(samples)):
            raise DarknetError(f"{data} has no training boxes to design for.")
        return samples

    def fit_anchors(graph: Graph, counts: Sequence[int]) -> Anchors:
        return fitting.fit_by_head(graph, Boxes(samples_for(graph), graph).extents, counts)

    text = new_cfg(base, architecture, classes=known, fit_anchors=fit_anchors, **options)
    if options.get("anchors") or options.get("masks") or not original.heads:
        return text
    plain = graph = Graph(Cfg(text, str(base)))
    samples = samples_for(graph)
    boxes = Boxes(samples, graph)
    if architecture is None or architecture.scales is None:
        graph = _with_needed_scales(graph, boxes)
    graph = _with_suited_anchors(graph, boxes, new_heads=len(graph.heads) - len(original.heads))
    _report(plain, graph, boxes, samples)
    return graph.cfg.text


def advice(graph: Graph, samples: Sequence[Sample], data: files.PathLike) -> str | None:
    """What to do, as a command if there is one, when the boxes are too small for a network."""
    if not (graph.heads and len(all_labels(samples))):
        return None
    boxes = Boxes(samples, graph)
    stride = scales.finest_stride(graph)
    if not boxes.too_small_for(stride):
        return None
    problem = f"Many boxes are too small for {graph.origin}: {_smallness(graph, boxes)}."
    if not scales.can_go_finer(graph):
        return f"{problem} {_larger_size(graph, boxes, samples)}"
    command = (
        f"pydarknet new {quote(graph.origin)} finer.cfg --data {quote(str(data))} "
        f"--size {format_size(graph.size)}"
    )
    return f"{problem} For a cfg with the scales that they need, run: {command}"


def _with_needed_scales(graph: Graph, boxes: Boxes) -> Graph:
    while boxes.too_small_for(scales.finest_stride(graph)) and scales.can_go_finer(graph):
        graph = scales.with_finer_scale(graph)
    return graph


def _with_suited_anchors(graph: Graph, boxes: Boxes, new_heads: int) -> Graph:
    """Fit the anchors of the finest `new_heads` heads, and of others whose own do not serve."""
    present = scales.anchors_by_head(graph)
    shares = fitting.shares_of_heads(boxes.extents, present)
    chosen = []
    for number, (own, share) in enumerate(zip(present, shares, strict=True)):
        unserved = np.sum(fitting.best_ious(share, own) < _LEAST_IOU)
        is_kept = number >= new_heads and unserved <= _MOST_UNSERVED * len(share)
        chosen.append(own if is_kept else fitting.fitted(share, len(own)) or own)
    if chosen == present and not _has_orphans(graph, boxes):
        return graph
    return scales.with_anchors_by_head(graph, chosen)


def _has_orphans(graph: Graph, boxes: Boxes) -> bool:
    """Whether some box's best anchor is in no mask, so that training takes it for background."""
    listed = {anchor for head in graph.heads for anchor in head.all_anchors}
    unused = listed - {anchor for head in graph.heads for anchor in head.own_anchors}
    if not unused:
        return False
    best_used = fitting.best_ious(boxes.extents, graph.anchors)
    return bool(np.any(fitting.best_ious(boxes.extents, list(unused)) > best_used))


def _report(plain: Graph, graph: Graph, boxes: Boxes, samples: Sequence[Sample]) -> None:
    """Log the scales and anchors that were chosen, their cost, and any better size."""
    added = len(graph.heads) - len(plain.heads)
    scale = "a finer scale" if added == 1 else f"{added} finer scales"
    if added:
        log.info(f"Added {scale}, since {_smallness(plain, boxes)}.")
    by_head = scales.anchors_by_head(graph)
    before = scales.anchors_by_head(plain)
    shares = fitting.shares_of_heads(boxes.extents, by_head)
    for head, own, share in zip(finest_first(graph.heads), by_head, shares, strict=True):
        log.info(
            f"Stride {scales.stride_of(graph, head)} has {len(share) / len(boxes.extents):.0%} of "
            f"the boxes, and {'keeps' if own in before else 'gets'} the anchors "
            f"{format_value(own)}."
        )
    cost = f"It costs {graph.flops / 1e9:.3g} BFLOPs and {graph.parameters:,} parameters"
    if added:
        log.info(
            f"{cost}: {graph.flops / plain.flops:.2f} and "
            f"{graph.parameters / plain.parameters:.2f} times those of --scales {len(plain.heads)}."
        )
    else:
        log.info(f"{cost}, with no scale added.")

    pictures = _picture_size(samples)
    if boxes.too_small_for(scales.finest_stride(graph)):
        remedy = _larger_size(graph, boxes, samples)
        log.warning(f"Many boxes are still too small: {_smallness(graph, boxes)}. {remedy}")
    elif 4 * math.prod(pictures) <= math.prod(graph.size):
        smaller = _rounded_up(pictures)
        log.info(
            f"The pictures are about {format_size(pictures)}, and are enlarged to "
            f"{format_size(graph.size)}. For speed at some cost in accuracy, design again with "
            f"--size {format_size(smaller)}."
        )


def _smallness(graph: Graph, boxes: Boxes) -> str:
    stride = scales.finest_stride(graph)
    least = scales.LEAST_CELLS * stride
    return (
        f"at {format_size(graph.size)}, {boxes.share_below(least):.0%} of the boxes are under the "
        f"{least:g} pixels that stride {stride} needs"
    )


def _larger_size(graph: Graph, boxes: Boxes, samples: Sequence[Sample]) -> str:
    """Advice on the least input size, of up to twice the sides, that would suit the boxes."""
    stride = scales.finest_stride(graph)
    width, height = graph.size
    for factor in (1.25, 1.5, 2):
        if not boxes.too_small_for(stride / factor):
            size = _rounded_up((width * factor, height * factor))
            cost = math.prod(size) / math.prod(graph.size)
            return f"--size {format_size(size)} would suit them, at {cost:.1f} times the cost."
    if math.prod(_picture_size(samples)) > 4 * width * height:
        return "The pictures are far larger: train on crops of them, and detect with --tile."
    return "They need a --size with more than twice these sides."


def _picture_size(samples: Sequence[Sample]) -> tuple[int, int]:
    width, height = np.median([sample.size for sample in samples], 0)
    return round(width), round(height)


def _rounded_up(size: tuple[float, float]) -> tuple[int, int]:
    width, height = (_SIZE_STEP * math.ceil(side / _SIZE_STEP) for side in size)
    return width, height
