"""Writing files so that no failure damages an earlier file, or loses a live job's results."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.util import interrupts, replacing
from pydarknet.util.files import PathLike, reporting
from pydarknet.util.replacing import Rule

_ARRAY_END = "\n]\n"


@contextmanager
def atomic(path: PathLike, replaces: Rule) -> Iterator[Path]:
    """Yield a temporary path to write, which is renamed to `path` if the block succeeds."""
    if _is_special(path):
        yield Path(path)
        return
    replacing.check(path, replaces)
    final = Path(os.path.realpath(path))
    partial = final.with_name(_partial_name() + final.suffix)
    try:
        _create(partial, origin=path)
        yield partial
        with reporting(path, "write"):
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            partial.replace(final)
    finally:
        with suppress(OSError):
            partial.unlink()


class NewFolder:
    """A hidden folder that is being filled. Errors name its files by the `final` folder."""

    def __init__(self, path: Path, final: PathLike) -> None:
        self.path = path
        self._final = final
        self._made: set[Path] = set()

    def save(self, path: Path, chunks: Iterable[bytes]) -> None:
        """Write a new file under `self.path`. Only the folder as a whole is atomic."""
        try:
            if path.parent not in self._made:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._made.add(path.parent)
            with open(path, "xb") as file:
                file.writelines(chunks)
        except OSError:
            with reporting(Path(self._final, path.relative_to(self.path)), "write"):
                raise


@contextmanager
def new_folder(path: PathLike) -> Iterator[NewFolder]:
    """Yield a hidden folder to fill, which becomes `path` if the block succeeds."""
    replacing.check_folder(path)
    final = Path(os.path.realpath(path))
    # A folder that exists may be a mount point or a shell's, so it is filled and not replaced.
    is_filled = final.exists()
    partial = (final if is_filled else final.parent) / _partial_name()
    try:
        with reporting(path, "write"):
            partial.mkdir(parents=True)
        yield NewFolder(partial, path)
        with interrupts.deferred(), reporting(path, "write"):
            if is_filled:
                for entry in list(partial.iterdir()):
                    entry.rename(final / entry.name)
            else:
                partial.rename(final)
    finally:
        with interrupts.deferred():
            shutil.rmtree(partial, ignore_errors=True)


def in_place(path: PathLike, replaces: Rule) -> Path:
    """Create `path` for writing directly, not atomically, so that live output survives a kill."""
    replacing.check(path, replaces)
    _create(Path(path), origin=path)
    return Path(path)


def write_chunks(path: PathLike, chunks: Iterable[bytes | memoryview], replaces: Rule) -> None:
    """Write a file atomically from chunks of bytes."""
    with atomic(path, replaces) as partial, reporting(path, "write"), open(partial, "wb") as file:
        file.writelines(chunks)


def write_bytes(path: PathLike, data: bytes, replaces: Rule) -> None:
    """Write a file atomically."""
    write_chunks(path, [data], replaces)


def write_text(path: PathLike, text: str, replaces: Rule) -> None:
    """Write UTF-8 text atomically. Bytes that were read with surrogateescape are restored."""
    write_bytes(path, text.encode("utf-8", "surrogateescape"), replaces)


def write_unless_different(path: Path, text: str) -> None:
    """Write a text file unless it already has these lines. Other contents are an error."""
    rule = replacing.same_text(text)
    if not (path.is_file() and rule.allows(path)):
        write_text(path, text, rule)


def write_json(path: PathLike, value: object) -> None:
    """Write indented JSON. It replaces only another JSON file. The path `-` is standard output."""
    text = json.dumps(value, indent=1) + "\n"
    if str(path) == "-":
        sys.stdout.write(text)
    else:
        write_text(path, text, replacing.JSON)


@contextmanager
def json_array(path: PathLike, live: bool = False) -> Iterator[Callable[..., None]]:
    """A function that streams items into a JSON array. `-` is standard output.

    Ctrl-C keeps the items so far. With `live`, so does any failure: from its first item on, the
    file has its name and is valid JSON.
    """
    opening = "[\n"
    interruption = None

    def write_items(*items: object) -> None:
        nonlocal opening
        if items:
            write(opening + ",\n".join(map(json.dumps, items)))
            opening = ",\n"

    is_growing = live and str(path) != "-" and not _is_special(path)
    with _growing_array(path) if is_growing else _whole_array(path) as write:
        try:
            yield write_items
        except KeyboardInterrupt as error:
            interruption = error
        if opening == "[\n":
            write("[")
    if interruption:
        raise interruption


@contextmanager
def _whole_array(path: PathLike) -> Iterator[Callable[[str], None]]:
    """Yield a function that appends text to a JSON array, which is closed and saved atomically."""

    def write(text: str) -> None:
        with reporting(path, "write"):
            file.write(text)
            file.flush()

    def close() -> None:
        with reporting(path, "write"):
            file.close()

    with ExitStack() as stack:
        file = sys.stdout
        if str(path) != "-":
            partial = stack.enter_context(atomic(path, replacing.JSON))
            with reporting(path, "write"):
                file = partial.open("w")
            stack.callback(close)
        yield write
        write(_ARRAY_END)


@contextmanager
def _growing_array(path: PathLike) -> Iterator[Callable[[str], None]]:
    """Yield a function that appends text to a JSON array in place, closing it after each write."""
    length = 0

    def write(text: str) -> None:
        nonlocal length
        if not length:
            write_text(path, text + _ARRAY_END, replacing.JSON)
        else:
            try:
                _write_end(path, length, text + _ARRAY_END)
            except DarknetError:  # A full disk still has room for the bracket that was there.
                _write_end(path, length, _ARRAY_END)
                raise
        length += len(text)

    yield write


def _write_end(path: PathLike, position: int, text: str) -> None:
    with reporting(path, "write"), open(path, "rb+") as file:
        file.seek(position)
        file.write(text.encode())
        file.truncate()


def _partial_name() -> str:
    return f".partial-{secrets.token_hex(6)}"


def _is_special(path: PathLike) -> bool:
    """Whether this is a device or a pipe, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _create(path: Path, origin: PathLike) -> None:
    with reporting(origin, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
