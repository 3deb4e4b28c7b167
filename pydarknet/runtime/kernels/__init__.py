"""Numba loops over channels-last maps, around and beside oneDNN's matrix products."""

from pydarknet.runtime.kernels.maps import activate, max_pool, quantize, resample
from pydarknet.runtime.kernels.product import BLOCK, WIDEST
from pydarknet.runtime.kernels.tape import Tape
from pydarknet.runtime.kernels.thin import depthwise, pointwise
from pydarknet.runtime.kernels.winograd import tiles_fused, tiles_in, tiles_out, tiles_times_weights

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
