"""From what a user names (files, folders, globs, lists, cameras, URLs) to images and videos."""

import glob
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pydarknet.errors import DarknetError
from pydarknet.media import images
from pydarknet.media.video import SUFFIXES as VIDEO_SUFFIXES
from pydarknet.media.video import Video
from pydarknet.util import files

T = TypeVar("T")
Result = TypeVar("Result")
Source = files.PathLike | int | Video
Sources = Source | Iterable[Source]


def expand(sources: Sources) -> list[Path | Video]:
    """The images and videos meant, in order. A listed file that is missing fails when read."""
    found: list[Path | Video] = []
    for source in [sources] if isinstance(sources, str | os.PathLike | int | Video) else sources:
        name = str(source)
        if isinstance(source, Video):
            found.append(source)
        elif (name.isdecimal() and not os.path.exists(name)) or name.startswith("/dev/video"):
            found.append(Video(int(name) if name.isdecimal() else name, live=True))
        elif re.match(r"[a-z]{3,}://", name):
            is_file = name.startswith(("http", "file")) and Path(name).suffix in VIDEO_SUFFIXES
            found.append(Video(name, live=not is_file))
        else:
            paths = _paths(name)
            found += [Video(str(p)) if p.suffix.lower() in VIDEO_SUFFIXES else p for p in paths]
    return found


def location(source: Path | Video) -> Path | str | int:
    return source.source if isinstance(source, Video) else source


def _paths(name: str) -> list[Path]:
    path, media = Path(name), images.SUFFIXES | VIDEO_SUFFIXES
    if os.path.isdir(path) or (path.suffix.lower() == ".txt" and os.path.exists(path)):
        return listed(path, media)
    if os.path.exists(path) or not re.search(r"[*?\[]", name):
        return [path]
    matches = sorted(map(Path, glob.glob(name, recursive=True)))
    if not (matches := [match for match in matches if match.suffix.lower() in media]):
        raise DarknetError(f"No image or video matches {name}.")
    return matches


def listed(path: Path, suffixes: frozenset[str] = images.SUFFIXES) -> list[Path]:
    """The files named in a list, or those under a folder, less hidden ones and our drawings."""
    if path.is_dir():
        found, visited = [], set()
        for folder, subfolders, names in os.walk(path, onerror=_refuse, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            subfolders[:] = sorted(name for name in subfolders if not _is_aside(name))
            paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            found += [file for file in paths if file.suffix.lower() in suffixes]
    else:
        lines = files.filled_lines(files.read_text(path))
        found = [files.locate(line, path, number) for number, line in lines]
    if not found:
        raise DarknetError(f"There are no images in {path}.")
    return found


def _refuse(error: OSError) -> None:
    with files.reporting(error.filename):
        raise error


def _is_aside(folder: str) -> bool:
    return folder.startswith(".") or folder in ("predictions", "__MACOSX")


def ahead(function: Callable[[T], Result], items: Iterable[T], depth: int = 4) -> Iterator[Result]:
    """Like map, but threads work up to `depth` items ahead of the reader."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(min(depth, os.cpu_count() or 1)) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
