"""Sums over a whole batch whose rounding does not depend on the threads that add them up."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.kernel import Buffer, Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.maps import clear, run_of
from pydarknet.runtime.cpu.kernels.tracing import Index, ceil_div, loop, minimum
from pydarknet.runtime.cpu.kernels.vectors import Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker
from pydarknet.runtime.cpu.memory import CACHE_LINE

MOST_PARTS = 32
_VALUES_PER_PART = 1 << 16
_RUN = 1024
"""How many sums a thread finishes at a time."""


class PartialSums(NamedTuple):
    """A row of sums for each of a fixed number of parts of the work. One thread does each part."""

    buffer: Buffer
    parts: Dynamic
    step: Dynamic
    """Floats from one row to the next."""

    @classmethod
    def empty(cls, parts: int, length: int) -> "PartialSums":
        """Allocate rows of at least `length` floats, that share no cache line."""
        step = length + -length % (CACHE_LINE // 4)
        return cls(torch.empty(parts * step, dtype=torch.float32, device="cpu"), parts, step)

    @classmethod
    def over(cls, x: Tensor, length: int) -> "PartialSums":
        """Allocate rows for sums over a map, in as many parts as its size is worth."""
        return cls.empty(min(ceil_div(x.numel(), _VALUES_PER_PART), MOST_PARTS), length)

    def parts_of(self, worker: Worker, count: Index) -> Iterator[tuple[Index, Index, Pointer]]:
        """Loop over a worker's parts of `count` items: their start, stop and row of zeros."""
        for part in worker.share(self.parts):
            row = self.buffer + part * self.step
            clear(row, self.step)
            yield count * part // self.parts, count * (part + 1) // self.parts, row

    def add_up(self, out: Tensor) -> None:
        """Write the sum of the rows, taken in their order, into a dense tensor."""
        _add_up(sums=self, length=out.numel(), out=out)


@Kernel
def _add_up(worker: Worker, sums: PartialSums, length: Dynamic, out: Buffer) -> None:
    for piece in worker.share(ceil_div(length, _RUN)):
        first = piece * _RUN
        count = minimum(length - first, _RUN)
        for at, lanes in run_of(count):
            (out + first + at).store((sums.buffer + first + at).load(lanes))
        for part in loop(1, sums.parts):
            row = sums.buffer + part * sums.step + first
            for at, lanes in run_of(count):
                (out + first + at).add((row + at).load(lanes))
