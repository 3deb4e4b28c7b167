"""Overlap measures and non-maximum suppression. A box is left, top, right, bottom."""

import torch
from torch import Tensor

_FEW = 64
"""Up to here, a matrix of all pairs takes fewer operations than a sweep."""
_ROUND = 2048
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
    order = scores.argsort(descending=True, stable=True)
    kept = order[:0]
    for newcomers in order.split(_ROUND) if len(order) else ():
        ranked = torch.cat([kept, newcomers])
        chosen = boxes[ranked]
        higher, lower = neighbours(chosen, groups[ranked], (1 - limit) / max(2 * limit, 1e-9))
        a, b = chosen[higher], chosen[lower]
        measure = iou(a, b) if power is None else iou(a, b) - distance_penalty(a, b) ** power
        clash = measure > limit
        kept = ranked[survivors(len(ranked), higher[clash], lower[clash])]
    return kept


def neighbours(boxes: Tensor, groups: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Pairs i < j in one group, among them all whose centres are within `reach` of both widths.

    Boxes with an IoU above t are within (1 - t) / 2t of either's width, so a sweep along x finds
    them without a matrix of all pairs.
    """
    if len(boxes) <= _FEW:
        return (groups[:, None] == groups).triu(1).nonzero(as_tuple=True)  # type: ignore[return-value]
    left, right = boxes[:, 0], boxes[:, 2]
    # Squashed into a range of whole numbers each, the groups lie apart on one line.
    centre = ((left + right) / 2).nan_to_num(0)
    ends = torch.stack([centre, centre + ((right - left) * (reach + 1e-3)).nan_to_num(0)])
    ticks = (ends / (1 + ends.abs()) * 2**24).long() + groups * 2**26
    places, order = ticks[0].sort()
    numbers = torch.arange(len(boxes), device=boxes.device)
    counts = (torch.searchsorted(places, ticks[1, order] + 5) - numbers - 1).clamp(min=0)
    first = torch.repeat_interleave(counts)
    second = torch.arange(len(first), device=boxes.device)
    second += (numbers + 1 + counts - counts.cumsum(0))[first]
    first, second = order[first], order[second]
    return torch.minimum(first, second), torch.maximum(first, second)


def survivors(count: int, higher: Tensor, lower: Tensor) -> Tensor:
    """A mask of those whom no survivor removes. Each pass settles at least one more rank."""
    alive = everyone = torch.ones(count, dtype=torch.bool, device=higher.device)
    while True:
        settled = everyone.index_fill(0, lower[alive[higher]], False)
        if torch.equal(settled, alive):
            return alive
        alive = settled
