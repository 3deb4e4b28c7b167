"""Picks an algorithm for each convolution on the CPU: by rule, or by timing them."""

import json
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from pydarknet import __version__
from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import modules as cpu
from pydarknet.runtime.cpu.int8 import Int8Conv
from pydarknet.runtime.cpu.winograd import FusedWinogradConv, StreamedWinogradConv, WinogradConv
from pydarknet.runtime.portable import FastConv
from pydarknet.util import files

ALGORITHMS: dict[str, Callable[..., FastConv]] = {
    "direct": cpu.PackedConv,
    "pointwise": cpu.PointwiseConv,
    "depthwise": cpu.DepthwiseConv,
    "fused": FusedWinogradConv,
    "winograd2": partial(WinogradConv, tile=2),
    "winograd4": partial(WinogradConv, tile=4),
    "streamed2": partial(StreamedWinogradConv, tile=2),
    "streamed4": partial(StreamedWinogradConv, tile=4),
}
_GROWTH = {"fused": 3, "winograd2": 7 / 9, "winograd4": 3, "streamed2": 7 / 9, "streamed4": 3}
"""How much larger the transforms make a kernel."""
_WORKING_BYTES = 370e6
"""Unless measuring, what live maps and that growth may take together."""


class AlgorithmSelector:
    def __init__(
        self,
        graph: Graph,
        kernels: ModuleType | None,
        ranges: dict[int, list[list[float]]],
        measure: bool,
    ) -> None:
        largest_map = 4 * max(layer.shape.volume for layer in graph.layers)
        self._room = (
            math.inf if measure else max(_WORKING_BYTES - 5 * largest_map, _WORKING_BYTES / 3)
        )
        self.kernels, self.ranges, self.measure = kernels, ranges, measure
        machine = f"{__version__}-{torch.__version__}-{platform.node()}-{torch.get_num_threads()}"
        self._path = files.cache_folder() / f"tuning-{machine}.json"
        self._winners: dict[str, str] = {}
        if measure:
            with suppress(OSError, ValueError, TypeError):
                self._winners = dict(json.loads(self._path.read_bytes()))

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> FastConv:
        parts = layer, weight, bias, dtype, self.kernels
        if layer.index in self.ranges and Int8Conv.accepts(layer) and not is_small(layer):
            return Int8Conv(*parts, self.ranges[layer.index])
        names = _applicable(layer, dtype) if self.kernels else ["direct"]
        growth = {name: _GROWTH.get(name, 0) * weight.numel() * dtype.itemsize for name in names}
        name = next(x for x in _preferred(layer, dtype) if x in names and growth[x] <= self._room)
        self._room -= growth[name]
        if self.measure and len(names) > 1:
            key = f"{layer.inputs[0]} {layer.filters} {layer.describe()} {dtype} {names}"
            if self._winners.get(key) not in names:
                ways = {name: ALGORITHMS[name](*parts) for name in names}
                self._winners[key] = _fastest(
                    ways, name, cpu.empty_map(1, *layer.inputs[0], dtype=dtype)
                )
            name = self._winners[key]
        return ALGORITHMS[name](*parts)

    def remember(self) -> None:
        if self.measure:
            with suppress(DarknetError):  # Without a cache, the next start measures again.
                files.write_text(self._path, json.dumps(self._winners, indent=1))


def is_small(layer: Convolutional) -> bool:
    """Whether calling oneDNN costs more than its lower precisions save."""
    return layer.flops() < 20e6 or layer.groups > 1


def _applicable(layer: Convolutional, dtype: torch.dtype) -> list[str]:
    names = ["direct"]
    names += ["pointwise"] * cpu.PointwiseConv.accepts(layer)
    names += ["depthwise"] * cpu.DepthwiseConv.accepts(layer)
    if WinogradConv.accepts(layer):
        # Products in bf16 would suffer from the larger transform. The fused ones are float32.
        names += ["fused", "winograd2"]
        names += ["winograd4", "streamed2", "streamed4"] * (dtype == torch.float32)
    return names


def _preferred(layer: Convolutional, dtype: torch.dtype) -> Iterator[str]:
    """What `compile=True` usually finds on Zen 5, short of holding large kernels four times."""
    channels, height, width = layer.inputs[0]
    weights, cells, is_exact = channels * layer.filters, height * width, dtype == torch.float32
    yield "depthwise"
    if is_small(layer) or (is_exact and weights <= 512 * 256):
        yield "pointwise"
    if cells >= 100 and weights <= (128 * 256 if is_exact else 64 * 128):
        yield "fused"
    products = "streamed" if is_exact and cells < 40 * 40 else "winograd"
    if cells >= 24 * 24 and weights >= 128 * 128:
        yield from (f"{products}4", f"{products}2")
    if cells >= 100 and weights >= 256 * 512:
        yield f"{products}2"
    yield "direct"


def _fastest(ways: dict[str, FastConv], usual: str, x: Tensor) -> str:
    """Another way must beat the usual one by more than noise."""
    x.fill_(1)
    evicting, laps = torch.zeros(32 << 20), {name: list[float]() for name in ways}
    for _ in range(9):
        for name, conv in ways.items():
            if math.prod(conv.layer.kernel_shape) > 100_000:
                evicting += 1  # Inside a network, the input is in cache and a large kernel is not.
            x *= 1
            start = time.perf_counter()
            conv(x)
            laps[name].append(time.perf_counter() - start)
    return min(
        laps, key=lambda name: statistics.median(laps[name]) * (0.93 if name == usual else 1)
    )
