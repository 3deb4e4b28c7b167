"""Feature maps in the channels-last layout that kernels assume, and the allocator's settings."""

import ctypes
import functools
import platform
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_CPU = torch.device("cpu")
CACHE_LINE = 64
LARGEST_REUSED_MAP = 24 << 20
"""The bytes up to which glibc reuses a freed map. Larger ones it page-faults in anew."""
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def empty_map(*shape: int, dtype: torch.dtype) -> Tensor:
    """An uninitialised channels-last map, of an NCHW shape."""
    return torch.empty(shape, dtype=dtype, device=_CPU, memory_format=torch.channels_last)


def long_lived(size: int) -> Tensor:
    """Allocate zeroed bytes, aligned to a cache line. Unlike torch, NumPy asks for huge pages."""
    values = np.zeros(size + CACHE_LINE, np.uint8)
    start = -values.ctypes.data % CACHE_LINE
    return torch.from_numpy(values[start : start + size])


def dense(x: Tensor) -> Tensor:
    """A map as a contiguous channels-last tensor, copied only if it is not one already."""
    return x.contiguous(memory_format=torch.channels_last)


def pitch_of(x: Tensor) -> int:
    """A map's stride between pixels, or 0 unless it is a channel slice of a channels-last map."""
    images, channels, height, width = x.shape
    spans = [(3, width, 1), (2, height, width), (0, images, height * width)]
    pitches = {x.stride(axis) / pixels for axis, length, pixels in spans if length > 1}
    pitch = min(pitches, default=channels)
    is_regular = len(pitches) <= 1 and pitch >= channels and pitch % 1 == 0
    return int(pitch) if is_regular and (channels == 1 or x.stride(1) == 1) else 0


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Have glibc reuse freed maps, for the whole process and for good.

    It saves a sixth of the time where maps are large, and is not for anywhere else.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        glibc.mallopt(_M_MMAP_MAX, 0)


def return_freed_memory() -> None:
    """Have glibc hand the memory that is free at this moment back to the system."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def reserve(size: int) -> None:
    """Have glibc serve the next `size` bytes from huge pages, and keep all that is freed.

    That saves a fifth of a training step. `keep_freed_memory` sets a limit again.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)
        glibc.mallopt(_M_MMAP_MAX, 0)
        with suppress(MemoryError):
            np.empty(size, np.uint8)  # NumPy asks for huge pages, and none is touched yet.
