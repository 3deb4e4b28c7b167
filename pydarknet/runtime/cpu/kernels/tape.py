"""Many kernel calls as one launch. In a small network, Python takes a third of the time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.launch import as_numbers, launch, recording

_ABSOLUTE, _SOURCE, _RESULT, _ARENA = range(4)
"""What a number in a job is counted from."""
_CACHE_LINE = 64


class _Lifetime(NamedTuple):
    first_step: int
    last_step: int
    size: int


class _Allocation(NamedTuple):
    start: int
    stop: int
    last_step: int


class Tape:
    """Replays a function of one dense map that does nothing but allocate maps and call kernels.

    Every 4-D tensor is taken for a map, and every other for weights that outlive the tape. Each
    call has its own memory, so threads may share it.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], source: Tensor) -> None:
        with recording() as jobs:
            result = function(source)
        uses = [
            (step, place, x)
            for step, job in enumerate(jobs)
            for place, x in enumerate(job)
            if isinstance(x, Tensor) and x.ndim == 4
        ]
        homes = {source.data_ptr(): (_SOURCE, 0), result.data_ptr(): (_RESULT, 0)}
        lifetimes: dict[int, _Lifetime] = {}
        for step, _, x in uses:
            address = x.data_ptr()
            if address not in homes:
                first_step = lifetimes[address].first_step if address in lifetimes else step
                lifetimes[address] = _Lifetime(first_step, step, x.nbytes + -x.nbytes % _CACHE_LINE)
        allocations = _allocate(lifetimes.values())
        for address, allocation in zip(lifetimes, allocations, strict=True):
            homes[address] = _ARENA, allocation.start

        self._numbers = np.array([as_numbers(job) for job in jobs], np.int64)
        self._origins = np.full_like(self._numbers, _ABSOLUTE)
        for step, place, x in uses:
            origin, start = homes[x.data_ptr()]
            self._origins[step, place] = origin
            self._numbers[step, place] += start - x.data_ptr()
        self._arena_bytes = max((allocation.stop for allocation in allocations), default=0)
        self._shape = result.shape
        self._strides = result.stride()
        self._dtype = result.dtype

    def __call__(self, source: Tensor) -> Tensor:
        result = source.new_empty_strided(self._shape, self._strides, dtype=self._dtype)
        arena = source.new_empty(self._arena_bytes, dtype=torch.uint8)
        origins = np.array([0, source.data_ptr(), result.data_ptr(), arena.data_ptr()], np.int64)
        launch(self._numbers + origins[self._origins])
        return result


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
