"""What detectors and classifiers share: loading, fitting images, and running the fast path."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.media import sources
from pydarknet.media.fitting import Fit, network_input
from pydarknet.media.images import to_pixels
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.layers import Size
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.runtime import devices
from pydarknet.runtime.cpu.int8 import measure_ranges
from pydarknet.runtime.engine import Engine
from pydarknet.util import files
from pydarknet.zoo.loading import Names, load_weights, numbered_names

log = logging.getLogger(__name__)
T = TypeVar("T")
Kind = TypeVar("Kind", bound="Predictor")
Fitter = Callable[[Size, Size], Fit]


def size_of(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def fitter(graph: Graph, letterbox: bool | None = None) -> Fitter:
    if not graph.heads:
        return Fit.crop
    return (
        Fit.letterbox if (graph.net.letter_box if letterbox is None else letterbox) else Fit.stretch
    )


def calibrate(model: Weights, source: sources.Sources, letterbox: bool | None = None) -> None:
    """Give a model the ranges that int8 needs, from typical images."""
    graph, paths = model.graph, sources.expand(source)
    if not paths or not all(isinstance(path, Path) for path in paths):
        raise DarknetError("Calibrate on images: a folder, a glob or a list.")
    paths = paths[:: -(-len(paths) // 200)]  # More would only widen the ranges to their outliers.
    log.info(f"Calibrating on {len(paths)} images.")
    fit, images = fitter(graph, letterbox), (to_pixels(str(p), graph.image.channels) for p in paths)
    cpu = torch.device("cpu")
    batches = (network_input([x], [fit(size_of(x), graph.size)], cpu) for x in images)
    model.ranges = measure_ranges(Network(model).eval(), batches)


class Predictor:
    def __init__(
        self,
        model: Weights | Network,
        *,
        letterbox: bool | None = None,
        device: devices.Device = None,
        precision: str = "fp32",
        calibration: sources.Sources | None = None,
        compile: bool = False,
        brief: bool = False,
    ) -> None:
        model = model.weights() if isinstance(model, Network) else model
        self.graph, self.fit = model.graph, fitter(model.graph, letterbox)
        self.names = model.names or numbered_names(self.graph.classes)
        devices.float_type(precision, devices.choose_device(device))
        if calibration is not None:
            if precision != "int8":
                raise DarknetError("Calibration is for the precision int8.")
            calibrate(model, calibration, letterbox)
        self.engine = Engine(model, device, precision, compile=compile, brief=brief)

    @classmethod
    def load(
        cls: type[Kind],
        model: files.PathLike,
        weights: files.PathLike | None = None,
        *,
        names: Names | None = None,
        size: SizeLike | None = None,
        **options: Any,
    ) -> Kind:
        """From a cfg and weights, a .pt file or a catalogue name. See the class for options."""
        devices.keep_freed_memory()  # Packed weights can then reuse the room of plain ones.
        return cls(load_weights(model, weights, names=names, size=size), **options)

    def prepare(self, images: Sequence[np.ndarray]) -> tuple[Tensor, list[Fit]]:
        fits = [self.fit(size_of(pixels), self.graph.size) for pixels in images]
        return network_input(images, fits, self.engine.device, self.engine.kernels), fits
