"""Parsing cfg text into sections, with file and line numbers, and writing edits back."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import ClassVar, NamedTuple, Self

from pydarknet.errors import DarknetError
from pydarknet.util import files, limits

NET = -1
"""The layer number that stands for `[net]` in an edit."""
Changes = Mapping[int, Mapping[str, object]]
"""Edits to a cfg: new values, by layer number and then by key."""


class Entry(NamedTuple):
    """One `key=value` line. Darknet has no inline comments, so a comment can change its reading."""

    key: str
    value: str
    comment: str
    line: int


@dataclass
class Section:
    """A `[name]` and its entries. Lines are numbered as in the file, whatever has been edited."""

    name: str
    origin: str
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)
    repeats: list[Entry] = field(default_factory=list)
    """Later lines that set a key again."""
    edits: dict[str, str] = field(default_factory=dict)
    """The values that differ from the file's, as they are to be written."""

    def where(self, key: str = "") -> str:
        """`file:line` of a key, or of the section if the key is absent."""
        line = self.entries[key].line if key in self.entries else self.line
        return f"{self.origin}:{line}"

    @property
    def last_line(self) -> int:
        """The number of the section's last line that is not blank or a comment."""
        return max([self.line, *(x.line for x in [*self.entries.values(), *self.repeats])])

    def edited(self, values: Mapping[str, object]) -> Section:
        """A copy of the section with these keys set. A new key takes the section's line number."""
        section = replace(self, entries=dict(self.entries), edits=dict(self.edits))
        for key, value in values.items():
            text = format_value(value)
            old = self.entries.get(key)
            new = Entry(key, _without_spaces(text), "", old.line if old else self.line)
            if old is None or old.value != new.value:
                section.entries[key] = new
                section.edits[key] = text
        return section


class Cfg:
    """A cfg's text and its sections, `[net]` first."""

    _opening: ClassVar[str] = "[net]"

    def __init__(self, text: str, origin: str = "cfg") -> None:
        limits.enforce(origin, len(text), limits.CFG_BYTES, "bytes")
        self.origin = origin
        self.sections: list[Section] = []
        self.source = text
        """The text as it was read, without the edits."""
        for number, line in files.filled_lines(text):
            self._add(_without_spaces(line), number)
        if not self.sections:
            raise DarknetError(f"{origin} is empty: a cfg starts with {self._opening}.")
        limits.enforce(origin, len(self.sections) - 1, limits.LAYERS, "layers")

    @classmethod
    def read(cls, path: files.PathLike) -> Self:
        """Parse a cfg file.

        Comments may be in any encoding, and keep their bytes when rewritten.
        """
        return cls(files.read_text(path, limits.CFG_BYTES, "surrogateescape"), str(path))

    def edited(self, changes: Changes) -> Cfg:
        """A copy of the cfg with keys set, by layer number."""
        cfg = copy.copy(self)
        cfg.sections = list(self.sections)
        for index, values in changes.items():
            cfg.sections[index + 1] = self.sections[index + 1].edited(values)
        return cfg

    @property
    def text(self) -> str:
        """The cfg's text with the edits applied. Every other line is exactly as it was read."""
        lines = files.split_lines(self.source)
        newline = "\r\n" if "\r\n" in self.source else "\n"
        for section in self.sections:
            for key, value in section.edits.items():
                number = section.entries[key].line
                written = f"{key}={value}{newline}"
                if number == section.line:
                    written = lines[number - 1].rstrip("\r\n") + newline + written
                lines[number - 1] = written
            for repeat in section.repeats:
                if repeat.key in section.edits:
                    lines[repeat.line - 1] = ""
        return "".join(lines)

    def _add(self, line: str, number: int) -> None:
        content = re.split("[#;]", line, maxsplit=1)[0]
        if not content:
            return
        if content.startswith("[") and content.endswith("]"):
            self.sections.append(Section(content[1:-1], self.origin, number))
            return
        key, equals, value = content.partition("=")
        if not (self.sections and key and equals) or key.startswith("["):
            expected = "[section] or key=value" if self.sections else self._opening
            found = repr(content[:40])
            raise DarknetError(f"{self.origin}:{number}: expected {expected}, found {found}.")
        section = self.sections[-1]
        entry = Entry(key, value, comment=line[len(content) :], line=number)
        if key in section.entries:
            section.repeats.append(entry)
        else:
            section.entries[key] = entry


class Fragment(Cfg):
    """Some layers' sections without a `[net]`, to be inserted into a cfg."""

    _opening = "[section]"


def format_value(value: object) -> str:
    """A value as a cfg spells it. A list of pairs, such as anchors, gets a space between pairs."""
    if isinstance(value, list | tuple):
        is_nested = any(isinstance(item, list | tuple) for item in value)
        separator = ", " if is_nested else ","
        return separator.join(map(format_value, value))
    if isinstance(value, float):
        return f"{Decimal(f'{value:.9g}'):f}"  # Some builds of Darknet refuse an exponent.
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value)


def _without_spaces(text: str) -> str:
    return "".join(text.split())
