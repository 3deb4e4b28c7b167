"""Cfg text to sections and back, remembering file and line."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydarknet.errors import DarknetError
from pydarknet.util import files, limits


class Entry(NamedTuple):
    """One `key=value` line. Darknet has no inline comments, so a comment can change its reading."""

    key: str
    value: str
    comment: str
    line: int


@dataclass
class Section:
    name: str
    origin: str
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)
    repeats: list[Entry] = field(default_factory=list)

    def where(self, key: str = "") -> str:
        """`file:line` of a key, or of the section if the key is absent."""
        return f"{self.origin}:{self.entries[key].line if key in self.entries else self.line}"


class Cfg:
    """A cfg's text and its sections, `[net]` first."""

    def __init__(self, text: str, origin: str = "cfg") -> None:
        limits.enforce(origin, len(text), limits.CFG_BYTES, "bytes")
        self.text, self.origin = text, origin
        self.sections: list[Section] = []
        for number, line in files.filled_lines(text):
            self._add("".join(line.split()), number)
        if not self.sections:
            raise DarknetError(f"{origin} is empty: a cfg starts with [net].")
        limits.enforce(origin, len(self.sections) - 1, limits.LAYERS, "layers")

    @classmethod
    def read(cls, path: files.PathLike) -> "Cfg":
        # Comments may be in any encoding, and keep their bytes when the cfg is written again.
        return cls(files.read_text(path, limits.CFG_BYTES, "surrogateescape"), str(path))

    def _add(self, line: str, number: int) -> None:
        content = re.split("[#;]", line, maxsplit=1)[0]
        key, equals, value = content.partition("=")
        if not content:
            return
        if content[0] == "[" and content[-1] == "]":
            self.sections.append(Section(content[1:-1], self.origin, number))
        elif not self.sections:
            raise DarknetError(f"{self.origin}:{number}: expected [net], found {content[:40]!r}.")
        elif not (key and equals) or key[0] == "[":
            raise DarknetError(
                f"{self.origin}:{number}: expected [section] or key=value, found {content[:40]!r}."
            )
        else:
            entry, section = Entry(key, value, line[len(content) :], number), self.sections[-1]
            if section.entries.setdefault(key, entry).value != value:
                section.repeats.append(entry)

    def edited(self, changes: Mapping[int, Mapping[str, object]]) -> "Cfg":
        """A copy with keys set, by layer number (-1 is `[net]`). Other lines stay as they are."""
        lines = files.split_lines(self.text)
        newline = "\r\n" if "\r\n" in self.text else "\n"
        for index, values in changes.items():
            section = self.sections[index + 1]
            for key, value in values.items():
                text, entry = format_value(value), section.entries.get(key)
                if entry is None:
                    header = lines[section.line - 1].rstrip("\r\n")
                    lines[section.line - 1] = f"{header}{newline}{key}={text}{newline}"
                elif entry.value != "".join(text.split()):
                    lines[entry.line - 1] = f"{key}={text}{newline}"
                    for repeat in section.repeats:
                        if repeat.key == key:
                            lines[repeat.line - 1] = ""
        return Cfg("".join(lines), self.origin)


def format_value(value: object) -> str:
    """A value as a cfg spells it. A list of pairs, such as anchors, gets a space between pairs."""
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, list | tuple) for item in value)
        return (", " if nested else ",").join(map(format_value, value))
    if isinstance(value, float):
        return f"{value:.9g}"
    return str(int(value) if isinstance(value, bool) else value)
