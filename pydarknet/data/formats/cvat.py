"""The reader of CVAT's own XML for images, as exported from a job, a task or a project."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from pydarknet.data.formats import parsing, signatures
from pydarknet.data.formats.annotated import FileOfImages
from pydarknet.data.formats.annotations import (
    NO_OUTLINE,
    TAGS,
    Annotation,
    Box,
    Corners,
    Shape,
    bounds,
)
from pydarknet.data.samples import OUTLINES, POLYGONS
from pydarknet.errors import DarknetError
from pydarknet.util import limits

_WITH_AREA = {"box": None, "polygon": POLYGONS} | dict.fromkeys(
    ["ellipse", "mask", "cuboid"], OUTLINES
)
"""The shapes that become boxes, with the note that each gets."""
_LEFT_OUT = {"tag": TAGS} | dict.fromkeys(["polyline", "points", "skeleton"], NO_OUTLINE)
_CUBOID_KEYS = [x + y + face for face in "12" for y in ("tl", "bl", "tr", "br") for x in "xy"]


class Cvat(FileOfImages):
    """Reads CVAT for images 1.1. The classes are its labels that can have an area, in order."""

    format = signatures.CVAT

    def _read(self, path: Path) -> list[Annotation]:
        root = parsing.read_xml(path, limits.TEXT_BYTES)
        if root.find("track") is not None:
            raise DarknetError(f"{path} is CVAT's XML for video. Export it as CVAT for images.")
        if root.find("image") is None:
            raise DarknetError(f"{path} is not CVAT's XML for images: it lists none.")
        for label in root.iterfind("meta/*/labels/label"):
            name = parsing.composed_class_name(label.findtext("name", ""))
            is_keypoint = label.find("parent") is not None
            if name and not is_keypoint and label.findtext("type") not in _LEFT_OUT:
                self._declared[name] = None
        subset = root.findtext("meta/*/subset", "")
        return [_annotation(path, image, subset) for image in root.iterfind("image")]


def _annotation(path: Path, image: Element, usual_subset: str) -> Annotation:
    name = image.get("name")
    if not name:
        raise DarknetError(f"{path}: image {image.get('id', '')} has no name.")
    size = parsing.stated_size(image.get("width"), image.get("height"))
    annotation = Annotation(path, name, size, subset=image.get("subset", usual_subset).strip())
    shapes = []
    for number, element in enumerate(image, 1):
        where = f"{path}: shape {number} of {name}"
        if element.tag in _LEFT_OUT:
            annotation.notes.append(_LEFT_OUT[element.tag])
        elif element.tag not in _WITH_AREA:
            annotation.problems.append(f"{where} is of an unknown kind, <{element.tag[:40]}>.")
        elif (box := _box(element)).is_valid:
            group = element.get("group_id", "0")
            shapes.append(Shape(box, _WITH_AREA[element.tag], None if group == "0" else group))
        else:
            annotation.problems.append(
                f"{where} needs a label, and all of a {element.tag}'s numbers, with a point for "
                "decimals."
            )
    annotation.add_shapes(shapes)
    return annotation


def _box(element: Element) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [parsing.number(element.get(key)) for key in keys]

    name = parsing.composed_class_name(element.get("label", ""))
    rotation = parsing.number(element.get("rotation") or 0)
    if element.tag == "box":
        return Box(name, bounds(numbers("xtl", "ytl", "xbr", "ybr")), rotation)
    if element.tag == "ellipse":
        return Box(name, _around_ellipse(numbers("cx", "cy", "rx", "ry"), rotation))
    if element.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return Box(name, bounds([left, top, left + width, top + height]))
    if element.tag == "cuboid":
        return Box(name, bounds(numbers(*_CUBOID_KEYS)))
    points = [point.split(",") for point in element.get("points", "").split(";")]
    are_pairs = all(len(point) == 2 for point in points)
    return Box(name, bounds([parsing.number(x) for point in points if are_pairs for x in point]))


def _around_ellipse(ellipse: list[float], degrees: float) -> Corners:
    """The tight box around an ellipse, given as its centre and its two radii before rotation."""
    x, y, radius_x, radius_y = ellipse
    angle = math.radians(degrees % 360)
    reach_x = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
    reach_y = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
    return x - reach_x, y - reach_y, x + reach_x, y + reach_y
