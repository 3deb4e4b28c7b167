"""Drawing boxes, labels and heat maps on an image, legibly at any size."""

import colorsys
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pydarknet.media.images import size_of
from pydarknet.ops.boxes import clip, pixel_windows, sides
from pydarknet.util.fonts import Lettering

Colour = tuple[int, int, int]
"""Blue, green and red."""
_BLACK = (0, 0, 0)
_MOST_LABELS = 500
_LONGEST_LABEL = 200
_BLUR_MARGIN = 0.15
"""The share of a box's size that is blurred beyond each edge, since a box may cut off a head."""
_HEAT_OPACITY = 0.7
_MOST_CELLS = 4
_LEAST_CELL = 12
"""A blurred box keeps at most so many colours along a side, each for so many pixels or more."""


def colour(class_id: int) -> Colour:
    """A class's bright BGR colour, far in hue from those of neighbouring class ids."""
    red, green, blue = colorsys.hsv_to_rgb((0.86 + class_id * 0.618034) % 1, 0.6, 1)
    return int(255 * blue), int(255 * green), int(255 * red)


def draw(
    canvas: np.ndarray,
    boxes: np.ndarray,
    labels: Sequence[Lettering],
    colours: Sequence[Colour],
    thickness: int | None = None,
) -> np.ndarray:
    """Draw labelled boxes on `canvas`, in place.

    Earlier boxes go on top, and labels never overlap.
    """
    width, height = size_of(canvas)
    text_size = max(11, round((width + height) / 80))
    thickness = thickness or max(2, round(text_size / 6))
    inside = clip(np.nan_to_num(boxes), (0, 0, width - 1, height - 1))
    corners = inside.round().astype(int).tolist()
    for (left, top, right, bottom), ink in zip(corners[::-1], colours[::-1], strict=True):
        # A dark edge shows the line even on a background of its own colour.
        _frame(canvas, left, top, right, bottom, _BLACK, thickness + 2)
        _frame(canvas, left, top, right, bottom, ink, thickness)

    taken = np.zeros((height, width), bool)
    for box, label, ink in zip(corners[:_MOST_LABELS], labels, colours, strict=False):
        if label.text:
            _place(canvas, taken, _tag(label, text_size, ink)[:height, :width], box)
    return canvas


def blur(canvas: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Reduce each box of `canvas` to a few mean colours, in place, so that no detail can return."""
    reach = _BLUR_MARGIN * sides(boxes)
    margins = np.hstack([-reach, reach])
    for left, top, right, bottom in pixel_windows(boxes + margins, size_of(canvas)):
        patch = canvas[top:bottom, left:right]
        if patch.size:
            cells = [min(math.ceil(side / _LEAST_CELL), _MOST_CELLS) for side in size_of(patch)]
            means = cv2.resize(patch, cells, interpolation=cv2.INTER_AREA)
            patch[:] = cv2.resize(means, size_of(patch))
    return canvas


def tint(canvas: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A copy of `canvas` under a heat map in 0..1, from blue to red. At 0 it is unchanged."""
    heat = cv2.resize(heat, size_of(canvas))
    colours = cv2.applyColorMap(cv2.convertScaleAbs(heat, alpha=255), cv2.COLORMAP_TURBO)
    opacity = _HEAT_OPACITY * np.sqrt(heat, dtype=np.float32)
    return cv2.blendLinear(colours, canvas, opacity, 1 - opacity)


def _frame(
    canvas: np.ndarray, left: int, top: int, right: int, bottom: int, ink: Colour, thickness: int
) -> None:
    """Draw a box's outline. OpenCV's own thick lines have round corners, and only odd widths."""
    for step in range(-(thickness // 2), thickness - thickness // 2):
        cv2.rectangle(canvas, (left + step, top + step), (right - step, bottom - step), ink)


def _place(canvas: np.ndarray, taken: np.ndarray, tag: np.ndarray, box: Sequence[int]) -> None:
    width, height = size_of(canvas)
    tag_width, tag_height = size_of(tag)
    left, top, _, bottom = box
    x = min(left, width - tag_width)
    for y in (top - tag_height, top, top + tag_height, bottom - tag_height, bottom):
        spot = np.s_[y : y + tag_height, x : x + tag_width]
        if 0 <= y <= height - tag_height and not taken[spot].any():
            canvas[spot] = tag
            taken[spot] = True
            return


@functools.lru_cache(512)
def _tag(label: Lettering, size: int, background: Colour) -> np.ndarray:
    text = label.text[:_LONGEST_LABEL]
    font = _font(label.font, size)
    tag = Image.new("RGB", (round(font.getlength(text) + size / 2), round(size * 1.3)), background)
    ImageDraw.Draw(tag).text((size / 4, tag.height / 2), text, _BLACK, font, anchor="lm")
    return np.asarray(tag)


@functools.lru_cache(16)
def _font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
