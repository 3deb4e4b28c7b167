"""The base class of the data set readers. They read files in place, and decode no image."""

from pathlib import Path
from typing import ClassVar

from pydarknet.data.formats import signatures
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample


class Reader:
    """Reads the splits, class names and labels of a data set. Each format has a subclass."""

    format: ClassVar[str]
    """The format's name in messages."""
    holds_out: ClassVar[bool] = True
    """Whether, by default, training images are held out if there is no validation split."""
    is_classified: ClassVar[bool] = False
    """Whether this is classification data, with one class per image and no boxes."""
    is_one_file = False
    """Whether DATA is one annotation file with no splits of its own, which `map` measures whole."""

    def __init__(self, origin: Path) -> None:
        self.origin = origin
        self.top = origin if origin.is_dir() else None
        """The data set's root folder, which is searched for unused files.

        None if DATA is a file.
        """
        self.findings = Findings()
        """Problems and notes about the whole data set. `samples` reports those of a split."""

    @classmethod
    def evidence(cls, paths: Listing) -> Listing:
        """The files among `paths` which show that a folder is in this reader's format."""
        candidates = paths.ending_in(signatures.suffixes_of(cls.format))
        return Listing(path for path in candidates if signatures.format_of(path) == cls.format)

    @property
    def description(self) -> str:
        """The format's name and how the splits are defined, for messages."""
        return self.format

    def splits(self) -> list[str]:
        """The names of the data set's splits, out of `train`, `valid` and `test`."""
        raise NotImplementedError

    def names(self) -> list[str] | None:
        """The class names, if the data has any."""
        raise NotImplementedError

    def numbering(self) -> list[str] | None:
        """The class names in the order of the data's class ids, or None if it defines no order."""
        return self.names()

    def classes(self) -> int | None:
        """The number of classes, or None if the data set does not state it."""
        return len(self.names() or ()) or None

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        """Read one split's image paths and labels. Class ids must be below `classes`."""
        raise NotImplementedError

    def own_files(self) -> list[Path]:
        """The files that describe the data as a whole, such as its lists and its names."""
        return [self.origin]

    def only(self, split: str) -> "Reader":
        """A reader for one split, which need not open the files of the others."""
        return self

    def output_folder(self, key: str) -> Path:
        """The folder for checkpoints or for result files, when `key` is `backup` or `results`."""
        return Path(key)

    def text(self, key: str, default: str) -> str:
        """A setting such as `eval`, which only a .data file can hold."""
        return default

    def count(self, key: str) -> int | None:
        """A whole-number setting such as `saveweights`, which only a .data file can hold."""
        return None

    def missing(self, split: str) -> str:
        """The words for what is missing, in the message that the data lacks this split."""
        return f"{split} images"
