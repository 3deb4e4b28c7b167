"""Joins each run of layers that need only our kernels into one launch, often the whole network."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.network import ModuleGraph, Step
from pydarknet.runtime.cpu.gating import FLOOR, GatedConv
from pydarknet.runtime.cpu.kernels.launch import recording
from pydarknet.runtime.cpu.kernels.tape import Arenas, Tape
from pydarknet.runtime.cpu.light_layers import LightLayer
from pydarknet.runtime.cpu.memory import dense, empty_map
from pydarknet.runtime.rewrite import is_plain_join

_MOST_TAPES = 32
Maps = dict[int, Tensor]
"""Feature maps, by the index of the layer that made them."""


class Part:
    """The base of what computes some consecutive steps of a forward pass."""

    def __init__(self, steps: Sequence[Step]) -> None:
        members = [step.layer for step in steps]
        spent = {source for step in steps for source in step.spent}
        self.sources = sorted({source for step in steps for source in step.sources} - set(members))
        self.results = [layer for layer in members if layer not in spent]
        self.spent = spent.intersection(self.sources)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The maps of `results`, from those of `sources`."""
        raise NotImplementedError


class Single(Part):
    """One layer that calls torch."""

    def __init__(self, function: Callable[..., Tensor], step: Step) -> None:
        super().__init__([step])
        self.sources = list(step.sources)
        self._function = function

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return [self._function(*inputs)]


def run_parts(parts: Sequence[Part], live: Maps, wanted: Sequence[int]) -> list[Tensor]:
    """Run a forward pass from its `live` inputs, and return the maps that are wanted."""
    for part in parts:
        outputs = part(*[live[source] for source in part.sources])
        live.update(zip(part.results, outputs, strict=True))
        for source in part.spent:
            del live[source]
    return [live[layer] for layer in wanted]


def homes_in_routes(routes: Sequence[Step], maps: Maps, outside: Sequence[int]) -> Maps:
    """Outputs for the layers that some routes read: slices of their maps, so they need not copy."""
    homes: Maps = {}
    for layer, sources, _ in reversed(routes):
        whole = homes.setdefault(layer, maps[layer])
        parts = whole.split([maps[source].shape[1] for source in sources], 1)
        for source, part in zip(sources, parts, strict=True):
            if source not in outside and part.dtype == maps[source].dtype:
                homes.setdefault(source, part)
    return homes


class Segment(Part):
    """A run of layers whose kernel calls are recorded once for each input shape, and replayed."""

    def __init__(self, blocks: Sequence[Any], steps: Sequence[Step], arenas: Arenas) -> None:
        super().__init__(steps)
        recorder = _Recorder(blocks, steps, self.sources, self.results, arenas)
        self._tape = functools.lru_cache(_MOST_TAPES)(recorder.record)
        self._lock = threading.Lock()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with self._lock:  # Or every lane would record the same tape.
            tape = self._tape(torch.get_num_threads(), *((x.shape, x.dtype) for x in inputs))
        return tape(*map(dense, inputs))


@dataclass
class _Recorder:
    """Makes a segment's tapes. It holds none of them, so no reference cycle keeps the weights."""

    blocks: Sequence[Any]
    steps: Sequence[Step]
    sources: list[int]
    results: list[int]
    arenas: Arenas

    def record(
        self, _threads: int, *kinds: tuple[torch.Size, torch.dtype]
    ) -> Callable[..., list[Tensor]]:
        """A tape for inputs of these shapes and types. The threads are a part of its cache key."""
        inputs = [empty_map(*shape, dtype=dtype) for shape, dtype in kinds]
        with recording():
            maps = self._run(inputs, homes={})
        for layer, sources, _spent in self.steps:
            has_residual = len(sources) > 1 and not isinstance(
                self.blocks[layer], LightLayer | GatedConv
            )
            if has_residual and maps[sources[1]].shape != maps[layer].shape:
                # At another size than the cfg's, a residual may need torch to expand it.
                return functools.partial(self._results, homes={})
        light = [step for step in self.steps if isinstance(self.blocks[step.layer], LightLayer)]
        routes = [step for step in light if is_plain_join(self.blocks[step.layer].layer)]
        homes = homes_in_routes(routes, maps, outside=self.sources)
        return Tape.of(functools.partial(self._results, homes=homes), inputs, self.arenas)

    def _results(self, *inputs: Tensor, homes: Maps) -> list[Tensor]:
        maps = self._run(inputs, homes)
        return [maps[layer] for layer in self.results]

    def _run(self, inputs: Sequence[Tensor], homes: Maps) -> Maps:
        maps = dict(zip(self.sources, inputs, strict=True))
        for layer, sources, _ in self.steps:
            maps[layer] = self.blocks[layer](*(maps[x] for x in sources), out=homes.get(layer))
        return maps


class Segmented(nn.Module):
    """A `ModuleGraph`'s forward pass, as segments of our kernels between torch's layers."""

    def __init__(self, network: ModuleGraph) -> None:
        super().__init__()
        arenas = Arenas()
        blocks = list(network.blocks)
        self.results = network.results
        self.parts: list[Part] = []

        def needs_only_kernels(step: Step) -> bool:
            return getattr(blocks[step.layer], "only_kernels", False)

        for is_ours, steps in itertools.groupby(network.plan(self.results), needs_only_kernels):
            if is_ours:
                self.parts.append(Segment(blocks, list(steps), arenas))
            else:
                self.parts += [Single(blocks[step.layer], step) for step in steps]

    def forward(self, images: Tensor, floor: float) -> list[Tensor]:
        return run_parts(self.parts, {-1: images, FLOOR: _as_map(floor)}, self.results)


@functools.lru_cache(16)
def _as_map(value: float) -> Tensor:
    return empty_map(1, 1, 1, 1, dtype=torch.float32).fill_(value)
