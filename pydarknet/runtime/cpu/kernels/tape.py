"""Many kernel calls as one launch. In a small network, Python takes a third of the time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.launch import as_numbers, launch, recording

_ABSOLUTE, _SOURCE, _RESULT, _ARENA = range(4)
"""What a number in a job is counted from."""


class _Life(NamedTuple):
    first: int
    last: int
    size: int


class Tape:
    """Replays a function of one dense map that does nothing but allocate maps and call kernels.

    Every 4-D tensor is taken for a map, and every other for weights that outlive the tape. Each
    call has its own memory, so threads may share it.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], source: Tensor) -> None:
        with recording() as jobs:
            result = function(source)
        maps = [
            (step, place, x)
            for step, job in enumerate(jobs)
            for place, x in enumerate(job)
            if isinstance(x, Tensor) and x.ndim == 4
        ]
        homes = {source.data_ptr(): (_SOURCE, 0), result.data_ptr(): (_RESULT, 0)}
        lives: dict[int, _Life] = {}
        for step, _, x in maps:
            if (address := x.data_ptr()) not in homes:
                first = lives[address].first if address in lives else step
                lives[address] = _Life(first, step, x.nbytes + -x.nbytes % 64)
        starts, self._arena_bytes = _pack(lives.values())
        homes |= {address: (_ARENA, start) for address, start in zip(lives, starts, strict=True)}

        self._numbers = np.array([as_numbers(job) for job in jobs])
        self._origins = np.full_like(self._numbers, _ABSOLUTE)
        for step, place, x in maps:
            self._origins[step, place], start = homes[x.data_ptr()]
            self._numbers[step, place] += start - x.data_ptr()
        self._layout, self._dtype = (result.shape, result.stride()), result.dtype

    def __call__(self, source: Tensor) -> Tensor:
        result = source.new_empty_strided(*self._layout, dtype=self._dtype)
        arena = source.new_empty(self._arena_bytes, dtype=torch.uint8)
        origins = np.array([0, source.data_ptr(), result.data_ptr(), arena.data_ptr()])
        launch(self._numbers + origins[self._origins])
        return result


def _pack(lives: Iterable[_Life]) -> tuple[list[int], int]:
    """For each, the lowest place that is free when it is born. Also the room that all need."""
    starts, room, taken = [], 0, list[tuple[int, int, int]]()
    for life in lives:
        start, taken = 0, sorted(other for other in taken if other[2] >= life.first)
        for begin, end, _ in taken:
            if start + life.size > begin:
                start = end
        taken.append((start, start + life.size, life.last))
        starts.append(start)
        room = max(room, start + life.size)
    return starts, room
