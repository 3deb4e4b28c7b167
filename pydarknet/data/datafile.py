"""A .data file: where a data set's lists, names and backups are."""

import logging
import os
import re
from pathlib import Path

from pydarknet.errors import DarknetError, suggest
from pydarknet.util import files, limits
from pydarknet.zoo.loading import read_names

log = logging.getLogger(__name__)
_KEYS = "classes train valid names backup difficult saveweights savelast eval results map".split()
_CLASSIFIER_KEYS = "labels top test leaves".split()


class DataFile:
    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path)
        self._entries: dict[str, tuple[str, int]] = {}
        text = files.read_text(path, limits.CFG_BYTES, "surrogateescape")
        for number, line in files.filled_lines(text):
            if line[0] not in "#;":
                self._add(re.sub(r"\s+[#;]\s.*", "", line), number)

    def _add(self, line: str, number: int) -> None:
        key, equals, value = (part.strip() for part in line.partition("="))
        if not equals:
            raise DarknetError(
                f"{self.path}:{number}: expected key = value, as in a .data file, "
                f"found {line[:40]!r}."
            )
        if key not in _KEYS + _CLASSIFIER_KEYS:
            log.warning(f"{self.path}:{number}: nothing reads {key[:40]}.{suggest(key, _KEYS)}")
        elif value and self._entries.setdefault(key, (value, number))[0] != value:
            log.warning(f"{self.path}:{number}: {key} is repeated; the first value is used.")

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def text(self, key: str, default: str) -> str:
        return self._entries[key][0].strip("\"'").replace("\\", "/") if key in self else default

    def count(self, key: str) -> int | None:
        if key not in self:
            return None
        value, line = self._entries[key]
        if not (match := re.fullmatch(r"0*([1-9][0-9]{0,8})\s*([#;].*)?", value)):
            raise DarknetError(f"{self.path}:{line}: {key} must be a whole number above 0.")
        return int(match[1])

    def file(self, key: str) -> Path:
        """The file or folder that a key names."""
        if key not in self:
            raise DarknetError(f"{self.path} has no `{key} = ...` line.")
        value, line = self._entries[key]
        if not os.path.exists(found := files.locate(value, self.path, line)):
            raise DarknetError(
                f"{self.path}:{line}: {value} is neither in the working directory nor beside "
                "this file."
            )
        return found

    def own_files(self) -> list[Path]:
        """This file and those that it names, which no output may replace."""
        entries = (self._entries[k] for k in ("train", "valid", "names", "difficult") if k in self)
        return [self.path, *(files.locate(value, self.path, line) for value, line in entries)]

    def names(self) -> list[str] | None:
        if "names" not in self:
            return None
        names, classes = read_names(path := self.file("names")), self.count("classes")
        if not names or classes not in (None, len(names)):
            raise DarknetError(
                f"{path} has {len(names)} names, but {self.path} has classes = {classes}."
            )
        return names

    def classes(self) -> int | None:
        classes = len(self.names() or ()) or self.count("classes")
        limits.enforce(self.path, classes or 0, limits.CLASSES, "classes")
        return classes
