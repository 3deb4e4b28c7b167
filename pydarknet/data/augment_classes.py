"""Darknet's augmentation for classifiers.

In a mixed image, each label's weight is stored as the area of its box.
"""

import math

import cv2
import numpy as np

from pydarknet.data import appearance
from pydarknet.data.augment import Augmenter, Scene
from pydarknet.ops.boxes import Rect


class ClassAugmenter(Augmenter):
    """Makes a classifier's training images: square crops of random scale, aspect and rotation."""

    def scene(self) -> Scene:
        scene = super().scene()
        if self._net.blur and self._random.random() < 0.25:
            side = 15 if self._net.blur == 1 else self._net.blur // 2 * 2 + 1
            blurred = cv2.GaussianBlur(scene.pixels, (side, side), 0)
            return scene._replace(pixels=np.atleast_3d(blurred))
        return scene

    def _single(self) -> Scene:
        source = self._pick()
        to_source = self._crop(*source.size)
        image = source.read(np.linalg.norm(to_source[:, :2], axis=0).min())
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped = cv2.warpAffine(image.pixels, to_source / image.reduction, self._size, flags=flags)
        pixels = np.atleast_3d(cv2.flip(warped, 1) if self._net.flip and self._coin() else warped)
        pixels = appearance.recoloured(pixels, self._net, self._random, wraps_hue=True)
        return Scene(pixels, np.array([self._whole], float), source.labels[:1, 0])

    def _crop(self, width: int, height: int) -> np.ndarray:
        """Draw a random crop, as the affine map from the network's pixels to the source image's."""
        net = self._net
        side = max(self._size)
        aspect = appearance.random_scale(net.aspect, self._random)
        low, high = sorted([net.min_crop or net.width, net.max_crop or 2 * net.width])
        scale = self._random.uniform(low, high) / min(height, width * aspect)
        steps = np.array([aspect, 1]) / scale
        play = (np.array([width, height]) / steps - side).clip(min=0) / 2
        corner = self._random.uniform(-play, play) - side / 2

        angle = math.radians(self._random.uniform(-1, 1) * net.angle)
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = turn * steps * side / self._size
        origin = turn @ (corner * steps) + [width / 2, height / 2]
        return np.column_stack([linear, origin])

    def _mosaic(self) -> Scene:
        width, height = self._size
        x, y = self._cut()
        windows = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        canvas = np.empty((height, width, self._net.channels), np.uint8)
        class_ids = [self._paste(canvas, window) for window in windows]
        return Scene(canvas, np.array(windows, float), np.array(class_ids))

    def _cutmix(self) -> Scene:
        width, height = self._size
        under = self._single()
        window = self._patch(most=0.8)
        left, top, right, bottom = window
        class_id = self._paste(under.pixels, window)
        rest = 0, 0, width - (right - left) * (bottom - top) / height, height
        return Scene(under.pixels, np.array([rest, window]), np.array([*under.class_ids, class_id]))

    def _paste(self, canvas: np.ndarray, window: Rect) -> float:
        """Fill a window from another image. Returns that image's class."""
        left, top, right, bottom = window
        other = self._single()
        canvas[top:bottom, left:right] = other.pixels[top:bottom, left:right]
        return float(other.class_ids[0])
