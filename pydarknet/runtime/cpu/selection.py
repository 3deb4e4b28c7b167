"""Picks an algorithm for each convolution on the CPU: by rule, or by timing them."""

import json
import math
import platform
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType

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
from pydarknet.runtime.cpu.memory import empty_map
from pydarknet.util import files, writing

ALGORITHMS: dict[str, type[CpuConv]] = {
    "direct": convolutions.PackedConv,
    "pointwise": convolutions.PointwiseConv,
    "depthwise": convolutions.DepthwiseConv,
    "fused": winograd.FusedWinograd,
    "winograd2": winograd.BandedWinograd2,
    "winograd4": winograd.BandedWinograd,
    "streamed2": winograd.StreamedWinograd2,
    "streamed4": winograd.StreamedWinograd,
}
_WORKING_BYTES = 370e6
"""Unless measuring, what live maps and the growth of transformed weights may take together."""
_NOISE = 0.07
"""Another algorithm must beat the usual one by more than this share of its time."""


class AlgorithmSelector:
    """With `measure`, it times the algorithms, and keeps the winners in the user's cache."""

    def __init__(
        self, graph: Graph, kernels: ModuleType | None, ranges: Ranges, measure: bool
    ) -> None:
        self._kernels = kernels
        self._ranges = ranges
        self._measure = measure
        self._room = max(_WORKING_BYTES - 5 * graph.largest_map_bytes, _WORKING_BYTES / 3)
        machine = f"{__version__}-{torch.__version__}-{platform.node()}-{torch.get_num_threads()}"
        self._path = files.cache_folder() / f"tuning-{machine}.json"
        self._winners: dict[str, str] = {}
        if measure:
            self._room = math.inf
            with suppress(OSError, ValueError, TypeError):
                self._winners = dict(json.loads(self._path.read_bytes()))

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> CpuConv:
        """The module for one layer."""

        def build(name: str) -> CpuConv:
            return ALGORITHMS[name](layer, weight, bias, dtype, self._kernels)

        def growth(name: str) -> float:
            return ALGORITHMS[name].growth * weight.numel() * dtype.itemsize

        if layer.index in self._ranges and Int8Conv.accepts(layer, dtype) and not is_small(layer):
            return Int8Conv(layer, weight, bias, dtype, self._kernels, self._ranges[layer.index])
        affordable = (name for name in _preferred(layer, dtype) if growth(name) <= self._room)
        usual = next(name for name in affordable if self._can_run(name, layer, dtype))
        self._room -= growth(usual)
        if not self._measure:
            return build(usual)

        names = [name for name in ALGORITHMS if self._can_run(name, layer, dtype)]
        if len(names) == 1:
            return build(usual)
        key = f"{layer.inputs[0]} {layer.filters} {layer.describe()} {dtype} {names}"
        if self._winners.get(key) not in names:
            x = empty_map(1, *layer.inputs[0], dtype=dtype).fill_(1)
            self._winners[key] = _fastest({name: build(name) for name in names}, usual, x)
        return build(self._winners[key])

    def save_timings(self) -> None:
        """Without a writable cache, the next start measures again."""
        if self._measure:
            with suppress(DarknetError):
                writing.write_json(self._path, self._winners)

    def _can_run(self, name: str, layer: Convolutional, dtype: torch.dtype) -> bool:
        algorithm = ALGORITHMS[name]
        if not algorithm.accepts(layer, dtype) or (algorithm.needs and not self._kernels):
            return False
        return all(getattr(self._kernels, kernel).compiles() for kernel in algorithm.needs)


def is_small(layer: Convolutional) -> bool:
    """Whether calling oneDNN costs more than its lower precisions save."""
    return layer.flops() < 20e6 or layer.groups > 1


def _preferred(layer: Convolutional, dtype: torch.dtype) -> Iterator[str]:
    """What `compile=True` usually finds on Zen 5, short of holding large kernels four times."""
    channels, height, width = layer.inputs[0]
    weights = channels * layer.filters
    cells = height * width
    is_fp32 = dtype == torch.float32
    yield "depthwise"
    if is_small(layer) or (is_fp32 and weights <= 512 * 256):
        yield "pointwise"
    if cells >= 100 and weights <= (128 * 256 if is_fp32 else 64 * 128):
        yield "fused"
    products = "streamed" if is_fp32 and cells < 40 * 40 else "winograd"
    if cells >= 24 * 24 and weights >= 128 * 128:
        yield f"{products}4"
        yield f"{products}2"
    if cells >= 100 and weights >= 256 * 512:
        yield f"{products}2"
    yield "direct"


def _fastest(modules: dict[str, CpuConv], usual: str, x: Tensor) -> str:
    evictor = torch.zeros(32 << 20)
    laps: dict[str, list[float]] = {name: [] for name in modules}
    for _ in range(9):
        for name, module in modules.items():
            # Inside a network, the input is in cache and a large kernel is not.
            if math.prod(module.layer.kernel_shape) > 100_000:
                evictor += 1
            x *= 1
            start = time.perf_counter()
            module(x)
            laps[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(times) for name, times in laps.items()}
    seconds[usual] *= 1 - _NOISE
    return min(seconds, key=seconds.__getitem__)
