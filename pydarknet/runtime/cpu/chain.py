"""Runs of small layers, which go to the kernels as one launch."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.network import ModuleGraph
from pydarknet.runtime.cpu.memory import dense
from pydarknet.runtime.rewrite import Sources, count_readers

_LARGEST_MAP = 1 << 20
"""In values. Past this, a layer's launch is nothing beside its work."""


class Chain(nn.Module):
    """Records its modules' kernel calls once per batch size, and then replays them."""

    def __init__(self, blocks: Sequence[Any], sources: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.members = ModuleGraph(blocks, sources, results=[len(blocks) - 1])
        self.kernels = blocks[0].kernels
        self.input_shape = blocks[0].layer.inputs[0]
        self._tapes: dict[tuple[int, torch.dtype, int], Any] = {}

    def forward(self, x: Tensor) -> Tensor:
        # At another size, a residual may need torch to expand it.
        if x.shape[1:] != self.input_shape:
            return self._stepwise(x)
        x = dense(x)
        key = x.shape[0], x.dtype, torch.get_num_threads()
        if key not in self._tapes:
            self._tapes[key] = self.kernels.Tape(self._stepwise, x)
        return self._tapes[key](x)

    def _stepwise(self, x: Tensor) -> Tensor:
        return self.members(x)[0]


def link(blocks: list[Any], sources: Sources, results: Sequence[int]) -> None:
    """Replace the last layer of each run by a chain of them all."""
    eligible = {
        index
        for index, block in enumerate(blocks)
        if getattr(block, "only_kernels", False) and block.layer.shape.volume <= _LARGEST_MAP
    }
    for run in _runs(sources, results, eligible):
        entry = sources[run[0]][0]
        renumbered = {index: number for number, index in enumerate([entry, *run], -1)}
        inner_sources = [[renumbered[source] for source in sources[index]] for index in run]
        blocks[run[-1]] = Chain([blocks[index] for index in run], inner_sources)
        sources[run[-1]] = [entry]


def _runs(sources: Sources, results: Sequence[int], eligible: Container[int]) -> list[list[int]]:
    """The longest runs that read one map from outside, and of which only the last is read there."""
    readers = count_readers(sources, results)
    remaining = [index for index, inputs in enumerate(sources) if inputs]
    runs = []
    while remaining:
        entry = sources[remaining[0]][0]
        reads_left: dict[int, int] = {}
        length = 1
        for count, index in enumerate(remaining, 1):
            is_inside = all(source == entry or source in reads_left for source in sources[index])
            if index not in eligible or not is_inside:
                break
            for source in sources[index]:
                if source != entry:
                    reads_left[source] -= 1
            if not any(reads_left.values()):
                length = count
            reads_left[index] = readers[index]
        if length > 1:
            runs.append(remaining[:length])
        remaining = remaining[length:]
    return runs
