"""A cost model: the time and memory that each convolution algorithm takes for a layer."""

import math
from typing import NamedTuple

import torch

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu.direct import merged_groups
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.winograd import MOST_IN_BAND, count_tiles

# Per second for one thread, fitted to layers timed on Zen 4. Only their ratios matter. The rate of
# 16 lanes lies between Zen 4's and Zen 5's, and that of 4 is scaled from 8.
_FLOPS = {4: 55e9, 8: 110e9, 16: 150e9}[LANES]
_TRANSFORMED_VALUES = 5.5e9
_SHARED_CACHE_BYTES = 200e9
"""Bytes a second of weights from the shared cache. High, since products hide most of the wait."""
_EXCHANGED_BYTES = 8e9
"""Bytes a second that one core writes and the others read."""
_PACKED_BYTES = 20e9
"""Bytes a second of weights that are packed into the shared cache."""
_MOST_FUSED_BYTES = 3 << 20
"""In training, the bytes of transformed weights up to which all are packed at once."""
_MEMORY_BYTES = 16e9
_THREADS_THAT_FILL_MEMORY = 3
FITTED_THREADS = 2
"""Methods are chosen for so many threads on any machine, so that results do not depend on those."""
TORCH_CALL_SECONDS = 80e-6
"""The overhead of one torch operator, which splits a segment and forces routes to be copied."""


class Method(NamedTuple):
    """A convolution algorithm, with its operands' type and its Winograd scheme, if any."""

    algorithm: str
    """The algorithm's name: torch, depthwise, direct, or Winograd's fused or streamed."""
    operand: torch.dtype = torch.float32
    scheme: str = ""

    def __str__(self) -> str:
        return f"{self.algorithm} {self.scheme} {self.operand}"


def weight_bytes(layer: Convolutional, method: Method) -> int:
    """Bytes of a layer's packed weights, which Winograd's transform enlarges."""
    plain = math.prod(layer.kernel_shape) * method.operand.itemsize
    return plain // 9 * len(SCHEMES[method.scheme].kernel) ** 2 if method.scheme else plain


def seconds(layer: Convolutional, method: Method, threads: int = FITTED_THREADS) -> float:
    """The estimated time that a method takes for a layer, on one image."""
    if method.scheme:
        return _winograd_seconds(layer, method, threads)
    if method.algorithm != "torch":
        zeros = merged_groups(layer) if method.algorithm == "direct" else 1
        return _product_seconds(layer.flops() * zeros, layer, method, threads)
    is_depthwise = layer.groups == layer.filters == layer.inputs[0].channels
    channels = layer.inputs[0].channels // (1 if is_depthwise else layer.groups)
    padding = 1 + -channels % 16 / channels  # oneDNN takes channels by the vector.
    products = _product_seconds(layer.flops() * padding, layer, method, threads)
    return 1.2 * products + TORCH_CALL_SECONDS


def most_fused_threads(layer: Convolutional, method: Method) -> int:
    """Up to how many threads a fused Winograd method beats its streamed form, which sums alike."""
    streamed = method._replace(algorithm="streamed")
    counts = (FITTED_THREADS << doublings for doublings in range(1, 8))
    wins = [n for n in counts if seconds(layer, method, n) < seconds(layer, streamed, n)]
    return max(wins, default=FITTED_THREADS)


def _product_seconds(flops: float, layer: Convolutional, method: Method, threads: int) -> float:
    """The time of a matrix product, which overlaps with fetching its weights from memory."""
    computing = flops / _FLOPS / threads * method.operand.itemsize / 4
    fetching = weight_bytes(layer, method) / _MEMORY_BYTES / min(threads, _THREADS_THAT_FILL_MEMORY)
    return max(computing, fetching) + min(computing, fetching) / 6


def _winograd_seconds(layer: Convolutional, method: Method, threads: int) -> float:
    scheme = SCHEMES[method.scheme]
    filters, height, width = layer.shape
    tiles = count_tiles(method.scheme, height, width)
    inputs = tiles * scheme.side**2 * layer.inputs[0].channels
    outputs = tiles * scheme.points**2 * filters
    if method.algorithm == "fused":
        own_tiles = tiles / threads
        traffic = weight_bytes(layer, method) * math.ceil(own_tiles / 24) / _SHARED_CACHE_BYTES
    else:
        own_tiles = tiles
        traffic = inputs * method.operand.itemsize / _EXCHANGED_BYTES / threads
    padding = 1 + 1.5 / own_tiles  # The last block is seldom full.
    products = _product_seconds(2 * inputs * filters * padding, layer, method, threads)
    return products + (inputs + outputs) / _TRANSFORMED_VALUES / threads + traffic


def training_seconds(layer: Convolutional, method: Method, images: int) -> float:
    """One thread's estimated time for a mini-batch, with the weights packed anew for it."""
    rate = _FLOPS * 4 / method.operand.itemsize
    packed = weight_bytes(layer, method)
    if not method.scheme:
        return images * layer.flops() / rate + packed / _PACKED_BYTES
    if method.algorithm == "fused" and packed > _MOST_FUSED_BYTES:
        return math.inf
    scheme = SCHEMES[method.scheme]
    filters, height, width = layer.shape
    tiles = images * count_tiles(method.scheme, height, width)
    inputs = tiles * scheme.side**2 * layer.inputs[0].channels
    outputs = tiles * scheme.points**2 * filters
    packings = 1 if method.algorithm == "fused" else math.ceil(tiles / MOST_IN_BAND)
    transforming = (inputs + outputs) / _TRANSFORMED_VALUES
    return 2 * inputs * filters / rate + transforming + packings * packed / _PACKED_BYTES
