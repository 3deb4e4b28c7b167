"""Reading text and writing atomically, with errors that name the file."""

import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from pydarknet.errors import DarknetError
from pydarknet.util import limits

PathLike = str | os.PathLike[str]

_SIGNATURES = {
    rb"\Z": "empty",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "an HTML page; download it again",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    rb"PK\x03\x04": "a zip archive (or a .pt file)",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"\xff\xd8\xff|\x89PNG": "an image",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; save it as UTF-8",
    rb"\{\\rtf": "rich text; save it as plain text",
    rb"[\0-\x09]\0\0\0[\0-\x09]\0\0\0": "a .weights file",
    rb"(?m)(?s:.*)^(\xef\xbb\xbf)?\s*\[net(work)?\]": "a cfg",
}


def cache_folder() -> Path:
    return Path(os.environ.get("PYDARKNET_CACHE") or platformdirs.user_cache_dir("pydarknet"))


def identify(start: bytes) -> str | None:
    """What a file that starts with these bytes really is, if it is a familiar kind."""
    return next((kind for mark, kind in _SIGNATURES.items() if re.match(mark, start[:4096])), None)


@contextmanager
def reporting(path: PathLike, action: str = "read") -> Iterator[None]:
    """Turn the system's complaint about a file into a DarknetError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DarknetError(f"Cannot {action} {path}: {error.strerror or error}.") from error


def first_bytes(path: PathLike) -> bytes:
    with reporting(path), open(path, "rb") as file:
        return file.read(4096)


def read_text(path: PathLike, limit: int = limits.TEXT_BYTES, errors: str = "strict") -> str:
    with reporting(path):
        limits.enforce(path, os.path.getsize(path), limit, "bytes")
        return decode(Path(path).read_bytes(), path, errors)


def decode(data: bytes, origin: PathLike, errors: str = "strict") -> str:
    """The text of a UTF-8 file, with or without a byte-order mark."""
    kind = identify(data)
    if kind not in (None, "empty", "a cfg"):
        raise DarknetError(f"{origin} is {kind}.")
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DarknetError(f"{origin}:{line}: this is not UTF-8; save it as UTF-8.") from error


def split_lines(text: str) -> list[str]:
    """Lines with their endings. Unlike str.splitlines, it numbers them as editors do."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def filled_lines(text: str) -> list[tuple[int, str]]:
    """The number and trimmed text of each line that is not blank."""
    trimmed = (line.strip().lstrip("\ufeff") for line in split_lines(text))
    return [(number, line) for number, line in enumerate(trimmed, 1) if line]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A hidden file to write, which takes the name `path` only once it is whole."""
    with reporting(path, "write"):
        if os.path.exists(path) and not os.path.isfile(path):
            yield Path(path)  # A device or a pipe must not be replaced.
            return
        final = Path(os.path.realpath(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".partial-{secrets.token_hex(6)}{final.suffix}")
        try:
            partial.touch()
            yield partial
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            partial.replace(final)
        finally:
            with suppress(OSError):
                partial.unlink()


def write_bytes(path: PathLike, data: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def refuse_different(path: Path, text: str) -> None:
    """Stop if a file exists and says something else."""
    if path.exists():
        theirs, ours = (filled_lines(t) for t in (read_text(path, errors="surrogateescape"), text))
        if [line for _, line in theirs] != [line for _, line in ours]:
            raise DarknetError(f"{path} exists with other contents. Move it, or write elsewhere.")


def write_unless_different(path: Path, text: str) -> None:
    refuse_different(path, text)
    if not path.exists():
        write_text(path, text)


@contextmanager
def json_array(path: PathLike) -> Iterator[Callable[..., None]]:
    """A function that streams items into a JSON array. `-` is standard output.

    If the writer is interrupted, the array is closed and kept with the items so far.
    """
    separator, interruption = "\n", None

    def write(*items: object) -> None:
        nonlocal separator
        for item in items:
            text, separator = separator + json.dumps(item), ",\n"
            file.write(text)
        file.flush()

    with ExitStack() as stack:
        file = sys.stdout
        if str(path) != "-":
            file = stack.enter_context(open(stack.enter_context(atomic(path)), "w"))
        file.write("[")
        try:
            yield write
        except KeyboardInterrupt as error:
            interruption = error
        file.write("\n]\n")
    if interruption:
        raise interruption


def refuse_overwriting(output: PathLike | None, *inputs: object) -> None:
    """Stop before an output replaces one of the files that it is made from."""
    if output is None or not os.path.isfile(output):
        return
    for source in inputs:
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if is_file and os.path.samefile(output, str(source)):
            raise DarknetError(f"{output} is also an input. Choose another name for the output.")


def locate(written: str, holder: Path, line: int) -> Path:
    """The file that a path inside `holder` means: from the working directory, or from `holder`."""
    if "\0" in written:
        raise DarknetError(f"{holder}:{line}: this is not a path.")
    if written[:1] + written[-1:] in ('""', "''"):
        written = written[1:-1]
    written = os.fsdecode(written.encode("utf-8", "surrogateescape"))  # Whatever the locale.
    here = Path(os.path.expanduser(written.replace("\\", "/")))
    beside = holder.parent / here
    if not os.path.exists(here):
        return beside
    if os.path.exists(beside) and not here.samefile(beside):
        raise DarknetError(
            f"{holder}:{line}: {written} could be {here.resolve()} or {beside.resolve()}. "
            "Write the full path, or run from another folder."
        )
    return here
