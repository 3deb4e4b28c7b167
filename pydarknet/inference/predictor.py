"""What detectors and classifiers share: reading and fitting images, and the fast path."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.media import images, sources
from pydarknet.media.images import Picture, size_of
from pydarknet.model.formats.onnx_metadata import is_onnx
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.layers import Size
from pydarknet.model.levels import LevelsLike, parse_levels
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.ops.resize import Fit, network_input
from pydarknet.runtime import devices
from pydarknet.runtime.cpu.int8 import measure_ranges
from pydarknet.runtime.engine import Engine
from pydarknet.runtime.onnx_runtime import OnnxEngine, OnnxModel
from pydarknet.util import files
from pydarknet.zoo.loading import Names, load_weights

log = logging.getLogger(__name__)
Model = Weights | Network | OnnxModel
_MOST_CALIBRATION_IMAGES = 200
"""More would only widen the ranges to their outliers."""


class Predictor:
    """A network on the fast path, with the way that it takes images.

    A pickle or a deep copy holds the weights and the options, and sets up its own fast path.
    """

    def __init__(
        self,
        model: Model,
        *,
        letterbox: bool | None,
        levels: LevelsLike | None,
        device: devices.Device,
        precision: str,
        calibration: sources.Sources | None,
        compile: bool,
        brief: bool,
    ) -> None:
        source = model.weights() if isinstance(model, Network) else model
        self.graph = source.graph
        self.names = source.class_names
        self.levels = self.graph.net.levels if levels is None else parse_levels(levels)
        self._fit = fitting(self.graph, letterbox)
        self._options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "compile": compile,
            "brief": brief,
        }
        self.engine: Engine | OnnxEngine
        if isinstance(source, OnnxModel):
            if precision != "fp32" or calibration is not None or compile:
                raise DarknetError(
                    f"{self.graph.origin} has the precision that it was exported with, and takes "
                    "no --precision, --calibration or --compile."
                )
            if source.is_end_to_end and self._fit != fitting(self.graph):
                raise DarknetError(f"{self.graph.origin} holds its own resize. Convert it again.")
            self._source: Weights | OnnxModel = source
            self.engine = OnnxEngine(source, device, brief)
            return

        devices.float_type(precision, devices.choose_device(device))  # Refuses before calibrating.
        if calibration is not None:
            if precision != "int8":
                raise DarknetError("Calibration is for the precision int8.")
            source = calibrated(source, calibration, letterbox, levels)
        if source.reread is None:
            source = source.copy()  # The caller's may change.
        elif not brief:
            source = replace(source, reread=None)
        self._source = source
        self.engine = Engine(source, device, precision, compile=compile, brief=brief)

    def __getstate__(self) -> dict[str, Any]:
        source = self._source
        if isinstance(source, Weights) and source.reread:  # The engine has freed its tensors.
            source = replace(source, tensors=source.reread().tensors, reread=None)
        return {"model": source, "names": self.names, "options": self._current_options()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["model"], **state["options"])
        self.names = state["names"]

    def read(self, image: Picture, rgb: bool = False) -> np.ndarray:
        """Any image as pixels with the network's channels."""
        return images.to_pixels(image, self.graph.image.channels, rgb=rgb, levels=self.levels)

    def fit(self, pixels: np.ndarray) -> Fit:
        """Where an image goes on the network's input."""
        return self._fit(size_of(pixels), self.graph.size)

    def prepare(self, batch: Sequence[np.ndarray]) -> tuple[Tensor, list[Fit]]:
        """The network's input, on the host."""
        fits = [self.fit(pixels) for pixels in batch]
        with self.engine.backend.running():
            return self.engine.backend.resize(batch, fits), fits

    def _current_options(self) -> dict[str, Any]:
        return self._options | {"levels": self.levels}


def load_model(
    model: files.PathLike,
    weights: files.PathLike | None = None,
    names: Names | None = None,
    size: SizeLike | None = None,
) -> Weights | OnnxModel:
    """Read a MODEL for one predictor, which may use it up."""
    if is_onnx(model) and weights is None:
        return OnnxModel.read(model, names, size)
    reread = _Reread.of(model, weights)
    return replace(load_weights(model, weights, names=names, size=size), reread=reread)


@dataclass(frozen=True)
class _Reread:
    """Reads a model's files again, as long as they have not changed."""

    paths: list[Any]
    stamps: list[object]

    @classmethod
    def of(cls, *model: files.PathLike | None) -> "_Reread":
        paths = [os.path.abspath(x) if x and os.path.isfile(x) else x for x in model]
        return cls(paths, [x and files.stamp(x) for x in paths])

    def __call__(self) -> Weights:
        if self != self.of(*self.paths):
            raise DarknetError(
                f"{self.paths[1] or self.paths[0]} has changed, and a model that was loaded with "
                "brief=True keeps no copy of its weights to pickle."
            )
        return load_weights(*self.paths)


def fitting(graph: Graph, letterbox: bool | None = None) -> Callable[[Size, Size], Fit]:
    """A classifier crops. A detector stretches or letterboxes, by default as its cfg says."""
    if not graph.heads:
        return Fit.crop
    if letterbox is None:
        letterbox = graph.net.letter_box
    return Fit.letterbox if letterbox else Fit.stretch


def calibrated(
    weights: Weights,
    source: sources.Sources,
    letterbox: bool | None = None,
    levels: LevelsLike | None = None,
) -> Weights:
    """With the ranges that int8 needs, from typical images."""
    batches = calibration_batches(weights.graph, source, letterbox, levels)
    return replace(weights, ranges=measure_ranges(Network(weights).eval(), batches))


def calibration_batches(
    graph: Graph,
    source: sources.Sources,
    letterbox: bool | None = None,
    levels: LevelsLike | None = None,
) -> Iterator[Tensor]:
    """The network's input for each of some typical images."""
    found = sources.expand(source)
    paths = [path for path in found if isinstance(path, Path)]
    if not paths or len(paths) < len(found):
        raise DarknetError("Calibrate on images: a folder, a glob or a list.")
    paths = paths[:: math.ceil(len(paths) / _MOST_CALIBRATION_IMAGES)]
    log.info(f"Calibrating on {len(paths)} images.")
    fit = fitting(graph, letterbox)
    black_and_white = graph.net.levels if levels is None else parse_levels(levels)

    def batch_of(path: Path) -> Tensor:
        pixels = images.read(path, graph.image.channels, black_and_white)
        return network_input([pixels], [fit(size_of(pixels), graph.size)])

    return map(batch_of, paths)
