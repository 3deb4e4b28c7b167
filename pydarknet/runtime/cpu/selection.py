"""Picks an algorithm for each convolution on the CPU: by estimate, or by timing the likeliest."""

import json
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from pydarknet import __version__
from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.weights import Ranges
from pydarknet.runtime.cpu import costs, int8
from pydarknet.runtime.cpu.convolutions import KernelConv, TorchConv
from pydarknet.runtime.cpu.costs import Method
from pydarknet.runtime.cpu.direct import DirectConv
from pydarknet.runtime.cpu.kernels import target
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.tape import Arenas, Tape
from pydarknet.runtime.cpu.memory import empty_map
from pydarknet.runtime.cpu.separable import DepthwiseConv
from pydarknet.runtime.cpu.winograd import FusedWinograd, StreamedWinograd, Winograd
from pydarknet.runtime.portable import FoldedConv
from pydarknet.util import files, machine, writing

_MOST_GROWTH_BYTES = 1.3e9
"""What transformed weights may add to the plain ones, if a quarter of free memory is not less."""
_MOST_TIMED = 3
_NOISE = 0.07
"""Another algorithm must beat the estimate's choice by more than this share of its time."""


def methods(layer: Convolutional, operands: Sequence[torch.dtype]) -> Iterator[Method]:
    """Ours that can compute a layer, in floats of these types."""
    if operands and DepthwiseConv.accepts(layer):
        yield Method("depthwise")
    for operand in operands:
        if DirectConv.accepts(layer, operand):
            yield Method("direct", operand)
        for scheme in SCHEMES:
            if Winograd.accepts(layer, operand, scheme):
                yield Method("fused", operand, scheme)
                yield Method("streamed", operand, scheme)


class AlgorithmSelector:
    """`operands` are the types that our kernels may multiply. Without any, torch does all.

    With `measure`, it times the likeliest methods, and keeps the winners in the user's cache.
    """

    def __init__(
        self, graph: Graph, operands: Sequence[torch.dtype], ranges: Ranges, measure: bool
    ) -> None:
        self._operands = operands
        self._ranges = ranges
        self._measure = measure
        self._room = 0.0
        if operands:
            quarter = machine.free_memory() / 4 - 3 * graph.largest_map_bytes
            self._room = max(min(quarter, _MOST_GROWTH_BYTES), 0)
        name = f"{__version__}-{torch.__version__}-{platform.node()}-{torch.get_num_threads()}"
        self._path = files.cache_folder() / f"tuning-{name}.json"
        self._winners: dict[str, str] = {}
        self._has_news = False
        if measure:
            with suppress(OSError, ValueError, TypeError):
                self._winners = dict(json.loads(self._path.read_bytes()))

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> FoldedConv:
        """The module for one layer."""
        ranked = self._ranked(layer, dtype)
        method = ranked[0]
        if self._measure and len(ranked) > 1:
            rivals = dict.fromkeys([*ranked[:_MOST_TIMED], Method("torch", dtype)])
            names = {str(each): each for each in rivals}
            key = f"{layer.inputs[0]} {layer.filters} {layer.describe()} {dtype} {list(names)}"
            if self._winners.get(key) not in names:
                modules = {str(x): self.build(x, layer, weight, bias, dtype) for x in rivals}
                x = empty_map(1, *layer.inputs[0], dtype=dtype).fill_(1)
                self._winners[key] = _fastest(modules, str(method), x)
                self._has_news = True
            method = names[self._winners[key]]
        self._room -= _growth(layer, method)
        return self.build(method, layer, weight, bias, dtype)

    def build(
        self, method: Method, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> FoldedConv:
        """The module for one layer by one method."""
        algorithm, operand, scheme = method
        if operand == torch.uint8:
            kind = int8.Int8Conv if algorithm == "direct" else int8.LibraryInt8Conv
            return kind(layer, int8.quantized(weight, bias, self._ranges[layer.index]), dtype)
        if algorithm == "torch":
            return TorchConv(layer, weight, bias, dtype, has_kernels=bool(self._operands))
        if algorithm == "depthwise":
            return DepthwiseConv(layer, weight, bias, dtype)
        if algorithm == "direct":
            return DirectConv(layer, weight, bias, dtype, operand)
        winograd = FusedWinograd if algorithm == "fused" else StreamedWinograd
        return winograd(layer, weight, bias, dtype, operand, scheme)

    def save_timings(self) -> None:
        """Without a writable cache, the next start measures again."""
        if self._has_news:
            with suppress(DarknetError):
                writing.write_json(self._path, self._winners)

    def _ranked(self, layer: Convolutional, dtype: torch.dtype) -> list[Method]:
        """Those that can compute a layer within the memory that is left, quickest first."""
        possible = [*methods(layer, self._operands), Method("torch", dtype)]
        if layer.index in self._ranges and int8.is_worthwhile(layer):
            possible.append(Method("torch", torch.uint8))
            if target.multiplies(torch.uint8) and DirectConv.accepts(layer, torch.uint8):
                possible.append(Method("direct", torch.uint8))
        affordable = [method for method in possible if _growth(layer, method) <= self._room]
        return sorted(affordable, key=lambda method: costs.seconds(layer, method))


def _growth(layer: Convolutional, method: Method) -> float:
    return max(costs.weight_bytes(layer, method) - 4 * math.prod(layer.kernel_shape), 0)


def _fastest(modules: dict[str, FoldedConv], usual: str, x: Tensor) -> str:
    is_large = math.prod(modules[usual].layer.kernel_shape) > 100_000
    evictor = torch.zeros(16 << 20 if is_large else 0, dtype=torch.float32, device="cpu")
    calls = {name: _as_in_network(module, x) for name, module in modules.items()}
    laps: dict[str, list[float]] = {name: [] for name in modules}
    for _ in range(5):
        for name, (call, surcharge) in calls.items():
            # Inside a network, the input is in cache and a large kernel is not.
            evictor += 1
            x *= 1
            start = time.perf_counter()
            call(x)
            laps[name].append(time.perf_counter() - start + surcharge)
    seconds = {name: statistics.median(times) for name, times in laps.items()}
    seconds[usual] *= 1 - _NOISE
    return min(seconds, key=seconds.__getitem__)


def _as_in_network(module: FoldedConv, x: Tensor) -> tuple[Callable[[Tensor], object], float]:
    """How to call a module, and the seconds that it costs its neighbours."""
    if isinstance(module, KernelConv):
        return Tape(lambda source: [module(source)], [x], Arenas()), 0
    return module, costs.TORCH_CALL_SECONDS
