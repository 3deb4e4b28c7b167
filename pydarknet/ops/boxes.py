"""Box geometry and IoU. A box is left, top, right and bottom, unless it is called centred.

Most of it takes NumPy arrays as well as tensors, and imports torch only for tensors.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from pydarknet.model.layers import Size
from pydarknet.model.layers.arrays import Array, join, library, ratio
from pydarknet.model.layers.deferred import torch

if TYPE_CHECKING:
    from torch import Tensor

Rect = tuple[int, int, int, int]
"""A box of whole pixels."""


def to_corners(centred: Array) -> Array:
    """Convert boxes from Darknet's centre x, centre y, width and height to corners."""
    centre = centred[..., :2]
    half = centred[..., 2:] / 2
    return join([centre - half, centre + half])


def to_centred(boxes: Array) -> Array:
    """Convert boxes from corners to Darknet's centre x, centre y, width and height."""
    return join([(boxes[..., :2] + boxes[..., 2:]) / 2, sides(boxes)])


def to_xywh(boxes: Array) -> Array:
    """Convert boxes from corners to COCO's left, top, width and height."""
    return join([boxes[..., :2], sides(boxes)])


def scale_of(size: Size) -> np.ndarray:
    """The factors (w, h, w, h) that convert a box from fractions of an image to pixels."""
    width, height = size
    return np.array([width, height, width, height], np.float32)


def clip(boxes: np.ndarray, window: Rect) -> np.ndarray:
    """The part of each box that is inside a window."""
    left, top, right, bottom = window
    low = np.array([left, top, left, top], boxes.dtype)
    high = np.array([right, bottom, right, bottom], boxes.dtype)
    return np.minimum(np.maximum(boxes, low), high)


def pixel_windows(boxes: np.ndarray, size: Size) -> np.ndarray:
    """The whole pixels that each box touches in an image of this size, as integer corners."""
    inside = clip(boxes, (0, 0, *size))
    starts = np.floor(inside[:, :2])
    stops = np.ceil(inside[:, 2:])
    return np.hstack([starts, stops]).astype(int)


def sides(boxes: Array) -> Array:
    """Each box's width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def area(extent: Array) -> Array:
    """The area of each (width, height) pair."""
    return extent[..., 0] * extent[..., 1]


def overlap(a: Array, b: Array) -> Array:
    """The width and height of two boxes' intersection, negative where there is a gap."""
    xp = library(a)
    return xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])


def hull(a: Array, b: Array) -> Array:
    """The width and height of the smallest box that encloses boxes `a` and `b`."""
    xp = library(a)
    return xp.maximum(a[..., 2:], b[..., 2:]) - xp.minimum(a[..., :2], b[..., :2])


def intersection(a: Array, b: Array) -> Array:
    """The area of intersection of boxes `a` and `b`, broadcast."""
    return area(overlap(a, b).clip(min=0))


def iou(a: Array, b: Array) -> Array:
    """Intersection over union, broadcast. Empty and infinite boxes give 0."""
    shared = intersection(a, b)
    union = area(sides(a)) + area(sides(b)) - shared
    return ratio(shared, union)


def shape_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes given as (width, height) that share a centre, as for matching anchors."""
    shared = area(torch.minimum(a, b))
    return shared / (area(a) + area(b) - shared)


def distance_penalty(a: Array, b: Array) -> Array:
    """DIoU's penalty: the squared distance of centres over the enclosing box's squared diagonal."""
    shift = a - b
    distance = squared_length(shift[..., :2] + shift[..., 2:]) / 4
    return ratio(distance, squared_length(hull(a, b)))


def penalized_iou(kind: str, a: Tensor, b: Tensor) -> Tensor:
    """`iou`, or the generalised (`giou`), distance (`diou`) or complete (`ciou`) IoU."""
    plain = iou(a, b)
    if kind == "iou":
        return plain
    if kind == "giou":
        union = area(sides(a)) + area(sides(b)) - intersection(a, b)
        return plain - (1 - union / area(hull(a, b))).nan_to_num(0)
    penalty = distance_penalty(a, b)
    if kind == "ciou":
        mismatch = (2 * (_aspect_angle(a) - _aspect_angle(b)) / math.pi) ** 2
        penalty = penalty + mismatch**2 / (1 - plain + mismatch + 1e-6)
    return plain - penalty


def _aspect_angle(boxes: Tensor) -> Tensor:
    width, height = sides(boxes).unbind(-1)
    return torch.atan2(width, height)


def squared_length(vector: Array) -> Array:
    """The squared length of each (x, y) vector."""
    return vector[..., 0] ** 2 + vector[..., 1] ** 2


def enclosing_turned(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The axis-aligned boxes around centred boxes rotated by `degrees` about their centres."""
    radians = np.radians(degrees)[:, None]
    sides = boxes[:, 2:] * abs(np.cos(radians)) + boxes[:, :1:-1] * abs(np.sin(radians))
    return np.hstack([boxes[:, :2], sides])
