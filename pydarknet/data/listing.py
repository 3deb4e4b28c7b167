"""A compact list of paths, for data sets of many files."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pydarknet.media import sources


class Listing:
    """Paths that are stored as strings, since a `Path` that has been used takes 600 bytes or more.

    Iterating makes each `Path` anew.
    """

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._paths = list(map(str, paths))

    @classmethod
    def under(cls, folder: Path) -> "Listing":
        """All the visible files under a folder, sorted."""
        return cls(sources.walk(folder))

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[Path]:
        return map(Path, self._paths)

    def __getitem__(self, place: int) -> Path:
        return Path(self._paths[place])

    def append(self, path: Path) -> None:
        """Add a path at the end."""
        self._paths.append(str(path))

    def ending_in(self, endings: Collection[str]) -> "Listing":
        """The paths with one of these suffixes or other endings, which are given in lower case."""
        wanted = tuple(endings)
        chosen = Listing()
        chosen._paths = [path for path in self._paths if path.lower().endswith(wanted)]
        return chosen
