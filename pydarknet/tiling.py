"""Searching a large scene in overlapping tiles, and merging what they find."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from pydarknet.detections import Detections
from pydarknet.layers import Size

Window = tuple[int, int, int, int]
SMALLEST = 32
_OVERLAP = 0.25


def windows(image: Size, tile: Size) -> list[Window]:
    """Evenly spaced tiles that cover the image, and overlap by at least a quarter."""
    spans = []
    for extent, side in zip(image, map(min, image, tile), strict=True):
        count = math.ceil((extent - side) / (side * (1 - _OVERLAP))) + 1
        starts = np.linspace(0, extent - side, count).round().astype(int).tolist()
        spans.append([(start, start + side) for start in starts])
    return [(left, top, right, bottom) for top, bottom in spans[1] for left, right in spans[0]]


def merge(
    whole: Detections, tiles: Sequence[Window], parts: Iterable[Detections], limit: float
) -> Detections:
    return whole
