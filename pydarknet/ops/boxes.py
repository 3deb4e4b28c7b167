"""Overlap measures and non-maximum suppression. A box is left, top, right, bottom."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FEW = 64
"""Up to here, a matrix of all pairs takes fewer operations than a sweep."""
_ROUND = 1024
"""Candidates taken per round of NMS, which bounds the pairs when all of them overlap."""


def to_corners(centred: Tensor) -> Tensor:
    """From Darknet's centre x, centre y, width, height."""
    centre, half = centred[..., :2], centred[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


def sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def area(extent: Tensor) -> Tensor:
    """Of a width and a height."""
    return extent[..., 0] * extent[..., 1]


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """The intersection's width and height, which are negative across a gap."""
    return torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])


def hull(a: Tensor, b: Tensor) -> Tensor:
    """The width and height of the smallest box around both."""
    return torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    return area(overlap(a, b).clamp(min=0))


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union, broadcast. Empty and infinite boxes give 0."""
    shared = intersection(a, b)
    return (shared / (area(sides(a)) + area(sides(b)) - shared)).nan_to_num(0)


def shape_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of widths and heights that share a centre."""
    shared = area(torch.minimum(a, b))
    return shared / (area(a) + area(b) - shared)


def distance_penalty(a: Tensor, b: Tensor) -> Tensor:
    """The squared distance between centres, over the squared diagonal of the hull."""
    shift = a - b
    distance = squared_length(shift[..., :2] + shift[..., 2:]) / 4
    return (distance / squared_length(hull(a, b))).nan_to_num(0)


def squared_length(vector: Tensor) -> Tensor:
    return vector[..., 0] ** 2 + vector[..., 1] ** 2


def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, limit: float, power: float | None = None
) -> Tensor:
    """The indices that greedy NMS keeps within each group, best first.

    A kept box removes lower ones whose IoU with it, less the distance penalty to `power`, is
    above `limit`.
    """
    order, reach = scores.argsort(descending=True, stable=True), (1 - limit) / max(2 * limit, 1e-9)
    kept, edges = order[:0], boxes.T.contiguous()  # Arithmetic is far quicker edge by edge.

    def clashes(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """Places in `ours` and `theirs`. If they are one list, the first is the later place."""
        i, j = _neighbours(edges[:, ours], groups[ours], edges[:, theirs], groups[theirs], reach)
        if ours is theirs:
            i, j = _where(i > j, i, j)
        a, b = (edges[:, each].index_select(1, at).T for each, at in ((ours, i), (theirs, j)))
        measure = iou(a, b)
        if power is not None:
            i, j, a, b, measure = _where(measure > limit, i, j, a, b, measure)
            measure = measure - distance_penalty(a, b) ** power
        return _where(measure > limit, i, j)

    for newcomers in order.split(_ROUND):
        if len(kept):
            beaten, _ = clashes(newcomers, kept)
            newcomers = newcomers[torch.bincount(beaten, minlength=len(newcomers)) == 0]
        if len(newcomers) > 1:
            lower, higher = clashes(newcomers, newcomers)
            newcomers = newcomers[survivors(len(newcomers), higher, lower)]
        kept = torch.cat([kept, newcomers])
    return kept


def _where(mask: Tensor, *columns: Tensor) -> Any:
    (rows,) = mask.nonzero(as_tuple=True)
    return [column[rows] for column in columns]


def _neighbours(
    ours: Tensor, our_groups: Tensor, theirs: Tensor, their_groups: Tensor, reach: float
) -> Sequence[Tensor]:
    """Pairs in one group, among them all whose centres are within `reach` times our box's width.

    Boxes with an IoU above t are within (1 - t) / 2t of either's width, so a search along x finds
    them without a matrix of all pairs.
    """
    if len(our_groups) * len(their_groups) <= _FEW**2:
        return (our_groups[:, None] == their_groups).nonzero(as_tuple=True)

    def ticks(x: Tensor, groups: Tensor) -> Tensor:
        """Squashed into a range of whole numbers each, the groups lie apart on one line."""
        x = x.nan_to_num(0)
        return (x / (1 + x.abs()) * 2**24).long() + groups * 2**26

    places, order = ticks((theirs[0] + theirs[2]) / 2, their_groups).sort()
    centre, span = (ours[0] + ours[2]) / 2, (ours[2] - ours[0]).abs() * (reach + 1e-3)
    starts = torch.searchsorted(places, ticks(centre - span, our_groups) - 4)
    counts = torch.searchsorted(places, ticks(centre + span, our_groups) + 5) - starts
    i = torch.repeat_interleave(counts := counts.clamp(min=0))
    steps = torch.arange(len(i), device=i.device)
    return i, order[steps + (starts + counts - counts.cumsum(0))[i]]


def survivors(count: int, higher: Tensor, lower: Tensor) -> Tensor:
    """A mask of those whom no survivor removes. Each pass settles at least one more rank."""
    alive = everyone = torch.ones(count, dtype=torch.bool, device=higher.device)
    while True:
        settled = everyone.index_fill(0, lower[alive[higher]], False)
        if torch.equal(settled, alive):
            return alive
        alive = settled
