"""Every kernel. Modules get it from `load_kernels`, since importing it takes a moment."""

from pydarknet.runtime.cpu.kernels.launch import try_launching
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
    "try_launching",
]
