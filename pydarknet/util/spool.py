"""A list that is kept on disk."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Self


class Spool[T]:
    """Values in a temporary file, for when there may be too many for memory. Add, and then read."""

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        self._count = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, value: T) -> None:
        """Append a value."""
        pickle.dump(value, self._file)
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)
