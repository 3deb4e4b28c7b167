"""Greedy non-maximum suppression, without a matrix of all pairs."""

import torch
from torch import Tensor

from pydarknet.ops.boxes import distance_penalty, iou

Pairs = tuple[Tensor, Tensor]
_FEW = 64
"""Up to here, a matrix of all pairs takes fewer operations than a sweep."""
_ROUND = 1024
"""Candidates taken per round, which bounds the pairs when all of them overlap."""


def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, limit: float, power: float | None = None
) -> Tensor:
    """The indices that greedy NMS keeps within each group, best first.

    A kept box removes lower ones whose IoU with it, less the distance penalty to `power`, is
    above `limit`.
    """
    order = scores.argsort(descending=True, stable=True)
    edges = boxes.T.contiguous()  # Arithmetic is far quicker edge by edge.

    def clashes(ours: Tensor, theirs: Tensor) -> Pairs:
        """Places in `ours` and `theirs`. If they are one list, the first is the later place."""
        our_edges = edges[:, ours]
        their_edges = edges[:, theirs]
        i, j = _neighbours(our_edges, groups[ours], their_edges, groups[theirs], limit)
        if ours is theirs:
            i, j = _where(i > j, i, j)
        a = our_edges.index_select(1, i).T
        b = their_edges.index_select(1, j).T
        measure = iou(a, b)
        if power is not None:
            i, j, a, b, measure = _where(measure > limit, i, j, a, b, measure)
            measure = measure - distance_penalty(a, b) ** power
        i, j = _where(measure > limit, i, j)
        return i, j

    kept = order[:0]
    for newcomers in order.split(_ROUND):
        if len(kept):
            beaten, _ = clashes(newcomers, kept)
            newcomers = newcomers[torch.bincount(beaten, minlength=len(newcomers)) == 0]
        if len(newcomers) > 1:
            lower, higher = clashes(newcomers, newcomers)
            newcomers = newcomers[survivors(len(newcomers), higher, lower)]
        kept = torch.cat([kept, newcomers])
    return kept


def survivors(count: int, higher: Tensor, lower: Tensor) -> Tensor:
    """A mask of those whom no survivor removes. Each pass settles at least one more rank."""
    everyone = torch.ones(count, dtype=torch.bool, device=higher.device)
    alive = everyone
    while True:
        settled = everyone.index_fill(0, lower[alive[higher]], False)
        if torch.equal(settled, alive):
            return alive
        alive = settled


def _where(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    (rows,) = mask.nonzero(as_tuple=True)
    return [column[rows] for column in columns]


def _neighbours(
    ours: Tensor, our_groups: Tensor, theirs: Tensor, their_groups: Tensor, limit: float
) -> Pairs:
    """Pairs in one group, among them all whose IoU is above `limit`. Boxes come edge by edge.

    The centres of such boxes are within (1 - limit) / (2 limit) of either's width, so a search
    along x finds them.
    """
    if len(our_groups) * len(their_groups) <= _FEW**2:
        i, j = (our_groups[:, None] == their_groups).nonzero(as_tuple=True)
        return i, j
    their_centres = (theirs[0] + theirs[2]) / 2
    places, order = _ticks(their_centres, their_groups).sort()

    centres = (ours[0] + ours[2]) / 2
    widths = (ours[2] - ours[0]).abs()
    reach = widths * ((1 - limit) / max(2 * limit, 1e-9) + 1e-3)
    # A few ticks more on each side allow for rounding.
    starts = torch.searchsorted(places, _ticks(centres - reach, our_groups) - 4)
    stops = torch.searchsorted(places, _ticks(centres + reach, our_groups) + 5)

    counts = (stops - starts).clamp(min=0)
    i = torch.repeat_interleave(counts)
    first_pairs = counts.cumsum(0) - counts
    steps = torch.arange(len(i), device=i.device) - first_pairs[i]
    return i, order[starts[i] + steps]


def _ticks(x: Tensor, groups: Tensor) -> Tensor:
    """Squashed into a range of whole numbers each, the groups lie apart on one line."""
    x = x.nan_to_num(0)
    return (x / (1 + x.abs()) * 2**24).long() + groups * 2**26
