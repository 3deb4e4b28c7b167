"""Records many kernel calls and replays them as one launch, with their maps in one arena."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.launch import as_numbers, launch, recording
from pydarknet.runtime.cpu.memory import CACHE_LINE, long_lived

_ABSOLUTE = 0
_ARENA = 1
"""Origins that a job's addresses are counted from. Those of the inputs and the results follow."""


class _Lifetime(NamedTuple):
    first_step: int
    last_step: int
    size: int


class _Allocation(NamedTuple):
    start: int
    stop: int
    last_step: int


class Arenas:
    """A pool of working memory for one engine's tapes, with an arena for each concurrent caller."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    @contextmanager
    def borrowed(self, size: int) -> Iterator[Tensor]:
        """Lend an arena of at least `size` bytes."""
        arena = None
        with suppress(IndexError):
            arena = self._free.pop()
        if arena is None or len(arena) < size:
            arena = long_lived(size)
        yield arena
        self._free.append(arena)


class Tape:
    """Replays a function of dense maps that does nothing but make maps and views, and call kernels.

    What any kernel takes as a `Buffer` gets a place in one arena, and other `Constants` must
    outlive the tape. Threads may share it.
    """

    def __init__(
        self, function: Callable[..., list[Tensor]], sources: Sequence[Tensor], arenas: Arenas
    ) -> None:
        with recording() as jobs:
            results = function(*sources)
        movable = {_base(x) for job in jobs for x in job.buffers}
        uses = [
            (step, place, x)
            for step, job in enumerate(jobs)
            for place, x in enumerate(job.arguments)
            if isinstance(x, Tensor) and _base(x) in movable
        ]
        outer = {_base(x): x for x in [*sources, *results]}
        homes = {
            base: (origin, base - x.data_ptr() if origin <= _ARENA + len(sources) else 0)
            for origin, (base, x) in enumerate(outer.items(), _ARENA + 1)
        }
        lifetimes: dict[int, _Lifetime] = {}
        for step, _, x in uses:
            base = _base(x)
            if base not in homes:
                first_step = lifetimes[base].first_step if base in lifetimes else step
                size = x.untyped_storage().nbytes()
                lifetimes[base] = _Lifetime(first_step, step, size + -size % CACHE_LINE)
        allocations = _allocate(lifetimes.values())
        for base, allocation in zip(lifetimes, allocations, strict=True):
            homes[base] = _ARENA, allocation.start

        self._constants = [x for job in jobs for x in job.arguments if isinstance(x, np.ndarray)]
        self._numbers = as_numbers(jobs)
        self._origins = np.full_like(self._numbers, _ABSOLUTE)
        for step, place, x in uses:
            origin, start = homes[_base(x)]
            self._origins[step, place] = origin
            self._numbers[step, place] += start - _base(x)
        self._arenas = arenas
        self._map_bytes = max((allocation.stop for allocation in allocations), default=0)
        self._scratch_bytes = max((job.scratch for job in jobs), default=0)
        fresh = list(outer.values())[len(sources) :]
        self._fresh = [(x.untyped_storage().nbytes() // x.itemsize, x.dtype) for x in fresh]
        self._views = [
            (list(outer).index(_base(x)), x.shape, x.stride(), x.storage_offset()) for x in results
        ]

    def __call__(self, *sources: Tensor) -> list[Tensor]:
        outer = [*sources, *(sources[0].new_empty(n, dtype=dtype) for n, dtype in self._fresh)]
        threads = torch.get_num_threads()
        with self._arenas.borrowed(self._map_bytes + threads * self._scratch_bytes) as arena:
            origins = np.array([0, arena.data_ptr(), *(x.data_ptr() for x in outer)], np.int64)
            scratch = arena.data_ptr() + self._map_bytes
            launch(self._numbers + origins[self._origins], scratch, self._scratch_bytes, threads)
        return [
            outer[n].as_strided(shape, strides, outer[n].storage_offset() + start)
            for n, shape, strides, start in self._views
        ]


def _base(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _allocate(lifetimes: Iterable[_Lifetime]) -> list[_Allocation]:
    """For each map, the lowest place in the arena that is free when it is first written."""
    allocations: list[_Allocation] = []
    for lifetime in lifetimes:
        start = 0
        for other in sorted(x for x in allocations if x.last_step >= lifetime.first_step):
            if start + lifetime.size > other.start:
                start = other.stop
        allocations.append(_Allocation(start, start + lifetime.size, lifetime.last_step))
    return allocations
