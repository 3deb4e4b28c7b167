"""`benchmark`: where a detector's time goes on this machine."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from pydarknet.inference.detector import Detector
from pydarknet.inference.predictor import calibrated
from pydarknet.media.images import to_pixels
from pydarknet.model.weights import Weights
from pydarknet.ops.decode import Decoder
from pydarknet.runtime.devices import PRECISIONS, Device, choose_device, why_unavailable
from pydarknet.util import files

log = logging.getLogger(__name__)
_WARM_UP_RUNS = 2


class Timing(NamedTuple):
    """Median milliseconds per image. A GPU runs its stages as one, so it has only a total."""

    precision: str
    stages: list[float]
    """Resizing, the network, and the decode with NMS."""
    total: float


def time_precisions(
    weights: Weights,
    *,
    image: files.PathLike | None,
    device: Device,
    calibration: files.PathLike | None,
    compile: bool,
    runs: int,
    batch: int,
) -> Iterator[Timing]:
    """Time detection in each precision that this machine has, on an image or on noise."""
    noise = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)
    graph = weights.graph
    images = [to_pixels(image or noise, graph.image.channels, levels=graph.net.levels)] * batch
    device = choose_device(device)
    log.info(f"On {device} with {torch.get_num_threads()} threads, in batches of {batch}.")
    if calibration:
        weights = calibrated(weights, calibration)
    for precision in PRECISIONS:
        reason = why_unavailable(precision, device)
        if precision == "int8" and not (reason or weights.ranges):
            reason = "it needs --calibration"
        if reason:
            log.info(f"No {precision}: {reason}.")
            continue
        detector = Detector(weights, device=device, precision=precision, compile=compile)
        run = _in_stages if device.type == "cpu" else _as_one
        times = [ms / batch for ms in _medians(run, detector, images, runs)]
        yield Timing(precision, times if len(times) > 1 else [], sum(times))


def _in_stages(detector: Detector, images: list[np.ndarray]) -> Iterator[None]:
    """Yields before the first stage, and after each."""
    decoder = Decoder(detector.graph)
    yield
    inputs, fits = detector.prepare(images)
    yield
    maps = detector.engine(inputs)
    yield
    candidates = decoder.candidates(maps, detector.graph.size, detector.thresh)
    detector.criteria().select(candidates, fits, detector.names)
    yield


def _as_one(detector: Detector, images: list[np.ndarray]) -> Iterator[None]:
    yield
    detector(images if len(images) > 1 else images[0])
    yield


def _medians(
    run: Callable[[Detector, list[np.ndarray]], Iterator[None]],
    detector: Detector,
    images: list[np.ndarray],
    runs: int,
) -> list[float]:
    laps = []
    for _ in range(_WARM_UP_RUNS + runs):
        moments = [time.perf_counter() for _ in run(detector, images)]
        laps.append(1000 * np.diff(moments))
    return [statistics.median(stage) for stage in zip(*laps[_WARM_UP_RUNS:], strict=True)]
