"""`cv2.dnn.DetectionModel` for Darknet models."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from pydarknet.dnn.opencv_net import Net, per_channel
from pydarknet.errors import DarknetError
from pydarknet.media.images import size_of
from pydarknet.model.graph import parse_size
from pydarknet.model.layers import Size
from pydarknet.ops.boxes import scale_of


class DetectionModel:
    """OpenCV's `DetectionModel` interface on a Darknet `Net`. Its setters chain, as OpenCV's do."""

    def __init__(self, network: Net) -> None:
        if not network.graph.heads:
            raise DarknetError(f"{network.graph.origin} is a classifier, not a detector.")
        network.suppresses = False
        self._net = network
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
        """Set all the preprocessing arguments of `blobFromImage`. The default size is the cfg's."""
        self._scale = scale
        self._size = parse_size((size[0], size[1])) if size else self._net.graph.size
        self._mean = mean
        self._swap = swapRB
        self._crop = crop

    def setInputSize(
        self, size: Any = None, height: int | None = None, *, width: int | None = None
    ) -> "DetectionModel":
        """Set the network's input size, as a pair or as a width and a height."""
        self._size = parse_size(size if height is None else (width or size, height))
        return self

    def setInputScale(self, scale: Any) -> "DetectionModel":
        """Set the factor that multiplies pixel values: one in all, or one per channel."""
        self._scale = scale
        return self

    def setInputMean(self, mean: Any) -> "DetectionModel":
        """Set the mean that is subtracted from pixel values before scaling."""
        self._mean = mean
        return self

    def setInputSwapRB(self, swapRB: bool) -> "DetectionModel":
        """Set whether to swap red and blue, which Darknet's models need for BGR images."""
        self._swap = swapRB
        return self

    def setInputCrop(self, crop: bool) -> "DetectionModel":
        """Set whether to crop the image's centre to the input size, instead of stretching."""
        self._crop = crop
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> "DetectionModel":
        """Set the names of the layers whose outputs `predict` returns."""
        self._outputs = outNames
        return self

    def setNmsAcrossClasses(self, value: bool) -> "DetectionModel":
        """Set whether NMS lets boxes of different classes suppress one another."""
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        """Whether NMS lets boxes of different classes suppress one another."""
        return self._across_classes

    def setPreferableBackend(self, backendId: int) -> "DetectionModel":
        """Does nothing, since there is only one backend. The target chooses the device."""
        return self

    def enableWinograd(self, useWinograd: bool) -> "DetectionModel":
        """Does nothing, since Winograd convolution is used wherever it is faster."""
        return self

    def setPreferableTarget(self, targetId: int) -> "DetectionModel":
        """Choose the device by its `DNN_TARGET_*` constant: the CPU, CUDA, or CUDA in fp16."""
        self._net.setPreferableTarget(targetId)
        return self

    def predict(self, frame: np.ndarray) -> tuple[np.ndarray, ...]:
        """Preprocess an image, run the network, and return the output layers' arrays."""
        if not isinstance(frame, np.ndarray) or not frame.size:
            raise DarknetError("Expected an image array. Did cv2.imread fail?")
        first, *others = np.ravel(self._scale).tolist()
        is_per_channel = any(others)
        scale = 1.0 if is_per_channel else first
        blob = cv2.dnn.blobFromImage(frame, scale, self._size, self._mean, self._swap, self._crop)
        if is_per_channel:
            blob *= per_channel(self._scale, blob.shape[1])
        self._net.setInput(blob)
        return self._net.forward(self._outputs)

    def detect(
        self, frame: np.ndarray, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """Detect objects in an image, returning class ids, scores and boxes.

        Boxes are left, top, width and height. Finding nothing gives three empty tuples.
        """
        least = np.float32(confThreshold)
        likely = [head[head[:, 4] >= least] for head in self.predict(frame)]
        rows = np.vstack(likely)
        rows = rows[rows[:, 5:].max(1) >= least]
        class_ids = rows[:, 5:].argmax(1).astype(np.int32)
        scores = rows[:, 5:].max(1)
        boxes = _whole_pixels(rows[:, :4], size_of(frame))

        kept = list(range(len(rows)))
        if nmsThreshold:
            groups = np.zeros_like(class_ids) if self._across_classes else class_ids
            kept = []
            for group in np.unique(groups):
                members = np.flatnonzero(groups == group)
                picks = cv2.dnn.NMSBoxes(
                    boxes[members].tolist(), scores[members].tolist(), confThreshold, nmsThreshold
                )
                kept += members[list(picks)].tolist()
        return (class_ids[kept], scores[kept], boxes[kept]) if kept else ((), (), ())


def _whole_pixels(centred: np.ndarray, size: Size) -> np.ndarray:
    """Left, top, width and height inside the image, truncated at each step as OpenCV does."""
    extent = np.array(size, np.int32)
    scaled = (centred * scale_of(size)).clip(-1e9, 1e9).astype(np.int32)
    centre, sides = np.split(scaled, 2, 1)
    corner = (centre - sides // 2).clip(0, extent - 1)
    return np.hstack([corner, sides.clip(1, extent - corner)])
