"""A list of images with their labels, read and checked once for every command."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pydarknet.data import labels
from pydarknet.errors import DarknetError, first_few
from pydarknet.media import images, sources
from pydarknet.model.layers import Size
from pydarknet.util import progress

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    path: Path
    size: Size
    labels: np.ndarray
    """Class, centre x, centre y, width and height, as fractions of the upright image."""


@dataclass
class Dataset:
    origin: Path
    samples: list[Sample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    @classmethod
    def scan(cls, origin: Path, classes: int | None, decode: bool = True) -> "Dataset":
        """Read a list or a folder, noting all that is wrong. Without `decode`, sizes are 1x1."""

        def measure(path: Path) -> Size | DarknetError:
            try:
                return images.verify(path)
            except DarknetError as error:
                return error

        dataset, paths = cls(origin), sources.listed(origin)
        sizes = sources.ahead(measure, paths, 32) if decode else [(1, 1)] * len(paths)
        for path, size in progress.track(zip(paths, sizes, strict=True), "Checking", len(paths)):
            dataset._add(path, size, labels.read_for(path, classes))
        if len(dataset.unlabelled) == len(paths):
            places = " and ".join(map(str, labels.candidates(paths[0])))
            dataset.problems.append(
                f"No image in {origin} has a label file. For the first, we looked for {places}."
            )
        return dataset

    @classmethod
    def read(cls, origin: Path, classes: int | None, decode: bool = True) -> "Dataset":
        """Like `scan`, but problems stop it, and the rest is logged."""
        dataset = cls.scan(origin, classes, decode)
        if dataset.problems:
            raise DarknetError(
                f"{origin} has problems. `pydarknet check` lists them all."
                + first_few(dataset.problems)
            )
        for note in dataset.notes():
            log.warning(note)
        return dataset

    def _add(self, path: Path, size: Size | DarknetError, found: labels.Labels | None) -> None:
        if found is None:
            self.unlabelled.append(path)
            found = labels.Labels(np.zeros((0, 5), np.float32), [], [])
        self.problems += found.problems
        self.dropped += found.dropped
        if isinstance(size, DarknetError):
            self.problems.append(str(size))
        else:
            self.samples.append(Sample(path, size, found.rows))

    def notes(self) -> list[str]:
        kinds: dict[str, list] = {
            "Images with no label file, taken as background": self.unlabelled,
            "Boxes with no area inside their image, dropped": self.dropped,
        }
        return [
            f"{what}: {len(cases):,} in {self.origin}, first {cases[0]}."
            for what, cases in kinds.items()
            if cases
        ]

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([np.zeros((0, 5), np.float32), *(s.labels for s in self.samples)])

    def extents(self, size: Size, letterbox: bool) -> np.ndarray:
        """Each box's width and height in the pixels of a network's input."""
        spans = np.array([sample.size if letterbox else size for sample in self.samples], float)
        spans = spans.reshape(-1, 2)
        spans *= (size / spans).min(1, keepdims=True)
        counts = [len(sample.labels) for sample in self.samples]
        return self.labels[:, 3:] * np.repeat(spans, counts, 0)
