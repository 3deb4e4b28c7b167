"""Names for output files, from text that users chose."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

_LONGEST_BYTES = 200
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def safe_name(text: str) -> str:
    """One part of a path that every system takes, as near to the text as can be."""
    name = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.|[. ]$', "_", text)
    name = name.encode("utf-8", "replace")[:_LONGEST_BYTES].decode("utf-8", "ignore")
    return f"_{name}" if not name or _WINDOWS_DEVICE.fullmatch(name) else name


class Namer:
    """Hands out the names in a folder, numbered where two would clash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._taken: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}

    def claim(
        self, stem: str, suffix: str = "", is_free: Callable[[Path], bool] = lambda _: True
    ) -> Path:
        """The first name that this namer has not given out, and that `is_free` accepts."""
        numbers = self._numbers.setdefault(stem + suffix, itertools.count(1))
        while True:
            number = next(numbers)
            name = stem + suffix if number == 1 else f"{stem}-{number}{suffix}"
            if name.casefold() not in self._taken and is_free(self.folder / name):
                self._taken.add(name.casefold())
                return self.folder / name
