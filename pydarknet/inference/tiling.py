"""Searching a large scene in overlapping tiles, and merging what they find."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pydarknet.inference.detections import Detections
from pydarknet.model.layers import Size
from pydarknet.ops.boxes import intersection, iou, sides, survivors

Window = tuple[int, int, int, int]
SMALLEST = 32
_OVERLAP = 0.25
_EDGE = 0.02
"""A box this near a tile's inner edge, as a share of the tile, is taken to be cut by it."""
_CUT_WEIGHT = 0.5
"""Part of an object is weaker evidence than all of it."""
_PEER = 0.25
"""A duplicate with less than this share of a box's score is too doubtful to extend it."""
_OUTWARDS = torch.tensor([-1, -1, 1, 1])


def windows(image: Size, tile: Size) -> list[Window]:
    """Evenly spaced tiles that cover the image, and overlap by at least a quarter."""
    spans = []
    for extent, side in zip(image, map(min, image, tile), strict=True):
        count = math.ceil((extent - side) / (side * (1 - _OVERLAP))) + 1
        starts = np.linspace(0, extent - side, count).round().astype(int).tolist()
        spans.append([(start, start + side) for start in starts])
    return [(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]]


def merge(
    whole: Detections, tiles: Sequence[Window], parts: Iterable[Detections], limit: float
) -> Detections:
    """One box per object, from the whole image's detections and each tile's.

    Boxes from two views are one object if they overlap by more than `limit` in the region that
    both views see. The better one stays, and its cut sides move out to cover the other.
    """
    views = torch.tensor([(0, 0, *whole.size), *tiles])
    found = [whole, *(replace(part, image=None) for part in parts)]
    counts = torch.tensor([len(each) for each in found])
    seen = views.repeat_interleave(counts, 0)
    boxes, scores, ids = (
        torch.from_numpy(np.concatenate([getattr(each, key) for each in found]))
        for key in ("boxes", "scores", "class_ids")
    )
    boxes += seen[:, :2].repeat(1, 2)
    cut = (_OUTWARDS * (seen - boxes) < _EDGE * sides(seen).repeat(1, 2)) & (seen != views[0])
    merit = torch.where(cut.any(1), _CUT_WEIGHT * scores, scores)

    pairs = _duplicates(views, counts, boxes, ids, limit)
    higher, lower = torch.where(merit[pairs[1]] > merit[pairs[0]], pairs.flip(0), pairs)
    kept = survivors(len(boxes), higher, lower)
    peers, reach = merit[lower] > _PEER * merit[higher], _OUTWARDS * boxes
    grown = reach.scatter_reduce(0, higher[peers, None].expand(-1, 4), reach[lower[peers]], "amax")
    boxes = _OUTWARDS * torch.where(cut, grown, reach)
    scores = scores.scatter_reduce(0, higher, scores[lower], "amax")

    order = kept.nonzero()[scores[kept].argsort(descending=True, stable=True), 0]
    kept_boxes, kept_scores, kept_ids = (column[order].numpy() for column in (boxes, scores, ids))
    return replace(whole, boxes=kept_boxes, scores=kept_scores, class_ids=kept_ids, precedence=None)


def _duplicates(views: Tensor, counts: Tensor, boxes: Tensor, ids: Tensor, limit: float) -> Tensor:
    """Pairs of an earlier view's box and a later one's that agree where the views overlap."""
    members, pairs = torch.arange(len(boxes)).split(counts.tolist()), [torch.zeros(2, 0).long()]
    seen = views.repeat_interleave(counts, 0)
    for number in counts[1:].nonzero()[:, 0] + 1:
        neighbours = intersection(views[:number], views[number]).nonzero()[:, 0].tolist()
        ours, theirs = members[number], torch.cat([members[n] for n in neighbours])
        theirs = theirs[intersection(boxes[theirs], views[number]) > 0]
        first, second = (ids[theirs, None] == ids[ours]).nonzero(as_tuple=True)
        pair = torch.stack([theirs[first], ours[second]])
        near, far = seen[pair][..., :2].amax(0), seen[pair][..., 2:].amin(0)
        pairs.append(pair[:, iou(*boxes[pair].clamp(near.repeat(1, 2), far.repeat(1, 2))) > limit])
    return torch.cat(pairs, 1)
