"""The reader of labelme's JSON, one file per image, which AnyLabeling writes too."""

import math
import reprlib
from pathlib import Path
from typing import Any

from pydarknet.data.formats import parsing, signatures
from pydarknet.data.formats.annotated import FilePerImage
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

_NOTES = {
    "rectangle": None,
    "polygon": POLYGONS,
    **dict.fromkeys(["circle", "mask", "oriented_rectangle", "rotation"], OUTLINES),
    **dict.fromkeys(["point", "points", "line", "linestrip"], NO_OUTLINE),
}
"""Every known `shape_type`, with the note that it gets."""
_NOT_CLASSES = ("__ignore__", "_background_")
_NOT_OBJECTS = f"Shapes labelled {' or '.join(_NOT_CLASSES)}, left out"


class Labelme(FilePerImage):
    """Reads labelme's annotations. Classes are numbered alphabetically."""

    format = signatures.LABELME

    def numbering(self) -> list[str] | None:
        listed = super().numbering()
        return listed and [name for name in listed if name not in _NOT_CLASSES]

    def _read(self, path: Path) -> Annotation:
        document = parsing.read_json(path)
        entries = document.get("shapes") if isinstance(document, dict) else None
        if not (isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
            raise DarknetError(f"{path} is not labelme JSON: expected a list of shapes.")
        image_name = document.get("imagePath")
        annotation = Annotation(
            file=path,
            image_name=image_name if parsing.is_text(image_name) else "",
            size=parsing.stated_size(document.get("imageWidth"), document.get("imageHeight")),
        )
        flags = document.get("flags")
        if isinstance(flags, dict):
            annotation.notes += [TAGS for is_set in flags.values() if is_set]
        shapes = []
        for number, entry in enumerate(entries, 1):
            kind = str(entry.get("shape_type") or "polygon")  # The first versions had no other.
            if kind not in _NOTES:
                raise DarknetError(
                    f"{path}: shape {number} has an unknown shape_type, {reprlib.repr(kind)}."
                )
            if _NOTES[kind] == NO_OUTLINE:
                annotation.notes.append(NO_OUTLINE)
            elif entry.get("label") in _NOT_CLASSES:
                annotation.notes.append(_NOT_OBJECTS)
            else:
                shapes.append(_shape(entry, kind, where=f"{path}: shape {number}"))
        annotation.add_shapes(shapes)
        return annotation


def _shape(entry: dict[str, Any], kind: str, where: str) -> Shape:
    label: Any = entry.get("label")
    box = Box(
        name=parsing.composed_class_name(label) if parsing.is_text(label) else "",
        corners=_corners(kind, _coordinates(entry.get("points"))),
        is_difficult=entry.get("difficult") is True,
    )
    if not box.is_valid:
        raise DarknetError(
            f"{where} needs a label, and the points of a {kind} as pairs of numbers."
        )
    group = entry.get("group_id")
    return Shape(box, _NOTES[kind], None if group in (None, "") else str(group))


def _coordinates(points: object) -> list[float]:
    """The x and y of each point in one list, which is empty unless all are pairs."""
    if isinstance(points, list) and all(isinstance(x, list) and len(x) == 2 for x in points):
        return [parsing.number(value) for point in points for value in point]
    return []


def _corners(kind: str, coordinates: list[float]) -> Corners:
    if kind == "circle" and len(coordinates) == 4:  # Its centre, and a point on it.
        x, y, *on_circle = coordinates
        radius = math.dist((x, y), on_circle)
        return x - radius, y - radius, x + radius, y + radius
    left, top, right, bottom = bounds(coordinates)
    if kind == "mask":  # Its points are its first and last pixels.
        return left, top, right + 1, bottom + 1
    return left, top, right, bottom
