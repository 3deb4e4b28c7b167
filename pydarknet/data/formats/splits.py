"""Assigning images to the train, valid and test splits, from folder names and list files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from pydarknet.data.formats import labels
from pydarknet.data.formats.pairing import ROLE_WORDS, words_of
from pydarknet.data.samples import Findings
from pydarknet.media import images
from pydarknet.util import files

SPLITS = ("train", "valid", "test")
Folders = tuple[str, ...]
"""A relative path, as the names of its folders from the outermost in."""

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "validset"], "valid"),
    **dict.fromkeys(["minival", "eval", "evaluation"], "valid"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
_FILLER_WORDS = ROLE_WORDS | set("set data dataset list split obj instances info dev coco".split())
_PRECEDENCE = ("valid", "test", "train")
"""Which split keeps an image that is put in several. Such an image is never trained on."""
_OTHER_TASKS = {"Segmentation", "Layout", "Action"}
"""The VOC devkit's folders of image lists for tasks other than detection, which are ignored."""
_SUFFIX = "|".join(map(re.escape, [*images.SUFFIXES, ".xml", ".json"]))
_LISTED_NAME = re.compile(rf"(?i)(.+?)(?:(?:{_SUFFIX})(?:\s.*)?)?")


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Map those of some sibling file or folder names that denote a split to that split.

    `Validation`, `val2017` and `obj_train_data` always do. `test_tube` does not, and `seg_test`
    only beside other splits, such as `seg_train` or `train`.
    """
    siblings = set(names)
    split_of = {}
    subject_of = {}
    for name in siblings:
        words = [word for word in words_of(name) if not word.isdigit()]
        if named := [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]:
            split_of[name] = named[0]
            subject_of[name] = frozenset(words).difference(_SPLIT_WORDS, _FILLER_WORDS)
    splits_by_subject = defaultdict(set)
    for name, subject in subject_of.items():
        splits_by_subject[subject].add(split_of[name])
    plain_splits = splits_by_subject[frozenset()]

    def is_split(name: str) -> bool:
        subject = subject_of[name]
        completes_the_rest = len(split_of) == len(siblings) and split_of[name] not in plain_splits
        has_twin = len(splits_by_subject[subject]) > 1
        return not subject or has_twin or (bool(plain_splits) and completes_the_rest)

    return {name: split for name, split in split_of.items() if is_split(name)}


def split_levels(places: Collection[Folders]) -> dict[Folders, tuple[int, str]]:
    """For each folder path that passes through a split's folder: its depth, and the split.

    If several folders on a path are named like splits, the outermost with another split beside it
    counts. Failing that, the innermost does.
    """
    children = defaultdict(set)
    for place in places:
        for depth, name in enumerate(place):
            children[place[:depth]].add(name)
    named = {parent: splits_among(names) for parent, names in children.items()}
    divided = {parent for parent, splits in named.items() if len(set(splits.values())) > 1}
    levels = {}
    for place in places:
        for depth, name in enumerate(place):
            if split := named[place[:depth]].get(name):
                levels[place] = depth, split
                if place[:depth] in divided:
                    break
    return levels


def folders_below(top: Path, path: Path) -> Folders:
    """The folders between `top` and a file that was found under it."""
    return path.parts[len(top.parts) : -1]


def splits_by_folder(top: Path, paths: Collection[Path]) -> dict[Path, str]:
    """The split of each of the files under `top` that lies in a split's folder."""
    return _splits_of({path: folders_below(top, path) for path in paths})


def splits_by_name(top: Path, paths: Collection[Path]) -> dict[Path, str]:
    """The split of each of the files under `top` whose own name, or a folder's, denotes one."""
    return _splits_of({path: (*folders_below(top, path), path.stem) for path in paths})


def prevailing(splits: Collection[str | None]) -> str | None:
    """The split that keeps an image which is put in all of these."""
    return next((split for split in _PRECEDENCE if split in splits), None)


def _splits_of(places: Mapping[Path, Folders]) -> dict[Path, str]:
    levels = split_levels(set(places.values()))
    return {path: levels[place][1] for path, place in places.items() if place in levels}


class Division:
    """Assigns a folder's images to splits, by list files and folders that are named after one.

    Args:
        paths: Every file in the folder, among which the lists are found.
        annotations: Each image's annotation file, or the image itself. A list may name either.
        by_folder: The split of each image that lies in a split's folder.
        basis: What `by_folder` goes by, for messages.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        annotations: Mapping[Path, Path],
        by_folder: Mapping[Path, str],
        basis: str = "folder",
    ) -> None:
        self.findings = Findings()
        self.lists: list[Path] = []
        self.images: dict[str, list[Path]] = defaultdict(list)
        self._annotations = annotations
        self._by_folder = by_folder
        self._basis = basis
        self._listed: dict[Path, dict[Path, str]] = defaultdict(dict)
        """For each image, the lists that name it, with their splits."""
        self._read_lists(_split_lists(paths))

        stated = {image: self._stated_split(image) for image in annotations}
        splits = set(stated.values()) - {None}
        lists_training = any("train" in each.values() for each in self._listed.values())
        is_complete = lists_training or ("train" in splits and len(splits) > 1)
        for image, split in stated.items():
            if split is None and splits and not is_complete:
                self.findings.notes["Images in no split, taken for training"].append(str(image))
            if split or not is_complete:
                self.images[split or "train"].append(image)

    @property
    def splits(self) -> list[str]:
        """The splits that have images."""
        return [split for split in SPLITS if split in self.images]

    @property
    def description(self) -> str:
        """A phrase that says how the splits were defined, to append to the format's name."""
        if self.lists:
            return f", split by lists such as {self.lists[0]}"
        return f", split by {self._basis}" if self._by_folder else ""

    def _stated_split(self, image: Path) -> str | None:
        lists = self._listed.get(image, {})
        exclusive = {split for path, split in lists.items() if "trainval" not in path.stem.lower()}
        split = prevailing({*lists.values(), self._by_folder.get(image)})
        if len(exclusive) > 1:
            note = f"Images in the lists of several splits, kept in {split}"
            self.findings.notes[note].append(str(image))
        return split

    def _read_lists(self, lists: Mapping[Path, str]) -> None:
        under = defaultdict(list)
        for image in self._annotations if lists else ():
            for folder in image.parents:
                under[folder].append(image)
        indices: dict[Path, _Tails] = {}
        for path, split in lists.items():
            names = _listed_names(path)
            for folder in filter(under.__contains__, path.parents):  # The nearest images first.
                if folder not in indices:
                    indices[folder] = _Tails({x: self._annotations[x] for x in under[folder]})
                matches = {line: indices[folder].find(name) for line, name in names.items()}
                if any(matches.values()):
                    self._add_list(path, split, matches)
                    break

    def _add_list(self, path: Path, split: str, matches: Mapping[int, Collection[Path]]) -> None:
        self.lists.append(path)
        for line, found in matches.items():
            first_two = list(itertools.islice(found, 2))
            if not found:
                self.findings.notes["Lines of lists that name no labelled image"].append(
                    f"{path}:{line}"
                )
            elif len(found) == 1:
                self._listed[first_two[0]][path] = split
            elif not all(image in self._by_folder for image in first_two):
                self.findings.problems.append(
                    f"{path}:{line} could be {first_two[0]} or {first_two[1]}. Write its folder."
                )


class _Tails:
    """An index that finds images by the longest matching tail of a path.

    Lists may hold paths from another machine, whose leading folders differ.
    """

    def __init__(self, annotations: Mapping[Path, Path]) -> None:
        self._images: dict[Folders, dict[Path, None]] = defaultdict(dict)
        for image, annotation in annotations.items():
            for path in (image, annotation):
                parts = (*path.parts[:-1], path.stem)
                for start in range(len(parts)):
                    self._images[parts[start:]][image] = None

    def find(self, name: Folders) -> Collection[Path]:
        tails = (name[start:] for start in range(len(name)))
        return next((self._images[tail] for tail in tails if tail in self._images), ())


def _split_lists(paths: Iterable[Path]) -> dict[Path, str]:
    """Find the image lists named after a split, skipping label files such as `train1.txt`."""
    by_folder: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        if path.suffix.lower() == ".txt" and path.parent.name not in _OTHER_TASKS:
            by_folder[path.parent][path.stem] = path
    named = {
        by_stem[stem]: split
        for by_stem in by_folder.values()
        for stem, split in sorted(splits_among(by_stem).items())
    }
    return {path: split for path, split in named.items() if not labels.is_label_file(path)}


def _listed_names(path: Path) -> dict[int, Folders]:
    """Parse an image list into path parts by line number, without suffixes or extra columns."""
    names = {}
    for number, line in files.filled_lines(files.read_text(path)):
        if match := _LISTED_NAME.fullmatch(line.replace('"', "").replace("\\", "/")):
            names[number] = PurePosixPath(match[1]).parts
    return names
