"""Darknet's mAP, as an accumulator that is fed one image at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.evaluation.report import BACKGROUND, ClassReport, ImageCounts, Report
from pydarknet.inference.detections import Detections
from pydarknet.ops.boxes import area, intersection, iou, scale_of, sides, to_corners

_MOST_PAIRS = 1 << 21
_MOST_POINTS = 10_001
_NEAR = 0.3
_CURVE = np.linspace(0, 1, 101)
_STRICTER = np.linspace(0.5, 0.95, 10)
_ENTRY = np.dtype(
    [("score", "f4"), ("class_id", "i4"), ("iou", "f4"), ("rival", "f4"), ("tp", "?")]
)
"""The record kept of each detection.

`iou` is its IoU with its best ground-truth box. `rival` is the highest IoU of a higher-scoring
detection with that box, which decides true positives for AP. `tp` marks the first match of each box
in the order of Darknet's detection list, which gives the TP and FP counts.
"""


class Verdict(NamedTuple):
    """One image's detections above the score threshold, matched against its ground truth."""

    found: Detections
    actual: np.ndarray
    """For each detection, the class of the ground-truth box that it matches, or `BACKGROUND`."""
    labels: np.ndarray
    predicted: np.ndarray
    """For each ground-truth box, the class that it was detected as, or `BACKGROUND` if missed."""
    iou: float
    """The IoU that a match had to exceed."""

    @property
    def is_unlabelled(self) -> np.ndarray:
        """A mask of the false detections that are far from any label: not duplicates or loose."""
        overlap, _ = _best_truth(self.found, self.labels, same_class=False)
        return (self.actual == BACKGROUND) & (overlap < _NEAR)

    @property
    def disputed(self) -> np.ndarray:
        """For each detection, the class of the label that it contradicts, or `BACKGROUND`.

        These are the confusions, and the objects that score higher as another class than as their
        own. The latter count as found, since one box may pass the threshold as several classes.
        """
        class_ids = self.found.class_ids
        is_right = self.actual == class_ids
        disputed = np.where(is_right, BACKGROUND, self.actual)
        if len(self.labels):
            overlap, truth = _best_truth(self.found, self.labels, same_class=False)
            labelled = self.labels[truth, 0].astype(int)
            agrees = labelled == class_ids
            strongest = _first_claims(truth, (overlap > self.iou) & (agrees | ~is_right))
            rivals = strongest[~agrees[strongest]]
            disputed[rivals] = labelled[rivals]
        return disputed

    @property
    def counts(self) -> ImageCounts:
        """The image's numbers of correct, missed, false and misclassified boxes."""
        found = int((self.actual == self.found.class_ids).sum())
        false = int((self.actual == BACKGROUND).sum())
        return ImageCounts(
            file=str(self.found.source),
            found=found,
            missed=int((self.predicted == BACKGROUND).sum()),
            false=false,
            confused=len(self.found) - found - false,
        )


class MeanAveragePrecision:
    """Accumulates detections and ground truth, image by image, into a `Report` of Darknet's mAP.

    `iou`, `points` and `thresh` are as for `evaluate`. `class_thresholds` has each class's own.
    """

    def __init__(
        self,
        names: Sequence[str],
        iou: float = 0.5,
        points: int = 0,
        thresh: float = 0.25,
        class_thresholds: np.ndarray | None = None,
    ) -> None:
        are_shares = 0 <= iou < 1 and 0 <= thresh <= 1
        if not are_shares or points == 1 or not 0 <= points <= _MOST_POINTS:
            raise DarknetError("iou and thresh are from 0 to 1, and points is 0, or 2 to 10,001.")
        self.names = names
        self.iou = iou
        self.points = points
        self.thresh = thresh
        usual = np.full(len(names), thresh, np.float32)
        self._thresholds = usual if class_thresholds is None else class_thresholds
        self._entries = [np.zeros(0, _ENTRY)]
        self._truths = np.zeros(len(names), int)
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._per_image: list[ImageCounts] = []

    def add(
        self,
        found: Detections,
        labels: np.ndarray,
        difficult: np.ndarray | None = None,
        crowds: np.ndarray | None = None,
    ) -> Verdict:
        """Match one image's detections to its ground truth, record them, and return the matches.

        `found` must be sorted by falling score. Labels are rows of class, x, y, width and height.
        Unmatched detections on `difficult` objects or inside `crowds` are ignored.
        """
        overlap, truth = _best_truth(found, labels)
        is_matched = overlap > self.iou
        entries = np.zeros(len(found), _ENTRY)
        entries["score"] = found.scores
        entries["class_id"] = found.class_ids
        entries["iou"] = overlap
        entries["rival"] = _earlier_overlap(truth, overlap)
        listed = np.argsort(-(found.scores if found.precedence is None else found.precedence))
        entries["tp"][listed[_first_claims(truth[listed], is_matched[listed])]] = True

        is_counted = np.ones(len(found), bool)
        for ignored, measure in ((difficult, iou), (crowds, _share_inside)):
            if ignored is not None:
                overlap, _ = _best_truth(found, ignored, measure=measure)
                is_counted &= is_matched | (overlap <= self.iou)
        self._entries.append(entries[is_counted])
        self._truths += np.bincount(labels[:, 0].astype(int), minlength=len(self.names))

        shown = is_counted & self._passes(entries)
        verdict = self._judge(found[shown], labels, _hits(entries[shown], self.iou), truth[shown])
        missed = labels[verdict.predicted == BACKGROUND, 0].astype(int).tolist()
        predictions = verdict.found.class_ids.tolist()
        self._confusion.update(zip(verdict.actual.tolist(), predictions, strict=True))
        self._confusion.update((class_id, BACKGROUND) for class_id in missed)
        self._per_image.append(verdict.counts)
        return verdict

    def _passes(self, entries: np.ndarray) -> np.ndarray:
        return entries["score"] > self._thresholds[entries["class_id"]]

    def _judge(
        self, found: Detections, labels: np.ndarray, is_hit: np.ndarray, truth: np.ndarray
    ) -> Verdict:
        """Build a `Verdict`, pairing false detections with the missed boxes that they overlap.

        Such a pair counts as a confusion of classes.
        """
        actual = np.where(is_hit, found.class_ids, BACKGROUND)
        predicted = np.full(len(labels), BACKGROUND)
        predicted[truth[is_hit]] = found.class_ids[is_hit]
        false = np.flatnonzero(~is_hit)
        missed = np.flatnonzero(predicted == BACKGROUND)
        overlap, covered = _best_truth(found[false], labels[missed], same_class=False)
        claims = _first_claims(covered, overlap > self.iou)
        claimants = false[claims]
        claimed = missed[covered[claims]]
        actual[claimants] = labels[claimed, 0]
        predicted[claimed] = found.class_ids[claimants]
        return Verdict(found, actual, labels, predicted, self.iou)

    def report(self) -> Report:
        """Compute AP per class, mAP, F1 and the counts, over all images added so far."""
        entries = np.concatenate(self._entries)
        entries = entries[np.argsort(-entries["score"], kind="stable")]
        by_class = entries[np.argsort(entries["class_id"], kind="stable")]
        ends = np.bincount(entries["class_id"], minlength=len(self.names)).cumsum()
        classes = list(map(self._class_report, self.names, np.split(by_class, ends), self._truths))
        shown = entries[self._passes(entries)]
        # Each score is tried as a threshold that only higher scores pass, so ties stay together.
        thresholds = np.pad(entries["score"], (0, 1))
        f1 = _f1(entries, self._truths.sum(), thresholds)
        return Report(
            tp=sum(each.tp for each in classes),
            fp=sum(each.fp for each in classes),
            fn=sum(each.fn for each in classes),
            classes=classes,
            iou=self.iou,
            points=self.points,
            thresh=self.thresh,
            images=len(self._per_image),
            detections=len(entries),
            average_iou=float(shown["iou"][shown["tp"]].sum() / max(len(shown), 1)),
            best_f1=float(f1.max()),
            best_thresh=float(thresholds[f1.argmax()]),
            f1_curve=_f1(entries, self._truths.sum(), _CURVE),
            confusion=self._confusion,
            per_image=self._per_image,
            thresholds=f"{self.thresh:g}",
        )

    def _class_report(self, name: str, entries: np.ndarray, truths: int) -> ClassReport:
        hits = _hits(entries, self.iou)
        recall = hits.cumsum() / max(truths, 1)
        envelope = _envelope(hits)

        def curve(recalls: np.ndarray) -> np.ndarray:
            return np.append(envelope, 0)[np.searchsorted(recall, recalls)]

        ap = curve(np.linspace(0, 1, self.points)).mean() if self.points else _area(hits, truths)
        shown = entries["tp"][self._passes(entries)]
        tp = int(shown.sum())
        return ClassReport(
            tp=tp,
            fp=len(shown) - tp,
            fn=int(truths) - tp,
            name=name,
            ap=float(ap),
            ap50_95=float(np.mean([_area(_hits(entries, iou), truths) for iou in _STRICTER])),
            curve=curve(_CURVE),
            f1_curve=_f1(entries, truths, _CURVE),
            best_thresh=_best_thresh(entries, truths),
        )


def _hits(entries: np.ndarray, iou: float) -> np.ndarray:
    """A mask of the detections that are true positives at an IoU threshold.

    Later matches of the same ground-truth box are false, and do not fall back to another box.
    """
    return (entries["iou"] > iou) & (entries["rival"] <= iou)


def _earlier_overlap(truth: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """For each detection, the highest IoU of any earlier detection with the same ground truth."""
    order = np.argsort(truth, kind="stable")
    floors = 2.0 * truth[order]  # Offsets that restart the running maximum for each truth.
    highest = np.maximum.accumulate(np.append(0, floors + overlap[order]))
    earlier = np.empty_like(overlap)
    earlier[order] = (highest[:-1] - floors).clip(min=0)
    return earlier


def _envelope(hits: np.ndarray) -> np.ndarray:
    """The interpolated precision: at each detection, the highest precision from there on."""
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def _area(hits: np.ndarray, truths: int) -> float:
    return _envelope(hits)[hits].sum() / max(truths, 1)


def _f1(entries: np.ndarray, truths: int, thresholds: np.ndarray) -> np.ndarray:
    """The F1 score at each confidence threshold. `entries` must be sorted by falling score."""
    passing = np.searchsorted(-entries["score"], -thresholds)
    true = np.append(0, entries["tp"].cumsum())[passing]
    return 2 * true / np.maximum(passing + truths, 1)


def _best_thresh(entries: np.ndarray, truths: int) -> float | None:
    """The shortest number near the middle of the range of thresholds with the highest F1."""
    scores = entries["score"]
    if not entries["tp"].any():
        return None
    thresholds = np.append(scores, 0.99 * scores[-1])  # Lower scores were not looked at.
    low = thresholds[_f1(entries, truths, thresholds).argmax()]
    high = scores[scores > low].min()
    rounded = (round(float(low + high) / 2, digits) for digits in range(2, 7))
    return next((x for x in rounded if low <= np.float32(x) < high), float(low))


def _share_inside(boxes: Tensor, regions: Tensor) -> Tensor:
    return (intersection(boxes, regions) / area(sides(boxes))).nan_to_num(0)


def _best_truth(
    found: Detections,
    labels: np.ndarray,
    same_class: bool = True,
    measure: Callable[[Tensor, Tensor], Tensor] = iou,
) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, its highest overlap with a ground-truth box, and that box's index."""
    overlap = np.zeros(len(found), np.float32)
    truth = np.zeros(len(found), int)
    if not len(labels):
        return overlap, truth
    truths = torch.from_numpy(to_corners(labels[:, 1:]) * scale_of(found.size))
    step = max(_MOST_PAIRS // len(labels), 1)
    for start in range(0, len(found), step):
        part = slice(start, start + step)
        matrix = measure(torch.from_numpy(found.boxes[part, None]), truths).numpy()
        if same_class:
            is_same = found.class_ids[part, None] == labels[:, 0]
            matrix = np.where(is_same, matrix, 0)
        overlap[part] = matrix.max(1)
        truth[part] = matrix.argmax(1)
    return overlap, truth


def _first_claims(truth: np.ndarray, is_claim: np.ndarray) -> np.ndarray:
    """The index of the first detection that matches each ground-truth box, among `is_claim`."""
    _, firsts = np.unique(truth[is_claim], return_index=True)
    return np.flatnonzero(is_claim)[firsts]
