"""Picks an algorithm for each convolution on the CPU: by rule, or by timing them."""

import json
import math
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from pydarknet import __version__, files
from pydarknet.errors import DarknetError
from pydarknet.layers.convolution import Convolutional
from pydarknet.runtime import cpu
from pydarknet.runtime.folded import FastConv


class Chooser:
    def __init__(
        self, kernels: ModuleType | None, ranges: dict[int, list[list[float]]], measure: bool
    ) -> None:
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
        ways: dict[str, Callable[[], FastConv]] = {"direct": partial(cpu.PackedConv, *parts)}
        if self.kernels and layer.index in self.ranges and cpu.Int8Conv.accepts(layer):
            return cpu.Int8Conv(*parts, self.ranges[layer.index])
        if self.kernels and cpu.WinogradConv.accepts(layer):
            ways["winograd2"] = partial(cpu.WinogradConv, *parts, tile=2)
            if dtype == torch.float32:  # The larger transform magnifies bf16's rounding.
                ways["winograd4"] = partial(cpu.WinogradConv, *parts, tile=4)
        if len(ways) == 1 or not self.measure:
            return ways[_by_rule(layer, dtype) if len(ways) > 1 else "direct"]()
        key = f"{layer.inputs[0]} {layer.filters} {layer.describe()} {dtype}"
        if self._winners.get(key) not in ways:
            built = {name: build() for name, build in ways.items()}
            self._winners[key] = _fastest(built, cpu.empty_map(1, *layer.inputs[0], dtype=dtype))
        return ways[self._winners[key]]()

    def remember(self) -> None:
        if self.measure:
            with suppress(DarknetError):  # Without a cache, the next start measures again.
                files.write_text(self._path, json.dumps(self._winners, indent=1))


def _by_rule(layer: Convolutional, dtype: torch.dtype) -> str:
    """What `compile=True` usually finds on Zen 5, short of holding large kernels four times."""
    channels, height, width = layer.inputs[0]
    weights, cells = channels * layer.filters, height * width
    if dtype != torch.float32:
        return "winograd2" if channels >= 128 and cells >= 26 * 26 else "direct"
    if weights >= 32 * 64 and cells >= 24 * 24:
        return "winograd4"
    return "winograd2" if weights >= 256 * 512 and cells >= 100 else "direct"


def _fastest(ways: dict[str, FastConv], x: Tensor) -> str:
    x.fill_(1)
    evicting, best = torch.zeros(16 << 20), dict.fromkeys(ways, math.inf)
    for _ in range(7):
        for name, conv in ways.items():
            evicting += 1  # Inside a network, the input is in cache and the kernel is not.
            x *= 1
            start = time.perf_counter()
            conv(x)
            best[name] = min(best[name], time.perf_counter() - start)
    return min(best, key=best.__getitem__)
