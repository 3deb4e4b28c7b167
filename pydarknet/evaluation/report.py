"""The figures of an evaluation."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Counts:
    """At one score threshold."""

    tp: int
    fp: int
    fn: int

    @property
    def precision(self) -> float:
        return self.tp / max(self.tp + self.fp, 1)

    @property
    def recall(self) -> float:
        return self.tp / max(self.tp + self.fn, 1)

    @property
    def f1(self) -> float:
        return 2 * self.tp / max(2 * self.tp + self.fp + self.fn, 1)

    @property
    def truths(self) -> int:
        return self.tp + self.fn

    def figures(self) -> dict[str, Any]:
        keys = "truths", "tp", "fp", "fn", "precision", "recall", "f1"
        return {key: getattr(self, key) for key in keys}


@dataclass
class ClassReport(Counts):
    name: str
    ap: float
    curve: np.ndarray = field(repr=False)
    """The best precision at each of 101 recalls from 0 to 1."""


@dataclass
class Report(Counts):
    classes: list[ClassReport] = field(repr=False)
    iou: float
    points: int
    thresh: float
    images: int
    detections: int
    average_iou: float
    best_f1: float
    best_thresh: float
    confusion: Counter[tuple[int, int]] = field(repr=False)
    """Counts by true and predicted class. -1 is the background."""
    coco: dict[str, float] | None = None

    @property
    def map(self) -> float:
        """The mean over all classes. As in Darknet, one without ground truth counts as 0."""
        return math.fsum(each.ap for each in self.classes) / len(self.classes)

    @property
    def absent(self) -> list[str]:
        return [each.name for each in self.classes if not each.truths]

    def as_json(self) -> dict[str, Any]:
        keys = "map iou points thresh images detections average_iou best_f1 best_thresh coco"
        return {
            **{key: getattr(self, key) for key in keys.split()},
            **self.figures(),
            "ap": [each.ap for each in self.classes],
            "classes": [{"name": c.name, "ap": c.ap, **c.figures()} for c in self.classes],
            "classes_without_truth": self.absent,
        }
