"""The [yolo] delta, for several heads at once.

A prediction is one anchor in one cell of one head. Shapes depend only on the inputs' shapes, so
nothing waits for the device: a truth is tried against every anchor's prediction in its cell, and
the tries that fail write to a spare row.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import Yolo
from pydarknet.ops.boxes import area, iou, penalized_iou, shape_iou, to_corners
from pydarknet.ops.decode import HeadDecoder
from pydarknet.training.box_delta import overlap_delta

_OBJECTNESS = 4
_FIRST_CLASS = 5
_MOST_PAIRS_ON_CPU = 1 << 22
_MOST_PAIRS_ON_GPU = 1 << 25
_SHARED_KEYS = (
    "classes ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer "
    "cls_normalizer max_delta label_smooth_eps objectness_smooth counters_per_class new_coords "
    "focal_loss show_details class_loss"
).split()


def shared_settings(head: Yolo) -> Hashable:
    """What heads must agree on to be taken at once."""
    return tuple(head.all_anchors), *(getattr(head, key) for key in _SHARED_KEYS)


class Layout(NamedTuple):
    """Facts of the heads at one input size. A slot is one anchor of one head."""

    size: Size
    all_anchors: Tensor
    """As fractions of the input."""
    slot_anchors: Tensor
    """For each slot, which of those it has."""
    slot_grids: Tensor
    slot_starts: Tensor
    """Each slot's prediction in the first cell."""
    slot_steps: Tensor
    """From a slot's prediction in one cell to the one in the next."""
    slots: Tensor
    """For each prediction of one image, its slot."""
    slot_heads: Tensor
    """One row per slot, which is 1 at its head."""
    weights: Tensor
    """For each prediction of one image, its head's `obj_normalizer`."""


class Hits(NamedTuple):
    """Pairs of a prediction and a truth, in the order that Darknet visits them."""

    prediction: Tensor
    """Numbered across the batch. One past the last marks a try that failed."""
    truth: Tensor


class YoloDelta(nn.Module):
    """For heads that have the same `shared_settings`."""

    class_weights: Tensor

    def __init__(self, heads: Sequence[Yolo]) -> None:
        super().__init__()
        self.heads = list(heads)
        self.settings = heads[0]
        self.decoders = [HeadDecoder(head) for head in heads]
        self._registered = nn.ModuleList(self.decoders)
        weights = torch.ones(self.settings.classes)
        if self.settings.counters_per_class:
            counts = torch.tensor(self.settings.counters_per_class).clamp(min=1)
            weights = (counts.max() / counts).clamp(max=self.settings.max_delta)
        self.register_buffer("class_weights", weights, persistent=False)
        self._layouts: dict[Hashable, Layout] = {}

    def layout(self, maps: Sequence[Tensor], size: Size) -> Layout:
        """Made on the host, once for each input size."""
        grids = tuple((x.shape[3], x.shape[2]) for x in maps)
        key = grids, size, maps[0].device
        if key not in self._layouts:
            tensors: Sequence[Any] = self._make_layout(grids, size)[1:]
            self._layouts[key] = Layout(size, *(x.to(maps[0].device) for x in tensors))
        return self._layouts[key]

    def forward(
        self, maps: Sequence[Tensor], truth: Tensor, layout: Layout
    ) -> tuple[list[Tensor], Tensor]:
        """A delta shaped like each map, and the heads' summed box, objectness and class costs."""
        settings = self.settings
        rows, boxes = self._decode(maps, layout.size)
        images, per_image, fields = rows.shape
        best, nearest = _best_overlap(boxes, truth, wants_nearest=settings.truth_thresh < 1)
        rows = rows.flatten(0, 1)
        boxes = boxes.flatten(0, 1)
        weights = layout.weights.repeat(images)
        spare = len(rows)

        delta = rows.new_zeros(spare + 1, fields)
        delta[:-1, _OBJECTNESS] = weights * self._background(rows, best)
        assigned = self._assign(truth, layout, spare)
        hits = assigned
        if nearest is not None:
            close = self._reward_close(delta, rows, weights, best, truth[nearest])
            hits = Hits(*map(torch.cat, zip(close, assigned, strict=True)))
        self._reward_objectness(delta, rows, weights, assigned)

        places = hits.prediction.clamp(max=spare - 1)
        hit_rows = rows[places]
        hit_boxes = boxes[places]
        hit_slots = layout.slots[places % per_image]
        class_weights = self.class_weights[hits.truth[:, 1].long()]
        if settings.class_loss:
            close_ious = None if nearest is None else best
            self._reward_classes(delta, hit_rows, hits, class_weights, close_ious)
        pushes = self._box_delta(
            hit_rows, hit_boxes, hit_slots, hits.truth[:, 2:], class_weights, layout
        )
        delta[:, :4].index_add_(0, hits.prediction, pushes)
        if settings.iou_thresh < 1:
            sharers = (delta[:, _FIRST_CLASS:] > 0).sum(1, keepdim=True).clamp(min=1)
            delta[:, :4] /= torch.where(delta[:, _OBJECTNESS, None] != 0, sharers, 1)

        delta = delta[:-1].view(images, per_image, fields)
        own = slice(len(places) - len(assigned.prediction), None)
        cost = self._cost(delta, hit_boxes[own], hit_slots[own], assigned, layout)
        return self._as_maps(delta, maps), cost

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
        head_weights = torch.tensor([head.obj_normalizer for head in self.heads]).float()
        return Layout(
            size=size,
            all_anchors=torch.tensor(self.settings.all_anchors).float() / torch.tensor(size),
            slot_anchors=torch.tensor(anchors),
            slot_grids=torch.tensor(slot_grids),
            slot_starts=torch.tensor(starts),
            slot_steps=torch.tensor(steps),
            slots=torch.cat(slots),
            slot_heads=F.one_hot(torch.tensor(owners)).float(),
            weights=head_weights[owners][torch.cat(slots)],
        )

    def _decode(self, maps: Sequence[Tensor], size: Size) -> tuple[Tensor, Tensor]:
        """Activated rows and centred boxes, by image and prediction."""
        rows = []
        boxes = []
        for decoder, x in zip(self.decoders, maps, strict=True):
            activated = decoder.head.activate(decoder.head.rows(x))
            rows.append(activated.flatten(1, 3))
            boxes.append(decoder.all_boxes(activated, size).flatten(1, 3))
        return torch.cat(rows, 1), torch.cat(boxes, 1)

    def _as_maps(self, delta: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        parts = delta.split(
            [x.shape[1] // delta.shape[2] * x.shape[2] * x.shape[3] for x in maps], 1
        )
        deltas = []
        for head, part, x in zip(self.heads, parts, maps, strict=True):
            images, channels, height, width = x.shape
            if head.delta_normalizer != 1:
                part = part * head.delta_normalizer
            deltas.append(part.reshape(images, height, width, channels).permute(0, 3, 1, 2))
        return deltas

    def _background(self, rows: Tensor, best: Tensor) -> Tensor:
        """Objectness falls, unless the box overlaps a truth and some class is likely."""
        settings = self.settings
        objectness = rows[:, _OBJECTNESS]
        if settings.class_loss:
            best = torch.where(rows[:, _FIRST_CLASS:].amax(1) > 0.25, best, 0)
        target = best if settings.objectness_smooth else objectness
        return torch.where(best > settings.ignore_thresh, target, 0) - objectness

    def _assign(self, truth: Tensor, layout: Layout, spare: int) -> Hits:
        """Each truth's best anchor where a head has it, and others that pass `iou_thresh`."""
        settings = self.settings
        shapes = truth[:, None, 4:]
        fits = shape_iou(shapes, layout.all_anchors)
        is_chosen = fits.argmax(1, keepdim=True) == layout.slot_anchors
        if settings.iou_thresh < 1:
            if settings.iou_thresh_kind != "iou":
                anchors = to_corners(F.pad(layout.all_anchors, (2, 0)))
                centred = to_corners(F.pad(shapes, (2, 0)))
                fits = penalized_iou(settings.iou_thresh_kind, anchors, centred)
            is_chosen |= fits[:, layout.slot_anchors] > settings.iou_thresh
        is_chosen &= (shapes > 0).all(2)

        grids = layout.slot_grids
        cells = (truth[:, None, 2:4] * grids).long().clamp(min=0).minimum(grids - 1)
        cell = cells[..., 1] * grids[:, 0] + cells[..., 0]
        first_of_image = truth[:, :1].long() * len(layout.slots)
        numbers = first_of_image + layout.slot_starts + cell * layout.slot_steps
        predictions = torch.where(is_chosen, numbers, spare)
        return Hits(predictions.flatten(), truth.repeat_interleave(len(grids), 0))

    def _reward_close(
        self, delta: Tensor, rows: Tensor, weights: Tensor, best: Tensor, nearest: Tensor
    ) -> Hits:
        """`truth_thresh`: any prediction this close to a truth is a positive."""
        is_close = best > self.settings.truth_thresh
        target = best**2 if self.settings.objectness_smooth else 1
        reward = weights * (target - rows[:, _OBJECTNESS])
        delta[:-1, _OBJECTNESS] = torch.where(is_close, reward, delta[:-1, _OBJECTNESS])
        numbers = torch.arange(len(rows), device=rows.device)
        return Hits(torch.where(is_close, numbers, len(rows)), nearest)

    def _reward_objectness(self, delta: Tensor, rows: Tensor, weights: Tensor, hits: Hits) -> None:
        """The last hit decides. With `objectness_smooth` the first does, if nothing has yet."""
        is_smooth = self.settings.objectness_smooth
        spare = len(rows)
        places = hits.prediction.clamp(max=spare - 1)
        weight = weights[places] * self.class_weights[hits.truth[:, 1].long()]
        reward = weight * (1 - rows[places, _OBJECTNESS])
        decides = _is_extreme(hits.prediction, spare, "amin" if is_smooth else "amax")
        if is_smooth:
            decides &= delta[hits.prediction, _OBJECTNESS] == 0
        delta[torch.where(decides, hits.prediction, spare), _OBJECTNESS] = reward

    def _reward_classes(
        self, delta: Tensor, rows: Tensor, hits: Hits, weights: Tensor, close_ious: Tensor | None
    ) -> None:
        """A prediction's first hit sets every class. Later hits raise their own class only."""
        settings = self.settings
        spare = len(delta) - 1
        smoothing = settings.label_smooth_eps
        class_ids = hits.truth[:, 1].long()
        chances = rows[:, _FIRST_CLASS:]
        is_own = class_ids[:, None] == torch.arange(settings.classes, device=rows.device)
        own = chances.gather(1, class_ids[:, None])
        if settings.focal_loss:
            focus = (1 - own) * (1 - own - 2 * own * (own + 1e-15).log())
            opening = focus / 2 * (is_own.float() - chances)
        else:
            opening = torch.where(is_own, 1 - smoothing / 2, smoothing / 2) - chances
            if settings.counters_per_class:
                opening *= torch.where(is_own, weights[:, None] * settings.cls_normalizer, 1)
        if close_ious is not None and settings.objectness_smooth:
            aim = weights[:spare, None] * (close_ious[:, None] ** 2 - own[:spare])
            opening[:spare] = torch.where(is_own[:spare], aim, opening[:spare])
        is_first = _is_extreme(hits.prediction, spare, "amin")
        delta[torch.where(is_first, hits.prediction, spare), _FIRST_CLASS:] = opening
        later = torch.where(is_first, spare, hits.prediction)
        delta[later, _FIRST_CLASS + class_ids] = weights * (1 - smoothing / 2 - own[:, 0])

    def _box_delta(
        self,
        rows: Tensor,
        boxes: Tensor,
        slots: Tensor,
        truth: Tensor,
        class_weights: Tensor,
        layout: Layout,
    ) -> Tensor:
        settings = self.settings
        weight = settings.iou_normalizer * class_weights[:, None]
        if settings.iou_loss not in ("mse", "l1"):
            push = weight * overlap_delta(settings.iou_loss, boxes, truth)
            if not settings.new_coords:
                push[:, 2:] *= rows[:, 2:4].exp()
            return push.nan_to_num(0, 0, 0).clamp(-settings.max_delta, settings.max_delta)
        shift = (truth[:, :2] - boxes[:, :2]) * layout.slot_grids[slots]
        ratio = truth[:, 2:] / layout.all_anchors[layout.slot_anchors[slots]]
        extent = (ratio / 4).sqrt() if settings.new_coords else ratio.log()
        error = torch.cat([shift, extent - rows[:, 2:4]], 1)
        weight = weight * (2 - area(truth[:, 2:]))[:, None]
        return weight * (error if settings.iou_loss == "mse" else error.sign())

    def _cost(
        self, delta: Tensor, boxes: Tensor, slots: Tensor, hits: Hits, layout: Layout
    ) -> Tensor:
        settings = self.settings
        squares = delta.square().sum(0)
        box = squares[:, :4].sum(1)
        objectness = squares[:, _OBJECTNESS]
        classes = squares[:, _FIRST_CLASS:].sum(1)
        if settings.iou_loss in ("mse", "l1") or not settings.show_details:
            return torch.stack([box, objectness, classes]).sum(1)

        kind = "giou" if settings.iou_loss == "giou" else "iou"
        misfit = 1 - penalized_iou(kind, to_corners(boxes), to_corners(hits.truth[:, 2:]))
        has_hit = hits.prediction < delta.shape[0] * delta.shape[1]
        members = torch.where(has_hit[:, None], layout.slot_heads[slots], 0)
        totals = (members * misfit[:, None]).sum(0)
        mean_misfits = totals / members.sum(0).clamp(min=1)
        others = (torch.stack([objectness, classes]) * layout.weights).sum(1)
        return torch.cat([settings.iou_normalizer * mean_misfits.sum(0, keepdim=True), others])


def _best_overlap(
    boxes: Tensor, truth: Tensor, wants_nearest: bool
) -> tuple[Tensor, Tensor | None]:
    """For each prediction, its highest IoU with a truth of its image, and the first such truth."""
    ours = to_corners(boxes)
    theirs = to_corners(truth[:, None, 2:])
    images = truth[:, 0].long()
    parts = [slice(None)]
    if not torch.compiler.is_compiling():  # Compiled, the pairs are never all in memory.
        most_pairs = _MOST_PAIRS_ON_CPU if boxes.is_cpu else _MOST_PAIRS_ON_GPU
        step = max(most_pairs // boxes.shape[1], 1)
        parts = [slice(start, start + step) for start in range(0, len(truth), step)]

    best = boxes.new_zeros(boxes.shape[:2])
    for part in parts:
        overlaps = iou(ours[images[part]], theirs[part])
        best.scatter_reduce_(0, images[part, None].expand_as(overlaps), overlaps, "amax")
    if not (wants_nearest and len(truth)):
        return best.flatten(), None

    last = len(truth) - 1
    nearest = torch.full_like(best, last, dtype=torch.int32)
    numbers = torch.arange(len(truth), dtype=torch.int32, device=truth.device)[:, None]
    for part in parts:
        is_best = iou(ours[images[part]], theirs[part]) >= best[images[part]] - 1e-7
        offers = torch.where(is_best, numbers[part], last)
        nearest.scatter_reduce_(0, images[part, None].expand_as(offers), offers, "amin")
    return best.flatten(), nearest.flatten().long()


def _is_extreme(prediction: Tensor, spare: int, which: str) -> Tensor:
    """Whether each hit is the first ("amin") or the last ("amax") on its prediction."""
    # MPS has had no such reduction for int64.
    numbers = torch.arange(len(prediction), dtype=torch.int32, device=prediction.device)
    start = len(prediction) if which == "amin" else 0
    extremes = numbers.new_full([spare + 1], start).scatter_reduce_(0, prediction, numbers, which)
    return extremes[prediction] == numbers
