"""Records many kernel calls and replays them as one launch, with their maps in one arena."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.launch import Job, as_numbers, launch, recording
from pydarknet.runtime.cpu.memory import CACHE_LINE, long_lived

_ABSOLUTE = 0
_ARENA = 1
_FIRST_SOURCE = 2
"""Origins that a job's addresses are counted from. The other sources and the results follow."""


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
    """Replays recorded kernel calls on other sources of the same layouts, to make new results.

    Any other `Buffer` gets a place in one arena, which without `arenas` is allocated for each call.
    Other `Constants` must outlive the tape. Threads may share it.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        arenas: Arenas | None = None,
    ) -> None:
        movable = buffers_of(jobs)
        uses = [
            (step, place, x)
            for step, job in enumerate(jobs)
            for place, x in enumerate(job.arguments)
            if isinstance(x, Tensor) and storage_address(x) in movable
        ]
        # For each storage: its origin, and where it starts from there.
        homes = {
            storage_address(x): (origin, storage_address(x) - x.data_ptr())
            for origin, x in enumerate(sources, _FIRST_SOURCE)
        }
        self._fresh: list[tuple[int, torch.dtype]] = []
        self._views = []
        for x in results:
            base = storage_address(x)
            if base not in homes:
                homes[base] = _FIRST_SOURCE + len(sources) + len(self._fresh), 0
                self._fresh.append((x.untyped_storage().nbytes() // x.itemsize, x.dtype))
            origin, start = homes[base]
            offset = start // x.itemsize + x.storage_offset()
            self._views.append((origin - _FIRST_SOURCE, x.shape, x.stride(), offset))
        lifetimes: dict[int, _Lifetime] = {}
        for step, _, x in uses:
            base = storage_address(x)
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
            origin, start = homes[storage_address(x)]
            self._origins[step, place] = origin
            self._numbers[step, place] += start - storage_address(x)
        self._borrowed = arenas.borrowed if arenas else _allocated
        self._map_bytes = max((allocation.stop for allocation in allocations), default=0)
        self._scratch_bytes = max((job.scratch for job in jobs), default=0)

    @classmethod
    def of(
        cls, function: Callable[..., list[Tensor]], sources: Sequence[Tensor], arenas: Arenas
    ) -> "Tape":
        """Record a function that does nothing but make maps and views, and call kernels."""
        with recording() as jobs:
            results = function(*sources)
        return cls(jobs, sources, results, arenas)

    def __call__(self, *sources: Tensor) -> list[Tensor]:
        outer = [*sources, *(sources[0].new_empty(n, dtype=dtype) for n, dtype in self._fresh)]
        threads = torch.get_num_threads()
        with self._borrowed(self._map_bytes + threads * self._scratch_bytes) as arena:
            origins = np.array([0, arena.data_ptr(), *(x.data_ptr() for x in outer)], np.int64)
            scratch = arena.data_ptr() + self._map_bytes
            launch(self._numbers + origins[self._origins], scratch, self._scratch_bytes, threads)
        return [
            outer[n].as_strided(shape, strides, outer[n].storage_offset() + start)
            for n, shape, strides, start in self._views
        ]


def storage_address(x: Tensor) -> int:
    """The address of a tensor's storage, which all its views share."""
    return x.untyped_storage().data_ptr()


def buffers_of(jobs: Iterable[Job]) -> dict[int, Tensor]:
    """A view of each storage that some jobs take as a `Buffer`, by its address."""
    return {storage_address(x): x for job in jobs for x in job.buffers}


def _allocated(size: int) -> AbstractContextManager[Tensor]:
    return nullcontext(torch.empty(size, dtype=torch.uint8, device="cpu"))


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
