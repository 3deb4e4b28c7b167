"""Which existing files an output may replace. Every write names one of these rules."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from pydarknet.errors import DarknetError
from pydarknet.util import files


class Rule(NamedTuple):
    """An overwrite policy: decides whether an output may replace the file already at its path."""

    allows: Callable[[Path], bool]
    objection: str = ""
    """Ends the sentence "FILE exists and ...", if the file must stay."""


ANYTHING = Rule(lambda _: True)
"""Allows replacing any file. For caches, a training run's own files, and --overwrite."""
NOTHING = Rule(lambda _: False, "is kept. Choose another name.")


def starting_like(pattern: bytes, kind: str) -> Rule:
    """A rule that allows replacing a file whose first bytes match a regular expression.

    It is for formats that cannot carry a mark to say that pydarknet wrote them.
    """

    def allows(path: Path) -> bool:
        return re.match(pattern, files.first_bytes(path)) is not None

    return Rule(allows, f"is not {kind}. Move it, or write elsewhere.")


JSON = starting_like(rb'(\xef\xbb\xbf)?\s*(\[\s*[{\]]|\{\s*["}])', "JSON")


def signed(signature: str, kind: str) -> Rule:
    """A rule that allows replacing a file that has `signature` near its start or its end."""

    def allows(path: Path) -> bool:
        return signature.encode() in files.first_bytes(path) + files.last_bytes(path)

    return Rule(allows, f"is not {kind}. Move it, or write elsewhere.")


def same_text(text: str) -> Rule:
    """A rule that allows replacing a file with the same lines as `text`, ignoring their padding."""

    def lines(contents: str) -> list[str]:
        return [line for _, line in files.filled_lines(contents)]

    def allows(path: Path) -> bool:
        return lines(files.read_text(path, errors="surrogateescape")) == lines(text)

    return Rule(allows, "has other contents. Move it, or write elsewhere.")


def same_bytes(pieces: Callable[[], Iterable[bytes | memoryview]]) -> Rule:
    """A rule that allows replacing a file whose bytes are exactly these chunks, joined."""

    def allows(path: Path) -> bool:
        with files.reporting(path), open(path, "rb") as file:
            is_same = all(file.read(len(piece)) == piece for piece in pieces())
            return is_same and not file.read(1)

    return Rule(allows, "has other contents. Move it, or write elsewhere.")


def unless_overwrite(rule: Rule, overwrite: bool) -> Rule:
    """Apply --overwrite: allow any file if it is set, or else mention it in the rule's error."""
    if overwrite:
        return ANYTHING
    return rule._replace(objection=f"{rule.objection} To replace it, add --overwrite.")


def is_free(path: Path, rule: Rule) -> bool:
    """Whether nothing exists at `path`, or only a file that the rule allows replacing."""
    return not os.path.lexists(path) or (os.path.isfile(path) and rule.allows(path))


def check_folder(output: files.PathLike) -> None:
    """Refuse an output folder unless it is new or empty."""
    with files.reporting(output, "write"):
        if os.path.lexists(output) and (not os.path.isdir(output) or os.listdir(output)):
            raise DarknetError(f"{output} exists, and is kept. Name a new or an empty folder.")


def check(output: files.PathLike | None, rule: Rule, inputs: Iterable[object] = ()) -> None:
    """Refuse an output that would replace one of its `inputs`, or a file that the rule protects.

    Writers call this themselves. Commands also call it first, to fail before the slow part.
    """
    if output is None or not os.path.isfile(output):
        return
    for source in inputs:
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if is_file and os.path.samefile(output, str(source)):
            raise DarknetError(f"{output} is also an input. Choose another name for the output.")
    is_empty = os.path.getsize(output) == 0  # As a temporary file is, that waits for the output.
    if not (is_empty or rule.allows(Path(output))):
        raise DarknetError(f"{output} exists and {rule.objection}")
