"""What a detector found in one image."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.media import drawing
from pydarknet.media.images import Picture, to_pixels
from pydarknet.model.layers import Size
from pydarknet.util import files


def to_relative(corners: np.ndarray, size: Size) -> np.ndarray:
    """Centre x, centre y, width and height as fractions of an image, from corners in pixels."""
    near, far = np.split(corners / (size * 2), 2, 1)
    return np.hstack([(near + far) / 2, far - near])


class Detection(NamedTuple):
    name: str
    score: float
    box: tuple[float, float, float, float]
    class_id: int


@dataclass(eq=False, repr=False)
class Detections:
    """Parallel arrays, best score first. A box that passes for two classes appears twice."""

    boxes: np.ndarray
    """Left, top, right and bottom in the image's pixels. As in Darknet, they are not clipped."""
    scores: np.ndarray
    class_ids: np.ndarray
    class_names: Sequence[str]
    """The name of every class that the model knows."""
    size: Size
    """The image's width and height."""
    image: Picture | None = None
    source: str | None = None
    """The file, camera or stream."""
    frame: int | None = None
    """In a video, the frame's number from 1."""
    precedence: np.ndarray | None = None
    """Highest first, the order in which Darknet would list them. Its count of TP depends on it."""

    def __post_init__(self) -> None:
        if self.boxes.shape != (len(self), 4) or self.class_ids.shape != (len(self),):
            raise DarknetError("Expected boxes of shape (N, 4), with N scores and N class ids.")

    @property
    def names(self) -> list[str]:
        return [self.class_names[class_id] for class_id in self.class_ids]

    @property
    def relative(self) -> np.ndarray:
        """Darknet's form: centre x, centre y, width and height as fractions of the image."""
        return to_relative(self.boxes, self.size)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        columns = self.names, self.scores.tolist(), map(tuple, self.boxes.tolist())
        return map(Detection, *columns, self.class_ids.tolist())

    def __getitem__(self, choice: Any) -> "Detections":
        """Those picked by a mask, a slice or indices, as in `found[found.scores > 0.5]`."""
        rows = np.atleast_1d(np.arange(len(self))[choice])
        boxes, scores, class_ids = self.boxes[rows], self.scores[rows], self.class_ids[rows]
        precedence = None if self.precedence is None else self.precedence[rows]
        return replace(self, boxes=boxes, scores=scores, class_ids=class_ids, precedence=precedence)

    def clipped(self) -> "Detections":
        """With the boxes cut to the image."""
        return replace(self, boxes=self.boxes.clip(0, np.array(self.size * 2, np.float32)))

    def summary(self) -> str:
        counts = Counter(self.names).most_common()
        return ", ".join(f"{count} {name}" for name, count in counts) or "nothing"

    def __repr__(self) -> str:
        return f"<Detections in {self.size[0]}x{self.size[1]}: {self.summary()}>"

    def draw(self, image: Picture | None = None, scores: bool = True) -> np.ndarray:
        """A BGR copy of the image, or of another of its size, with the boxes on it."""
        canvas = to_pixels(self.image if image is None else image).copy()  # type: ignore[arg-type]
        labels = [found.name + f" {found.score:.0%}" * scores for found in self]
        colours = [drawing.colour(class_id) for class_id in self.class_ids.tolist()]
        return drawing.draw(canvas, self.boxes, labels, colours)

    def save(self, path: files.PathLike) -> None:
        """Write the drawing, in the format of the suffix."""
        files.refuse_overwriting(path, self.source)
        drawing.save(path, self.draw())

    def _repr_png_(self) -> bytes:
        picture = drawing.to_pillow(self.draw())
        picture.thumbnail((1280, 1280))
        picture.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
