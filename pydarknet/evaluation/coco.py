"""COCO's metrics, through pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from pydarknet.errors import import_extra
from pydarknet.inference.detections import Detections

_METRICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


class CocoTally:
    """Darknet labels have no crowds or outlines, so an object's area is its box's."""

    def __init__(self, names: Sequence[str]) -> None:
        self._library = [import_extra(f"pycocotools.{m}", "coco") for m in ("coco", "cocoeval")]
        self._categories = [{"id": number} for number in range(len(names))]
        self._truths: list[dict[str, Any]] = []
        self._found: list[np.ndarray] = []

    def add(self, found: Detections, labels: np.ndarray) -> None:
        image, boxes = len(self._found), found.clipped().boxes
        columns = np.full(len(found), image), boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        self._found.append(np.column_stack([*columns, found.scores, found.class_ids]))
        for class_id, x, y, w, h in (labels * (1, *found.size * 2)).tolist():
            place = {"id": len(self._truths) + 1, "image_id": image, "category_id": int(class_id)}
            shape = {"bbox": [x - w / 2, y - h / 2, w, h], "area": w * h, "iscrowd": 0}
            self._truths.append(place | shape)

    def report(self) -> dict[str, float]:
        """A size with no ground truth scores -1."""
        coco, cocoeval = self._library
        if not len(found := np.vstack(self._found)):
            return dict.fromkeys(_METRICS, 0.0)
        with redirect_stdout(io.StringIO()):
            truth = coco.COCO()
            truth.dataset = {
                "info": {},
                "images": [{"id": number} for number in range(len(self._found))],
                "categories": self._categories,
                "annotations": self._truths,
            }
            truth.createIndex()
            evaluation = cocoeval.COCOeval(truth, truth.loadRes(found), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return dict(zip(_METRICS, evaluation.stats.tolist(), strict=False))
