"""From the tensors that enter the heads to boxes: one decode for detection, loss and export."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import Head


class Predictions(NamedTuple):
    """One entry per image, cell and anchor."""

    boxes: Tensor
    """Centre x, centre y, width and height, as fractions of the network's input."""
    objectness: Tensor
    scores: Tensor
    """One per class."""


class Candidates(NamedTuple):
    """One entry per box and class that passes the threshold."""

    images: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    precedence: Tensor
    """Darknet's NMS leaves boxes sorted by their last passing class, then by its score."""

    @classmethod
    def passing(cls, images: Tensor, boxes: Tensor, scores: Tensor, thresh: float) -> "Candidates":
        """From boxes, each with the number of its image and a score per class."""
        rows, classes = (scores > thresh).nonzero(as_tuple=True)
        scores = scores[rows, classes]
        last_of_row = torch.searchsorted(rows, rows, right=True) - 1
        precedence = (classes + scores)[last_of_row]
        return cls(images[rows], boxes[rows], scores, classes, precedence)


class HeadDecoder(nn.Module):
    """One head's boxes and scores."""

    anchors: Tensor

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        anchors = torch.tensor(head.own_anchors, dtype=torch.float32, device="cpu")
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, x: Tensor, size: Size) -> Predictions:
        """Every prediction, by cell and then by anchor."""
        rows = self.head.activate(self.head.rows(x))
        return Predictions(
            boxes=self.all_boxes(rows, size).flatten(1, 3),
            objectness=rows[..., self.head.box_fields].flatten(1, 3),
            scores=self.head.scores(rows).flatten(1, 3),
        )

    def all_boxes(self, rows: Tensor, size: Size) -> Tensor:
        """The boxes of a whole activated map, as (image, row, column, anchor, 4)."""
        _, height, width, _, _ = rows.shape
        row = torch.arange(height, device=rows.device)[:, None, None]
        column = torch.arange(width, device=rows.device)[:, None]
        return self._boxes(rows, row, column, self.anchors, (width, height), size)

    def likely(self, x: Tensor, size: Size, thresh: float) -> tuple[Tensor, Predictions]:
        """The predictions whose objectness passes, and their images. The rest are not decoded."""
        head = self.head
        raw = head.rows(x)
        objectness = raw[..., head.box_fields]
        if head.logistic:
            objectness = objectness.sigmoid()
        passes = objectness > (thresh if head.needs_objectness else -1)
        image, row, column, slot = passes.nonzero(as_tuple=True)
        if not len(image):
            nothing = Predictions(x.new_empty(0, 4), x.new_empty(0), x.new_empty(0, head.classes))
            return image, nothing
        rows = head.activate(raw[image, row, column, slot])
        grid = x.shape[3], x.shape[2]
        boxes = self._boxes(rows, row, column, self.anchors[slot], grid, size)
        return image, Predictions(boxes, rows[:, head.box_fields], head.scores(rows))

    def _boxes(
        self, rows: Tensor, row: Tensor, column: Tensor, anchors: Tensor, grid: Size, size: Size
    ) -> Tensor:
        offset, extent = self.head.geometry(rows)
        dx, dy = offset.unbind(-1)
        x = (column + dx) / grid[0]
        y = (row + dy) / grid[1]
        across, down = self.head.anchor_units(grid, size)
        width, height = (extent * anchors).unbind(-1)
        width = width / across
        height = height / down
        if self.head.centre_shift:
            x = x + self.head.centre_shift * width
            y = y + self.head.centre_shift * height
        return torch.stack([x, y, width, height], -1)


class Decoder(nn.Module):
    """From a network's raw heads to boxes and scores, before any threshold or NMS.

    Heads are pooled in order. `size` is always the width and height of the network's input.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.heads = [HeadDecoder(head) for head in graph.heads]
        self._registered = nn.ModuleList(self.heads)

    def forward(self, maps: Sequence[Tensor], size: Size) -> Predictions:
        """Every prediction."""
        return _pooled([head(x, size) for head, x in zip(self.heads, maps, strict=True)], dim=1)

    def likely(
        self, maps: Sequence[Tensor], size: Size, thresh: float
    ) -> tuple[Tensor, Predictions]:
        """The predictions whose objectness passes, and their images."""
        each = [head.likely(x, size, thresh) for head, x in zip(self.heads, maps, strict=True)]
        images, predictions = zip(*each, strict=True)
        return torch.cat(images), _pooled(predictions, dim=0)

    def candidates(self, maps: Sequence[Tensor], size: Size, thresh: float) -> Candidates:
        """What passes the threshold. Its size depends on the values, so it waits for a GPU."""
        images, predictions = self.likely(maps, size, thresh)
        return Candidates.passing(images, predictions.boxes, predictions.scores, thresh)

    def shortlist(self, maps: Sequence[Tensor], size: Size, length: int) -> Tensor:
        """Each image's best `length` predictions in their order, as rows of merit, box and scores.

        A prediction has a candidate exactly when its merit passes the threshold.
        """
        each = [head(x, size) for head, x in zip(self.heads, maps, strict=True)]
        merits = []
        for decoder, (_, objectness, scores) in zip(self.heads, each, strict=True):
            merit = scores.nan_to_num(-1).amax(2)
            merits.append(merit.minimum(objectness) if decoder.head.needs_objectness else merit)
        merit = torch.cat(merits, 1).nan_to_num(-1)
        best = merit.topk(length, sorted=False).indices.sort().values[..., None]
        boxes, _, scores = _pooled(each, dim=1)
        columns = [merit[..., None], boxes, scores]
        return torch.cat([part.take_along_dim(best, 1) for part in columns], 2)


def shortlisted(shortlist: Tensor, thresh: float) -> Candidates:
    """The candidates in a shortlist."""
    images, places = (shortlist[..., 0] > thresh).nonzero(as_tuple=True)
    rows = shortlist[images, places]
    return Candidates.passing(images, rows[:, 1:5], rows[:, 5:], thresh)


def _pooled(each: Sequence[Predictions], dim: int) -> Predictions:
    return Predictions(*(torch.cat(parts, dim) for parts in zip(*each, strict=True)))
