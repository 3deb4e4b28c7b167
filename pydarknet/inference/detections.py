"""What a detector found in one image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, overload

import cv2
import numpy as np

from pydarknet.errors import DarknetError, import_extra
from pydarknet.media import drawing, saving
from pydarknet.media.images import Picture, to_pixels
from pydarknet.model.layers import Size
from pydarknet.model.levels import Levels
from pydarknet.ops import boxes as box_ops
from pydarknet.util import files, fonts, replacing

if TYPE_CHECKING:
    import supervision

Selection = slice | np.ndarray | list[bool] | list[int]
NO_TRACK = -1
"""The track id of an object that has none yet, as in supervision's trackers."""
_NOTEBOOK_SIDE = 1280


class Detection(NamedTuple):
    """One detected object: a box, its class and its score."""

    name: str
    """The class name."""
    score: float
    """The confidence, from 0 to 1."""
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the image's pixels."""
    class_id: int
    """The class's number, counted from 0."""


@dataclass(eq=False, repr=False)
class Detections:
    """The objects found in one image, as parallel arrays with the best score first.

    Iterating or indexing gives `Detection`s. A box that passes for two classes appears twice.
    """

    boxes: np.ndarray
    """(N, 4) boxes as left, top, right, bottom in pixels. As in Darknet, they are not clipped."""
    scores: np.ndarray
    """Each detection's confidence, from 0 to 1."""
    class_ids: np.ndarray
    """Each detection's class number, counted from 0."""
    class_names: Sequence[str]
    """The name of every class that the model knows."""
    size: Size
    """The image's width and height."""
    image: Picture | None = None
    """The image, as pixels or a path, that `draw`, `crops` and `save` use."""
    source: str | None = None
    """The name of the file, camera or stream that the image came from."""
    frame: int | None = None
    """In a video, the frame's number from 1."""
    time: float | None = None
    """In a video, the seconds from its start."""
    precedence: np.ndarray | None = None
    """Sort keys that give Darknet's order of detections, highest first. Its TP count needs them."""
    levels: Levels | None = None
    """The black and white levels for converting `image`, if it is deeper than 8 bits."""
    clock: datetime | None = None
    """For a live source, the local date and time at which the frame arrived."""
    track_ids: np.ndarray | None = None
    """With `track`, each object's id in its video, from 1. It is -1 until it is seen twice."""
    heatmap: np.ndarray | None = None
    """With `heatmap`, the evidence for the detections at each pixel, from 0 to 1."""

    def __post_init__(self) -> None:
        if self.boxes.shape != (len(self), 4) or self.class_ids.shape != (len(self),):
            raise DarknetError("Expected boxes of shape (N, 4), with N scores and N class ids.")

    @property
    def names(self) -> list[str]:
        """Each detection's class name."""
        return [self.class_names[class_id] for class_id in self.class_ids]

    @property
    def relative(self) -> np.ndarray:
        """The boxes in Darknet's form: centre x, centre y, width, height, as image fractions."""
        return box_ops.to_centred(self.boxes.astype(float) / box_ops.scale_of(self.size))

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.boxes.tolist())
        return map(Detection, self.names, self.scores.tolist(), boxes, self.class_ids.tolist())

    @overload
    def __getitem__(self, choice: int | np.integer) -> Detection: ...

    @overload
    def __getitem__(self, choice: Selection) -> "Detections": ...

    def __getitem__(self, choice: int | np.integer | Selection) -> "Detection | Detections":
        """An integer gives one `Detection`. A mask, slice or index list gives `Detections`."""
        if isinstance(choice, int | np.integer):
            (detection,) = self[[int(choice)]]
            return detection
        rows = np.arange(len(self))[choice]
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            precedence=None if self.precedence is None else self.precedence[rows],
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    def clipped(self) -> "Detections":
        """A copy with the boxes clipped to the image."""
        width, height = self.size
        return replace(self, boxes=box_ops.clip(self.boxes, (0, 0, width, height)))

    def blurred(self) -> "Detections":
        """A copy in whose image every detected object is blurred beyond recognition."""
        return replace(self, image=drawing.blur(self.pixels().copy(), self.boxes))

    def summary(self) -> str:
        """The number of detections per class as text, such as `2 dog, 1 bicycle`."""
        counts = Counter(self.names).most_common()
        return ", ".join(f"{count} {name}" for name, count in counts) or "nothing"

    def __repr__(self) -> str:
        width, height = self.size
        return f"<Detections in {width}x{height}: {self.summary()}>"

    def pixels(self) -> np.ndarray:
        """The image that was searched, as a uint8 BGR array."""
        if self.image is None:
            raise DarknetError("These detections have no image. Give one to `draw`.")
        return to_pixels(self.image, levels=self.levels)

    def crops(self) -> list[np.ndarray]:
        """Cut each box out of the image, in BGR. A box outside the image gives an empty array."""
        if not len(self):
            return []
        pixels = self.pixels()
        windows = box_ops.pixel_windows(self.boxes, self.size)
        return [pixels[top:bottom, left:right].copy() for left, top, right, bottom in windows]

    def as_columns(self) -> dict[str, list[str] | np.ndarray]:
        """The detections as table columns: name, class_id, score, left, top, right and bottom.

        Tracking adds track_id. It suits a data frame, as in `pandas.DataFrame(found.as_columns())`.
        """
        edges = dict(zip(("left", "top", "right", "bottom"), self.boxes.T, strict=True))
        if self.track_ids is not None:
            edges["track_id"] = self.track_ids
        return {"name": self.names, "class_id": self.class_ids, "score": self.scores, **edges}

    def to_supervision(self) -> "supervision.Detections":
        """Convert to `supervision.Detections`, for its trackers, zones and annotators."""
        return import_extra("supervision", "supervision").Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def draw(
        self,
        image: Picture | None = None,
        scores: bool = True,
        *,
        labels: Sequence[str] | None = None,
        thickness: int | None = None,
    ) -> np.ndarray:
        """Draw the boxes, labels and any heat map on a copy of the image, and return it in BGR.

        Args:
            image: Another image of the same size to draw on.
            scores: Whether each name is followed by its score.
            labels: A text for each box, in place of its name and score.
            thickness: The width of the lines in pixels. The default suits the image's size.
        """
        if labels is not None and len(labels) != len(self):
            raise DarknetError(f"Expected {len(self)} labels, one per box, not {len(labels)}.")
        if thickness is not None and thickness < 1:
            raise DarknetError(f"A thickness is at least 1 pixel, not {thickness}.")
        letterings = []
        for number, (name, score, _, class_id) in enumerate(self):
            suffix = f" {score:.0%}" if scores and labels is None else ""
            text = name if labels is None else str(labels[number])
            if labels is None and self.track_ids is not None and self.track_ids[number] != NO_TRACK:
                suffix = f" #{self.track_ids[number]}{suffix}"
            letterings.append(fonts.lettering(text + suffix, stand_in=f"class {class_id}{suffix}"))
        colours = [drawing.colour(class_id) for class_id in self.class_ids.tolist()]
        canvas = self.pixels() if image is None else to_pixels(image, levels=self.levels)
        canvas = canvas.copy() if self.heatmap is None else drawing.tint(canvas, self.heatmap)
        return drawing.draw(canvas, self.boxes, letterings, colours, thickness)

    def save(self, path: files.PathLike) -> None:
        """Save the image with its boxes drawn to `path`, in the format of its suffix.

        An existing file is replaced only if pydarknet drew it.
        """
        replacing.check(path, saving.DRAWING, inputs=[self.source])
        saving.save(path, self.draw(), saving.mark_for(self.source))

    def _repr_png_(self) -> bytes:
        picture = self.draw()
        width, height = self.size
        zoom = _NOTEBOOK_SIDE / max(width, height)
        if zoom < 1:
            size = max(round(width * zoom), 1), max(round(height * zoom), 1)
            picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
        return saving.encode(picture, "PNG")
