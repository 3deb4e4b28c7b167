"""The innermost matrix product: a block of rows times a panel of weights, summed in registers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pydarknet.runtime.cpu.kernels.arguments import Filters
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.kernels.tracing import (
    Index,
    Variable,
    ceil_div,
    loop,
    minimum,
    spans,
    unrolled,
    when,
)
from pydarknet.runtime.cpu.kernels.vectors import Floats, Pointer
from pydarknet.runtime.cpu.memory import CACHE_LINE
from pydarknet.util.iterables import next_power_of_two

_MOST_UNROLLED = 9
"""The longest product that is fully unrolled: a window row of an RGB input."""


class Stream(NamedTuple):
    """Weights to prefetch during a product: `pace` bytes from `start` on, at each step."""

    start: Pointer
    pace: Index

    @classmethod
    def of(cls, panel: Pointer, span: int, depth: int, block: Index, blocks: Index) -> "Stream":
        """One block's share of prefetching the next panel, whose `depth` is in words."""
        pace = minimum(ceil_div(4 * span, blocks), CACHE_LINE)
        return cls(panel.view(torch.uint8) + block * depth * pace, pace)


class Rows(NamedTuple):
    """Pointers to a block's input rows. The next block's, `ahead` items on, are prefetched."""

    starts: Sequence[Pointer]
    ahead: int = 0

    @classmethod
    def evenly(cls, first: Pointer, step: int, count: int) -> "Rows":
        """`count` rows that lie `step` items apart."""
        return cls([first + n * step for n in range(count)], ahead=count * step)

    def fetch_ahead(self, word: Index) -> None:
        """Prefetch one cache line of each of the next block's rows."""
        if self.ahead:
            for row in self.starts:
                ((row + self.ahead).view(torch.float32) + word).prefetch()


def _register(filters: int, operand: torch.dtype) -> int:
    """Lanes of the narrowest register that holds these filters. Only float32 has a choice."""
    return max(next_power_of_two(filters), 4) if operand == torch.float32 else LANES


class Accumulators:
    """The sums of `rows` rows by `width` filters, kept in registers.

    Operands are read in words of four bytes: one float32, two bfloat16 or four int8.
    """

    def __init__(
        self, rows: int, width: int, operand: torch.dtype, bias: Pointer | None = None
    ) -> None:
        self._widths = {c: min(LANES, width - c) for c in range(0, width, LANES)}
        self._operand = operand
        self._lanes = {c: _register(n, self._operand) for c, n in self._widths.items()}
        starts = {
            c: (bias + c).load(lanes) if bias else Floats.zeros(lanes)
            for c, lanes in self._lanes.items()
        }
        self._totals = [{c: Variable(start) for c, start in starts.items()} for _ in range(rows)]

    def add(
        self, rows: Rows, panel: Pointer, span: int, depth: int, upcoming: Stream | None = None
    ) -> None:
        """Accumulate the product of `depth` words of each row with a panel of `span` filters."""
        words = [row.view(torch.float32) for row in rows.starts]
        panel = panel.view(torch.float32)
        for first, length in spans(depth, CACHE_LINE // 4 if rows.ahead else depth):
            rows.fetch_ahead(first)
            for step in unrolled(length, times=length if length <= _MOST_UNROLLED else 2):
                at = first + step
                if upcoming:
                    (upcoming.start + at * upcoming.pace).prefetch()
                self.step([row + at for row in words], panel + at * span)

    def step(self, words: Sequence[Pointer], line: Pointer) -> None:
        """Accumulate the outer product of one word for each row with a line of words."""
        weights = {c: (line + c).load(lanes) for c, lanes in self._lanes.items()}
        for word, totals in zip(words, self._totals, strict=True):
            value = word.load(1)
            for c, total in totals.items():
                x = value.pick([0] * self._lanes[c])
                total.value = total.value.plus_products(x, weights[c], self._operand)

    def __iter__(self) -> Iterator[tuple[int, int, Floats]]:
        """Yield each vector of sums, after its row and its first filter."""
        for row, totals in enumerate(self._totals):
            for c, total in totals.items():
                yield row, c, total.value.pick(range(self._widths[c]))


def panels(filters: Filters, start: Index, stop: Index) -> Iterator[tuple[Index, int]]:
    """Loop over the panels in a range of filters, yielding each one's first filter and width."""
    whole = filters.number - filters.number % filters.span
    if whole:
        for first in loop(start, minimum(stop, whole), filters.span):
            yield first, filters.span
    if whole < filters.number:
        with when(minimum(stop, filters.number) > whole):
            yield whole, filters.number - whole
