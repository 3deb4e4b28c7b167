"""Darknet's augmentation for detectors, and CutMix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from pydarknet.inference.detections import to_relative
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Size

Window = tuple[int, int, int, int]


class Scene(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    """Left, top, right and bottom in pixels, then class."""

    @classmethod
    def labelled(cls, pixels: np.ndarray, labels: np.ndarray) -> "Scene":
        centre, half = labels[:, 1:3], labels[:, 3:] / 2
        corners = np.hstack([centre - half, centre + half]) * (pixels.shape[1::-1] * 2)
        return cls(pixels, np.hstack([corners, labels[:, :1]]))

    def labels(self) -> np.ndarray:
        relative = to_relative(self.boxes[:, :4], self.pixels.shape[1::-1])
        return np.hstack([self.boxes[:, 4:], relative]).astype(np.float32)


@dataclass
class Augmenter:
    """Makes training scenes of one size from the source scenes that `pick` draws."""

    graph: Graph
    size: Size
    pick: Callable[[], Scene]
    random: np.random.Generator

    def __post_init__(self) -> None:
        self.net, self.head = self.graph.net, self.graph.heads[-1]

    def scene(self) -> Scene:
        net, mixers = self.net, []
        if net.mosaic or net.mixup in (3, 4):
            mixers.append(self.mosaic)
        if net.cutmix or net.mixup in (2, 4):
            mixers.append(self.cutmix)
        if net.mixup == 1 and not mixers:
            mixers.append(self.mixup)
        mixes = mixers and self.coin()
        pixels, boxes = mixers[self.random.integers(len(mixers))]() if mixes else self.single()[0]
        return Scene(pixels, self.random.permutation(boxes)[: self.head.max])

    def coin(self) -> bool:
        return self.random.random() < 0.5

    def scale(self, most: float) -> float:
        """Between 1 and `most`, or the reciprocal of that."""
        factor = 1 + self.random.random() * ((most or 1) - 1)
        return factor if self.coin() else 1 / factor

    def single(self, inner: tuple[int, int] | None = None) -> tuple[Scene, np.ndarray]:
        """One jittered scene, and the padding on its sides in pixels.

        In a mosaic, `inner` numbers the two sides that face the cut.
        """
        source, mirrored = self.pick(), self.net.flip and self.coin()
        margins = self.margins(source.pixels.shape[1::-1])
        if inner and self.coin():
            for side in inner:
                margins[side], margins[side - 2] = margins[side] + margins[side - 2], 0
        padding = np.maximum(-margins, 0) * (self.size * 2) // (source.pixels.shape[1::-1] * 2)
        pixels, boxes = cut(source, margins[[2, 1, 0, 3]] if mirrored else margins, self.size)
        if mirrored:
            pixels, boxes[:, [0, 2]] = cv2.flip(pixels, 1), self.size[0] - boxes[:, [2, 0]]
        pixels = self.noise(self.blur(self.recolour(np.atleast_3d(pixels)), boxes))
        return Scene(pixels, boxes), padding

    def margins(self, source: Size) -> np.ndarray:
        """What to crop from the left, top, right and bottom. Negative margins pad."""
        sides, resize = np.array(source * 2), self.head.resize
        margins = np.trunc(self.random.uniform(-1, 1, 4) * np.floor(sides * self.head.jitter))
        if resize != 1:
            low, high = (1 - resize, 1 - 1 / resize) if resize > 1 else (1 - 1 / resize, 0)
            margins = np.trunc(margins + self.random.uniform(low, high, 2).repeat(2) * sides / 2)
        if self.net.letter_box:
            shaped = np.array(self.size * 2) * max(np.divide(source, self.size))
            margins = np.trunc(margins - (shaped - sides) / 2)
        return margins.astype(int)

    def recolour(self, pixels: np.ndarray) -> np.ndarray:
        net, levels = self.net, np.arange(256)
        if (net.hue, net.saturation, net.exposure) == (0, 1, 1):
            return pixels
        hue = levels + 179 * self.random.uniform(-net.hue, net.hue)
        curves = [hue, levels * self.scale(net.saturation), levels * self.scale(net.exposure)]
        table = np.dstack(curves).round().clip(0, 255).astype(np.uint8)
        if pixels.shape[2] == 1:
            return table[0, :, 2][pixels]
        hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), table)
        coloured = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
        return coloured if pixels.shape[2] == 3 else np.dstack([coloured, pixels[..., 3]])

    def blur(self, pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Strength 1 blurs the background only."""
        strength = self.net.blur and (0, 1, self.net.blur)[self.random.integers(3)]
        if strength > 1 and len(boxes):
            strength = min(strength, int((boxes[:, 2:4] - boxes[:, :2]).min()) // 8)
        if strength == 0:
            return pixels
        side = 17 if strength == 1 else min(strength, *self.size) // 2 * 2 + 1
        blurred = np.atleast_3d(cv2.GaussianBlur(pixels, (side, side), 0))
        for left, top, right, bottom, _ in boxes.round().astype(int) if strength == 1 else ():
            blurred[top:bottom, left:right] = pixels[top:bottom, left:right]
        return blurred

    def noise(self, pixels: np.ndarray) -> np.ndarray:
        """Darknet holds its noise unsigned, so it only brightens."""
        if not (self.net.gaussian_noise and self.coin()):
            return pixels
        noise = self.random.standard_normal(pixels.shape, np.float32).clip(min=0)
        return (pixels + noise * min(self.net.gaussian_noise, 127)).clip(max=255).astype(np.uint8)

    def mosaic(self) -> Scene:
        """Four scenes at their own scale, each showing the corner that faces the cut."""
        (width, height), parts = self.size, []
        x, y = (max(int(side * self.random.uniform(0.2, 0.8)), 1) for side in self.size)
        canvas = np.empty((height, width, self.net.channels), np.uint8)
        for top, bottom, inner_y in ((0, y, 3), (y, height, 1)):
            for left, right, inner_x in ((0, x, 2), (x, width, 0)):
                (pixels, boxes), padding = self.single((inner_x, inner_y))
                dx = _shift(left, right, width, padding[inner_x])
                dy = _shift(top, bottom, height, padding[inner_y])
                canvas[top:bottom, left:right] = pixels[
                    top + dy : bottom + dy, left + dx : right + dx
                ]
                tile = left, top, right, bottom
                boxes = boxes - [dx, dy, dx, dy, 0]
                inside = clip(boxes, tile)
                shown = inside if self.net.mosaic_bound else clip(boxes, (0, 0, width, height))
                parts.append(shown[is_visible(inside)])
        return Scene(canvas, np.vstack(parts))

    def mixup(self) -> Scene:
        (a, _), (b, _) = self.single(), self.single()
        pixels = cv2.addWeighted(a.pixels, 0.5, b.pixels, 0.5, 0)
        return Scene(np.atleast_3d(pixels), np.vstack([a.boxes, b.boxes]))

    def cutmix(self) -> Scene:
        """A region of one scene pasted on another. Boxes that are mostly hidden go."""
        (under, _), (over, _) = self.single(), self.single()
        extent = (self.random.uniform(0.3, 0.7, 2) * self.size).astype(int)
        left, top = self.random.integers(self.size - extent + 1)
        window = left, top, left + extent[0], top + extent[1]
        region = np.s_[top : window[3], left : window[2]]
        under.pixels[region] = over.pixels[region]
        kept = under.boxes[_share_inside(under.boxes, window) <= 0.5]
        pasted = clip(over.boxes[_share_inside(over.boxes, window) >= 0.5], window)
        return Scene(under.pixels, np.vstack([kept, pasted[is_visible(pasted)]]))


def cut(scene: Scene, margins: np.ndarray, size: Size) -> Scene:
    """Crop or pad by the margins, then stretch to `size`. Padding is the image's mean colour."""
    extent = np.array(scene.pixels.shape[1::-1])
    start, stop = margins[:2], extent - margins[2:]
    first, last = np.maximum(start, 0), np.minimum(stop, extent)
    if (last <= first).any():
        return cut(scene, np.zeros(4, int), size)
    near = np.minimum((first - start) * size // (stop - start), np.subtract(size, 1))
    far = np.maximum((last - start) * size // (stop - start), near + 1)
    visible = scene.pixels[first[1] : last[1], first[0] : last[0]]
    pixels = cv2.resize(visible, (far - near).tolist())
    (left, top), (right, bottom) = near.tolist(), (size - far).tolist()
    if left or top or right or bottom:
        border = cv2.BORDER_CONSTANT, None, cv2.mean(scene.pixels)
        pixels = cv2.copyMakeBorder(pixels, top, bottom, left, right, *border)
    boxes = scene.boxes.copy()
    boxes[:, :4] = (boxes[:, :4] - [*first, *first]) * np.tile((far - near) / (last - first), 2)
    boxes = clip(boxes + np.r_[near, near, 0], (*near, *far))
    return Scene(np.atleast_3d(pixels), boxes[is_visible(boxes)])


def clip(boxes: np.ndarray, window: Window) -> np.ndarray:
    return boxes.clip([*window[:2] * 2, 0], [*window[2:] * 2, np.inf])


def is_visible(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:4] - boxes[:, :2] >= 1).all(1)


def _share_inside(boxes: np.ndarray, window: Window) -> np.ndarray:
    inside, whole = ((b[:, 2:4] - b[:, :2]).prod(1) for b in (clip(boxes, window), boxes))
    return inside / whole


def _shift(start: int, stop: int, extent: int, padding: int) -> int:
    """From a mosaic tile to its window in its scene, which moves inwards to skip padding."""
    offset = min(padding, extent - (stop - start))
    return extent - stop - offset if start == 0 else offset - start
