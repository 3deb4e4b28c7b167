"""Fitting an image to the network as Darknet does, and mapping boxes back."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.media.images import rgb_order
from pydarknet.model.layers import Size

Taps = tuple[Tensor, Tensor, Tensor]


class Fit(NamedTuple):
    """An image resized to `inner`, centred on a canvas of `size` and cropped to it."""

    inner: Size
    size: Size

    @classmethod
    def stretch(cls, source: Size, size: Size) -> "Fit":
        return cls(size, size)

    @classmethod
    def letterbox(cls, source: Size, size: Size) -> "Fit":
        (w, h), (width, height) = source, size
        if width * h < height * w:
            return cls((width, max(h * width // w, 1)), size)
        return cls((max(w * height // h, 1), height), size)

    @classmethod
    def crop(cls, source: Size, size: Size) -> "Fit":
        """A classifier's view: the image covers the canvas."""
        (w, h), (width, height) = source, size
        if width * h > height * w:
            return cls((width, h * width // w), size)
        return cls((w * height // h, height), size)

    def zoom(self) -> tuple[float, float]:
        """The canvas's sides in units of the image's. They share their centre."""
        return self.size[0] / self.inner[0], self.size[1] / self.inner[1]


def restore(boxes: Tensor, images: Tensor, fits: Sequence[Fit]) -> Tensor:
    """Centred boxes in fractions of the canvas, as fractions of the image that each is from."""
    if all(fit.inner == fit.size for fit in fits):
        return boxes
    zoom = boxes.new_tensor([fit.zoom() for fit in fits])[images]
    return torch.cat([(boxes[:, :2] - 0.5) * zoom + 0.5, boxes[:, 2:] * zoom], 1)


@functools.lru_cache(256)
def taps(source: int, inner: int, canvas: int) -> Taps:
    """For each visible pixel along an axis: two source pixels, and the weight of the second.

    Corners are aligned, there is no antialiasing, and the arithmetic is Darknet's float32.
    """
    first = max(inner - canvas, 0) // 2
    step = np.float32(source - 1) / np.float32(max(inner - 1, 1))
    places = torch.from_numpy(np.arange(first, first + min(inner, canvas), dtype=np.float32) * step)
    before = places.long().clamp(max=source - 1)
    return before, (before + 1).clamp(max=source - 1), places - before


def network_input(
    images: Sequence[np.ndarray],
    fits: Sequence[Fit],
    device: torch.device,
    kernels: ModuleType | None = None,
) -> Tensor:
    """A channels-last batch of RGB in 0..1, from pixels in OpenCV's layout."""
    width, height = fits[0].size
    batch = torch.empty(
        len(images), height, width, images[0].shape[2], dtype=torch.float32, device=device
    )
    for canvas, pixels, fit in zip(batch, images, fits, strict=True):
        rows = taps(pixels.shape[0], fit.inner[1], height)
        columns = taps(pixels.shape[1], fit.inner[0], width)
        top, left = (height - len(rows[0])) // 2, (width - len(columns[0])) // 2
        if fit.inner != fit.size:
            canvas.fill_(0.5)
        window = canvas[top : top + len(rows[0]), left : left + len(columns[0])]
        if kernels:
            pixels = np.ascontiguousarray(pixels, np.uint8)
            source = pixels.ctypes.data, pixels[0].size, pixels.shape[2]
            steps = *rows, window.shape[0], *columns, window.shape[1]
            kernels.resample(*source, *steps, window, window.stride(0), scratch=source[1] + 32)
        else:
            window.copy_(_resample(pixels, rows, columns, device))
    return batch.permute(0, 3, 1, 2)


def _resample(pixels: np.ndarray, rows: Taps, columns: Taps, device: torch.device) -> Tensor:
    def upload(tensor: Tensor) -> Tensor:
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
            device, non_blocking=True
        )

    # Only the rows in use travel, so a large photo costs little more than a small one.
    lines = upload(torch.from_numpy(pixels[torch.stack(rows[:2]).numpy()]))
    left, right, across = map(upload, columns)
    upper, lower = torch.lerp(
        lines[:, :, left].float(), lines[:, :, right].float(), across[:, None]
    )
    blended = torch.lerp(upper, lower, upload(rows[2])[:, None, None])
    return blended[..., rgb_order(pixels.shape[2])] / 255
