"""`cv2.dnn.Net` for Darknet models."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from pydarknet.dnn.names import NamedLayer, opencv_layers
from pydarknet.errors import DarknetError, suggest
from pydarknet.model.cfg import Cfg
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.layers.classification import Connected
from pydarknet.model.weights import Weights, WeightsFile
from pydarknet.ops.boxes import nms, to_corners
from pydarknet.ops.decode import HeadDecoder
from pydarknet.runtime.engine import Engine
from pydarknet.util import files
from pydarknet.zoo.loading import load_graph, refuse_swapped, require_file

log = logging.getLogger(__name__)
Source = files.PathLike | bytes | bytearray | memoryview | np.ndarray
_EPSILON_GAP = 1e-5 - 1e-6
"""OpenCV's batch norm adds less to the variance than Darknet's."""


class Net:
    def __init__(self, model: Weights) -> None:
        tensors = {
            key: values - _EPSILON_GAP if key.endswith("running_var") else values
            for key, values in model.tensors.items()
        }
        self.graph, self._model = model.graph, dataclasses.replace(model, tensors=tensors)
        self.layers = {layer.name: layer for layer in opencv_layers(self.graph)}
        self.suppresses = True
        """OpenCV's [region] layer has an NMS of its own, which DetectionModel turns off."""
        self._target: tuple[str | None, str] = None, "fp32"
        self._engine: tuple[list[int], Engine] | None = None
        self._graphs: dict[Size, Graph] = {}
        self._input: Tensor | None = None
        self._ticks = 0

    @classmethod
    def read(cls, cfg: Source, weights: Source | None) -> "Net":
        if isinstance(cfg, str | os.PathLike):
            refuse_swapped(cfg, weights if isinstance(weights, str | os.PathLike) else None)
            graph = load_graph(cfg)
        else:
            origin = "The cfg buffer"
            graph = Graph(Cfg(files.decode(bytes(cfg), origin, "surrogateescape"), origin))
        if weights is None or (isinstance(weights, str) and not weights):
            return cls(Weights(graph))
        if isinstance(weights, str | os.PathLike):
            require_file(weights)
            return cls(WeightsFile(weights).read(graph))
        return cls(WeightsFile(bytes(weights)).read(graph))

    def empty(self) -> bool:
        return False

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self.layers)

    def getLayerId(self, layer: str) -> int:
        names = ["_input", *self.layers]
        return names.index(layer) if layer in names else -1

    def getLayer(self, layerId: int | str) -> NamedLayer:
        """Has the layer's `name` and `type`."""
        by_number = dict(enumerate(self.layers, 1))
        return self._layer(layerId if isinstance(layerId, str) else by_number.get(layerId, ""))

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        read = {source for layer in self.graph.layers for source in layer.sources}
        return tuple(n for n, x in self.layers.items() if x.is_last and x.section not in read)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array(list(map(self.getLayerId, self.getUnconnectedOutLayersNames())), np.int32)

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last forward pass in ticks. Layers are fused, so the last one has all the time."""
        return self._ticks, np.append(np.zeros(len(self.layers) - 1), self._ticks)

    def setPreferableBackend(self, backendId: int) -> None:
        """There is one back end. The target chooses the device."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """It is used wherever it is faster, and is within rounding of the direct sum."""

    def setPreferableTarget(self, targetId: int) -> None:
        precision = {cv2.dnn.DNN_TARGET_CUDA: "fp32", cv2.dnn.DNN_TARGET_CUDA_FP16: "fp16"}
        is_cuda = targetId in precision and torch.cuda.is_available()
        if not is_cuda and targetId != cv2.dnn.DNN_TARGET_CPU:
            log.warning(f"Target {targetId} is not available, so the network runs on the CPU.")
        target = ("cuda", precision[targetId]) if is_cuda else ("cpu", "fp32")
        if target != self._target:
            self._target, self._engine = target, None

    def setInput(
        self, blob: np.ndarray, name: str = "", scalefactor: float = 1.0, mean: Any = 0
    ) -> None:
        channels = self.graph.image.channels
        if np.ndim(blob) != 4 or blob.shape[1] != channels or not blob.size:
            raise DarknetError(
                f"Expected a blob of shape (images, {channels}, height, width), as from "
                f"blobFromImage, not {np.shape(blob)}."
            )
        values = np.array(blob, np.float32)
        if np.any(mean) or scalefactor != 1:
            values -= per_channel(mean, channels)
            values *= scalefactor
        self._input = torch.from_numpy(values)

    @torch.inference_mode()
    def forward(
        self, outputName: str | Sequence[str] = "", *, outBlobNames: Sequence[str] | None = None
    ) -> Any:
        """One array for one name, or for the last layer. A tuple for a list of names."""
        if self._input is None:
            raise DarknetError("Call setInput before forward.")
        asked = outputName if outBlobNames is None else outBlobNames
        names = [asked or self.getLayerNames()[-1]] if isinstance(asked, str) else asked
        start, layers = cv2.getTickCount(), list(map(self._layer, names))
        size = self._input.shape[3], self._input.shape[2]
        maps = self._engine_for(list(map(self._map_behind, layers)), size)(self._input)
        outputs = [
            self._present(layer, x, size).contiguous().cpu().numpy()
            for layer, x in zip(layers, maps, strict=True)
        ]
        self._ticks = cv2.getTickCount() - start
        return outputs[0] if isinstance(asked, str) else tuple(outputs)

    def _layer(self, name: str) -> NamedLayer:
        if name not in self.layers:
            raise DarknetError(f"There is no such layer: {name}.{suggest(name, self.layers)}")
        return self.layers[name]

    def _map_behind(self, layer: NamedLayer) -> int:
        if self.graph.layers[layer.section] in self.graph.heads:
            return layer.section - 1
        if not layer.is_last:
            last = next(n for n, x in self.layers.items() if x[1:] == (layer.section, True))
            raise DarknetError(f"{layer.name} is fused into {last}. Ask for that.")
        return layer.section

    def _engine_for(self, results: list[int], size: Size) -> Engine:
        if not self._model.tensors and self.graph.parameters:
            raise DarknetError(f"{self.graph.cfg.origin} was read without weights.")
        if size not in self._graphs:
            self._graphs[size] = self.graph.resized(size)
        if self._engine is None or self._engine[0] != results:
            model = dataclasses.replace(self._model, graph=self._graphs[size])
            self._engine = results, (engine := Engine(model, *self._target, results=results))
            self._decoders = {h.index: HeadDecoder(h).to(engine.device) for h in self.graph.heads}
        return self._engine[1]

    def _present(self, layer: NamedLayer, x: Tensor, size: Size) -> Tensor:
        """A head gives rows of box, objectness and scores, with low scores set to zero."""
        head = next((head for head in self.graph.heads if head.index == layer.section), None)
        if head is None:
            is_flat = any(isinstance(x, Connected) for x in self.graph.layers[: layer.section + 1])
            return x.flatten(1) if is_flat else x.reshape(*x.shape, *[1] * (4 - x.ndim))
        if not layer.is_last:
            return x.permute(0, 2, 3, 1)
        boxes, objectness, scores = self._decoders[head.index](x, size)
        scores = torch.threshold(scores, head.thresh, 0)
        if self.suppresses and head.nms_threshold:
            scores = _suppressed(boxes, scores, head.nms_threshold)
        return torch.cat([boxes, objectness[..., None], scores], -1).squeeze(0)


def _suppressed(boxes: Tensor, scores: Tensor, limit: float) -> Tensor:
    image, row, class_id = found = scores.nonzero(as_tuple=True)
    kept = nms(
        to_corners(boxes[image, row]), scores[found], image * scores.shape[2] + class_id, limit
    )
    where = image[kept], row[kept], class_id[kept]
    return torch.zeros_like(scores).index_put_(where, scores[where])


def per_channel(scalar: Any, channels: int) -> np.ndarray:
    """An OpenCV Scalar, whose missing entries are zero, shaped for a blob."""
    return np.append(scalar, [0] * channels)[:channels, None, None].astype(np.float32)
