"""Anchors from the sizes of a data set's boxes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.data.datafile import DataFile
from pydarknet.data.dataset import Dataset
from pydarknet.errors import DarknetError
from pydarknet.model.editing import Anchors
from pydarknet.model.graph import by_area
from pydarknet.model.layers import Size
from pydarknet.ops.boxes import shape_iou
from pydarknet.util import files

_SAMPLE, _ROUNDS, _MOST = 20_000, 300, 100


class Quality(NamedTuple):
    mean_iou: float
    recall: float
    """The share of boxes whose best anchor has an IoU above 0.5."""


def training_extents(data: DataFile, size: Size, letterbox: bool) -> np.ndarray:
    dataset = Dataset.read(data.file("train"), data.classes(), decode=letterbox)
    return dataset.extents(size, letterbox)


def quality(extents: np.ndarray, anchors: Anchors) -> Quality:
    best, _ = _nearest(torch.tensor(extents).float(), torch.tensor(anchors).float())
    return Quality(best.mean().item(), (best > 0.5).float().mean().item())


def cluster(
    extents: np.ndarray, count: int, seed: int = 0, restarts: int = 10, plus_plus: bool = True
) -> Anchors:
    """k-means on 1 - IoU. Restarts compete on a sample, and the winner is refined on all boxes."""
    boxes, random = torch.tensor(extents).float(), torch.Generator().manual_seed(seed)
    sample = boxes[torch.randperm(len(boxes), generator=random)[:_SAMPLE]]
    distinct = sample.unique(dim=0)
    if not 0 < count <= min(len(distinct), _MOST):
        raise DarknetError(
            f"Cannot make {count} anchors from {len(distinct):,} distinct box sizes. "
            f"The most is one per size, or {_MOST}."
        )

    def attempt() -> Tensor:
        if plus_plus:
            return _settle(sample, _spread_out(sample, count, random), _ROUNDS)
        start = distinct[torch.randperm(len(distinct), generator=random)[:count]]
        return _settle(sample, start, _ROUNDS)

    attempts = [attempt() for _ in range(restarts)]
    best = max(attempts, key=lambda centres: _nearest(sample, centres)[0].mean().item())
    return rounded(_settle(boxes, best, rounds=5).numpy())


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
    """In whole pixels, by rising area."""
    pairs = anchors.round().clip(min=1).astype(int).tolist()
    return by_area(sorted(map(tuple, pairs)))


def _nearest(boxes: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    best = [shape_iou(part[:, None], centres).max(1) for part in boxes.split(_SAMPLE)]
    return torch.cat([b.values for b in best]), torch.cat([b.indices for b in best])


def _spread_out(boxes: Tensor, count: int, random: torch.Generator) -> Tensor:
    """k-means++: each seed is drawn by its squared distance from those before it."""
    centres = boxes[torch.randint(len(boxes), (1,), generator=random)]
    while len(centres) < count:
        chances = (1 - _nearest(boxes, centres)[0]) ** 2 + 1e-12
        centres = torch.cat([centres, boxes[torch.multinomial(chances, 1, generator=random)]])
    return centres


def _settle(boxes: Tensor, centres: Tensor, rounds: int) -> Tensor:
    for _ in range(rounds):
        _, owners = _nearest(boxes, centres)
        members = owners.bincount(minlength=len(centres))[:, None]
        sums = torch.stack([owners.bincount(side.double(), len(centres)) for side in boxes.T], 1)
        previous, centres = centres, torch.where(members > 0, sums / members, centres).float()
        if torch.allclose(previous, centres, rtol=1e-3):
            break
    return centres


def plot(extents: np.ndarray, sets: Mapping[str, Anchors], path: files.PathLike) -> None:
    from pydarknet.util.charts import chart

    with chart(path, f"{len(extents):,} boxes and their anchors", (6, 6)) as axes:
        shown = extents[:: len(extents) // _SAMPLE + 1]
        axes.scatter(
            shown[:, 0], shown[:, 1], s=5, color="0.5", alpha=0.3, linewidths=0, label="boxes"
        )
        for (name, anchors), marker in zip(sets.items(), "Xo", strict=False):
            widths, heights = np.transpose(anchors)
            axes.scatter(widths, heights, s=90, marker=marker, edgecolors="white", label=name)
        axes.set(xlabel="width in network pixels", ylabel="height", xlim=0, ylim=0)
        axes.legend()
