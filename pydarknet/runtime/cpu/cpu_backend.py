"""The CPU's modules, chosen by what this machine and this torch have."""

import logging
from collections.abc import Sequence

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
from pydarknet.runtime.backend import Backend, Function
from pydarknet.runtime.cpu import int8, memory, separable
from pydarknet.runtime.cpu.kernels import launch, target
from pydarknet.runtime.cpu.light_layers import LIGHT_LAYERS
from pydarknet.runtime.cpu.resize import network_input
from pydarknet.runtime.cpu.segments import Segmented
from pydarknet.runtime.cpu.selection import AlgorithmSelector
from pydarknet.runtime.cpu.tuning import Tuner
from pydarknet.runtime.portable import FoldedConv

log = logging.getLogger(__name__)


def _operands(precision: str) -> list[torch.dtype]:
    """The floats that our kernels may multiply."""
    is_narrow = precision != "fp32" and target.multiplies(torch.bfloat16)
    return [torch.float32, torch.bfloat16] if is_narrow else [torch.float32]


class CpuBackend(Backend):
    """With `brief`, it does without the kernels, which take a moment to load."""

    def __init__(
        self, graph: Graph, ranges: Ranges, precision: str, *, compile: bool, brief: bool
    ) -> None:
        super().__init__(graph, torch.device("cpu"), compile)
        is_int8 = precision == "int8"
        self.has_kernels = (compile or is_int8 or not brief) and launch.available()
        if is_int8 and not self.has_kernels:
            raise DarknetError("int8 needs our kernels, and so llvmlite and a torch with OpenMP.")
        operands = _operands(precision) if self.has_kernels else []
        is_ours = self.has_kernels and (precision == "fp32" or target.multiplies(torch.uint8))
        if not (is_ours or brief) and graph.largest_map_bytes > memory.LARGEST_REUSED_MAP:
            memory.keep_freed_memory()
        has_estimates = target.IS_X86 and is_ours  # None are from Arm, nor from AMX.
        self._tuner = Tuner() if self.has_kernels and (compile or not has_estimates) else None
        self._selector = AlgorithmSelector(graph, operands, ranges if is_int8 else {}, self._tuner)
        if is_int8 and not int8.suits(graph):
            log.warning("This network's layers are too small to gain from int8.")

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> FoldedConv:
        return self._selector.convolution(layer, weight, bias, dtype)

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
        memory.return_freed_memory()

    def compiled(self, network: ModuleGraph) -> Function:
        """`compile` has timed each layer's algorithms instead."""
        return Segmented(network) if self.has_kernels else network

    def batch_size(self) -> int:
        """Only small networks gain from more than one image."""
        room = int(2e9) // self.graph.activation_bytes
        worthwhile = int(4e9) // max(self.graph.flops, 1)
        return max(min(room, worthwhile, 8), 1)

    def resize(self, images: Sequence[np.ndarray], fits: Sequence[Fit]) -> Tensor:
        if not self.has_kernels:
            return super().resize(images, fits)
        return network_input(images, fits, self.graph.image.channels)
