"""Numba loops over channels-last maps, around and beside oneDNN's matrix products."""

from pydarknet.runtime.cpu.kernels.maps import activate, max_pool, quantize, resample
from pydarknet.runtime.cpu.kernels.product import BLOCK, WIDEST
from pydarknet.runtime.cpu.kernels.tape import Tape
from pydarknet.runtime.cpu.kernels.thin import depthwise, pointwise
from pydarknet.runtime.cpu.kernels.tiles import (
    tiles_fused,
    tiles_in,
    tiles_out,
    tiles_times_weights,
)

__all__ = [
    "BLOCK",
    "WIDEST",
    "Tape",
    "activate",
    "depthwise",
    "max_pool",
    "pointwise",
    "quantize",
    "resample",
    "tiles_fused",
    "tiles_in",
    "tiles_out",
    "tiles_times_weights",
]
