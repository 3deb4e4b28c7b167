"""One image's annotation in a format that gives class names and pixels, and its shapes as boxes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pydarknet.data.samples import Sample
from pydarknet.model.layers import Size
from pydarknet.ops.boxes import enclosing_turned, to_centred
from pydarknet.util import limits

Corners = tuple[float, float, float, float]
"""A box's left, top, right and bottom, in pixels."""
NO_OUTLINE = "Points and lines, which enclose nothing, left out"
TAGS = "Tags of whole images, which are no boxes, left out"
_GROUPED = "Grouped shapes of one class, taken as one object"


class Box(NamedTuple):
    """An object's class name and its box."""

    name: str
    corners: Corners
    rotation: float = 0
    """The box's rotation in degrees about its centre, as CVAT writes it."""
    is_difficult: bool = False

    @property
    def is_valid(self) -> bool:
        """Whether it has a name, and numbers that an image could hold."""
        numbers = (*self.corners, self.rotation)
        return bool(self.name) and all(abs(each) < limits.IMAGE_PIXELS for each in numbers)


class Shape(NamedTuple):
    """Something drawn around an object in a labelling tool, with its bounding box."""

    box: Box
    note: str | None
    """What the user is told of this kind of shape. None if it was drawn as a box."""
    group: Hashable
    """An id that the parts of one object share, or None."""


@dataclass(slots=True)
class Annotation:
    """What an annotation file says of one image."""

    file: Path
    image_name: str = ""
    """The image's name or path, as the file states it."""
    size: Size = (0, 0)
    boxes: list[Box] = field(default_factory=list)
    subset: str = ""
    """The part of the data set that the file puts the image in, such as `Validation`."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """A kind of note for each shape that was converted or left out."""

    def add_shapes(self, shapes: Iterable[Shape]) -> None:
        """Add a box for each object.

        Outlines of one class in one group are the parts of one object, as in labelme's and CVAT's
        own exports to COCO. A box drawn in that group stands for them.
        """
        groups = defaultdict(list)
        for place, shape in enumerate(shapes):
            groups[place if shape.group is None else (shape.box.name, shape.group)].append(shape)
        for parts in groups.values():
            boxes = [part.box for part in parts if part.note is None]
            self.notes += [part.note for part in parts if part.note]
            if len(parts) > max(len(boxes), 1):
                self.notes.append(_GROUPED)
            self.boxes += boxes or [_around([part.box for part in parts])]

    def sample(self, image: Path, class_ids: Mapping[str, int]) -> Sample:
        """The image with these boxes as its labels, still in pixels."""
        limits.enforce(self.file, len(self.boxes), limits.LABELS_PER_IMAGE, "labels")
        corners = np.array([box.corners for box in self.boxes], float).reshape(-1, 4)
        rotations = np.array([box.rotation for box in self.boxes])
        centred = enclosing_turned(to_centred(corners), rotations)
        labels = np.column_stack([[class_ids[box.name] for box in self.boxes], centred])
        is_difficult = np.array([box.is_difficult for box in self.boxes], bool)
        difficult = labels[is_difficult] if is_difficult.any() else None
        source = (str(self.file),)
        return Sample(
            image, labels[~is_difficult], difficult, annotations=source, stated_size=self.size
        )


def bounds(coordinates: Sequence[float]) -> Corners:
    """The bounding box of points given as x, y, x, y and so on. It is NaN unless they are such."""
    if len(coordinates) < 4 or len(coordinates) % 2 or np.isnan(sum(coordinates)):
        return np.nan, np.nan, np.nan, np.nan
    xs = coordinates[0::2]
    ys = coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _around(boxes: Sequence[Box]) -> Box:
    return boxes[0]._replace(corners=bounds([edge for box in boxes for edge in box.corners]))
