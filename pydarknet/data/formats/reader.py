"""What every format's reader does. It reads in place, and opens no image."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from pydarknet.data.samples import Findings, Sample

SPLITS = ("train", "valid", "test")
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}


class Reader:
    """A data set in one format."""

    description: ClassVar[str]
    holds_out: ClassVar[bool] = True
    """Whether, if it has no validation images, some are taken from its training images."""

    def __init__(self, origin: Path) -> None:
        self.origin = origin

    @classmethod
    def evidence(cls, paths: Sequence[Path]) -> list[Path]:
        """Those of a folder's files which show that it is in this format."""
        raise NotImplementedError

    def splits(self) -> list[str]:
        """Those of `SPLITS` that it has. Images that are in no split count as `train`."""
        raise NotImplementedError

    def names(self) -> list[str] | None:
        """The class names, if it has any."""
        raise NotImplementedError

    def classes(self) -> int | None:
        """How many classes there are, if it says."""
        return len(self.names() or ()) or None

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        """One split's images and labels. A class must be below `classes`."""
        raise NotImplementedError

    def own_files(self) -> list[Path]:
        """The files that describe the data, which no output may replace."""
        return [self.origin]

    def focus(self, split: str) -> None:
        """Only this split will be read, so the classes of the others do not matter."""


def split_named_by(parts: Iterable[str]) -> str | None:
    """The split that the first of some folder or file names speaks of, as `val2017` does."""
    for part in parts:
        for word in re.findall(r"[a-z]+", part.lower()):
            if word in _SPLIT_WORDS:
                return _SPLIT_WORDS[word]
    return None


def split_of(path: Path, root: Path) -> str:
    """A file's split, by the folders between `root` and it."""
    folders = path.parent.parts[len(root.parts) :]
    return split_named_by(reversed(folders)) or "train"
