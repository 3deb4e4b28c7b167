"""Runners, which take image batches to results on a CPU, on a GPU or in ONNX Runtime."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.inference.criteria import Criteria
from pydarknet.inference.detections import Detections
from pydarknet.media.images import swap_red_and_blue
from pydarknet.model.formats import onnx_metadata
from pydarknet.model.info import ModelInfo
from pydarknet.model.weights import Weights
from pydarknet.ops.decode import Candidates, Decoder, logit, shortlisted
from pydarknet.ops.resize import Fit, PackedBatch, network_input
from pydarknet.runtime import forking
from pydarknet.runtime.backend import Program
from pydarknet.runtime.cpu import resize, threads
from pydarknet.runtime.cpu.kernels import launch
from pydarknet.runtime.engine import Engine
from pydarknet.runtime.onnx_runtime import OnnxModel, OnnxSessions
from pydarknet.runtime.options import RuntimeOptions
from pydarknet.util.iterables import next_power_of_two

Images = Sequence[np.ndarray]
Started = Callable[[], list[Detections]]
"""Waits for a batch that has been started, and gives each image's detections."""
_FIRST_LENGTH = 256
_MOST_PROGRAMS = 8


class Runner(Protocol):
    """The interface that runs a model for a detector or a classifier. Threads may share one."""

    batch: int
    """The preferred batch size."""
    overlaps: bool
    """Whether `start` is asynchronous, so that the caller can work while the batch runs."""
    threads: int
    """The most CPU cores that the job may use."""
    lanes: int
    """How many batches may run side by side, each on cores of its own. 0 if it cannot do that."""

    def start(self, images: Images, fits: Sequence[Fit], criteria: Criteria, slots: int) -> Started:
        """Start detecting in a batch, and return a function that waits for the results.

        The batch may be padded to `slots` images.
        """

    def probabilities(self, images: Images, fits: Sequence[Fit]) -> np.ndarray:
        """A classifier's class probabilities, with a row for each image."""


class HostRunner:
    """Runs the inference engine on a CPU, and decodes only predictions whose objectness passes."""

    overlaps = False

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.batch = engine.batch
        self.threads = engine.backend.threads
        self.lanes = engine.backend.lanes()
        with engine.backend.exclusive():
            self.decoder = Decoder(engine.graph).to(engine.device)

    def start(self, images: Images, fits: Sequence[Fit], criteria: Criteria, slots: int) -> Started:
        with self.engine.backend.running():
            batch = self.engine.backend.resize(images, fits)
            maps = self.engine.forward(batch, logit(criteria.thresh))
            candidates = self.decoder.candidates(maps, self.engine.graph.size, criteria.thresh)
        return lambda: criteria.select(candidates, fits)

    def probabilities(self, images: Images, fits: Sequence[Fit]) -> np.ndarray:
        with self.engine.backend.running():
            batch = self.engine.backend.resize(images, fits)
        (output,) = self.engine(batch)
        return output.flatten(1).numpy()


class DeviceRunner(HostRunner):
    """Runs the inference engine on a GPU, uploading a batch once and downloading its top boxes."""

    overlaps = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._predictions = sum(head.shape.volume // head.fields for head in engine.graph.heads)
        self._lengths: dict[float, int] = {}
        """For each threshold, how many top predictions to download, if the default was too few."""
        make_program = functools.partial(_shortlisting, engine, self.decoder)
        self._program = functools.lru_cache(_MOST_PROGRAMS)(make_program)

    def start(self, images: Images, fits: Sequence[Fit], criteria: Criteria, slots: int) -> Started:
        thresh = criteria.thresh
        backend = self.engine.backend
        slots = next_power_of_two(slots) if backend.pads_batches else len(images)
        layout = PackedBatch(slots, self.engine.graph.image)
        packed = layout.pack(images, fits, pinned=backend.pins_memory)
        length = min(self._lengths.get(thresh, _FIRST_LENGTH), self._predictions)
        pending = self._program(layout, length)(packed)

        def wait() -> list[Detections]:
            shortlist = pending()[0].numpy()[: len(images)]
            while self._may_lack_some(shortlist, thresh):
                longer = min(4 * shortlist.shape[1], self._predictions)
                self._lengths[thresh] = longer
                again = self._program(layout, longer)(packed)
                shortlist = again()[0].numpy()[: len(images)]
            return criteria.select(shortlisted(shortlist, thresh), fits)

        return wait

    def _may_lack_some(self, shortlist: np.ndarray, thresh: float) -> bool:
        is_full = (shortlist[..., 0] > thresh).all(1).any()
        return bool(is_full) and shortlist.shape[1] < self._predictions


def _shortlisting(engine: Engine, decoder: Decoder, layout: PackedBatch, length: int) -> Program:
    """Build the GPU program that resizes, runs the network and decodes the top `length` boxes."""

    def shortlist(packed: Tensor) -> list[Tensor]:
        maps = engine.forward(layout.unpack(packed))
        return [decoder.shortlist(maps, engine.graph.size, length)]

    return engine.backend.program(shortlist, lengths_vary=True)


class OnnxRunner:
    """Runs a plain ONNX export, which decodes its own boxes. Resizing and NMS happen outside it."""

    batch = 1
    lanes = 0
    overlaps = False

    def __init__(self, model: OnnxModel, options: RuntimeOptions) -> None:
        self.threads = threads.most(options.threads)
        self._sessions = OnnxSessions(model, options.device, self.threads)
        has_kernels = not options.brief and launch.available()
        self._resize = resize.network_input if has_kernels else network_input

    def start(self, images: Images, fits: Sequence[Fit], criteria: Criteria, slots: int) -> Started:
        boxes, scores = self._run(images, fits)
        likely = (scores.max(2) > criteria.thresh).nonzero()
        candidates = Candidates.passing(likely[0], boxes[likely], scores[likely], criteria.thresh)
        return lambda: criteria.select(candidates, fits)

    def probabilities(self, images: Images, fits: Sequence[Fit]) -> np.ndarray:
        (scores,) = self._run(images, fits)
        return scores

    def _run(self, images: Images, fits: Sequence[Fit]) -> list[np.ndarray]:
        forking.claim(torch.device("cpu"))
        with threads.limited(self.threads):
            batch = self._resize(images, fits).contiguous()
        return self._sessions.run({"images": batch.numpy()})


class EndToEndRunner:
    """Runs an ONNX file that holds its own resize and NMS."""

    batch = 1
    lanes = 0
    overlaps = False

    def __init__(self, model: OnnxModel, options: RuntimeOptions) -> None:
        self._origin = model.info.origin
        self.threads = threads.most(options.threads)
        self._sessions = OnnxSessions(model, options.device, self.threads)

    def start(self, images: Images, fits: Sequence[Fit], criteria: Criteria, slots: int) -> Started:
        results = []
        for pixels, fit in zip(images, fits, strict=True):
            boxes, scores, class_ids = self._run(pixels, thresh=criteria.thresh, nms=criteria.nms)
            if not np.isin(class_ids, range(len(criteria.names))).all():
                raise onnx_metadata.damaged(self._origin)
            found = Detections(
                boxes, scores, class_ids, criteria.names, fit.source, precedence=class_ids + scores
            )
            results.append(found[criteria.accepts(boxes, class_ids, scores)])
        return lambda: results

    def probabilities(self, images: Images, fits: Sequence[Fit]) -> np.ndarray:
        return np.array([self._run(pixels)[0] for pixels in images]).reshape(len(images), -1)

    def _run(self, pixels: np.ndarray, **limits: float) -> list[np.ndarray]:
        return self._sessions.run({"image": swap_red_and_blue(pixels)}, **limits)


def runner_for(
    model: Weights | OnnxModel, info: ModelInfo, options: RuntimeOptions, release: bool = False
) -> Runner:
    """The runner that suits a model. `release` is as for `Engine`."""
    if isinstance(model, Weights):
        return _engine_runner(Engine(model, options, release=release))
    if options.precision != "fp32" or options.compile:
        raise DarknetError(
            f"{info.origin} has the precision that it was exported with, and takes no "
            "--precision or --compile."
        )
    if model.limits is None:
        return OnnxRunner(model, options)
    if info.is_detector and info.letterbox != model.info.letterbox:
        raise DarknetError(f"{info.origin} holds its own resize. Convert it again.")
    return EndToEndRunner(model, options)


def _engine_runner(engine: Engine) -> Runner:
    return HostRunner(engine) if engine.device.type == "cpu" else DeviceRunner(engine)
