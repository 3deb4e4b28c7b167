"""Data for classifiers: one class for each image, which is kept as a box around all of it."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.reader import SPLITS, Reader, split_named_by
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError
from pydarknet.media import sources
from pydarknet.zoo.loading import read_names

_LOOSE = "Images in no class's folder, left out"
_SEVERAL = "Paths that hold several labels, which Darknet would confuse"


class ClassFolders(Reader):
    """A folder for each class, perhaps inside a folder for each split."""

    description = "a folder for each class"

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        self._images = defaultdict(list)
        paths = sources.in_folder(origin)
        places = [path.relative_to(origin).parts[:-1] for path in paths]
        tops = {folders[0] for folders in places if folders}
        # CIFAR and VOC have a class called `train`, so its name alone makes no split.
        has_splits = all(split_named_by([top]) for top in tops) and max(map(len, places)) > 1
        for path, folders in zip(paths, places, strict=True):
            split = split_named_by(folders[:1]) if has_splits else None
            below = folders[1:] if has_splits else folders
            self._images[split or "train"].append((path, below[0] if below else None))
        found = {name for pairs in self._images.values() for _, name in pairs}
        self._names = sorted(filter(None, found))
        if len(self._names) < 2:
            raise DarknetError(
                f"A classifier needs a .data file, or a folder of images for each class. {origin} "
                f"has {f'only {self._names[0]}' if self._names else 'none'}."
            )

    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self._images]

    def names(self) -> list[str]:
        return self._names

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        class_ids = {name: number for number, name in enumerate(self._names)}
        samples = []
        for path, name in self._images[split]:
            if name is None:
                findings.notes[_LOOSE].append(str(path))
            else:
                samples.append(_of_class(path, class_ids[name]))
        return samples

    def own_files(self) -> list[Path]:
        return []


class ClassList(DataFile):
    """Darknet's classifier .data file. An image's path holds one of the lines of `labels`."""

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        key = "labels" if "labels" in self or "names" not in self else "names"
        labels = read_names(self.file(key))
        if len(labels) != classes or len(set(labels)) < len(labels):
            raise DarknetError(f"{self.file(key)} needs {classes} different labels, one to a line.")
        listing = self.file(split)
        if listing.is_dir():
            lines: Sequence[tuple[int, str, Path | None]] = [
                (1, str(path.relative_to(listing)), path) for path in sources.in_folder(listing)
            ]
        else:
            lines = sources.in_list(listing)
        labeller = _Labeller(labels, [written for _, written, _ in lines])

        samples = []
        for number, written, path in lines:
            found = labeller.labels_in(written, findings)
            if path is None:
                findings.problems.append(f"{listing}:{number}: {written} does not exist.")
            elif len(found) == 1:
                samples.append(_of_class(path, labeller.class_ids[found[0]]))
            else:
                held = " and ".join(found[:5]) or "none"
                findings.problems.append(
                    f"{listing}:{number}: the path {written} must hold one label of "
                    f"{self.file(key)}, and it holds {held}."
                )
        return samples


class _Labeller:
    """Darknet looks for each label anywhere in a path. Where it finds several, we look closer."""

    def __init__(self, labels: Sequence[str], paths: Sequence[str]) -> None:
        self.class_ids = {label: number for number, label in enumerate(labels)}
        longest_first = sorted(labels, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        start = os.path.commonprefix(list(paths))  # noqa: RUF071 (they may be Windows' paths)
        self._common_folders = re.sub(r"[^/\\]*$", "", start)

    def labels_in(self, path: str, findings: Findings) -> list[str]:
        anywhere = set(self._pattern.findall(path))
        if len(anywhere) <= 1:
            return list(anywhere)
        own = path.removeprefix(self._common_folders)
        as_folder = self.class_ids.keys() & PureWindowsPath(own).parts[:-1]
        found = as_folder or set(self._pattern.findall(own)) or anywhere
        if len(found) == 1:
            findings.notes[_SEVERAL].append(f"{path}, taken as {min(found)}")
        return sorted(found)


def _of_class(path: Path, class_id: int) -> Sample:
    return Sample(path, np.array([[class_id, 0.5, 0.5, 1, 1]], np.float32))
