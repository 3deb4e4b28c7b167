"""`cv2.dnn.DetectionModel` for Darknet models."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from pydarknet.dnn.net import Net, per_channel
from pydarknet.errors import DarknetError
from pydarknet.model.graph import parse_size


class DetectionModel:
    def __init__(self, network: Net) -> None:
        if not network.graph.heads:
            raise DarknetError(f"{network.graph.cfg.origin} is a classifier, not a detector.")
        self._net, network.suppresses = network, False
        self._outputs: Sequence[str] = network.getUnconnectedOutLayersNames()
        self._across_classes = False
        self.setInputParams()

    def setInputParams(
        self,
        scale: Any = 1.0,
        size: Sequence[int] | None = None,
        mean: Any = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        self._scale, self._mean, self._swap, self._crop = scale, mean, swapRB, crop
        self._size = parse_size(tuple(size)) if size else self._net.graph.size  # type: ignore[arg-type]

    def setInputSize(
        self, size: Any = None, height: int | None = None, *, width: int | None = None
    ) -> "DetectionModel":
        return self._set(_size=parse_size(size if height is None else (width or size, height)))

    def setInputScale(self, scale: Any) -> "DetectionModel":
        return self._set(_scale=scale)

    def setInputMean(self, mean: Any) -> "DetectionModel":
        return self._set(_mean=mean)

    def setInputSwapRB(self, swapRB: bool) -> "DetectionModel":
        return self._set(_swap=swapRB)

    def setInputCrop(self, crop: bool) -> "DetectionModel":
        return self._set(_crop=crop)

    def setOutputNames(self, outNames: Sequence[str]) -> "DetectionModel":
        return self._set(_outputs=outNames)

    def setNmsAcrossClasses(self, value: bool) -> "DetectionModel":
        return self._set(_across_classes=value)

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def setPreferableBackend(self, backendId: int) -> "DetectionModel":
        return self

    def enableWinograd(self, useWinograd: bool) -> "DetectionModel":
        return self

    def setPreferableTarget(self, targetId: int) -> "DetectionModel":
        self._net.setPreferableTarget(targetId)
        return self

    def predict(self, frame: np.ndarray) -> tuple[np.ndarray, ...]:
        if not isinstance(frame, np.ndarray) or not frame.size:
            raise DarknetError("Expected an image array. Did cv2.imread fail?")
        first, *others = np.ravel(self._scale).tolist()
        scale = 1.0 if any(others) else first
        blob = cv2.dnn.blobFromImage(frame, scale, self._size, self._mean, self._swap, self._crop)
        if any(others):
            blob *= per_channel(self._scale, blob.shape[1])
        self._net.setInput(blob)
        return self._net.forward(self._outputs)

    def detect(
        self, frame: np.ndarray, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """Class ids, scores, and boxes as left, top, width and height. Empty tuples if none."""
        least = np.float32(confThreshold)
        rows = np.vstack([rows[rows[:, 4] >= least] for rows in self.predict(frame)])
        rows = rows[rows[:, 5:].max(1) >= least]
        ids, scores = rows[:, 5:].argmax(1).astype(np.int32), rows[:, 5:].max(1)
        extent = np.array(frame.shape[1::-1], np.int32)
        scaled = rows[:, :4] * np.tile(extent, 2).astype(np.float32)
        centre, sides = np.split(scaled.clip(-1e9, 1e9).astype(np.int32), 2, 1)
        corner = (centre - sides // 2).clip(0, extent - 1)
        boxes = np.hstack([corner, sides.clip(1, extent - corner)])
        kept = list(range(len(rows)))
        if nmsThreshold:
            groups, kept = ids * (not self._across_classes), []
            for members in (np.flatnonzero(groups == group) for group in np.unique(groups)):
                candidates = boxes[members].tolist(), scores[members].tolist()
                picks = cv2.dnn.NMSBoxes(*candidates, confThreshold, nmsThreshold)
                kept += members[list(picks)].tolist()
        return (ids[kept], scores[kept], boxes[kept]) if kept else ((), (), ())

    def _set(self, **values: Any) -> "DetectionModel":
        vars(self).update(values)
        return self
