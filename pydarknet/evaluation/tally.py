"""Darknet's mAP, as an accumulator that is fed one image at a time."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from pydarknet.errors import DarknetError
from pydarknet.evaluation.report import ClassReport, Report
from pydarknet.inference.detections import Detections
from pydarknet.ops.boxes import iou, to_corners

_PAIRS = 1 << 21
_ENTRY = np.dtype([("score", "f4"), ("class_id", "i4"), ("hit", "?"), ("tp", "?"), ("iou", "f4")])
"""`hit` is the first claim on a truth by score, for AP. `tp` is the first in Darknet's list."""


class Tally:
    def __init__(
        self, names: Sequence[str], iou: float = 0.5, points: int = 0, thresh: float = 0.25
    ) -> None:
        if not (0 <= iou < 1 and 0 <= thresh <= 1) or points not in (0, *range(2, 10_002)):
            raise DarknetError("iou and thresh are from 0 to 1, and points is 0, or 2 to 10,001.")
        self.names, self.iou, self.points, self.thresh = names, iou, points, thresh
        self._entries = [np.zeros(0, _ENTRY)]
        self._truths = np.zeros(len(names), int)
        self._confusion = Counter[tuple[int, int]]()

    def add(
        self, found: Detections, labels: np.ndarray, difficult: np.ndarray | None = None
    ) -> None:
        """`found` must be best first. Labels are rows of class, x, y, width and height."""
        overlap, truth = _best_truth(found, labels)
        matched = overlap > self.iou
        entries = np.zeros(len(found), _ENTRY)
        entries["score"], entries["class_id"], entries["iou"] = (
            found.scores,
            found.class_ids,
            overlap,
        )
        # Later claimants of a truth are false, and do not fall back to another truth.
        entries["hit"][_first_claims(truth, matched)] = True
        listed = np.argsort(-(found.scores if found.precedence is None else found.precedence))
        entries["tp"][listed[_first_claims(truth[listed], matched[listed])]] = True
        counted = np.ones(len(found), bool)
        if difficult is not None:
            counted = matched | (_best_truth(found, difficult)[0] <= self.iou)
        self._entries.append(entries[counted])
        self._truths += np.bincount(labels[:, 0].astype(int), minlength=len(self.names))
        confident = counted & (found.scores > self.thresh)
        self._confuse(found, labels, confident, entries["hit"] & confident, truth)

    def _confuse(
        self,
        found: Detections,
        labels: np.ndarray,
        confident: np.ndarray,
        hits: np.ndarray,
        truth: np.ndarray,
    ) -> None:
        """Pair the false detections with the missed truths of other classes that they cover."""
        false, missed = found[confident & ~hits], np.delete(labels, truth[hits], 0)
        overlap, covered = _best_truth(false, missed, same_class=False)
        claims = _first_claims(covered, overlap > self.iou)
        actual = np.full(len(false), -1)
        actual[claims] = missed[covered[claims], 0]
        unseen = np.delete(missed[:, 0], covered[claims]).astype(int)
        self._confusion.update((class_id, class_id) for class_id in found.class_ids[hits].tolist())
        self._confusion.update(zip(actual.tolist(), false.class_ids.tolist(), strict=True))
        self._confusion.update((class_id, -1) for class_id in unseen.tolist())

    def report(self) -> Report:
        entries = np.concatenate(self._entries)
        entries = entries[np.argsort(-entries["score"], kind="stable")]
        by_class = entries[np.argsort(entries["class_id"], kind="stable")]
        ends = np.bincount(entries["class_id"], minlength=len(self.names)).cumsum()
        classes = list(map(self._class_report, self.names, np.split(by_class, ends), self._truths))
        confident = entries[entries["score"] > self.thresh]
        f1 = 2 * entries["tp"].cumsum() / (np.arange(1, len(entries) + 1) + self._truths.sum())
        lower = np.append(entries["score"][1:], 0)
        f1 = np.append(np.where(lower < entries["score"], f1, 0), 0)  # No threshold splits a tie.
        return Report(
            tp=sum(each.tp for each in classes),
            fp=sum(each.fp for each in classes),
            fn=sum(each.fn for each in classes),
            classes=classes,
            iou=self.iou,
            points=self.points,
            thresh=self.thresh,
            images=len(self._entries) - 1,
            detections=len(entries),
            average_iou=float(confident["iou"][confident["tp"]].sum() / max(len(confident), 1)),
            best_f1=float(f1.max()),
            best_thresh=float(lower[f1.argmax()]),
            confusion=self._confusion,
        )

    def _class_report(self, name: str, entries: np.ndarray, truths: int) -> ClassReport:
        hits = entries["hit"]
        recall = hits.cumsum() / max(truths, 1)
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        best = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)

        def curve(points: int) -> np.ndarray:
            return best[np.searchsorted(recall, np.linspace(0, 1, points))]

        ap = curve(self.points).mean() if self.points else best[:-1][hits].sum() / max(truths, 1)
        confident = entries["tp"][entries["score"] > self.thresh]
        tp = int(confident.sum())
        return ClassReport(tp, len(confident) - tp, int(truths) - tp, name, float(ap), curve(101))


def _best_truth(
    found: Detections, labels: np.ndarray, same_class: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, its highest IoU with a truth, and which truth that is."""
    overlap, truth = np.zeros(len(found), np.float32), np.zeros(len(found), int)
    if len(labels):
        truths = to_corners(torch.from_numpy(labels[:, 1:])) * torch.tensor(found.size * 2)
        step = _PAIRS // len(labels)
        for part in (slice(start, start + step) for start in range(0, len(found), step)):
            matrix = iou(torch.from_numpy(found.boxes[part, None]), truths).numpy()
            if same_class:
                matrix *= found.class_ids[part, None] == labels[:, 0]
            overlap[part], truth[part] = matrix.max(1), matrix.argmax(1)
    return overlap, truth


def _first_claims(truth: np.ndarray, claims: np.ndarray) -> np.ndarray:
    return np.flatnonzero(claims)[np.unique(truth[claims], return_index=True)[1]]
