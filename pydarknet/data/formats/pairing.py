"""Pairing annotation files with their images, by file name and folder."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

ROLE_WORDS = frozenset(
    "image images img imgs jpegimages jpg jpgs jpeg png photos pictures pics frames "
    "annotation annotations annot annots ann anno annos xml xmls label labels txt txts".split()
)
"""Words in a folder's name that give its kind of file, and not which images it is about."""


def words_of(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: `valSet_2017` has val, set and 2017."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


@functools.lru_cache(4096)
def _without_roles(folder: Path) -> Hashable:
    return tuple(word for word in words_of(folder.as_posix()) if word not in ROLE_WORDS)


_NEIGHBOURHOODS: list[Callable[[Path], Hashable]] = [
    lambda folder: folder,
    _without_roles,  # train/images and train/annotations
    lambda folder: folder.parent,
    lambda folder: folder.name,
    lambda folder: None,
]
"""Keys on which an annotation's folder and its image's must agree, from strictest to loosest."""


class Pairing:
    """Pairs each annotation file with the nearest image of the same name, one to one.

    Once a folder of annotations is matched to a folder of images, its files that lack an image stay
    unpaired: they do not take an image of the same name from farther away.

    Args:
        names: For each annotation file, the names that its image may have, likeliest first.
        images: The name of each image. Names are without suffixes.
        stated: The image's name or relative path as each annotation states it, which decides
            between a.jpg and a.png, or between raw/a.jpg and drawn/a.jpg.
    """

    def __init__(
        self,
        names: Mapping[Path, list[str]],
        images: Mapping[Path, str],
        stated: Mapping[Path, Path] | None = None,
    ) -> None:
        self.image_of: dict[Path, Path] = {}
        self.ties: dict[Path, list[Path]] = {}
        """For each ambiguous annotation file, two images that it could equally belong to."""
        self._names = names
        self._stated = stated or {}
        self._sizes = Counter(path.parent for path in names)
        self.paired_folders: Counter[Path] = Counter()
        """For each folder of annotations, how many of its files have an image."""
        self._counterparts: dict[Path, set[Path]] = defaultdict(set)
        """For each folder of annotations, the folders where it has found images."""
        free = dict(images)
        for neighbourhood in _NEIGHBOURHOODS:
            if len(self.image_of) < len(names):
                self._pair_within(neighbourhood, free)
                claimed = set().union(*self._counterparts.values())
                free = {path: name for path, name in free.items() if path.parent not in claimed}

    def _pair_within(
        self, neighbourhood: Callable[[Path], Hashable], images: Mapping[Path, str]
    ) -> None:
        nearby = defaultdict(list)
        for path, name in images.items():
            nearby[neighbourhood(path.parent), name].append(path)
        settled = {
            folder: homes - {folder}
            for folder, homes in self._counterparts.items()
            if 2 * self.paired_folders[folder] >= self._sizes[folder]
        }
        for choice in range(max(map(len, self._names.values()))):
            for path, names in self._names.items():
                if path in self.image_of or choice >= len(names):
                    continue
                candidates = nearby[neighbourhood(path.parent), names[choice]]
                image = self._only(path, candidates)
                homes = settled.get(path.parent)
                if image and (homes is None or not homes.isdisjoint(image.parents)):
                    candidates.remove(image)
                    self.image_of[path] = image
                    self.paired_folders[path.parent] += 1
                    self._counterparts[path.parent].add(image.parent)

    def _only(self, path: Path, candidates: list[Path]) -> Path | None:
        if 1 < len(candidates) < 10 and path in self._stated:
            stated = self._stated[path]
            whole_path = os.path.abspath(path.parent / stated)
            exact = [image for image in candidates if os.path.abspath(image) == whole_path]
            named = [image for image in candidates if image.name == stated.name]
            candidates = exact or named or candidates
        if len(candidates) > 1:
            self.ties.setdefault(path, candidates[:2])
        return candidates[0] if len(candidates) == 1 else None


def pair_by_name(
    annotations: Iterable[Path], images: Iterable[Path], name: Callable[[Path], str]
) -> dict[Path, Path]:
    """Map annotation files to their images, matching on the key that `name` makes of a path."""
    names = {path: [name(path)] for path in annotations}
    return Pairing(names, {path: name(path) for path in images}).image_of
