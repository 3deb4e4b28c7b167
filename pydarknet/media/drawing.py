"""Boxes and labels on a picture, legible at any size."""

import colorsys
import functools
import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pydarknet.errors import DarknetError
from pydarknet.media import images
from pydarknet.util import files

Colour = tuple[int, int, int]
_MOST_LABELS = 500
_MARK = b"Drawn by pydarknet"


def colour(class_id: int) -> Colour:
    """Bright, and far from its neighbours on the hue circle."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + class_id * 0.618034) % 1, 0.7, 1)
    return int(255 * blue), int(255 * green), int(255 * red)


def draw(
    canvas: np.ndarray, boxes: np.ndarray, labels: Sequence[str], colours: Sequence[Colour]
) -> np.ndarray:
    """Draw in place. Earlier boxes go on top, and labels step aside for earlier ones."""
    height, width = canvas.shape[:2]
    text_size = max(11, round((width + height) / 90))
    corners = np.nan_to_num(boxes).clip(0, [width - 1, height - 1] * 2).round().astype(int).tolist()
    for (left, top, right, bottom), ink in zip(corners[::-1], colours[::-1], strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), ink, max(1, text_size // 7))
    taken = np.zeros((height, width), bool)
    for (left, top, _, bottom), label, ink in zip(
        corners[:_MOST_LABELS], labels, colours, strict=False
    ):
        tag = _tag(label, text_size, ink)[:height, :width]
        tall, wide = tag.shape[:2]
        x = min(left, width - wide)
        for y in (top - tall, top, top + tall, bottom - tall, bottom):
            spot = np.s_[max(y, 0) : y + tall, x : x + wide]
            if 0 <= y <= height - tall and not taken[spot].any():
                canvas[spot], taken[spot] = tag, True
                break
    return canvas


@functools.lru_cache(512)
def _tag(text: str, size: int, background: Colour) -> np.ndarray:
    text, font = text.encode("utf-8", "replace").decode().replace("\n", " ")[:200], _font(size)
    tag = Image.new("RGB", (round(font.getlength(text) + size / 2), round(size * 1.3)), background)
    ImageDraw.Draw(tag).text((size / 4, tag.height / 2), text, (0, 0, 0), font, "lm")
    return np.asarray(tag)


@functools.lru_cache(8)
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, found without the half second that importing it takes."""
    package = importlib.util.find_spec("matplotlib")
    assert package and package.origin
    path = Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def save(path: files.PathLike, pixels: np.ndarray) -> None:
    """Write BGR pixels in the format of the suffix."""
    kind = Image.registered_extensions().get(Path(path).suffix.lower())
    if kind not in images.FORMATS:
        raise DarknetError(f"{path} needs a picture's suffix, such as .jpg or .png.")
    # Given a file, Pillow does not notice a write that stops short.
    to_pillow(pixels).save(buffer := io.BytesIO(), kind, quality=92, comment=_MARK)
    files.write_bytes(path, buffer.getvalue())


def is_drawing(path: Path) -> bool:
    """Whether `save` wrote this JPEG, so that replacing it loses nothing of the user's."""
    return path.is_file() and _MARK in files.first_bytes(path)
