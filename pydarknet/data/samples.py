"""A data set's samples and label arrays, and the problems and notes found while reading them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pydarknet.model.layers import Size
from pydarknet.util.files import PathLike

NO_AREA = "Boxes with no area inside their image, dropped"
POLYGONS = "Polygons, taken as their bounding boxes"
OUTLINES = "Round shapes, masks and other outlines, taken as their bounding boxes"
_MOST_DETAILS = 100


def no_labels() -> np.ndarray:
    """An array of labels with no rows."""
    return np.zeros((0, 5), np.float32)


@dataclass(slots=True)
class Sample:
    """One image of a data set: its path, its ground truth, and what is known of its file.

    Labels are rows of class, centre x, centre y, width and height, as fractions of the upright
    image. While `stated_size` is set, they are still in pixels.
    """

    file: PathLike
    """The image's path. It is stored as a string, which takes far less memory than `path`."""
    labels: np.ndarray
    difficult: np.ndarray | None = None
    """Labels of objects marked difficult, which count neither for nor against a detector."""
    crowds: np.ndarray | None = None
    """Labels of crowd regions, inside which no detection of their class counts as false."""
    annotations: Sequence[str] = ()
    """The annotation files that the labels were read from."""
    stated_size: Size | None = None
    """The image size that a pixel-based annotation states. It may be wrong, or 0 by 0."""
    image_id: int | str | None = None
    """The image's id in its COCO file, if it comes from one."""
    size: Size = (1, 1)
    """The image's width and height. `inspect` sets this and the fields below."""
    label_frame: Size | None = None
    """The image size that the annotation's pixel boxes refer to, if it is not the actual size."""
    digest: str = ""
    """A hash of the image file's bytes, for finding duplicates and holding out images."""
    is_jpeg: bool = False

    def __post_init__(self) -> None:
        self.file = os.fspath(self.file)

    @property
    def path(self) -> Path:
        """The image's path."""
        return Path(self.file)

    @property
    def is_unlabelled(self) -> bool:
        """Whether it counts as background only because no file describes it."""
        return not (self.annotations or len(self.labels))


@dataclass
class Findings:
    """The problems and notes found in a data set. Only problems stop `train` and `map`."""

    problems: list[str] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each kind of note, the places that it applies to."""
    missing_labels: str | None = None
    """The error message for when there are no labels at all, used only if labels are needed."""

    def include(self, other: "Findings") -> None:
        """Merge the problems and notes of another `Findings` into this one."""
        self.problems += other.problems
        for kind, cases in other.notes.items():
            self.notes[kind] += cases

    def details(self) -> list[str]:
        """The notes as text: a line per case, or one summary line for a kind with too many."""
        lines = []
        for (kind, cases), total in zip(self.notes.items(), self.summary(), strict=True):
            is_listed = len(cases) <= _MOST_DETAILS and kind not in (POLYGONS, OUTLINES)
            lines += [f"{kind}. One is {case}." for case in cases] if is_listed else [total]
        return lines

    def summary(self) -> list[str]:
        """The notes as text: a line per kind, with its count and its first case."""
        return [f"{kind}: {len(cases):,}, first {cases[0]}." for kind, cases in self.notes.items()]


def all_labels(samples: Sequence[Sample]) -> np.ndarray:
    """The labels of every sample in one array."""
    return np.concatenate([no_labels(), *(sample.labels for sample in samples)])


def has_area(labels: np.ndarray) -> np.ndarray:
    """A mask of the labels whose boxes have some area inside their image."""
    centres = labels[:, 1:3]
    sides = labels[:, 3:]
    return ((sides > 1e-9) & (abs(2 * centres - 1) < 1 + sides)).all(1)


def extents_of(samples: list[Sample], size: Size, letterbox: bool) -> np.ndarray:
    """Each box's width and height in the pixels of a network's input."""
    spans = np.array([sample.size if letterbox else size for sample in samples], float)
    spans = spans.reshape(-1, 2)
    spans *= (size / spans).min(1, keepdims=True)
    counts = [len(sample.labels) for sample in samples]
    return all_labels(samples)[:, 3:] * np.repeat(spans, counts, 0)
