"""From pixels to candidates, in the way that suits the engine's device."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pydarknet.ops.decode import Candidates, Decoder, shortlisted
from pydarknet.ops.resize import Fit, Parcel
from pydarknet.runtime.backend import Program
from pydarknet.runtime.engine import Engine
from pydarknet.util.iterables import next_power_of_two

_FIRST_LENGTH = 256
_MOST_PROGRAMS = 8


class HostSearch:
    """On a CPU, values cost nothing to look at, so only the rows that pass are decoded."""

    overlaps = False
    """Whether a batch that has been started goes on while its caller does other work."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        with engine.backend.exclusive():
            self.decoder = Decoder(engine.graph).to(engine.device)

    def start(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], thresh: float, slots: int
    ) -> Callable[[], Candidates]:
        """Begin on a batch, which may be padded to `slots`. Returns what waits for the result."""
        with self.engine.backend.running():
            maps = self.engine.forward(self.engine.backend.resize(images, fits))
            candidates = self.decoder.candidates(maps, self.engine.graph.size, thresh)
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
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], thresh: float, slots: int
    ) -> Callable[[], Candidates]:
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
            return shortlisted(shortlist, thresh)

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


def search_for(engine: Engine) -> HostSearch:
    """The search that suits an engine."""
    return HostSearch(engine) if engine.device == torch.device("cpu") else DeviceSearch(engine)
