"""The base class and helpers that compute gradients (Darknet's deltas) for all detection heads.

A prediction is one anchor in one cell of one head. Tensor shapes depend only on the inputs' shapes,
so nothing waits for the device: each ground-truth box is paired with every prediction that it might
be assigned to, and the pairs that do not match write to a spare row.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import Head
from pydarknet.ops.boxes import iou, to_corners
from pydarknet.ops.decode import HeadDecoder

_MOST_PAIRS_ON_CPU = 1 << 18
_MOST_PAIRS_ON_GPU = 1 << 25


class Layout(NamedTuple):
    """Tables that locate each prediction and anchor of some heads, at one input size.

    A slot is one anchor of one head. An image's predictions are ordered by head, cell and slot.
    """

    size: Size
    all_anchors: Tensor
    """The width and height of each of the cfg's anchors, as fractions of the input."""
    slot_anchors: Tensor
    """For each slot, the index of its anchor in `all_anchors`."""
    slot_grids: Tensor
    slot_starts: Tensor
    """For each slot, the index of its prediction in the first grid cell."""
    slot_steps: Tensor
    """For each slot, the step in prediction index from one grid cell to the next."""
    slot_heads: Tensor
    """For each slot, a one-hot row that marks its head."""
    slots: Tensor
    """For each prediction of one image, its slot."""

    def predictions_at(self, images: Tensor, points: Tensor) -> Tensor:
        """The batch-wide index of each slot's prediction in the grid cell that holds each point.

        A point is x and y as fractions, with an axis before them for the slots.
        """
        grids = self.slot_grids
        column, row = (points * grids).long().clamp(min=0).minimum(grids - 1).unbind(-1)
        cell = row * grids[:, 0] + column
        return images.long() * len(self.slots) + self.slot_starts + cell * self.slot_steps


class Hits(NamedTuple):
    """Assignments of ground-truth boxes to predictions, in the order that Darknet visits them."""

    prediction: Tensor
    """Each pair's prediction index across the batch. One past the last marks a non-match."""
    truth: Tensor

    def then(self, later: "Hits") -> "Hits":
        """Concatenate these assignments with `later` ones."""
        return Hits(*map(torch.cat, zip(self, later, strict=True)))


class Delta(nn.Module):
    """Computes the negative loss gradient (Darknet's delta) for heads with the same settings."""

    gains: Tensor | None

    def __init__(self, heads: Sequence[Head]) -> None:
        super().__init__()
        self.heads = list(heads)
        self.decoders = [HeadDecoder(head) for head in heads]
        self._registered = nn.ModuleList(self.decoders)
        self._layouts: dict[Hashable, Layout] = {}
        self.objectness_field = heads[0].box_fields
        self.first_class = self.objectness_field + 1
        self.register_buffer("gains", None, persistent=False)

    @staticmethod
    def shared_settings(head: Any) -> Hashable:
        """A key of the head's settings. Heads with equal keys are computed together."""
        return head.index

    def reweigh(self, box: float, classes: float) -> None:
        """Scale the box and class gradients of later calls. The reported loss does not change."""
        by_field = [box] * self.objectness_field + [1] + [classes] * self.heads[0].classes
        self.gains = torch.tensor(by_field).float()

    def layout(self, maps: Sequence[Tensor], size: Size) -> Layout:
        """The `Layout` of these head outputs, built on the CPU once per input size and cached."""
        grids = tuple((x.shape[3], x.shape[2]) for x in maps)
        key = grids, size, maps[0].device
        if key not in self._layouts:
            tensors: Sequence[Any] = self._make_layout(grids, size)[1:]
            self._layouts[key] = Layout(size, *(x.to(maps[0].device) for x in tensors))
        return self._layouts[key]

    def forward(
        self, maps: Sequence[Tensor], truth: Tensor, layout: Layout
    ) -> tuple[list[Tensor], Tensor]:
        """Return each head output's negative gradient, and the box, objectness and class loss.

        The three losses are summed over the heads.
        """
        rows = []
        boxes = []
        for decoder, x in zip(self.decoders, maps, strict=True):
            activated = decoder.head.activate(decoder.head.rows(x))
            rows.append(activated.flatten(1, 3))
            geometry = _planes(activated[..., : self.objectness_field]).movedim(0, -1)
            boxes.append(decoder.all_boxes(geometry, layout.size).flatten(1, 3))
        all_rows = torch.cat(rows, 1).flatten(0, 1)
        all_boxes = torch.cat(boxes, 1).flatten(0, 1)
        delta = all_rows.new_zeros(len(all_rows) + 1, all_rows.shape[1])
        cost = self.fill(delta, all_rows, all_boxes, truth, layout)
        if self.gains is not None:
            delta *= self.gains
        return self._as_maps(delta[:-1], maps), cost

    def fill(
        self, delta: Tensor, rows: Tensor, boxes: Tensor, truth: Tensor, layout: Layout
    ) -> Tensor:
        """Write each prediction's negative gradient into `delta`, and return the three losses.

        `rows` are the activated predictions, and `boxes` their decoded boxes in centre form.
        """
        raise NotImplementedError

    def head_gain(self, head: Any) -> float:
        """The factor that scales one head's whole gradient."""
        return 1

    def squares(self, delta: Tensor) -> Tensor:
        """For each prediction, the squared norms of its box, objectness and class gradients."""
        squares = delta[:-1].square()
        box = squares[:, : self.objectness_field].sum(1)
        classes = squares[:, self.first_class :].sum(1)
        return torch.stack([box, squares[:, self.objectness_field], classes])

    def _make_layout(self, grids: Sequence[Size], size: Size) -> Layout:
        anchors: list[int] = []
        slot_grids = []
        starts: list[int] = []
        steps = []
        owners = []
        slots: list[Tensor] = []
        for number, (head, grid) in enumerate(zip(self.heads, grids, strict=True)):
            count = len(head.slots)
            start = sum(map(len, slots))
            slots.append(torch.arange(len(anchors), len(anchors) + count).repeat(grid[0] * grid[1]))
            anchors += head.slots
            slot_grids += [grid] * count
            starts += range(start, start + count)
            steps += [count] * count
            owners += [number] * count
        units = self.heads[0].anchor_units(grids[0], size)
        return Layout(
            size=size,
            all_anchors=torch.tensor(self.heads[0].all_anchors).float() / torch.tensor(units),
            slot_anchors=torch.tensor(anchors),
            slot_grids=torch.tensor(slot_grids),
            slot_starts=torch.tensor(starts),
            slot_steps=torch.tensor(steps),
            slot_heads=F.one_hot(torch.tensor(owners)).float(),
            slots=torch.cat(slots),
        )

    def _as_maps(self, delta: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        images = len(maps[0])
        parts = delta.reshape(images, -1).split([x[0].numel() for x in maps], 1)
        deltas = []
        for head, part, x in zip(self.heads, parts, maps, strict=True):
            _, channels, height, width = x.shape
            if self.head_gain(head) != 1:
                part = part * self.head_gain(head)
            deltas.append(part.reshape(images, height, width, channels).permute(0, 3, 1, 2))
        return deltas


def _planes(rows: Tensor) -> Tensor:
    """A copy with the last axis first, so that torch's loops run along predictions, not fields."""
    return rows.movedim(-1, 0).contiguous()


def best_overlap(
    boxes: Tensor, truth: Tensor, layout: Layout, wants_nearest: bool
) -> tuple[Tensor, Tensor | None]:
    """Each prediction's highest IoU with a ground-truth box of its image and, if wanted, which."""
    planes = _planes(to_corners(boxes)).view(4, -1, len(layout.slots))
    theirs = to_corners(truth[:, None, 2:])
    images = truth[:, 0].long()
    parts = [slice(None)]
    if not torch.compiler.is_compiling():  # Compiled, the pairs are never all in memory.
        most_pairs = _MOST_PAIRS_ON_CPU if boxes.is_cpu else _MOST_PAIRS_ON_GPU
        step = max(most_pairs // len(layout.slots), 1)
        parts = [slice(start, start + step) for start in range(0, len(truth), step)]

    def overlaps_of(part: slice) -> Tensor:
        ours = planes.index_select(1, images[part]).movedim(0, -1)
        return iou(ours, theirs[part])

    best = boxes.new_zeros(planes.shape[1:])
    for part in parts:
        overlaps = overlaps_of(part)
        best.scatter_reduce_(0, images[part, None].expand_as(overlaps), overlaps, "amax")
    if not (wants_nearest and len(truth)):
        return best.flatten(), None

    last = len(truth) - 1
    nearest = torch.full_like(best, last, dtype=torch.int32)
    numbers = torch.arange(len(truth), dtype=torch.int32, device=truth.device)[:, None]
    for part in parts:
        is_best = overlaps_of(part) >= best[images[part]] - 1e-7
        offers = torch.where(is_best, numbers[part], last)
        nearest.scatter_reduce_(0, images[part, None].expand_as(offers), offers, "amin")
    return best.flatten(), truth[nearest.flatten().long()]


def hits_where(is_hit: Tensor, nearest: Tensor) -> Hits:
    """Assign each prediction in the mask `is_hit` to the ground-truth box that it overlaps most."""
    numbers = torch.arange(len(is_hit), device=is_hit.device)
    return Hits(torch.where(is_hit, numbers, len(is_hit)), nearest)


def is_extreme(prediction: Tensor, spare: int, which: str) -> Tensor:
    """Whether each assignment is the first ("amin") or the last ("amax") to its prediction."""
    # MPS has had no such reduction for int64.
    numbers = torch.arange(len(prediction), dtype=torch.int32, device=prediction.device)
    start = len(prediction) if which == "amin" else 0
    extremes = numbers.new_full([spare + 1], start).scatter_reduce_(0, prediction, numbers, which)
    return extremes[prediction] == numbers


def one_hot(truth: Tensor, classes: int) -> Tensor:
    """A one-hot mask of each truth's class. `F.one_hot` would wait for the device's range check."""
    return truth[:, 1:2] == torch.arange(classes, device=truth.device)


def focal_delta(probabilities: Tensor, is_own: Tensor) -> Tensor:
    """The negative class gradient of Darknet's `focal_loss`, with one factor for all classes."""
    own = (probabilities * is_own).sum(1, keepdim=True)
    focus = (1 - own) * (1 - own - 2 * own * (own + 1e-15).log())
    return focus / 2 * (is_own.float() - probabilities)
