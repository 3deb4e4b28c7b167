"""The base of the writers of data sets, which names and saves each image for any format."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from pydarknet.data.formats.names import NAMES_FILE
from pydarknet.data.samples import Sample
from pydarknet.data.writers.image_files import ImageFile
from pydarknet.media import images
from pydarknet.ops.boxes import scale_of, to_corners
from pydarknet.util.naming import LONGEST_BYTES, Namer, file_name_for

TextFile = tuple[Path, Iterable[str]]
"""A path inside the data set, and the file's text in pieces."""
Splits = Mapping[str, Sequence[Sample]]
Save = Callable[[Path, Iterable[bytes]], None]
"""Writes a file from chunks of bytes."""
USUAL_SPELLINGS = {"valid": "val"}
"""How formats other than Darknet's spell a split."""
_SUFFIX = "|".join(suffix[1:] for suffix in [*images.SUFFIXES, ".xml"])
_MISLEADING = re.compile(rf"(?i)\.(?=({_SUFFIX})( |$))| (?=([-+.,\de]+ +){{2}}[-+.\d])")
"""Matches where a stem in a list would pass for a file's name (`a.jpg`) or a label (`1 2 3 4`)."""


class Writer:
    """Writes a data set into a folder. Each format has a subclass, which lays out its text files.

    Every path in those files is relative, so that the folder can be moved.
    """

    ignored_as: ClassVar[str | None] = None
    """The field of `Sample` for the kind of ignored box that this format has, if it has one."""

    def __init__(self, folder: Path, names: Sequence[str], save: Save) -> None:
        self.names = names
        self._folder = folder
        self._save = save
        self._namers: dict[Path, Namer] = {}

    def add(self, split: str, sample: Sample, image: ImageFile) -> Sample:
        """Write one image and any label file of its own. Returns it with its path in the set."""
        stem = self._namer(self.image_folder(split)).claim(_portable_stem(sample.path.stem))
        placed = replace(sample, file=stem.with_name(stem.name + image.suffix))
        # An image without its labels would count as background, so it comes last.
        self._write(self.label_files(split, placed))
        self._save(self._folder / placed.path, [image.data])
        return placed

    def describe(self, splits: Splits) -> None:
        """Write the files about the whole set, from the samples that `add` returned."""
        self._write(self.set_files(splits))

    def image_folder(self, split: str) -> Path:
        """The folder, inside the set, of a split's images."""
        raise NotImplementedError

    def label_files(self, split: str, sample: Sample) -> Iterator[TextFile]:
        """The files that hold the labels of one image."""
        return iter(())

    def set_files(self, splits: Splits) -> Iterator[TextFile]:
        """The files that describe the whole set, such as its lists and its class names."""
        raise NotImplementedError

    def _namer(self, folder: Path) -> Namer:
        if folder not in self._namers:
            # A name's end tells which video or photo it came from, so the number goes in front.
            self._namers[folder] = Namer(folder, numbered="{number}_{stem}")
            self._namers[folder].claim(Path(NAMES_FILE).stem)
        return self._namers[folder]

    def _write(self, files: Iterable[TextFile]) -> None:
        for path, pieces in files:
            self._save(self._folder / path, map(str.encode, pieces))


def lines(texts: Iterable[str]) -> Iterator[str]:
    """Each text as a line."""
    return (f"{text}\n" for text in texts)


def pixel_boxes(sample: Sample) -> Iterator[tuple[int, list[float], bool]]:
    """Each box's class id, its corners in pixels, and whether it is difficult or a crowd."""
    kinds = [(sample.labels, False), (sample.difficult, True), (sample.crowds, True)]
    for labels, is_ignored in kinds:
        if labels is not None:
            corners = to_corners(labels[:, 1:].astype(float)) * scale_of(sample.size)
            # Two decimals are what float32 fractions hold of a large image. No edge is -0.0.
            for class_id, box in zip(labels[:, 0], np.abs(corners.round(2)).tolist(), strict=True):
                yield int(class_id), box, is_ignored


def _portable_stem(stem: str) -> str:
    """A stem that every system, list and XML file can hold. A long one keeps its end."""
    printable = "".join(letter if letter.isprintable() else "_" for letter in stem)
    end = printable.encode()[-LONGEST_BYTES:].decode(errors="ignore")
    return file_name_for(_MISLEADING.sub("_", end.strip()))
