"""Boxes follow their pixels through every augmentation."""

import itertools

import cv2
import numpy as np
import pytest
from conftest import graph_of

from pydarknet.data.augment import Augmenter, Original
from pydarknet.data.image_cache import Decoded

SIZE = 160, 96


def source_of(pixels, label):
    mean_colour = np.round(cv2.mean(pixels)[: pixels.shape[2]]).astype(np.uint8)
    return Original(
        pixels.shape[1::-1], np.array([label]), lambda _: Decoded(pixels, 1, mean_colour)
    )


def scenes(net, head="", count=60, channels=3):
    """Augmented scenes from black pictures with one rectangle each. Its class is its grey level."""
    graph = graph_of(
        f"[conv] filters=6 [yolo] classes=1 anchors=8,8 {head}",
        f"width=32 height=32 channels={channels} {net}",
    )
    for seed in range(count):
        random = np.random.default_rng(seed)
        levels = itertools.count(250, -30)

        def pick(random=random, levels=levels):
            width, height = random.integers(200, 400, 2)
            left, top, wide, tall = (
                random.uniform([0, 0, 0.2, 0.2], [0.6, 0.6, 0.4, 0.4]) * ([width, height] * 2)
            ).astype(int)
            pixels = np.zeros((height, width, channels), np.uint8)
            level = next(levels)
            pixels[top : top + tall, left : left + wide] = level
            box = np.divide([left + wide / 2, top + tall / 2, wide, tall], [width, height] * 2)
            return source_of(pixels, [level, *box])

        scene = Augmenter(graph, SIZE, pick, random).scene()
        yield scene.pixels, np.column_stack([scene.boxes, scene.class_ids])


def covered(box, growth):
    left, top, right, bottom = box[:4] + np.multiply(growth, [-1, -1, 1, 1])
    x, y = np.meshgrid(np.arange(SIZE[0]) + 0.5, np.arange(SIZE[1]) + 0.5)
    return (left < x) & (x < right) & (top < y) & (y < bottom)


@pytest.mark.parametrize(
    "net", ["flip=0", "", "letter_box=1", "mosaic=1", "mosaic=1 mosaic_bound=1 letter_box=1"]
)
@pytest.mark.parametrize("head", ["jitter=0", "jitter=0.4 resize=1.5", "resize=0.7"])
@pytest.mark.parametrize("channels", [1, 3])
def test_geometry(net, head, channels):
    checked = 0
    for pixels, boxes in scenes(net, head, channels=channels):
        assert pixels.shape == (96, 160, channels)
        for box in boxes:
            is_object = pixels[..., 0] == box[4]
            inside = is_object[covered(box, -1.5)]
            # Without mosaic_bound, Darknet keeps the part of a box that the next tile hides.
            assert inside.all() or (net == "mosaic=1" and (pixels[covered(box, 0)] > 0).any())
            checked += 1
        labelled = np.any([covered(box, 1) for box in boxes], 0) if len(boxes) else np.False_
        assert ((pixels[..., 0] >= 160) & ~labelled).sum() <= max(SIZE)  # Slivers under a pixel go.
    assert checked > 40


@pytest.mark.parametrize(
    "net",
    ["hue=.1 saturation=1.5 exposure=1.5", "blur=1", "blur=9", "gaussian_noise=10", "mixup=1"],
)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_appearance(net, channels):
    changed = 0
    for pixels, boxes in scenes(net, "jitter=0", channels=channels):
        near = np.any([covered(box, 9) for box in boxes], 0)
        assert (
            all(pixels[covered(box, -4)].min() > 80 for box in boxes) and pixels[~near].max() < 70
        )
        changed += (
            not (pixels[covered(boxes[0], -1.5)] == boxes[0, 4]).all()
            or pixels[~covered(boxes[0], 1.5)].any()
        )
    assert changed > 10


def test_cutmix_keeps_boxes_that_mostly_show():
    pasted = dropped = 0
    for pixels, boxes in scenes("cutmix=1", "jitter=0", count=300):
        for box in boxes:
            inside = (pixels[..., 0] == box[4])[covered(box, -1)]
            assert inside.all() if box[4] == 220 else inside.mean() > 0.4
        pasted += 220 in boxes[:, 4]
        dropped += 250 not in boxes[:, 4]
    assert pasted > 10 and dropped > 10


def test_max_drops_no_box():
    assert max(len(boxes) for _, boxes in scenes("mosaic=1", "max=1")) >= 3


def test_flip():
    picture = np.zeros((96, 160, 3), np.uint8)
    source = source_of(picture, [0, 0.25, 0.5, 0.125, 0.25])
    graph = graph_of("[conv] filters=6 [yolo] classes=1 anchors=8,8 jitter=0")
    rows = {
        tuple(Augmenter(graph, SIZE, lambda: source, np.random.default_rng(s)).scene().labels()[0])
        for s in range(9)
    }
    assert rows == {(0, 0.25, 0.5, 0.125, 0.25), (0, 0.75, 0.5, 0.125, 0.25)}
