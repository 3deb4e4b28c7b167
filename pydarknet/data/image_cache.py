"""A size-limited cache of decoded training images, shared between the loader's processes."""

import ctypes
import math
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.heap import Arena
from typing import NamedTuple

import cv2
import numpy as np

from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.media import images
from pydarknet.model.layers import Size
from pydarknet.model.levels import Levels

_REDUCTIONS = np.array([1, 2, 4, 8])
_OVERSAMPLING = 2
"""A JPEG is never decoded at less than this many times the resolution that is needed."""
_HEADER_BYTES = 4
"""Bytes reserved before each cached image for its mean colour."""
_MFD_CLOEXEC = 1


class Decoded(NamedTuple):
    """A decoded image and its mean colour. `reduction` (1, 2, 4 or 8) is how much it was shrunk."""

    pixels: np.ndarray
    reduction: int
    mean_colour: np.ndarray


class Memory:
    """A zeroed buffer that takes RAM only once written. If `shared`, child processes see it too."""

    def __init__(self, size: int, shared: bool) -> None:
        self._block: Arena | np.ndarray = np.zeros(size, np.uint8)
        if shared and size:
            with suppress(OSError):  # Each process then has its own.
                self._block = _shared_arena(size)

    @property
    def is_shared(self) -> bool:
        """Whether the buffer is in shared memory, which can fail even if it was asked for."""
        return isinstance(self._block, Arena)

    def bytes(self) -> np.ndarray:
        """The buffer as a writable uint8 array, without a copy."""
        if isinstance(self._block, Arena):
            return np.frombuffer(self._block.buffer, np.uint8)
        return self._block


def _shared_arena(size: int) -> Arena:
    """Allocate shared memory, on Linux with a memfd and not in /dev/shm.

    Overrunning a container's 64 MB there would end in a bus error.
    """
    if sys.platform != "linux":
        return Arena(size)
    with ExitStack() as stack:
        descriptor = _memory_file()
        stack.callback(os.close, descriptor)
        os.ftruncate(descriptor, size)
        arena = Arena(size, descriptor)
        weakref.finalize(arena, stack.pop_all().close)
    return arena


def _memory_file() -> int:
    """Open a memfd. Pythons that were built for an old glibc have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"pydarknet", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


class ImageCache:
    """Caches decoded training images in at most `most_bytes`, and decodes the rest on each read.

    Each image has a fixed offset or none at each reduction, so processes need no lock.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        channels: int,
        levels: Levels | None,
        usual_size: Size,
        most_bytes: int,
        shared: bool,
    ) -> None:
        self._samples = samples
        self._channels = channels
        self._levels = levels
        sizes = np.array([sample.size for sample in samples]).reshape(-1, 2)
        reduced = np.ceil(sizes[:, None] / _REDUCTIONS[:, None]).astype(np.int64)
        lengths = _HEADER_BYTES + channels * reduced.prod(2)

        # Room goes first to the reduction that each image will mostly be asked for.
        zooms = (sizes / usual_size).min(1).tolist()
        usual = np.array([self._reduction(n, zoom) for n, zoom in enumerate(zooms)])[:, None]
        most = np.array([self._reduction(n, 2 * zoom) for n, zoom in enumerate(zooms)])[:, None]
        lengths[most < _REDUCTIONS] = 0
        order = np.argsort(usual != _REDUCTIONS, axis=None, kind="stable")
        stops = np.empty(lengths.size, np.int64)
        stops[order] = lengths.ravel()[order].cumsum()
        stops = stops.reshape(lengths.shape)
        has_place = (lengths > 0) & (stops <= most_bytes)
        self._starts = np.where(has_place, stops - lengths, -1)
        self._memory = Memory(int(stops[has_place].max(initial=0)), shared)
        self._is_filled = Memory(lengths.size, self._memory.is_shared)

    def read(self, number: int, zoom: float) -> Decoded:
        """Return image `number`, decoded finely enough to be shrunk `zoom` times.

        The pixels may be the cache's own, so callers must not change them.
        """
        reduction = self._reduction(number, zoom)
        slot = number, _REDUCTIONS.searchsorted(reduction)
        start = self._starts[slot]
        if start < 0:
            return self._decode(number, reduction)
        shape = self._shape(number, reduction)
        place = self._memory.bytes()[start : start + _HEADER_BYTES + math.prod(shape)]
        header = place[:_HEADER_BYTES]
        pixels = place[_HEADER_BYTES:].reshape(shape)
        is_filled = self._is_filled.bytes().reshape(self._starts.shape)
        if not is_filled[slot]:
            decoded = self._decode(number, reduction)
            pixels[:] = decoded.pixels
            header[: self._channels] = decoded.mean_colour
            is_filled[slot] = 1
        return Decoded(pixels, reduction, header[: self._channels])

    def _reduction(self, number: int, zoom: float) -> int:
        if not self._samples[number].is_jpeg:
            return 1
        return next((n for n in (8, 4, 2) if _OVERSAMPLING * n <= zoom), 1)

    def _shape(self, number: int, reduction: int) -> tuple[int, int, int]:
        width, height = self._samples[number].size
        return math.ceil(height / reduction), math.ceil(width / reduction), self._channels

    def _decode(self, number: int, reduction: int) -> Decoded:
        path = self._samples[number].path
        pixels = images.read(path, self._channels, self._levels, reduction)
        if pixels.shape != self._shape(number, reduction):
            raise DarknetError(f"{path} has changed its size since the run began.")
        step = max(len(pixels) // 256, 1)  # Averaging all rows costs as much as augmenting.
        mean = np.round(cv2.mean(pixels[::step])[: self._channels]).astype(np.uint8)
        return Decoded(pixels, reduction, mean)
