"""Readers of classification data sets. An image's class is stored as a box around all of it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from pydarknet.data.formats import names
from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.pairing import ROLE_WORDS, words_of
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import Division, Folders, folders_below, split_levels
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError
from pydarknet.media import sources
from pydarknet.model.class_matching import spellings
from pydarknet.util.urls import safe_name
from pydarknet.zoo.loading import read_names

_NOT_CLASSES = ROLE_WORDS | {"mask", "masks"}
_DOMINANT = 0.9
_SEVERAL = "Paths that hold several labels, which Darknet would confuse"


class ClassFolders(Reader):
    """Reads classification data with a folder per class, optionally inside a folder per split."""

    format = "a folder for each class"
    is_classified = True

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        places = {path: folders_below(origin, path) for path in sources.in_folder(origin)}
        folder_of, split_of = _classes_and_splits(places)
        spelling = spellings(set(folder_of.values()))
        self._class_of = {path: spelling[folder] for path, folder in folder_of.items()}
        self._names = sorted(set(self._class_of.values()))
        self._check(places)
        paths = Listing.under(origin)
        self._names_files = names.names_files(paths)
        self._division = Division(paths, Listing(self._class_of), split_of.get)
        self.findings = self._division.findings

    @property
    def description(self) -> str:
        return self.format + self._division.description

    def splits(self) -> list[str]:
        return self._division.splits

    def names(self) -> list[str]:
        return self._names

    def numbering(self) -> list[str] | None:
        return names.numbering(self._names, self._names_files)

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        numbers = {name: number for number, name in enumerate(self._names)}
        return [
            sample_of_class(x, numbers[self._class_of[x]]) for x in self._division.images[split]
        ]

    def own_files(self) -> list[Path]:
        return [*self._names_files, *self._division.lists]

    def _check(self, places: dict[Path, Folders]) -> None:
        """Raise an error if the subfolders do not look like real classes, or are fewer than two."""
        needs = "A classifier needs a .data file, or a folder of images for each class."
        real = [name for name in self._names if not _NOT_CLASSES.issuperset(words_of(name) or "?")]
        if len(real) < 2:
            raise DarknetError(
                f"{needs} {self.origin} has {f'only {real[0]}' if real else 'none'}."
            )
        ((largest, count),) = Counter(self._class_of.values()).most_common(1)
        inner = {places[path] for path, name in self._class_of.items() if name == largest}
        is_divided = len(inner) > 1 and all(place[-1] != largest for place in inner)
        has_flat_class = any(places[path][-1] == name for path, name in self._class_of.items())
        if is_divided and has_flat_class and count >= _DOMINANT * len(self._class_of):
            raise DarknetError(
                f"Nearly all images of {self.origin} are in the subfolders of {largest}. If those "
                f"are the classes, give that folder as DATA. If {largest} is one class, move its "
                "images up into it."
            )


def _classes_and_splits(places: dict[Path, Folders]) -> tuple[dict[Path, str], dict[Path, str]]:
    """Infer each image's class and split from its folders, as two mappings that may omit images."""
    levels = split_levels(set(places.values()))
    below: dict[str | None, dict[Path, Folders]] = defaultdict(dict)
    for path, place in places.items():
        depth, split = levels.get(place, (-1, None))
        below[split][path] = place[depth + 1 :]
    loose = below.pop(None, {})
    # CIFAR and VOC have a class called `train`, so one such name alone makes no split.
    is_lone_class = len(below) == 1 and not any(_holds_classes(x, loose) for x in below.values())
    if not below or is_lone_class:
        return _classes(places, known=()), {}
    class_of = _classes(below.get("train", {}), known=())
    known = set(class_of.values())
    for split in sorted(below.keys() - {"train"}, key=str):
        class_of |= _classes(below[split], known)
    if "train" not in below:
        class_of |= _classes(loose, known=set(class_of.values()))
    split_of = {path: split for split, paths in below.items() for path in paths if split}
    return class_of, split_of


def _holds_classes(places: dict[Path, Folders], beside: Collection[Path]) -> bool:
    """Whether the only folder named like a split is a real split, and not a class such as `train`.

    It is if it holds several classes and the images beside it are few.
    """
    return len(set(_classes(places, known=()).values())) > 1 and len(beside) < len(places) / 2


def _classes(places: dict[Path, Folders], known: Collection[str]) -> dict[Path, str]:
    """Each image's class: its first folder below any that wrap all images, as unzipping adds."""
    depth = 0
    while True:
        folders = {place[depth] for place in places.values() if len(place) > depth}
        has_deeper = any(len(place) > depth + 1 for place in places.values())
        if len(folders) != 1 or not has_deeper or not folders.isdisjoint(known):
            return {path: place[depth] for path, place in places.items() if len(place) > depth}
        depth += 1


class ClassList(DataFile):
    """Reads Darknet's classifier .data file: an image's class is the label found in its path."""

    format = "a classifier's .data file"
    is_classified = True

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
        labeller = _Labeller(labels, [written for _, written, _ in lines], split == "train")

        samples = []
        for number, written, path in lines:
            found = labeller.labels_in(written, findings)
            if path is None:
                findings.problems.append(
                    f"{listing}:{number}: {safe_name(written)} does not exist."
                )
            elif len(found) == 1:
                samples.append(sample_of_class(path, labeller.class_ids[found[0]]))
            else:
                held = " and ".join(found[:5]) or "none"
                findings.problems.append(
                    f"{listing}:{number}: the path {written} must hold one label of "
                    f"{self.file(key)}, outside the folders that all paths share, and it "
                    f"holds {held}."
                )
        return samples


class _Labeller:
    """Finds the class label in an image's path, for a classifier's list of images.

    Darknet matches labels anywhere in the path. Where several match, this prefers whole folder
    names and longer labels.
    """

    def __init__(self, labels: Sequence[str], paths: Sequence[str], is_training: bool) -> None:
        self.class_ids = {label: number for number, label in enumerate(labels)}
        longest_first = sorted(labels, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        start = os.path.commonprefix(list(paths))  # noqa: RUF071 (they may be Windows' paths)
        self._common_folders = re.sub(r"[^/\\]*$", "", start)
        own_parts = (path.removeprefix(self._common_folders) for path in paths)
        if not (is_training or any(map(self._pattern.search, own_parts))):
            self._common_folders = ""  # A validation list may be all of one class.

    def labels_in(self, path: str, findings: Findings) -> list[str]:
        """The class labels found in an image's path, ignoring the folders that all paths share."""
        own = path.removeprefix(self._common_folders)
        as_folder = self.class_ids.keys() & PureWindowsPath(own).parts[:-1]
        found = as_folder or set(self._pattern.findall(own))
        if len(found) == 1 and len(set(self._pattern.findall(path))) > 1:
            findings.notes[_SEVERAL].append(f"{path}, taken as {min(found)}")
        return sorted(found)


def sample_of_class(path: Path, class_id: int) -> Sample:
    """An image whose one label is its class."""
    return Sample(path, np.array([[class_id, 0.5, 0.5, 1, 1]], np.float32))
