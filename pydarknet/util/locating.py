"""Finding the files that another file names, also after they have all moved."""

import filecmp
import functools
import itertools
import logging
import os
from collections import defaultdict
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.util import urls

log = logging.getLogger(__name__)
_MOST_FOLDERS = 10_000
"""The most folders that a search by file name visits, in case it starts in a home folder."""


def as_path(written: str) -> Path:
    """Parse a path written in a text file on any OS, allowing quotes, backslashes and `~`."""
    if written[:1] + written[-1:] in ('""', "''"):
        written = written[1:-1]
    if os.name == "posix":  # There, a name is bytes, whatever the locale.
        written = os.fsdecode(written.encode("utf-8", "surrogateescape"))
    return Path(os.path.expanduser(written.replace("\\", "/")))


class Locator:
    """Resolves the paths written in one file, `holder`, such as an image list or a .data file."""

    def __init__(self, holder: Path) -> None:
        self.holder = holder
        self._moved: dict[Path, Path] = {}
        self._tails: dict[tuple[Path, Path], list[Path]] = {}

    def find(self, written: str, line: int | None = None) -> Path | None:
        """The existing file or folder that a written path refers to, or None.

        It is taken from the working directory, as in Darknet, or from the holder. Failing that,
        it is the longest tail of the path that exists near the holder.
        """
        where = f"{self.holder}:{line}" if line else str(self.holder)
        if "\0" in written:
            raise DarknetError(f"{where}: this is not a path.")
        if urls.is_url(written):
            return None
        path = as_path(written)
        beside = self.holder.parent / path
        if not os.path.exists(path):
            return beside if os.path.exists(beside) else self._find_moved(path, where)
        if os.path.exists(beside) and not path.samefile(beside):
            if written.startswith("./"):  # As in Ultralytics' lists, this means beside the holder.
                return beside
            raise DarknetError(
                f"{where}: {written} could be {path.resolve()} or {beside.resolve()}. "
                "Write the full path, or run from another folder."
            )
        return path

    @property
    def has_moves(self) -> bool:
        """Whether any file was found somewhere other than at its written path."""
        return bool(self._moved)

    def report_moves(self) -> None:
        """Log one warning if any files were found somewhere other than at their written paths."""
        if self._moved:
            found, written = next(iter(self._moved.items()))
            log.warning(
                f"Paths in {self.holder} that were found by their ends: {len(self._moved):,}, "
                f"such as {written} at {found}."
            )

    def _find_moved(self, path: Path, where: str) -> Path | None:
        home = self.holder.parent
        tails = (self._by_tail(path, root) for root in (home, home.absolute().parent, Path()))
        found = next(filter(None, tails), None)
        # If its folder is there, the file is missing, and a namesake elsewhere is another file.
        is_folder_here = os.path.isdir(path.parent) or self._folders(path.parent, home)
        has_folder = len(path.parts) > 1 and is_folder_here
        if found is None and (not has_folder or os.path.isfile(home / path.name)):
            found = self._by_name(path, where)
        if found is not None and self._moved.setdefault(found, path) != path:
            raise DarknetError(
                f"{where}: {path} is not there, and {found} already stands for "
                f"{self._moved[found]}. Correct the paths."
            )
        return found

    def _by_tail(self, path: Path, root: Path) -> Path | None:
        candidates = (folder / path.name for folder in self._folders(path.parent, root))
        return next(filter(os.path.exists, candidates), None)

    def _folders(self, folder: Path, root: Path) -> list[Path]:
        """The tails of a folder's path that exist under `root`, longest first."""
        if (folder, root) not in self._tails:
            parts = [part for part in folder.parts if part not in (folder.anchor, "..")]
            tails = (root.joinpath(*parts[start:]) for start in range(len(parts)))
            self._tails[folder, root] = list(filter(os.path.isdir, tails))
        return self._tails[folder, root]

    def _by_name(self, path: Path, where: str) -> Path | None:
        beside = self.holder.parent / path.name
        if os.path.isdir(beside):  # Farther off, a folder such as `images` may be another split's.
            return beside
        namesakes = [Path(folder, path.name) for folder in self._holders.get(path.name, [])]
        for other in namesakes[1:]:
            if not filecmp.cmp(namesakes[0], other, shallow=False):
                raise DarknetError(
                    f"{where}: {path} is not there, and could be {namesakes[0]} or {other}. "
                    "Correct the path."
                )
        return namesakes[0] if namesakes else None

    @functools.cached_property
    def _holders(self) -> dict[str, list[str]]:
        """An index from each file name to the folders, under the holder's, that contain it."""
        holders = defaultdict(list)
        walk = itertools.islice(os.walk(self.holder.parent), _MOST_FOLDERS)
        for folder, subfolders, names in walk:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in names:
                holders[name].append(folder)
        return holders
