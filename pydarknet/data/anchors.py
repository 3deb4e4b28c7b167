"""Fitting anchors to a data set's box sizes by k-means, and measuring how well they fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pydarknet.data.dataset import Dataset
from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.reader import Reader
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError
from pydarknet.model.graph import Anchors, Graph, by_area
from pydarknet.model.layers.deferred import torch
from pydarknet.model.levels import Levels
from pydarknet.ops.boxes import shape_iou
from pydarknet.util import files
from pydarknet.zoo.architecture import interpolate
from pydarknet.zoo.scales import anchors_by_head

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE_SIZE = 20_000
_MOST_ROUNDS = 300
_MOST_ANCHORS = 100
_LEAST_PER_ANCHOR = 10
"""Distinct box sizes needed per anchor. With fewer, a head's present anchors are interpolated."""


class Quality(NamedTuple):
    """How well a set of anchors fits a data set's boxes, by each box's IoU with its best anchor."""

    mean_iou: float
    recall: float
    """The share of boxes whose best anchor has an IoU above 0.5."""


def training_samples(reader: Reader, levels: Levels | None, needs_sizes: bool) -> list[Sample]:
    """Read the training split's samples, to fit anchors to their boxes.

    A .data file's images are opened only if `needs_sizes` is set or the labels have problems.
    """
    if isinstance(reader, DataFile) and not needs_sizes:
        findings = Findings()
        samples = reader.samples("train", reader.classes(), findings)
        if not (findings.problems or findings.missing_labels):
            return samples
    dataset = Dataset(reader, ["train"], levels=levels)
    dataset.check()
    return dataset.require("train")


def quality(extents: np.ndarray, anchors: Anchors) -> Quality:
    """Measure the mean best IoU and the recall of anchors on boxes of these widths and heights."""
    best = best_ious(extents, anchors)
    return Quality(float(best.mean()), float(np.mean(best > 0.5)))


def cluster(
    extents: np.ndarray, count: int, seed: int = 0, restarts: int = 10, plus_plus: bool = True
) -> Anchors:
    """Cluster box widths and heights into `count` anchors, by k-means with distance 1 - IoU.

    The restarts run on a random subset, and the best of them is refined on all boxes.
    """
    boxes = torch.tensor(extents).float()
    random = torch.Generator().manual_seed(seed)
    sample = boxes[torch.randperm(len(boxes), generator=random)[:_SAMPLE_SIZE]]
    distinct = sample.unique(dim=0)
    if not 0 < count <= min(len(distinct), _MOST_ANCHORS):
        raise DarknetError(
            f"Cannot make {count} anchors from {len(distinct):,} distinct box sizes. "
            f"The most is one per size, or {_MOST_ANCHORS}."
        )

    def attempt() -> Tensor:
        if plus_plus:
            seeds = _plus_plus_seeds(sample, count, random)
        else:
            seeds = distinct[torch.randperm(len(distinct), generator=random)[:count]]
        return _k_means(sample, seeds, _MOST_ROUNDS)

    def mean_iou(centres: Tensor) -> float:
        best, _ = _nearest(sample, centres)
        return best.mean().item()

    winner = max((attempt() for _ in range(restarts)), key=mean_iou)
    return rounded(_k_means(boxes, winner, rounds=5).numpy())


def fit_by_head(graph: Graph, extents: np.ndarray, counts: Sequence[int]) -> Anchors:
    """Fit new anchors for each head separately: `counts` of them, from the finest head on.

    Each head is fitted to the boxes that its present anchors suit best. Clustering all boxes at
    once can give small boxes to a coarse head, which then finds none of them.
    """
    present = anchors_by_head(graph)
    anchors: list[tuple[float, float]] = []
    for own, share, count in zip(present, shares_of_heads(extents, present), counts, strict=True):
        anchors += fitted(share, count) or interpolate(own, count)
    return anchors


def fitted(extents: np.ndarray, count: int) -> Anchors | None:
    """`count` anchors clustered from these boxes, or None if they are too few to go by."""
    has_enough = len(np.unique(extents[:_SAMPLE_SIZE], axis=0)) >= _LEAST_PER_ANCHOR * count
    return cluster(extents, count) if has_enough else None


def shares_of_heads(extents: np.ndarray, by_head: Sequence[Anchors]) -> list[np.ndarray]:
    """Divide boxes among heads: each goes to the head with its best anchor, as in training."""
    owners = np.argmax([best_ious(extents, own) for own in by_head], 0)
    return [extents[owners == number] for number in range(len(by_head))]


def best_ious(extents: np.ndarray, anchors: Anchors) -> np.ndarray:
    """Each box's IoU with its best anchor."""
    best, _ = _nearest(torch.tensor(extents).float(), torch.tensor(anchors).float())
    return best.numpy()


def stretch(anchors: Anchors, kind: str) -> Anchors:
    """Spread anchors that are all of about one size, keeping each one's aspect ratio."""
    sizes = np.array(anchors, float)
    widths = sizes[:, 0]
    position = (widths - widths.min()) / (np.ptp(widths) or 1)
    if kind == "linear":
        factor = np.interp(position, [0, 1], [0.5 * widths.min(), 3 * widths.max()]) / widths
    else:
        factor = 0.5 + 1.5 * np.tanh(2.3 * position)
    return rounded(sizes * factor[:, None])


def rounded(anchors: np.ndarray) -> Anchors:
    """Round anchors to whole pixels, at least 1, and sort them by rising area."""
    pairs = anchors.round().clip(min=1).astype(int).tolist()
    return by_area(sorted(map(tuple, pairs)))


def _nearest(boxes: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's highest IoU with a cluster centre, and the index of that centre."""
    parts = [shape_iou(part[:, None], centres).max(1) for part in boxes.split(_SAMPLE_SIZE)]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def _plus_plus_seeds(boxes: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Draw k-means++ starting centres, weighting boxes by squared distance from earlier centres."""
    centres = boxes[torch.randint(len(boxes), (1,), generator=random)]
    while len(centres) < count:
        best, _ = _nearest(boxes, centres)
        chosen = torch.multinomial((1 - best) ** 2 + 1e-12, 1, generator=random)
        centres = torch.cat([centres, boxes[chosen]])
    return centres


def _k_means(boxes: Tensor, centres: Tensor, rounds: int) -> Tensor:
    for _ in range(rounds):
        _, owners = _nearest(boxes, centres)
        members = owners.bincount(minlength=len(centres))[:, None]
        sums = torch.stack([owners.bincount(side.double(), len(centres)) for side in boxes.T], 1)
        moved = torch.where(members > 0, sums / members, centres).float()
        if torch.allclose(centres, moved, rtol=1e-3):
            return moved
        centres = moved
    return centres


def plot(extents: np.ndarray, sets: Mapping[str, Anchors], path: files.PathLike) -> None:
    """Save a scatter plot of box widths and heights, with up to two named sets of anchors."""
    from pydarknet.media import charts

    with charts.chart(path, f"{len(extents):,} boxes and their anchors", (6, 6)) as axes:
        widths, heights = extents[:: len(extents) // _SAMPLE_SIZE + 1].T
        axes.scatter(widths, heights, s=5, color="0.5", alpha=0.3, linewidths=0, label="boxes")
        for (name, anchors), marker in zip(sets.items(), "Xo", strict=False):
            widths, heights = np.transpose(anchors)
            axes.scatter(widths, heights, s=90, marker=marker, edgecolors="white", label=name)
        axes.set(xlabel="width in network pixels", ylabel="height", xlim=0, ylim=0)
        axes.legend()
