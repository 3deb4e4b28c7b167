"""Assigning images to the train, valid and test splits, from folder names and list files."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from pydarknet.data.formats import labels
from pydarknet.data.formats.pairing import ROLE_WORDS, words_of
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings
from pydarknet.media import images
from pydarknet.util import files

SPLITS = ("train", "valid", "test")
Folders = tuple[str, ...]
"""A relative path, as the names of its folders from the outermost in."""
SplitOf = Callable[[Path], str | None]
"""Gives a file's split, or None if it is in none."""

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


def split_finder(top: Path, paths: Iterable[Path]) -> SplitOf:
    """A function that gives the split whose folder one of these files under `top` lies in."""
    levels = split_levels({folders_below(top, path) for path in paths})
    splits = {place: split for place, (_, split) in levels.items()}
    return lambda path: splits.get(folders_below(top, path))


def splits_by_folder(top: Path, paths: Collection[Path]) -> dict[Path, str]:
    """The split of each of the files under `top` that lies in a split's folder."""
    split_of = split_finder(top, paths)
    return {path: split for path in paths if (split := split_of(path))}


def splits_by_name(top: Path, paths: Collection[Path]) -> dict[Path, str]:
    """The split of each of the files under `top` whose own name, or a folder's, denotes one."""
    places = {path: (*folders_below(top, path), path.stem) for path in paths}
    levels = split_levels(set(places.values()))
    return {path: levels[place][1] for path, place in places.items() if place in levels}


def prevailing(splits: Collection[str | None]) -> str | None:
    """The split that keeps an image which is put in all of these."""
    return next((split for split in _PRECEDENCE if split in splits), None)


class Division:
    """Assigns a folder's images to splits, by list files and folders that are named after one.

    Args:
        paths: Every file in the folder, among which the lists are found.
        pictures: The images to assign.
        by_folder: Gives the split of an image that lies in a split's folder.
        basis: What `by_folder` goes by, for messages.
        annotations: The images' annotation files, which a list may name in their place.
    """

    def __init__(
        self,
        paths: Listing,
        pictures: Listing,
        by_folder: SplitOf,
        basis: str = "folder",
        annotations: Mapping[Path, Path] | None = None,
    ) -> None:
        self.findings = Findings()
        self.lists: list[Path] = []
        self.images: dict[str, Listing] = defaultdict(Listing)
        self._by_folder = by_folder
        self._basis = basis if any(map(by_folder, pictures)) else None
        listed = self._read_lists(_split_lists(paths), pictures, annotations or {})

        stated = [self._stated_split(image, listed.get(str(image), {})) for image in pictures]
        splits = set(stated) - {None}
        lists_training = any("train" in each.values() for each in listed.values())
        is_complete = lists_training or ("train" in splits and len(splits) > 1)
        for image, split in zip(pictures, stated, strict=True):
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
        return f", split by {self._basis}" if self._basis else ""

    def _stated_split(self, image: Path, lists: Mapping[Path, str]) -> str | None:
        exclusive = {split for path, split in lists.items() if "trainval" not in path.stem.lower()}
        split = prevailing({*lists.values(), self._by_folder(image)})
        if len(exclusive) > 1:
            note = f"Images in the lists of several splits, kept in {split}"
            self.findings.notes[note].append(str(image))
        return split

    def _read_lists(
        self, lists: Mapping[Path, str], pictures: Listing, annotations: Mapping[Path, Path]
    ) -> dict[str, dict[Path, str]]:
        """For each listed image, the lists that name it, with their splits."""
        under: dict[Path, Listing] = defaultdict(Listing)
        for image in pictures if lists else ():
            for folder in image.parents:
                under[folder].append(image)
        names = {path: _listed_names(path) for path in lists}
        depth = max((len(name) for each in names.values() for name in each.values()), default=0)
        indices: dict[Path, _Tails] = {}
        listed: dict[str, dict[Path, str]] = defaultdict(dict)
        for path, split in lists.items():
            for folder in filter(under.__contains__, path.parents):  # The nearest images first.
                if folder not in indices:
                    indices[folder] = _Tails(under[folder], annotations, depth)
                matches = {line: indices[folder].find(name) for line, name in names[path].items()}
                if any(matches.values()):
                    self.lists.append(path)
                    for found in self._unambiguous(path, matches):
                        listed[found][path] = split
                    break
        return listed

    def _unambiguous(self, path: Path, matches: Mapping[int, list[str]]) -> Iterator[str]:
        """The image of each line of a list. Lines that match none or several are reported."""
        for line, found in matches.items():
            if not found:
                self.findings.notes["Lines of lists that name no labelled image"].append(
                    f"{path}:{line}"
                )
            elif len(found) == 1:
                yield found[0]
            elif not all(self._by_folder(Path(image)) for image in found[:2]):
                self.findings.problems.append(
                    f"{path}:{line} could be {found[0]} or {found[1]}. Write its folder."
                )


class _Tails:
    """An index that finds images by the longest matching tail of a path, of up to `depth` parts.

    Lists may hold paths from another machine, whose leading folders differ.
    """

    def __init__(self, pictures: Listing, annotations: Mapping[Path, Path], depth: int) -> None:
        self._images: dict[str, list[str]] = defaultdict(list)
        for image in pictures:
            paths = (image, annotations.get(image, image))
            names = ((*path.parts[:-1], path.stem)[-depth:] for path in paths)
            for tail in {tail for name in names for tail in _tails(name)}:
                self._images[tail].append(str(image))

    def find(self, name: Folders) -> list[str]:
        return next((self._images[tail] for tail in _tails(name) if tail in self._images), [])


def _tails(parts: Folders) -> Iterator[str]:
    """A path's tails as text, longest first."""
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _split_lists(paths: Listing) -> dict[Path, str]:
    """Find the image lists named after a split, skipping label files such as `train1.txt`."""
    by_folder: dict[Path, dict[str, str]] = defaultdict(dict)
    for path in paths.ending_in([".txt"]):
        if path.parent.name not in _OTHER_TASKS:
            by_folder[path.parent][path.stem] = path.name
    named = {
        folder / by_stem[stem]: split
        for folder, by_stem in by_folder.items()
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
