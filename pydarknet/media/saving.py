"""Saving annotated images with a mark in their metadata, which tells them from users' own files."""

import hashlib
import io
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from pydarknet.errors import DarknetError
from pydarknet.media import images, video
from pydarknet.util import files, writing
from pydarknet.util.replacing import Rule

MARK = "Drawn by pydarknet"
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "GIF")
LONGEST_SIDES = {"JPEG": 65_500, "WEBP": 16_383, "GIF": 65_535}


def mark_for(source: files.PathLike | None) -> str:
    """The metadata text that marks a drawing as pydarknet's, with a hash of its source's path."""
    if source is None:
        return MARK
    digest = hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest()
    return f"{MARK} from {digest[:16]}"


def mark_of(path: Path) -> str | None:
    """The mark in an image or video that pydarknet drew, or None for any other file."""
    suffix = path.suffix.lower()
    with suppress(DarknetError):
        if suffix in video.SUFFIXES:
            text = video.comment_of(path).encode("utf-8", "replace")
        else:
            text = files.first_bytes(path)
            if not text.startswith((b"\xff\xd8", b"\x89PNG")):
                text += files.last_bytes(path)
        if match := re.search(rf"{MARK}( from [0-9a-f]{{16}})?".encode(), text):
            return match[0].decode()
    return None


DRAWING = Rule(
    lambda path: mark_of(path) is not None, "is not one of our drawings. Choose another name."
)
"""The overwrite rule for images, charts and videos: replace only files with pydarknet's mark."""


def save(path: files.PathLike, pixels: np.ndarray, mark: str = MARK) -> None:
    """Save BGR pixels with a mark, in the format of the path's suffix. Replaces only a drawing."""
    kind = Image.registered_extensions().get(Path(path).suffix.lower())
    if kind not in _FORMATS:
        raise DarknetError(f"{path} needs a picture's suffix, such as .jpg or .png.")
    side = max(images.size_of(pixels))
    if side > LONGEST_SIDES.get(kind, side):
        raise DarknetError(f"Cannot write {path}: a {kind} cannot have a side of {side:,} pixels.")
    writing.write_bytes(path, encode(pixels, kind, mark), DRAWING)


def encode(pixels: np.ndarray, kind: str, mark: str | None = None) -> bytes:
    """Encode grey or BGR pixels in the Pillow format `kind`, such as "JPEG", with any `mark`."""
    is_grey = pixels.shape[2] == 1
    picture = Image.fromarray(pixels[..., 0] if is_grey else images.swap_red_and_blue(pixels))
    buffer = io.BytesIO()  # Given a file, Pillow does not notice a write that stops short.
    if kind == "JPEG":
        picture.save(buffer, kind, quality=92, comment=mark)
    elif kind == "PNG":
        text = PngImagePlugin.PngInfo()
        if mark:
            text.add_text("Comment", mark)
        picture.save(buffer, kind, pnginfo=text)
    else:
        picture.save(buffer, kind, **({"quality": 92} if kind in ("WEBP", "AVIF") else {}))
        buffer.seek(0, io.SEEK_END)
        buffer.write(_trailer(mark))
    return buffer.getvalue()


def _trailer(mark: str | None) -> bytes:
    """The mark as bytes to append to a file.

    Decoders ignore them; in AVIF they are a `free` box.
    """
    return (8 + len(mark)).to_bytes(4, "big") + b"free" + mark.encode() if mark else b""
