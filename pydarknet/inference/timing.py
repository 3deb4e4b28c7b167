"""`benchmark`: where a detector's time goes on this machine."""

import dataclasses
import logging
import statistics
import time
from collections.abc import Iterator

import numpy as np
import torch

from pydarknet.inference.detector import Detector
from pydarknet.inference.predictor import calibrate
from pydarknet.media.images import to_pixels
from pydarknet.model.weights import Weights
from pydarknet.runtime.devices import PRECISIONS, Device, choose_device, obstacle
from pydarknet.util import files

log = logging.getLogger(__name__)
STAGES = ("resize", "network", "decode and NMS")


def time_precisions(
    model: Weights,
    image: files.PathLike | None,
    device: Device,
    calibration: files.PathLike | None,
    compile: bool,
    runs: int,
    batch: int,
) -> Iterator[tuple[str, list[float]]]:
    noise = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)
    pixels, device = to_pixels(image or noise, model.graph.image.channels), choose_device(device)
    log.info(f"On {device} with {torch.get_num_threads()} threads, in batches of {batch}.")
    if calibration:
        calibrate(model, calibration)
    for precision in PRECISIONS:
        is_unready = precision == "int8" and not model.ranges
        if reason := obstacle(precision, device) or "it needs --calibration" * is_unready:
            log.info(f"No {precision}: {reason}.")
            continue
        settings = {"device": device, "precision": precision, "compile": compile}
        detector = Detector(dataclasses.replace(model), **settings)  # type: ignore[arg-type]
        yield precision, time_stages(detector, pixels, runs, batch)


def time_stages(detector: Detector, pixels: np.ndarray, runs: int, batch: int) -> list[float]:
    """The median milliseconds per image of each stage, after a warm-up."""
    device, images = detector.engine.device, [pixels] * batch

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def once() -> np.ndarray:
        start = now()
        (inputs, fits), prepared = detector.prepare(images), now()
        maps, computed = detector.engine(inputs), now()
        detector.finish(maps, images, fits)
        return np.diff([start, prepared, computed, now()]) * 1000 / batch

    laps = [once() for _ in range(2 + runs)][2:]
    return [statistics.median(stage) for stage in zip(*laps, strict=True)]
