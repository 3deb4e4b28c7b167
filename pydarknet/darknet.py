"""The calls that scripts make on Darknet's `darknet.py`: `from pydarknet import darknet`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pydarknet.data.datafile import DataFile
from pydarknet.errors import DarknetError
from pydarknet.inference.detector import Detector
from pydarknet.media import drawing
from pydarknet.util import files

Box = tuple[float, float, float, float]
"""Centre x, centre y, width and height, in pixels."""
Found = tuple[str, str, Box]
"""The class name, the confidence in percent as text, and the box."""


@dataclass
class IMAGE:
    w: int
    h: int
    c: int
    pixels: np.ndarray


def load_network(
    config_file: files.PathLike,
    data_file: files.PathLike,
    weights: files.PathLike,
    batch_size: int = 1,
) -> tuple[Detector, list[str], dict[str, drawing.Colour]]:
    """Like Darknet's, this network always stretches, and its NMS uses plain IoU."""
    network = Detector.load(
        config_file, weights, names=DataFile(data_file).names(), letterbox=False
    )
    network.distance_power = None
    return network, list(network.names), class_colors(network.names)


def class_colors(names: Sequence[str]) -> dict[str, drawing.Colour]:
    return {name: drawing.colour(number) for number, name in enumerate(names)}


def network_width(network: Detector) -> int:
    return network.graph.size[0]


def network_height(network: Detector) -> int:
    return network.graph.size[1]


def make_image(w: int, h: int, c: int) -> IMAGE:
    return IMAGE(w, h, c, np.zeros((h, w, c), np.uint8))


def copy_image_from_bytes(image: IMAGE, data: bytes) -> None:
    """`data` is RGB bytes, row by row."""
    values = np.frombuffer(data, np.uint8)
    if values.size != image.pixels.size:
        raise DarknetError(
            f"A {image.w}x{image.h} image of {image.c} channels takes {image.pixels.size:,} "
            f"bytes, not {values.size:,}."
        )
    image.pixels[:] = values.reshape(image.pixels.shape)


def detect_image(
    network: Detector,
    class_names: Sequence[str],
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[Found]:
    """Least confident first. `hier_thresh` does nothing, in Darknet too."""
    detector = copy.copy(network)
    detector.thresh, detector.nms = thresh, nms or 1
    found = detector(image.pixels, rgb=True)[::-1]
    boxes = (found.relative * (found.size * 2)).tolist()
    return [
        (class_names[each.class_id], str(round(each.score * 100, 2)), tuple(box))
        for each, box in zip(found, boxes, strict=True)
    ]


def free_image(image: IMAGE) -> None:
    """Python frees it."""


def free_network_ptr(network: Detector) -> None:
    """Python frees it."""


def bbox2points(bbox: Box) -> tuple[int, int, int, int]:
    x, y, w, h = bbox
    return round(x - w / 2), round(y - h / 2), round(x + w / 2), round(y + h / 2)


def draw_boxes(
    detections: Sequence[Found], image: np.ndarray, colors: Mapping[str, drawing.Colour]
) -> np.ndarray:
    """Draws in place, and returns the image."""
    best_first = detections[::-1]
    corners = np.array([bbox2points(box) for _, _, box in best_first]).reshape(-1, 4)
    labels = [f"{name} [{float(confidence):.2f}]" for name, confidence, _ in best_first]
    inks = [tuple(map(int, colors[name])) for name, _, _ in best_first]
    return drawing.draw(image, corners, labels, inks)  # type: ignore[arg-type]


def print_detections(detections: Sequence[Found], coordinates: bool = False) -> None:
    print("\nObjects:")
    for name, confidence, (x, y, w, h) in detections:
        place = f"    (left_x: {x:.0f}   top_y:  {y:.0f}   width:   {w:.0f}   height:  {h:.0f})"
        print(f"{name}: {confidence}%{place * coordinates}")
