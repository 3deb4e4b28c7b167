"""From pixels to candidates, in the way that suits the engine's device."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pydarknet.inference.criteria import Criteria
from pydarknet.media.images import swap_red_and_blue
from pydarknet.ops.boxes import scale_of, to_centred
from pydarknet.ops.decode import Candidates, Decoder, shortlisted
from pydarknet.ops.resize import Fit, Parcel, on_canvas
from pydarknet.runtime.backend import Program
from pydarknet.runtime.engine import Engine
from pydarknet.runtime.onnx_runtime import OnnxEngine
from pydarknet.util.iterables import next_power_of_two

_FIRST_LENGTH = 256
_MOST_PROGRAMS = 8


class Search:
    """One way to run an engine."""

    overlaps = False
    """Whether a batch that has been started goes on while its caller does other work."""

    def start(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], criteria: Criteria, slots: int
    ) -> Callable[[], Candidates]:
        """Begin on a batch, which may be padded to `slots`. Returns what waits for the result."""
        raise NotImplementedError


class HostSearch(Search):
    """On a CPU, values cost nothing to look at, so only the rows that pass are decoded."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        with engine.backend.exclusive():
            self.decoder = Decoder(engine.graph).to(engine.device)

    def start(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], criteria: Criteria, slots: int
    ) -> Callable[[], Candidates]:
        with self.engine.backend.running():
            maps = self.engine.forward(self.engine.backend.resize(images, fits))
            candidates = self.decoder.candidates(maps, self.engine.graph.size, criteria.thresh)
        return lambda: candidates


class DeviceSearch(HostSearch):
    """Elsewhere, a batch's bytes go up once, and a shortlist of fixed size comes down once."""

    overlaps = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._predictions = sum(head.shape.volume // head.fields for head in engine.graph.heads)
        self._lengths: dict[float, int] = {}
        """By threshold, the shortlist's length if the first has been too short."""
        self._program = functools.lru_cache(_MOST_PROGRAMS)(self._make_program)

    def start(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], criteria: Criteria, slots: int
    ) -> Callable[[], Candidates]:
        thresh = criteria.thresh
        backend = self.engine.backend
        slots = next_power_of_two(slots) if backend.pads_batches else len(images)
        parcel = Parcel(slots, self.engine.graph.image)
        packed = parcel.pack(images, fits, pinned=backend.pins_memory)
        length = min(self._lengths.get(thresh, _FIRST_LENGTH), self._predictions)
        pending = self._program(parcel, length)(packed)

        def wait() -> Candidates:
            shortlist = pending()[0][: len(images)]
            while self._may_lack_some(shortlist, thresh):
                longer = min(4 * shortlist.shape[1], self._predictions)
                self._lengths[thresh] = longer
                again = self._program(parcel, longer)(packed)
                shortlist = again()[0][: len(images)]
            return shortlisted(shortlist.numpy(), thresh)

        return wait

    def shortlist(self, packed: Tensor, parcel: Parcel, length: int) -> list[Tensor]:
        """All that happens on the device."""
        maps = self.engine.forward(parcel.unpack(packed))
        return [self.decoder.shortlist(maps, self.engine.graph.size, length)]

    def _make_program(self, parcel: Parcel, length: int) -> Program:
        function = functools.partial(self.shortlist, parcel=parcel, length=length)
        return self.engine.backend.program(function)

    def _may_lack_some(self, shortlist: Tensor, thresh: float) -> bool:
        is_full = (shortlist[..., 0] > thresh).all(1).any()
        return bool(is_full) and shortlist.shape[1] < self._predictions


class OnnxSearch(Search):
    """A plain ONNX file decodes every prediction itself."""

    def __init__(self, engine: OnnxEngine) -> None:
        self.engine = engine

    def start(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], criteria: Criteria, slots: int
    ) -> Callable[[], Candidates]:
        with self.engine.backend.running():
            outputs = self.engine(self.engine.backend.resize(images, fits))
        boxes, scores = (x.numpy() for x in outputs)
        likely = (scores.max(2) > criteria.thresh).nonzero()
        candidates = Candidates.passing(likely[0], boxes[likely], scores[likely], criteria.thresh)
        return lambda: candidates


class EndToEndSearch(OnnxSearch):
    """The file has done everything. Its boxes go back on the canvas, where NMS keeps them all."""

    def start(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], criteria: Criteria, slots: int
    ) -> Callable[[], Candidates]:
        limits = {"thresh": criteria.thresh, "nms": criteria.nms}
        each = []
        for number, (pixels, fit) in enumerate(zip(images, fits, strict=True)):
            corners, scores, classes = self.engine.run_whole(swap_red_and_blue(pixels), limits)
            relative = to_centred(corners / scale_of(fit.source))
            numbers = np.full_like(classes, number)
            each.append((numbers, on_canvas(relative, fit), scores, classes, classes + scores))
        candidates = Candidates(*map(np.concatenate, zip(*each, strict=True)))
        return lambda: candidates


def search_for(engine: Engine | OnnxEngine) -> Search:
    """The search that suits an engine."""
    if isinstance(engine, OnnxEngine):
        return EndToEndSearch(engine) if engine.model.is_end_to_end else OnnxSearch(engine)
    return HostSearch(engine) if engine.device == torch.device("cpu") else DeviceSearch(engine)
