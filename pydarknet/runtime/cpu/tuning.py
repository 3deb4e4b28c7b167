"""Times ways to convolve on this machine, once, and keeps the winners in the user's cache."""

import json
import math
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from pydarknet import __version__
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import costs
from pydarknet.runtime.cpu.convolutions import KernelConv
from pydarknet.runtime.cpu.costs import Method
from pydarknet.runtime.cpu.kernels.tape import Arenas, Tape
from pydarknet.runtime.cpu.memory import empty_map
from pydarknet.runtime.portable import FoldedConv
from pydarknet.util import cache

_NOISE = 0.07
"""The share of its time by which another method must beat the cost model's choice."""


class Tuner:
    """Times rival methods for each layer at the present number of threads, and caches winners."""

    def __init__(self) -> None:
        name = f"{__version__}-{torch.__version__}-{platform.node()}-{torch.get_num_threads()}"
        self._entry = f"tuning-{name}.json"
        self._winners: dict[str, str] = {}
        self._has_news = False
        with suppress(ValueError, TypeError):
            self._winners = dict(json.loads(cache.read(cache.folder(), self._entry)))

    def winner(
        self,
        layer: Convolutional,
        dtype: torch.dtype,
        rivals: Sequence[Method],
        build: Callable[[Method], FoldedConv],
    ) -> Method:
        """The fastest rival for a layer, cached or timed now.

        The first is the cost model's choice.
        """
        methods = {str(method): method for method in rivals}
        key = f"{layer.inputs[0]} {layer.filters} {layer.describe()} {dtype} {list(methods)}"
        if self._winners.get(key) not in methods:
            modules = {name: build(method) for name, method in methods.items()}
            x = empty_map(1, *layer.inputs[0], dtype=dtype).fill_(1)
            self._winners[key] = _fastest(modules, str(rivals[0]), x)
            self._has_news = True
        return methods[self._winners[key]]

    def save(self) -> None:
        """Write new winners to the cache. If it is not writable, the next start measures again."""
        if self._has_news:
            cache.write(cache.folder(), self._entry, json.dumps(self._winners).encode())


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
    """A module as a network would call it, and the seconds of overhead that it would add there."""
    if isinstance(module, KernelConv):
        return Tape.of(lambda source: [module(source)], [x], Arenas()), 0
    return module, costs.TORCH_CALL_SECONDS
