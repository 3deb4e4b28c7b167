"""Names for output files, from text that users chose."""

import logging
import re
from pathlib import Path

from pydarknet.util import replacing
from pydarknet.util.replacing import Rule

log = logging.getLogger(__name__)
LONGEST_BYTES = 200
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def file_name_for(text: str) -> str:
    """Turn text into a file name that is valid on every OS, changing as little as possible."""
    name = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.|[. ]$', "_", text)
    name = name.encode("utf-8", "replace")[:LONGEST_BYTES].decode("utf-8", "ignore")
    return f"_{name}" if not name or _WINDOWS_DEVICE.fullmatch(name) else name


class Namer:
    """Hands out unique file names in a folder, adding -2, -3 and so on where two would clash.

    `numbered` is the pattern of a stem that has such a number.
    """

    def __init__(self, folder: Path, numbered: str = "{stem}-{number}") -> None:
        self.folder = folder
        self._numbered = numbered
        self._taken: set[str] = set()
        self._numbers: dict[str, int] = {}
        """The last number that was given to each name that has clashed."""

    def claim(
        self, stem: str, suffix: str = "", replaces: Rule | None = None, remember: bool = True
    ) -> Path:
        """Reserve an unused path. With `replaces`, also skip the files that this rule protects.

        An endless job, whose names never repeat, saves memory by not having them remembered.
        """
        if not remember:
            return Namer(self.folder, self._numbered).claim(stem, suffix, replaces)
        name = plain = stem + suffix
        while True:
            path = self.folder / name
            is_taken = name.casefold() in self._taken
            if not is_taken and (replaces is None or replacing.is_free(path, replaces)):
                self._taken.add(name.casefold())
                return path
            self._numbers[plain] = self._numbers.get(plain, 1) + 1
            name = self._numbered.format(stem=stem, number=self._numbers[plain]) + suffix


def usual_or_numbered(path: Path, replaces: Rule) -> Path:
    """`path` if the rule allows writing there, or else a numbered variant, with a warning."""
    free = Namer(path.parent).claim(path.stem, path.suffix, replaces)
    if free != path:
        log.warning(f"{path} is not ours, so it is kept. Writing {free} instead.")
    return free
