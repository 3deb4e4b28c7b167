"""Maps in the layout that the kernels assume, and the allocator behind them."""

import ctypes
import functools
import platform

import torch
from torch import Tensor

_CPU = torch.device("cpu")
LARGEST_REUSED_MAP = 24 << 20
"""Left to itself, glibc reuses maps up to about this size. Larger ones it faults in anew."""
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def empty_map(*shape: int, dtype: torch.dtype) -> Tensor:
    """An NCHW map whose channels lie together in memory."""
    return torch.empty(shape, dtype=dtype, device=_CPU, memory_format=torch.channels_last)


def dense(x: Tensor) -> Tensor:
    """The map in that layout, with no gaps."""
    return x.contiguous(memory_format=torch.channels_last)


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
    """Hand what is free at this moment back to the system."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
