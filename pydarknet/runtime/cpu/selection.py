"""Picks an algorithm for each convolution on the CPU: by estimate, or by timing the likeliest."""

import json
import math
import platform
import statistics
import time
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pydarknet import __version__
from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.weights import Ranges
from pydarknet.runtime.cpu import convolutions, winograd
from pydarknet.runtime.cpu.convolutions import CpuConv
from pydarknet.runtime.cpu.int8 import Int8Conv
from pydarknet.runtime.cpu.kernels.schemes import F2, F4, F6, POLYPHASE
from pydarknet.runtime.cpu.memory import empty_map
from pydarknet.util import files, machine, writing

ALGORITHMS: dict[str, tuple[Any, dict[str, int]]] = {
    "torch": (convolutions.TorchConv, {}),
    "pointwise": (convolutions.PointwiseConv, {}),
    "depthwise": (convolutions.DepthwiseConv, {}),
    "windowed": (convolutions.WindowedConv, {}),
    "fused 4": (winograd.FusedWinograd, {"scheme": F4}),
    "fused 6": (winograd.FusedWinograd, {"scheme": F6}),
    "fused polyphase": (winograd.FusedWinograd, {"scheme": POLYPHASE}),
    "streamed 2": (winograd.StreamedWinograd, {"scheme": F2}),
    "streamed 4": (winograd.StreamedWinograd, {"scheme": F4}),
    "streamed 6": (winograd.StreamedWinograd, {"scheme": F6}),
    "streamed polyphase": (winograd.StreamedWinograd, {"scheme": POLYPHASE}),
    "bf16 2": (winograd.Bf16Winograd, {"scheme": F2}),
}
_MOST_GROWTH_BYTES = 1.3e9
"""What transformed weights may add to the plain ones, if a quarter of free memory is not less."""
_MOST_TIMED = 3
_NOISE = 0.07
"""Another algorithm must beat the estimate's choice by more than this share of its time."""


class AlgorithmSelector:
    """With `measure`, it times the algorithms, and keeps the winners in the user's cache."""

    def __init__(self, graph: Graph, kernels: Any, ranges: Ranges, measure: bool) -> None:
        self._kernels = kernels
        self._ranges = ranges
        self._measure = measure
        self._room = 0.0
        if kernels:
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
    ) -> CpuConv:
        """The module for one layer."""

        def build(name: str) -> CpuConv:
            kind, options = ALGORITHMS[name]
            return kind(layer, weight, bias, dtype, self._kernels, **options)

        if layer.index in self._ranges and Int8Conv.accepts(layer, dtype) and not is_small(layer):
            return Int8Conv(layer, weight, bias, dtype, self._kernels, self._ranges[layer.index])
        likeliest = filter(self._compiles, self._ranked(layer, dtype))
        name = next(likeliest)
        if self._measure:
            names = list(dict.fromkeys([name, *list(likeliest)[: _MOST_TIMED - 1], "torch"]))
            key = f"{layer.inputs[0]} {layer.filters} {layer.describe()} {dtype} {names}"
            if len(names) > 1 and self._winners.get(key) not in names:
                x = empty_map(1, *layer.inputs[0], dtype=dtype).fill_(1)
                self._winners[key] = _fastest({each: build(each) for each in names}, name, x)
                self._has_news = True
            name = self._winners[key] if len(names) > 1 else name
        self._room -= _growth(name, layer)
        return build(name)

    def save_timings(self) -> None:
        """Without a writable cache, the next start measures again."""
        if self._has_news:
            with suppress(DarknetError):
                writing.write_json(self._path, self._winners)

    def _ranked(self, layer: Convolutional, dtype: torch.dtype) -> list[str]:
        """Those that can compute a layer within the memory that is left, quickest first."""
        if not self._kernels:
            return ["torch"]
        rates = convolutions.Rates.of(self._kernels)
        seconds = {
            name: kind.estimate(layer, dtype, rates, **options)
            for name, (kind, options) in ALGORITHMS.items()
            if kind.accepts(layer, dtype, **options) and _growth(name, layer) <= self._room
        }
        return sorted(seconds, key=seconds.__getitem__)

    def _compiles(self, name: str) -> bool:
        kind, _ = ALGORITHMS[name]
        return all(getattr(self._kernels, kernel).compiles() for kernel in kind.needs)


def is_small(layer: Convolutional) -> bool:
    """Whether calling oneDNN costs more than its lower precisions save."""
    return layer.flops() < 20e6 or layer.groups > 1


def _growth(name: str, layer: Convolutional) -> float:
    kind, options = ALGORITHMS[name]
    return max(kind.weight_bytes(layer, **options) - 4 * math.prod(layer.kernel_shape), 0)


def _fastest(modules: dict[str, CpuConv], usual: str, x: Tensor) -> str:
    is_large = math.prod(modules[usual].layer.kernel_shape) > 100_000
    evictor = torch.zeros(16 << 20 if is_large else 0, dtype=torch.float32, device="cpu")
    laps: dict[str, list[float]] = {name: [] for name in modules}
    for _ in range(5):
        for name, module in modules.items():
            # Inside a network, the input is in cache and a large kernel is not.
            evictor += 1
            x *= 1
            start = time.perf_counter()
            module(x)
            laps[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(times) for name, times in laps.items()}
    seconds[usual] *= 1 - _NOISE
    return min(seconds, key=seconds.__getitem__)
