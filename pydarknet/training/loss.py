"""The [yolo] delta: Darknet's negative gradient at each head, presented as a loss.

Shapes depend only on the inputs' shapes, so nothing waits for the device. A truth is tried
against every anchor of its cell, and the tries that fail write to a spare row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import Yolo
from pydarknet.network import Network
from pydarknet.ops.boxes import area, distance_penalty, hull, intersection, iou, sides, to_corners
from pydarknet.ops.decode import HeadDecoder
from pydarknet.training.box_delta import overlap_delta

_PAIRS = 1 << 22


class Hits(NamedTuple):
    """Pairs of a predictor and a truth, in the order that Darknet visits them."""

    predictor: Tensor
    """Numbered across the batch. One past the last marks a try that failed."""
    truth: Tensor


def trainable_heads(graph: Graph) -> list[Yolo]:
    if not graph.heads:
        raise DarknetError(f"{graph.cfg.origin} is a classifier; only detectors can be trained.")
    for head in graph.heads:
        if not isinstance(head, Yolo):
            raise head.error(f"[{head.kind}] heads cannot be trained yet, only [yolo].")
        if len(head.counters_per_class) not in (0, head.classes):
            raise head.error(f"expected {head.classes} counters.", "counters_per_class")
    return [head for head in graph.heads if isinstance(head, Yolo)]


class Loss(nn.Module):
    """A scalar with Darknet's reported value, whose gradient at each head is -delta / len(head).

    After a call, `box`, `objectness` and `classes` hold the parts that add up to it.
    """

    def __init__(self, network: Network | Graph) -> None:
        super().__init__()
        self.graph = network.graph if isinstance(network, Network) else network
        self.heads = nn.ModuleList(map(HeadDelta, trainable_heads(self.graph)))
        self.box = self.objectness = self.classes = torch.zeros(())

    def forward(self, heads: Sequence[Tensor], truth: Tensor, size: Size | None = None) -> Tensor:
        """Rows of `truth` are image, class, then x, y, w and h as fractions of the input."""
        device = heads[0].device
        truth = self._checked(torch.as_tensor(truth), heads).to(device, torch.float32)
        size, parts, pull = size or self._input_size(heads), [], []
        for head, x in zip(self.heads.to(device), heads, strict=True):
            with torch.no_grad():
                delta, cost = head(x.float(), truth, size)
            parts.append(cost / len(x))
            pull.append(-(delta * x).sum() / len(x))
        self.box, self.objectness, self.classes = mean = torch.stack(parts).mean(0)
        total = torch.stack(pull).sum()
        return mean.sum() + (total - total.detach())

    def _input_size(self, heads: Sequence[Tensor]) -> Size:
        """From the finest head, and its stride at the cfg's size."""
        pairs = zip(self.graph.heads, heads, strict=True)
        head, x = max(pairs, key=lambda pair: pair[0].shape.width)
        width, height = self.graph.size
        return x.shape[3] * width // head.shape.width, x.shape[2] * height // head.shape.height

    def _checked(self, truth: Tensor, heads: Sequence[Tensor]) -> Tensor:
        truth = truth if truth.numel() else truth.reshape(0, 6)
        is_valid = truth.ndim == 2 and truth.shape[1] == 6
        if is_valid and truth.device.type == "cpu":  # Elsewhere, looking would stall the device.
            bounds = truth.new_tensor([len(heads[0]), self.graph.classes, 2, 2, 2, 2])
            is_valid = bool((truth < bounds).all() and (truth[:, [0, 1, 4, 5]] >= 0).all())
        if not is_valid:
            raise DarknetError(
                f"Expected truth rows of image (below {len(heads[0])}), class (below "
                f"{self.graph.classes}), then x, y, width and height as fractions of the image."
            )
        return truth


class HeadDelta(nn.Module):
    all_anchors: Tensor
    slots: Tensor
    class_weights: Tensor

    def __init__(self, head: Yolo) -> None:
        super().__init__()
        self.head, self.decoder = head, HeadDecoder(head)
        weights = torch.ones(head.classes)
        if head.counters_per_class:
            counts = torch.tensor(head.counters_per_class).clamp(min=1)
            weights = (counts.max() / counts).clamp(max=head.max_delta)
        self.register_buffer("class_weights", weights, False)
        self.register_buffer("all_anchors", torch.tensor(head.all_anchors).float(), False)
        self.register_buffer("slots", torch.tensor(head.slots), False)

    def forward(self, x: Tensor, truth: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """The delta, shaped like `x`, and the box, objectness and class parts of the cost."""
        head, grid = self.head, (x.shape[3], x.shape[2])
        rows = head.activate(head.rows(x))
        boxes = self.decoder.all_boxes(rows, size).flatten(1, 3)
        best, nearest = _best_overlap(boxes, truth)
        shape, rows, boxes = rows.shape, rows.flatten(0, 3), boxes.flatten(0, 1)
        delta = rows.new_zeros(len(rows) + 1, head.fields)
        delta[:-1, 4] = self._background(rows, best)

        assigned = hits = self._assign(truth, grid, size, len(rows))
        if head.truth_thresh < 1 and len(truth):
            close = self._reward_close(delta, rows, best, truth[nearest])
            hits = Hits(*map(torch.cat, zip(close, assigned, strict=True)))
        hit_rows, hit_boxes = (x[hits.predictor.clamp(max=len(rows) - 1)] for x in (rows, boxes))
        self._reward_objectness(delta, rows, assigned)
        if head.class_loss:
            self._reward_classes(delta, hit_rows, hits, best if hits is not assigned else None)
        pushes = self._box_delta(hit_rows, hit_boxes, hits, grid, size)
        delta[:, :4].index_add_(0, hits.predictor, pushes)
        if head.iou_thresh < 1:
            sharers = (delta[:, 5:] > 0).sum(1, keepdim=True).clamp(min=1)
            delta[:, :4] /= torch.where(delta[:, 4:5] != 0, sharers, 1)

        delta = delta[:-1]
        cost = self._cost(delta, boxes, assigned)
        return (delta * head.delta_normalizer).view(shape).flatten(3).permute(0, 3, 1, 2), cost

    def _background(self, rows: Tensor, best: Tensor) -> Tensor:
        """Objectness falls, unless the box overlaps a truth and some class is likely."""
        head, objectness = self.head, rows[:, 4]
        match = best * (rows[:, 5:].amax(1) > 0.25) if head.class_loss else best
        target = match if head.objectness_smooth else objectness
        return head.obj_normalizer * (
            torch.where(match > head.ignore_thresh, target, 0) - objectness
        )

    def _assign(self, truth: Tensor, grid: Size, size: Size, predictors: int) -> Hits:
        """Each truth's best anchor if this head has it, and others that pass `iou_thresh`."""
        head, (columns, rows) = self.head, grid
        shapes = to_corners(F.pad(truth[:, None, 4:], (2, 0)))
        anchors = to_corners(F.pad(_scaled(self.all_anchors, 1 / size[0], 1 / size[1]), (2, 0)))
        chosen = iou(anchors, shapes).argmax(1, keepdim=True) == self.slots
        if head.iou_thresh < 1:
            chosen |= _measure(head.iou_thresh_kind, anchors[self.slots], shapes) > head.iou_thresh
        column = (truth[:, 2] * columns).long().clamp(0, columns - 1)
        row = (truth[:, 3] * rows).long().clamp(0, rows - 1)
        cell = (truth[:, 0].long() * rows + row) * columns + column
        slots = len(head.slots)
        numbers = cell[:, None] * slots + torch.arange(slots, device=truth.device)
        chosen &= (truth[:, 4:] > 0).all(1, keepdim=True)
        truths = truth[:, None].expand(-1, slots, -1).flatten(0, 1)
        return Hits(torch.where(chosen, numbers, predictors).flatten(), truths)

    def _reward_close(self, delta: Tensor, rows: Tensor, best: Tensor, nearest: Tensor) -> Hits:
        """`truth_thresh`: any predictor this close to a truth is a positive."""
        head, close = self.head, best > self.head.truth_thresh
        target = best**2 if head.objectness_smooth else 1
        delta[:-1, 4] = torch.where(
            close, head.obj_normalizer * (target - rows[:, 4]), delta[:-1, 4]
        )
        numbers = torch.arange(len(rows), device=rows.device)
        return Hits(torch.where(close, numbers, len(rows)), nearest)

    def _reward_objectness(self, delta: Tensor, rows: Tensor, hits: Hits) -> None:
        head, spare = self.head, len(rows)
        weight = head.obj_normalizer * self.class_weights[hits.truth[:, 1].long()]
        reward = weight * (1 - rows[hits.predictor.clamp(max=spare - 1), 4])
        decides = _is_extreme(hits.predictor, spare, "amin" if head.objectness_smooth else "amax")
        if head.objectness_smooth:
            decides &= delta[hits.predictor, 4] == 0
        delta[torch.where(decides, hits.predictor, spare), 4] = reward

    def _reward_classes(self, delta: Tensor, rows: Tensor, hits: Hits, best: Tensor | None) -> None:
        """A predictor's first hit sets every class. Later hits raise their own class only."""
        head, spare, ids = self.head, len(delta) - 1, hits.truth[:, 1].long()
        chances, weight, smoothing = rows[:, 5:], self.class_weights[ids], head.label_smooth_eps
        is_own = ids[:, None] == torch.arange(head.classes, device=ids.device)
        own = chances.gather(1, ids[:, None])
        if head.focal_loss:
            focus = (1 - own) * (1 - own - 2 * own * (own + 1e-15).log())
            opening = focus / 2 * (is_own.float() - chances)
        else:
            opening = is_own * (1 - smoothing) + smoothing / 2 - chances
            if head.counters_per_class:
                opening *= torch.where(is_own, weight[:, None] * head.cls_normalizer, 1)
        if best is not None and head.objectness_smooth:
            aim = weight[:spare, None] * (best[:, None] ** 2 - own[:spare])
            opening[:spare] = torch.where(is_own[:spare], aim, opening[:spare])
        is_first = _is_extreme(hits.predictor, spare, "amin")
        delta[torch.where(is_first, hits.predictor, spare), 5:] = opening
        later = torch.where(is_first, spare, hits.predictor)
        delta[later, 5 + ids] = weight * (1 - smoothing / 2 - own[:, 0])

    def _box_delta(self, rows: Tensor, boxes: Tensor, hits: Hits, grid: Size, size: Size) -> Tensor:
        head, truth = self.head, hits.truth[:, 2:]
        weight = head.iou_normalizer * self.class_weights[hits.truth[:, 1:2].long()]
        if head.iou_loss not in ("mse", "l1"):
            push = weight * overlap_delta(head.iou_loss, boxes, truth)
            if not head.new_coords:
                push[:, 2:] *= rows[:, 2:4].exp()
            return push.nan_to_num(0, 0, 0).clamp(-head.max_delta, head.max_delta)
        offset = rows[:, :2] + _scaled(truth[:, :2] - boxes[:, :2], *grid)
        ratio = (
            _scaled(truth[:, 2:], *size) / self.decoder.anchors[hits.predictor % len(head.slots)]
        )
        target = torch.cat([offset, (ratio / 4).sqrt() if head.new_coords else ratio.log()], 1)
        error = target - rows[:, :4]
        weight = weight * (2 - area(truth[:, 2:]))[:, None]
        return weight * (error if head.iou_loss == "mse" else error.sign())

    def _cost(self, delta: Tensor, boxes: Tensor, hits: Hits) -> Tensor:
        head, squares = self.head, delta.square().sum(0)
        box, objectness, classes = squares[:4].sum(), squares[4], squares[5:].sum()
        if head.iou_loss in ("mse", "l1") or not head.show_details:
            return torch.stack([box, objectness, classes])
        counts = hits.predictor < len(boxes)
        pairs = boxes[hits.predictor.clamp(max=len(boxes) - 1)], hits.truth[:, 2:]
        overlap = _measure("giou" if head.iou_loss == "giou" else "iou", *map(to_corners, pairs))
        box = torch.where(counts, 1 - overlap, 0).sum() / counts.sum().clamp(min=1)
        weight = head.obj_normalizer
        return torch.stack([head.iou_normalizer * box, weight * objectness, weight * classes])


def _scaled(pairs: Tensor, across: float, down: float) -> Tensor:
    return torch.stack([pairs[:, 0] * across, pairs[:, 1] * down], 1)


def _best_overlap(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """For each predictor, its highest IoU with a truth of its image, and the first such truth."""
    ours, theirs, images = to_corners(boxes), to_corners(truth[:, None, 2:]), truth[:, 0].long()
    # Positive floats sort as their bits do, so one maximum finds both an IoU and its truth.
    last, step = (1 << 32) - 1, max(_PAIRS // boxes.shape[1], 1)
    best = torch.full(boxes.shape[:2], last, device=boxes.device)
    ranks = last - torch.arange(len(truth), device=boxes.device)[:, None]
    for part in (slice(start, start + step) for start in range(0, len(truth), step)):
        keys = iou(ours[images[part]], theirs[part]).view(torch.int32).long() << 32 | ranks[part]
        best.scatter_reduce_(0, images[part, None].expand_as(keys), keys, "amax")
    return (best >> 32).int().view(torch.float32).flatten(), (last - (best & last)).flatten()


def _is_extreme(predictor: Tensor, spare: int, which: str) -> Tensor:
    """Whether each hit is the first ("amin") or the last ("amax") on its predictor."""
    numbers = torch.arange(len(predictor), device=predictor.device)
    blank = numbers.new_zeros(spare + 1)
    return (
        blank.scatter_reduce(0, predictor, numbers, which, include_self=False)[predictor] == numbers
    )


def _measure(kind: str, a: Tensor, b: Tensor) -> Tensor:
    """IoU, less the penalty of a kind of overlap."""
    plain = iou(a, b)
    if kind == "iou":
        return plain
    if kind == "giou":
        union = area(sides(a)) + area(sides(b)) - intersection(a, b)
        return plain - (1 - union / area(hull(a, b))).nan_to_num(0)
    penalty = distance_penalty(a, b)
    if kind == "ciou":
        angles = [torch.atan2(*sides(box).unbind(-1)) for box in (a, b)]
        mismatch = (2 * (angles[0] - angles[1]) / torch.pi) ** 2
        penalty = penalty + mismatch**2 / (1 - plain + mismatch + 1e-6)
    return plain - penalty
