"""What each way to convolve takes, in time and in memory."""

import math
from typing import NamedTuple

import torch

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu.kernels.schemes import SCHEMES
from pydarknet.runtime.cpu.kernels.target import LANES
from pydarknet.runtime.cpu.winograd import count_tiles

# Per second on two Zen 5 cores. Only their ratios matter.
_FLOPS = 33e9 * LANES
_TRANSFORMED_VALUES = 6e9 + 0.25e9 * LANES
_MEMORY_BYTES = 32e9
_SHARED_CACHE_BYTES = 150e9
_TORCH_CALLS = 12e3
"""Each with the segments that it parts, and the routes that must then be copied."""


class Method(NamedTuple):
    """One way to convolve."""

    algorithm: str
    """torch, depthwise, direct, or one of Winograd's two: fused and streamed."""
    operand: torch.dtype = torch.float32
    scheme: str = ""

    def __str__(self) -> str:
        return f"{self.algorithm} {self.scheme} {self.operand}"


def weight_bytes(layer: Convolutional, method: Method) -> int:
    """As they are held."""
    plain = math.prod(layer.kernel_shape) * method.operand.itemsize
    return plain // 9 * len(SCHEMES[method.scheme].kernel) ** 2 if method.scheme else plain


def seconds(layer: Convolutional, method: Method) -> float:
    """An estimate, for one image."""
    if method.scheme:
        return _winograd_seconds(layer, method)
    products = _product_seconds(layer.flops(), layer, method)
    if method.algorithm == "torch":
        return 1.2 * products + 4 * layer.shape.volume / _SHARED_CACHE_BYTES + 1 / _TORCH_CALLS
    return products


def _product_seconds(flops: float, layer: Convolutional, method: Method) -> float:
    """Weights come from memory meanwhile."""
    computing = flops / _FLOPS * method.operand.itemsize / 4
    fetching = weight_bytes(layer, method) / _MEMORY_BYTES
    return max(computing, fetching) + min(computing, fetching) / 4


def _winograd_seconds(layer: Convolutional, method: Method) -> float:
    scheme = SCHEMES[method.scheme]
    filters, height, width = layer.shape
    channels = layer.inputs[0].channels
    tiles = count_tiles(method.scheme, height, width)
    inputs = tiles * scheme.side**2 * channels
    outputs = tiles * scheme.points**2 * filters
    products = _product_seconds(2 * inputs * filters, layer, method)
    if method.algorithm == "fused":
        traffic = weight_bytes(layer, method) * max(tiles / 24, 2)
    else:
        traffic = 4 * inputs * method.operand.itemsize
    return products + (inputs + outputs) / _TRANSFORMED_VALUES + traffic / _SHARED_CACHE_BYTES
