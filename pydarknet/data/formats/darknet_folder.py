"""A folder of images with Darknet labels, and no file that describes it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pydarknet.data.formats import labels
from pydarknet.data.formats.reader import SPLITS, Reader, split_of
from pydarknet.data.samples import LEFT_OUT, Findings, Sample
from pydarknet.errors import DarknetError
from pydarknet.media import images, sources
from pydarknet.zoo.loading import read_names

_NAMES_FILES = ("classes.txt", "_darknet.labels")


class DarknetFolder(Reader):
    """Splits are subfolders named after them."""

    description = "Darknet labels"

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        self._images = defaultdict(list)
        for path in sources.in_folder(origin):
            self._images[split_of(path, origin)].append(path)
        self._names_files = list(filter(_lists_names, sources.walk(origin)))
        if not self._names_files:  # For a folder of images whose labels are in its sibling.
            first = next(iter(self._images.values()))[0]
            folders = [path.parent for path in labels.candidates(first)[1:]]
            around = [folder / name for folder in folders for name in _NAMES_FILES]
            around += [folder.parent / name for folder in folders for name in _NAMES_FILES]
            self._names_files = list(filter(os.path.isfile, around))

    @classmethod
    def evidence(cls, paths: Sequence[Path]) -> list[Path]:
        for path in paths:
            if path.suffix.lower() in images.SUFFIXES and (label := _label_file(path)):
                return [label]
        return []

    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self._images]

    def names(self) -> list[str] | None:
        # A run's backup folder has a copy of the names, and may be in here.
        paths = [path for path in self._names_files if path.name in _NAMES_FILES]
        paths = paths or self._names_files
        lists = [read_names(path) for path in paths]
        for path, names in zip(paths, lists, strict=True):
            if names != lists[0]:
                raise DarknetError(
                    f"{paths[0]} and {path} name the classes differently. Remove the wrong one."
                )
        return lists[0] if lists and lists[0] else None

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        by_folder = defaultdict(list)
        for path in self._images[split]:
            by_folder[path.parent].append(path)
        kept = []
        left_out = []
        for paths in by_folder.values():
            if any(map(_label_file, paths)):
                kept += paths
            else:
                left_out += paths
        if kept and left_out:
            findings.notes[LEFT_OUT] += map(str, left_out)
        return labels.labelled(kept or left_out, classes, findings)

    def own_files(self) -> list[Path]:
        return self._names_files


def _lists_names(path: Path) -> bool:
    return path.name in _NAMES_FILES or path.suffix.lower() == ".names"


def _label_file(image: Path) -> Path | None:
    return next(filter(os.path.isfile, labels.candidates(image)), None)
