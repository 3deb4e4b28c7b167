"""The CPU's modules, chosen by what this machine and this torch have."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.weights import Ranges
from pydarknet.network import ModuleGraph
from pydarknet.ops.resize import Fit
from pydarknet.runtime.backend import Backend, Forward
from pydarknet.runtime.cpu import gating, int8, memory, openmp, pooled, separable, threads
from pydarknet.runtime.cpu.kernels import launch, target
from pydarknet.runtime.cpu.light_layers import LIGHT_LAYERS
from pydarknet.runtime.cpu.resize import network_input
from pydarknet.runtime.cpu.segments import Segmented
from pydarknet.runtime.cpu.selection import AlgorithmSelector
from pydarknet.runtime.cpu.tuning import Tuner
from pydarknet.runtime.options import RuntimeOptions
from pydarknet.util import machine

_LIVE_MAPS = 4
"""A bound on a pass's working memory, in multiples of its largest map."""


class _Strategy(enum.Enum):
    """Whose convolutions run, and how each layer's algorithm is chosen."""

    TORCH = enum.auto()
    """torch's convolutions: the job is too brief to load our kernels, or they cannot compile."""
    ESTIMATED = enum.auto()
    """Our kernels, chosen by the cost model, which is fitted to x86."""
    TIMED = enum.auto()
    """Our kernels, chosen by timing: on Arm, or when the user asks to compile."""
    MIXED = enum.auto()
    """Our kernels timed against oneDNN's, which mostly win: in a lower precision with AMX."""


def _strategy(options: RuntimeOptions) -> _Strategy:
    wants_kernels = options.compile or options.precision == "int8" or not options.brief
    if not (wants_kernels and launch.available()):
        return _Strategy.TORCH
    if options.precision != "fp32" and not target.multiplies(torch.uint8):
        return _Strategy.MIXED
    return _Strategy.ESTIMATED if target.IS_X86 and not options.compile else _Strategy.TIMED


def _operands(precision: str) -> list[torch.dtype]:
    """The types of float that our kernels may multiply at a precision."""
    is_narrow = precision != "fp32" and target.multiplies(torch.bfloat16)
    return [torch.float32, torch.bfloat16] if is_narrow else [torch.float32]


class CpuBackend(Backend):
    """Builds a network of our kernels and of oneDNN's convolutions."""

    def __init__(self, graph: Graph, ranges: Ranges, options: RuntimeOptions) -> None:
        super().__init__(graph, torch.device("cpu"), options)
        strategy = _strategy(options)
        self.has_kernels = strategy is not _Strategy.TORCH
        if options.precision != "int8":
            ranges = {}
        elif not self.has_kernels:
            raise DarknetError("int8 needs our kernels, and so llvmlite and a torch with OpenMP.")
        else:
            int8.warn_if_unsuited(graph)
        torch_makes_maps = strategy in (_Strategy.TORCH, _Strategy.MIXED)
        has_large_maps = graph.largest_map_bytes > memory.LARGEST_REUSED_MAP
        if torch_makes_maps and has_large_maps and not options.brief:
            memory.keep_freed_memory()
        self._tuner = Tuner() if strategy in (_Strategy.TIMED, _Strategy.MIXED) else None
        operands = _operands(options.precision) if self.has_kernels else []
        self._selector = AlgorithmSelector(graph, operands, ranges, self._tuner)
        self._team = threads.Team(self.threads)

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> nn.Module:
        conv = self._selector.convolution(layer, weight, bias, dtype)
        return gating.gated(conv, self.graph, weight, bias) or conv

    def substitute(self, layer: Layer) -> nn.Module | None:
        for kind in LIGHT_LAYERS if self.has_kernels else ():
            if kind.accepts(layer):
                return kind(layer)
        return None

    def link(self, blocks: list[nn.Module], sources: list[list[int]], results: list[int]) -> None:
        if self._tuner:
            self._tuner.save()
        int8.adopt_activations(blocks, sources, results)
        separable.fuse(blocks, sources, results)
        pooled.fuse(blocks, sources, results)
        gating.connect(blocks, sources)
        memory.return_freed_memory()

    def compiled(self, network: ModuleGraph) -> Forward:
        """The forward pass, with runs of our kernels joined into single launches."""
        run = Segmented(network) if self.has_kernels else lambda images, _floor: network(images)
        team = self._team

        def forward(images: Tensor, floor: float) -> list[Tensor]:
            with team.timed(images.numel()):
                return run(images, floor)

        return forward

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), threads.limited(self._team.size):
            yield

    def lanes(self) -> int:
        """As many as half of the free memory has room for, if each can be held to its own cores."""
        room = machine.free_memory() // 2 // (_LIVE_MAPS * self.graph.largest_map_bytes)
        return max(room // self.batch_size(), 1) if openmp.runtime() else 0

    def batch_size(self) -> int:
        """Images per pass. Two share the fetching of weights, and more save Python's time."""
        room = int(1e9) // self.graph.activation_bytes
        worthwhile = max(int(4e9) // max(self.graph.builtin_flops, 1), 2)
        return max(min(room, worthwhile, 8), 1)

    def resize(self, images: Sequence[np.ndarray], fits: Sequence[Fit]) -> Tensor:
        if not self.has_kernels:
            return super().resize(images, fits)
        return network_input(images, fits)
