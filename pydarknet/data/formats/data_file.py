"""Darknet's .data file: where a data set's lists, names and backups are."""

import functools
import logging
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from pydarknet.data.formats import labels
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import SPLITS
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError, suggest
from pydarknet.util import files, limits
from pydarknet.util.locating import Locator, as_path
from pydarknet.zoo.loading import read_names

log = logging.getLogger(__name__)
_FILE_KEYS = [*SPLITS, "names", "labels", "difficult"]
_KEYS = [*_FILE_KEYS, "classes", "backup", "saveweights", "savelast", "eval", "results", "top"]
_IGNORED_KEYS = ["map", "leaves"]


class _Entry(NamedTuple):
    value: str
    line: int


class DataFile(Reader):
    """Reads a data set from Darknet's .data file, whose `key = value` lines point to its files."""

    format = "a .data file"
    holds_out = False

    def __init__(self, origin: files.PathLike) -> None:
        super().__init__(Path(origin))
        self._entries: dict[str, _Entry] = {}
        self._locator = Locator(self.origin)
        text = files.read_text(origin, limits.CFG_BYTES, "surrogateescape")
        for number, line in files.filled_lines(text):
            if not line.startswith(("#", ";")):
                self._add(re.sub(r"\s+[#;]\s.*", "", line), number)
        self._files: dict[str, Path | None] = {}
        for key in _FILE_KEYS:
            if key in self:
                with suppress(DarknetError):  # It is raised again if this file is needed.
                    self._find(key)
        self._locator.report_moves()

    @classmethod
    def evidence(cls, paths: Listing) -> Listing:
        named = paths.ending_in([".data"])
        return Listing(x for x in named if re.search(rb"(train|valid)\s*=", files.first_bytes(x)))

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self]

    def names(self) -> list[str] | None:
        return self._names

    def classes(self) -> int | None:
        return super().classes() or self.count("classes")

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        samples = labels.labelled(labels.images_in(self.file(split), findings), classes, findings)
        if split == "valid" and "difficult" in self:
            path = self.file("difficult")
            hard = labels.labelled(labels.images_in(path, findings), classes, findings)
            if len(hard) != len(samples):
                raise DarknetError(f"{path} needs a line for each of {len(samples)} images.")
            for sample, other in zip(samples, hard, strict=True):
                sample.difficult = other.labels
                sample.annotations = [*sample.annotations, *other.annotations]
        return samples

    def own_files(self) -> list[Path]:
        return [self.origin, *filter(None, self._files.values())]

    def text(self, key: str, default: str) -> str:
        return self._entries[key].value.strip("\"'") if key in self else default

    def count(self, key: str) -> int | None:
        if key not in self:
            return None
        value, line = self._entries[key]
        match = re.fullmatch(r"0*([1-9][0-9]{0,8})\s*([#;].*)?", value)
        if match is None:
            raise DarknetError(f"{self.origin}:{line}: {key} must be a whole number above 0.")
        return int(match[1])

    def missing(self, split: str) -> str:
        return f"`{split} = ...` line"

    def file(self, key: str) -> Path:
        """Locate the file or folder that a key such as `train` names, or raise `DarknetError`."""
        if key not in self:
            raise DarknetError(f"{self.origin} has no {self.missing(key)}.")
        found = self._find(key)
        if found is None:
            value, line = self._entries[key]
            raise DarknetError(
                f"{self.origin}:{line}: {value} is neither in the working directory nor near "
                "this file."
            )
        return found

    def output_folder(self, key: str) -> Path:
        """The output folder that the `backup` or `results` key names.

        A path that belongs to another machine is replaced by a folder named after the key.
        """
        written = self.text(key, default=key)
        folder = as_path(written)
        is_foreign = os.name != "nt" and PureWindowsPath(written).drive.endswith(":")
        is_stale = self._locator.has_moves and folder.root and not folder.parent.exists()
        if is_foreign or is_stale:
            log.warning(f"{self.origin} has {key} = {written}, which is not here. Using {key}/.")
            return Path(key)
        return folder

    def _add(self, line: str, number: int) -> None:
        key, equals, value = (part.strip() for part in line.partition("="))
        where = f"{self.origin}:{number}"
        if not equals:
            raise DarknetError(
                f"{where}: expected key = value, as in a .data file, found {line[:40]!r}."
            )
        if key not in _KEYS + _IGNORED_KEYS:
            log.warning(f"{where}: nothing reads {key[:40]}.{suggest(key, _KEYS)}")
        elif value and key not in self:
            self._entries[key] = _Entry(value, number)
        elif value and value != self._entries[key].value:
            log.warning(f"{where}: {key} is repeated; the first value is used.")

    def _find(self, key: str) -> Path | None:
        if key not in self._files:
            self._files[key] = self._locator.find(*self._entries[key])
        return self._files[key]

    @functools.cached_property
    def _names(self) -> list[str] | None:
        labels_file = self._files.get("labels")  # A classifier's names. Others put a folder there.
        if "names" in self:
            path = self.file("names")
        elif labels_file and labels_file.is_file():
            path = labels_file
        else:
            return None
        names = read_names(path)
        if not names:
            raise DarknetError(f"{path} has no names.")
        stated = re.match(r"0*(\d*)", self.text("classes", default=str(len(names))))
        if stated and stated[1] != str(len(names)):
            log.warning(
                f"{self.origin} has classes = {self.text('classes', '')[:20]}, but {path} has "
                f"{len(names)} names. The names decide."
            )
        return names
