"""Writing files whole or not at all, and never over something of the user's."""

import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.util.files import PathLike, filled_lines, first_bytes, read_text, reporting


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A hidden file to write, which takes the name `path` only once it is whole."""
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)  # A device or a pipe must not be replaced.
        return
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".partial-{secrets.token_hex(6)}{final.suffix}")
    try:
        with reporting(path, "write"):
            final.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        yield partial
        with reporting(path, "write"):
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            partial.replace(final)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_chunks(path: PathLike, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file from its pieces, atomically."""
    with atomic(path) as partial, reporting(path, "write"), open(partial, "wb") as file:
        file.writelines(chunks)


def write_bytes(path: PathLike, data: bytes) -> None:
    """Write a file atomically."""
    write_chunks(path, [data])


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 atomically. Stray bytes that were read with the text go back as they came."""
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def write_json(path: PathLike, value: object) -> None:
    """Write indented JSON. `-` is standard output."""
    text = json.dumps(value, indent=1) + "\n"
    if str(path) == "-":
        sys.stdout.write(text)
    else:
        write_text(path, text)


@contextmanager
def json_array(path: PathLike) -> Iterator[Callable[..., None]]:
    """A function that streams items into a JSON array. `-` is standard output.

    If the writer is interrupted, the array is closed and kept with the items so far.
    """
    separator = "\n"
    interruption = None

    def write_items(*items: object) -> None:
        nonlocal separator
        pieces = []
        for item in items:
            pieces.append(separator + json.dumps(item))
            separator = ",\n"
        write("".join(pieces))

    with _text_stream(path) as write:
        write("[")
        try:
            yield write_items
        except KeyboardInterrupt as error:
            interruption = error
        write("\n]\n")
    if interruption:
        raise interruption


@contextmanager
def _text_stream(path: PathLike) -> Iterator[Callable[[str], None]]:
    """Only the errors of its own writes are laid at this file's door."""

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
            partial = stack.enter_context(atomic(path))
            with reporting(path, "write"):
                file = partial.open("w")
            stack.callback(close)
        yield write


def refuse_different(path: Path, text: str) -> None:
    """Stop if a file exists and says something else."""
    if path.exists() and _content(read_text(path, errors="surrogateescape")) != _content(text):
        raise DarknetError(f"{path} exists with other contents. Move it, or write elsewhere.")


def _content(text: str) -> list[str]:
    return [line for _, line in filled_lines(text)]


def write_unless_different(path: Path, text: str) -> None:
    """Write a file that is not there yet. One that is there must already say the same."""
    refuse_different(path, text)
    if not path.exists():
        write_text(path, text)


def holds_data(path: PathLike | None) -> bool:
    """Whether replacing this path could lose anything."""
    return path is not None and os.path.isfile(path) and os.path.getsize(path) > 0


def refuse_overwriting(output: PathLike | None, *inputs: object) -> None:
    """Stop before an output replaces one of the files that it is made from."""
    if output is None or not os.path.isfile(output):
        return
    for source in inputs:
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if is_file and os.path.samefile(output, str(source)):
            raise DarknetError(f"{output} is also an input. Choose another name for the output.")


def check_json_output(output: PathLike | None, *inputs: object) -> None:
    """JSON results replace only JSON: never an input, nor names or labels that we found."""
    refuse_overwriting(output, *inputs)
    if output is None or not holds_data(output) or Path(output).suffix.lower() == ".json":
        return
    if not re.match(rb'\s*(\[\s*[{\]]|\{\s*")', first_bytes(output)):
        raise DarknetError(f"{output} exists and is not JSON. Choose another name for the output.")
