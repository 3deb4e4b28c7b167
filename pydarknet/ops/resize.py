"""Fitting images to the network as Darknet does, and mapping boxes back."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.model.info import ModelInfo
from pydarknet.model.layers import Shape, Size
from pydarknet.model.layers.arrays import Array, library

CANVAS_GREY = 0.5


class Taps(NamedTuple):
    """Bilinear taps along an axis: each pixel's two source pixels, and the second's weight."""

    before: np.ndarray
    after: np.ndarray
    weight: np.ndarray
    span: slice
    """Where the visible pixels lie on the canvas."""


class Fit(NamedTuple):
    """How an image is placed on the network's input, the canvas.

    An image of size `source` is resized to `inner`, centred on `canvas` and cropped to it.
    """

    source: Size
    inner: Size
    canvas: Size

    @classmethod
    def stretch(cls, source: Size, canvas: Size) -> "Fit":
        """Stretch the image to fill the canvas, ignoring its aspect ratio."""
        return cls(source, canvas, canvas)

    @classmethod
    def letterbox(cls, source: Size, canvas: Size) -> "Fit":
        """Scale the image to fit inside the canvas, keeping its aspect ratio."""
        w, h = source
        width, height = canvas
        if width * h < height * w:
            return cls(source, (width, max(h * width // w, 1)), canvas)
        return cls(source, (max(w * height // h, 1), height), canvas)

    @classmethod
    def crop(cls, source: Size, canvas: Size) -> "Fit":
        """Scale the image to cover the canvas and crop its centre, as for a classifier."""
        w, h = source
        width, height = canvas
        if width * h > height * w:
            return cls(source, (width, h * width // w), canvas)
        return cls(source, (w * height // h, height), canvas)

    @property
    def zoom(self) -> tuple[float, float]:
        """The canvas's width and height divided by those of the resized image."""
        return self.canvas[0] / self.inner[0], self.canvas[1] / self.inner[1]

    @property
    def columns(self) -> Taps:
        """The horizontal interpolation taps, one for each visible column."""
        return _taps(self.source[0], self.inner[0], self.canvas[0])

    @property
    def rows(self) -> Taps:
        """The vertical interpolation taps, one for each visible row."""
        return _taps(self.source[1], self.inner[1], self.canvas[1])


@functools.lru_cache(256)
def _taps(source: int, inner: int, canvas: int) -> Taps:
    """Bilinear taps along one axis, as in Darknet: aligned corners, no antialiasing, float32."""
    visible = min(inner, canvas)
    first = (inner - visible) // 2
    step = np.float32(source - 1) / np.float32(max(inner - 1, 1))
    places = np.arange(first, first + visible, dtype=np.float32) * step
    before = np.minimum(places.astype(np.int64), source - 1)
    after = np.minimum(before + 1, source - 1)
    start = (canvas - visible) // 2
    return Taps(before, after, places - before.astype(np.float32), slice(start, start + visible))


def restore(boxes: np.ndarray, images: np.ndarray, fits: Sequence[Fit]) -> np.ndarray:
    """Map centred boxes from fractions of the network's input to fractions of their images."""
    if all(fit.inner == fit.canvas for fit in fits):
        return boxes
    zoom = np.array([fit.zoom for fit in fits], np.float32)[images]
    centres = (boxes[:, :2] - 0.5) * zoom + 0.5
    return np.hstack([centres, boxes[:, 2:] * zoom])


def fit_for(info: ModelInfo, source: Size) -> Fit:
    """Where an image goes on a model's input: a classifier crops, a detector stretches or pads."""
    if not info.is_detector:
        return Fit.crop(source, info.size)
    return Fit.letterbox(source, info.size) if info.letterbox else Fit.stretch(source, info.size)


class _Table(NamedTuple):
    """An image's taps as a packed batch holds them: each canvas row's, and then each column's."""

    used_rows: np.ndarray
    """The source rows that any tap reads. Only they are packed."""
    places: np.ndarray
    """The taps' two pixels, counted along the packed rows. A row's and a column's add up."""
    weights: np.ndarray
    """The weight of each tap's second pixel, or -1 on the canvas where no image is."""


@functools.lru_cache(256)
def _table(fit: Fit) -> _Table:
    width, height = fit.canvas
    down, across = fit.rows, fit.columns
    used_rows = np.union1d(down.before, down.after)
    places = np.zeros((2, height + width), np.int64)
    weights = np.full(height + width, -1, np.float32)
    row_numbers = used_rows.searchsorted([down.before, down.after])
    places[:, :height][:, down.span] = row_numbers * fit.source[0]
    weights[:height][down.span] = down.weight
    places[:, height:][:, across.span] = across.before, across.after
    weights[height:][across.span] = across.weight
    return _Table(used_rows, places, weights)


class PackedBatch(NamedTuple):
    """The layout of a batch as one run of bytes, so that it goes to a device in one copy.

    First come the taps of every canvas row and column, then the source rows that they use. So a
    large photo costs little more than a small one, and the shapes on the device never change.
    """

    slots: int
    """How many images there is room for. Spare slots come out grey."""
    canvas: Shape

    def pack(
        self, images: Sequence[np.ndarray], fits: Sequence[Fit], pinned: bool = False
    ) -> Tensor:
        """Pack images in OpenCV's layout, with their interpolation taps, into one uint8 tensor."""
        channels, height, _ = self.canvas
        tables = list(map(_table, fits))
        counts = [len(x.used_rows) * fit.source[0] for x, fit in zip(tables, fits, strict=True)]
        length = self._header_bytes + channels * sum(counts)
        packed = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        places, weights, pixels = self._parts(packed.numpy())
        places[len(images) :] = 0
        weights[len(images) :] = -1

        start = 0
        for slot, (image, table) in enumerate(zip(images, tables, strict=True)):
            stop = start + counts[slot]
            target = pixels[start:stop].reshape(len(table.used_rows), -1, channels)
            image.take(table.used_rows, axis=0, out=target, mode="clip")
            places[slot] = table.places
            places[slot, :, :height] += start
            weights[slot] = table.weights
            start = stop
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        """Resize packed images into a channels-last RGB batch in 0..1. Spare bytes are ignored."""
        channels, height, width = self.canvas
        places, weights, pixels = self._parts(packed)
        rows, columns = places.split([height, width], 2)
        down, across = weights.split([height, width], 1)
        down = down[:, :, None, None]
        across = across[:, None, :, None]

        # As image, upper or lower, left or right, row, column.
        corners = rows[:, :, None, :, None] + columns[:, None, :, None, :]
        values = pixels.index_select(0, corners.flatten()).view(*corners.shape, channels).float()
        lines = torch.lerp(values[:, :, 0], values[:, :, 1], across[:, None])
        blended = torch.lerp(lines[:, 0], lines[:, 1], down) / 255
        batch = torch.where((down >= 0) & (across >= 0), blended, CANVAS_GREY)
        if channels > 1:
            batch = torch.cat([batch[..., :3].flip(3), batch[..., 3:]], 3)
        return batch.permute(0, 3, 1, 2)

    @property
    def _taps(self) -> int:
        return self.slots * (self.canvas.height + self.canvas.width)

    @property
    def _header_bytes(self) -> int:
        """The size of the tap tables. Each tap has two 8-byte indices and a 4-byte weight."""
        return 20 * self._taps

    def _parts(self, packed: Array) -> tuple[Array, Array, Array]:
        channels = self.canvas.channels
        places = packed[: 16 * self._taps].view(library(packed).int64)
        weights = packed[16 * self._taps : self._header_bytes].view(library(packed).float32)
        pixels = packed[self._header_bytes :]
        pixels = pixels[: len(pixels) - len(pixels) % channels].reshape(-1, channels)
        return places.reshape(self.slots, 2, -1), weights.reshape(self.slots, -1), pixels


def network_input(images: Sequence[np.ndarray], fits: Sequence[Fit]) -> Tensor:
    """Resize images in OpenCV's layout into a channels-last CPU batch of RGB in 0..1."""
    width, height = fits[0].canvas
    layout = PackedBatch(len(images), Shape(images[0].shape[2], height, width))
    return layout.unpack(layout.pack(images, fits))
