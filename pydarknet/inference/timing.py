"""Timing models on this machine: one in each precision for `benchmark`, or several in turns."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pydarknet.inference.calibration import calibrated
from pydarknet.inference.classifier import Classifier
from pydarknet.inference.detector import Detector
from pydarknet.inference.runners import HostRunner
from pydarknet.media.images import size_of
from pydarknet.model.levels import Levels
from pydarknet.model.weights import Weights
from pydarknet.ops.resize import fit_for
from pydarknet.runtime.devices import PRECISIONS, Device, choose_device, why_unavailable
from pydarknet.runtime.onnx_runtime import OnnxModel
from pydarknet.util import files, progress

log = logging.getLogger(__name__)
_WARM_UP_RUNS = 2
_TURNS = 7
_RUNS_PER_TURN = 3


class Timing(NamedTuple):
    """One precision's median milliseconds per image. Only a detector on a CPU has `stages`."""

    precision: str
    stages: list[float]
    """The milliseconds for resizing, the network, and decoding with NMS."""
    total: float


def time_precisions(
    model: Weights | OnnxModel,
    *,
    levels: Levels | None,
    image: files.PathLike | None,
    device: Device,
    calibration: files.PathLike | None,
    compile: bool,
    runs: int,
    batch: int,
) -> Iterator[Timing]:
    """Time detection in each precision that this machine has, on an image or on noise."""
    noise = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)
    log.info(f"With {torch.get_num_threads()} threads, in batches of {batch}.")
    kind = Detector if model.info.is_detector else Classifier
    for name, source, options in _variants(model, device, calibration, levels):
        predictor = kind(source, levels=levels, device=device, compile=compile, **options)
        images = [predictor.read(image or noise)] * batch
        has_stages = isinstance(predictor, Detector) and type(predictor.runner) is HostRunner
        run = _in_stages if has_stages else _as_one
        times = [ms / batch for ms in _medians(run, predictor, images, runs)]
        yield Timing(name, times if has_stages else [], sum(times))


def time_in_turns(
    predictors: Sequence[Detector | Classifier], images: Sequence[files.PathLike]
) -> list[float]:
    """Each model's median milliseconds from an image in memory to its result.

    The models take turns, so that all meet the same noise, and each round has another of the
    images. A turn starts with untimed runs, since the others have pushed this model out of the
    cache.
    """
    laps: list[list[float]] = [[] for _ in predictors]
    for turn in progress.track(range(_TURNS), "Timing", _TURNS):
        image = images[turn * len(images) // _TURNS]
        for predictor, own in zip(predictors, laps, strict=True):
            own += _medians(_as_one, predictor, [predictor.read(image)], _RUNS_PER_TURN)
    return [float(statistics.median(own)) for own in laps]


def _variants(
    model: Weights | OnnxModel,
    device: Device,
    calibration: files.PathLike | None,
    levels: Levels | None,
) -> Iterator[tuple[str, Weights | OnnxModel, dict[str, Any]]]:
    """A name, a model and its options, for each row of the table."""
    if isinstance(model, OnnxModel):
        yield "ONNX", model, {"calibration": calibration}
        return
    chosen = choose_device(device)
    log.info(f"On {chosen}.")
    if calibration:
        model = calibrated(
            model, calibration, replace(model.info, levels=levels or model.info.levels)
        )
    for precision in PRECISIONS:
        reason = why_unavailable(precision, chosen)
        if precision == "int8" and not (reason or model.ranges):
            reason = "it needs --calibration"
        if reason:
            log.info(f"No {precision}: {reason}.")
        else:
            yield precision, model, {"precision": precision}


def _in_stages(detector: Detector, images: list[np.ndarray]) -> Iterator[None]:
    """Run one detection, yielding before the first stage and after each so that it can be timed."""
    runner = detector.runner
    assert isinstance(runner, HostRunner)
    criteria = detector.criteria()
    yield
    fits = [fit_for(detector.info, size_of(pixels)) for pixels in images]
    inputs = runner.engine.backend.resize(images, fits)
    yield
    maps = runner.engine(inputs)
    yield
    candidates = runner.decoder.candidates(maps, detector.info.size, criteria.thresh)
    criteria.select(candidates, fits)
    yield


def _as_one(predictor: Detector | Classifier, images: list[np.ndarray]) -> Iterator[None]:
    yield
    if isinstance(predictor, Classifier):
        predictor(images)
    else:
        predictor(images if len(images) > 1 else images[0])
    yield


def _medians(
    run: Callable[[Any, list[np.ndarray]], Iterator[None]],
    predictor: Detector | Classifier,
    images: list[np.ndarray],
    runs: int,
) -> list[float]:
    laps = []
    for _ in range(_WARM_UP_RUNS + runs):
        moments = [time.perf_counter() for _ in run(predictor, images)]
        laps.append(1000 * np.diff(moments))
    return [statistics.median(stage) for stage in zip(*laps[_WARM_UP_RUNS:], strict=True)]
