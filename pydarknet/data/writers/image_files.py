"""Image files that every tool reads alike: upright 8-bit JPEG and PNG.

C Darknet finds no labels for most other suffixes, and tools disagree on EXIF orientation.
"""

import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from pydarknet.media import images, jpeg, saving
from pydarknet.model.levels import Levels
from pydarknet.util import files, limits

_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}
"""By Pillow's name for the format. An MPO is a camera's JPEG with a preview after it."""
_PNG_DEPTH_OFFSET = 24


class ImageFile(NamedTuple):
    """The contents of an image file, and the suffix that suits them."""

    data: bytes
    suffix: str
    is_copy: bool = False
    """Whether these are the bytes of the source's file."""

    @classmethod
    def of_pixels(cls, pixels: np.ndarray, lossless: bool = False) -> "ImageFile":
        """Encode grey, BGR or BGRA pixels as a JPEG, or as a PNG where that is needed."""
        is_long = max(pixels.shape) > saving.LONGEST_SIDES["JPEG"]
        kind = "PNG" if lossless or is_long else "JPEG"
        return cls(saving.encode(pixels, kind), _SUFFIXES[kind])

    @classmethod
    def of_file(cls, path: Path, levels: Levels | None) -> "ImageFile":
        """A file's own bytes if they are portable, or else its pixels as pydarknet sees them."""
        data = files.read_bytes(path, limits.IMAGE_BYTES)
        if suffix := _suffix_if_portable(data):
            return cls(data, suffix, is_copy=True)
        pixels = images.decode(data, path, alpha=True, levels=levels)
        return cls.of_pixels(np.atleast_3d(pixels), lossless=not jpeg.is_jpeg(data))


def _suffix_if_portable(data: bytes) -> str | None:
    if saving.MARK.encode() in data:  # A reader of folders would skip it as one of our drawings.
        return None
    with suppress(Exception), Image.open(io.BytesIO(data)) as image:  # Pillow raises many types.
        is_deep = image.format == "PNG" and data[_PNG_DEPTH_OFFSET] > 8
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
        is_unfinished = jpeg.is_jpeg(data) and jpeg.finished(data) != data
        if not (is_deep or is_turned or is_unfinished or image.mode == "CMYK"):
            return _SUFFIXES.get(str(image.format))
    return None
