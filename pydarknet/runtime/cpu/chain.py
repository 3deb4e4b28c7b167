"""Runs of small layers, which go to the kernels as one launch."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.network import ModuleGraph
from pydarknet.runtime.cpu.modules import dense
from pydarknet.runtime.rewrite import count_readers

_LARGEST_MAP = 1 << 20
"""In values. Past this, a layer's launch is nothing beside its work."""


class Chain(nn.Module):
    def __init__(self, blocks: Sequence[Any], sources: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.wiring = ModuleGraph(blocks, sources, [len(blocks) - 1])
        self.kernels, self.shape = blocks[0].kernels, blocks[0].layer.inputs[0]
        self._tapes: dict[tuple[Any, ...], Any] = {}

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:  # At another size, a residual may need torch to expand it.
            return self._stepwise(x)
        x, key = dense(x), (x.shape[0], x.dtype, torch.get_num_threads())
        if key not in self._tapes:
            self._tapes[key] = self.kernels.Tape(self._stepwise, x)
        return self._tapes[key](x)

    def _stepwise(self, x: Tensor) -> Tensor:
        return self.wiring(x)[0]


def link(blocks: list[Any], sources: list[list[int]], results: Sequence[int]) -> None:
    """Replace the last layer of each run by a chain of them all."""
    eligible = {
        index
        for index, block in enumerate(blocks)
        if getattr(block, "only_kernels", False) and block.layer.shape.volume <= _LARGEST_MAP
    }
    for run in list(_runs(sources, results, eligible)):
        entry = sources[run[0]][0]
        numbers = {index: number for number, index in enumerate([entry, *run], -1)}
        inner = [[numbers[source] for source in sources[index]] for index in run]
        blocks[run[-1]], sources[run[-1]] = Chain([blocks[i] for i in run], inner), [entry]


def _runs(
    sources: list[list[int]], results: Sequence[int], eligible: Container[int]
) -> Iterator[list[int]]:
    """The longest runs that read one map from outside, and of which only the last is read there."""
    readers, done = count_readers(sources, results), -1
    order = [index for index, inputs in enumerate(sources) if inputs]
    for start, first in enumerate(order):
        if first <= done:
            continue
        run, length, unread = list[int](), 0, {sources[first][0]: 0}
        for index in order[start:]:
            if index not in eligible or not unread.keys() >= set(sources[index]):
                break
            for source in sources[index]:
                unread[source] -= 1
            if not any(unread[member] for member in run):
                length = len(run) + 1
            run.append(index)
            unread[index] = readers[index]
        if length > 1:
            done = run[length - 1]
            yield run[:length]
