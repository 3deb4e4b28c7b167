"""What detectors and classifiers share: reading and fitting images, and the fast path."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.media import images, sources
from pydarknet.media.images import Picture, size_of
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size
from pydarknet.model.levels import LevelsLike, parse_levels
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.ops.resize import Fit, network_input
from pydarknet.runtime import devices
from pydarknet.runtime.cpu.int8 import measure_ranges
from pydarknet.runtime.engine import Engine

log = logging.getLogger(__name__)
_MOST_CALIBRATION_IMAGES = 200
"""More would only widen the ranges to their outliers."""


class Predictor:
    """A network on the fast path, with the way that it takes images."""

    def __init__(
        self,
        model: Weights | Network,
        *,
        letterbox: bool | None,
        levels: LevelsLike | None,
        device: devices.Device,
        precision: str,
        calibration: sources.Sources | None,
        compile: bool,
        brief: bool,
    ) -> None:
        weights = model.weights() if isinstance(model, Network) else model
        self.graph = weights.graph
        self.names = weights.class_names
        self.levels = self.graph.net.levels if levels is None else parse_levels(levels)
        self._fit = fitting(self.graph, letterbox)
        devices.float_type(precision, devices.choose_device(device))  # Refuses before calibrating.
        if calibration is not None:
            if precision != "int8":
                raise DarknetError("Calibration is for the precision int8.")
            weights = calibrated(weights, calibration, letterbox, levels)
        self.engine = Engine(weights, device, precision, compile=compile, brief=brief)

    def read(self, image: Picture, rgb: bool = False) -> np.ndarray:
        """Any image as pixels with the network's channels."""
        return images.to_pixels(image, self.graph.image.channels, rgb=rgb, levels=self.levels)

    def fit(self, pixels: np.ndarray) -> Fit:
        """Where an image goes on the network's input."""
        return self._fit(size_of(pixels), self.graph.size)

    def prepare(self, batch: Sequence[np.ndarray]) -> tuple[Tensor, list[Fit]]:
        """The network's input, on the host."""
        fits = [self.fit(pixels) for pixels in batch]
        return self.engine.backend.resize(batch, fits), fits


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
    graph = weights.graph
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

    return replace(weights, ranges=measure_ranges(Network(weights).eval(), map(batch_of, paths)))
