"""Every kernel. Modules get it from `load_kernels`, since importing it takes a moment."""

from pydarknet.runtime.cpu.kernels.direct import (
    RUN,
    depthwise,
    inverted_residual,
    pointwise,
    windowed,
)
from pydarknet.runtime.cpu.kernels.launch import recording
from pydarknet.runtime.cpu.kernels.maps import activate, max_pool, quantize, repeat, resample
from pydarknet.runtime.cpu.kernels.product import BLOCK, WIDEST
from pydarknet.runtime.cpu.kernels.tape import Arenas, Tape
from pydarknet.runtime.cpu.kernels.tiles import (
    PATCH,
    tiles_fused,
    tiles_in,
    tiles_out,
    tiles_times_weights,
)

__all__ = [
    "BLOCK",
    "PATCH",
    "RUN",
    "WIDEST",
    "Arenas",
    "Tape",
    "activate",
    "depthwise",
    "inverted_residual",
    "max_pool",
    "pointwise",
    "quantize",
    "recording",
    "repeat",
    "resample",
    "tiles_fused",
    "tiles_in",
    "tiles_out",
    "tiles_times_weights",
    "windowed",
]
