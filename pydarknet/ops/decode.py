"""From the tensors that enter the heads to boxes: one decode for detection, loss and export."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.layers.heads import Head


class Predictions(NamedTuple):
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


class HeadDecoder(nn.Module):
    anchors: Tensor

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        anchors = [head.all_anchors[slot] for slot in head.slots]
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32), False)

    def boxes(self, rows: Tensor, place: Sequence[Tensor], grid: Size, size: Size) -> Tensor:
        """The boxes of activated rows, whose row, column and anchor numbers are in `place`."""
        (offset, extent), (row, column, slot) = self.head.geometry(rows), place
        across, down = self.head.anchor_units(grid, size)
        (dx, dy), (width, height) = offset.unbind(-1), (extent * self.anchors[slot]).unbind(-1)
        x, y = (column + dx) / grid[0], (row + dy) / grid[1]
        width, height = width / across, height / down
        if shift := self.head.centre_shift:
            x, y = x + shift * width, y + shift * height
        return torch.stack([x, y, width, height], -1)

    def all_boxes(self, rows: Tensor, size: Size) -> Tensor:
        """The boxes of a whole activated map, as (image, row, column, anchor, 4)."""
        row, column, slot = (torch.arange(n, device=rows.device) for n in rows.shape[1:4])
        place = row[:, None, None], column[:, None], slot
        return self.boxes(rows, place, (rows.shape[2], rows.shape[1]), size)

    def forward(self, x: Tensor, size: Size) -> Predictions:
        """Every prediction, by cell and then by anchor."""
        rows = self.head.activate(self.head.rows(x))
        parts = self.all_boxes(rows, size), rows[..., self.head.box_fields], self.head.scores(rows)
        return Predictions(*(part.flatten(1, 3) for part in parts))

    def candidates(self, x: Tensor, size: Size, thresh: float) -> Candidates:
        """Only the rows whose objectness passes are decoded."""
        head, raw = self.head, self.head.rows(x)
        objectness = raw[..., head.box_fields]
        objectness = objectness.sigmoid() if head.logistic else objectness
        found = (objectness > (thresh if head.needs_objectness else -1)).nonzero(as_tuple=True)
        if not len(found[0]):
            return Candidates(found[0], x.new_empty(0, 4), x.new_empty(0), found[0], x.new_empty(0))
        rows = head.activate(raw[found])
        boxes = self.boxes(rows, found[1:], (x.shape[3], x.shape[2]), size)
        scores = head.scores(rows)
        row, classes = (scores > thresh).nonzero(as_tuple=True)
        scores, last = scores[row, classes], torch.searchsorted(row, row, right=True) - 1
        return Candidates(found[0][row], boxes[row], scores, classes, (classes + scores)[last])


class Decoder(nn.Module):
    """All of a graph's heads, pooled in order."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.heads = [HeadDecoder(head) for head in graph.heads]
        self._registered = nn.ModuleList(self.heads)

    def forward(self, maps: Sequence[Tensor], size: Size) -> Predictions:
        each = [head(x, size) for head, x in zip(self.heads, maps, strict=True)]
        return Predictions(*(torch.cat(parts, 1) for parts in zip(*each, strict=True)))

    def candidates(self, maps: Sequence[Tensor], size: Size, thresh: float) -> Candidates:
        each = [head.candidates(x, size, thresh) for head, x in zip(self.heads, maps, strict=True)]
        return Candidates(*map(torch.cat, zip(*each, strict=True)))
