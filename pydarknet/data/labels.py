"""Label files: where they are, and what they say."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.util import files, limits

_PIXELS_FROM = 2.0
"""A box may reach outside the frame, but no fraction is this large."""


class Labels(NamedTuple):
    rows: np.ndarray
    """Class, centre x, centre y, width and height."""
    problems: list[str]
    dropped: list[str]
    """Where there are boxes with no area inside the image."""


def candidates(image: Path) -> list[Path]:
    """Where an image's label file may be."""
    *folders, name = Path(os.path.abspath(image)).parts
    name, found = f"{os.path.splitext(name)[0]}.txt", [folders]
    for usual in ("images", "JPEGImages"):
        if usual in folders:
            last = len(folders) - 1 - folders[::-1].index(usual)
            found.append([*folders[:last], "labels", *folders[last + 1 :]])
    return [Path(*parts, name) for parts in found]


def read_for(image: Path, classes: int | None) -> Labels | None:
    """An image's labels, or None if it has no label file."""
    paths = [path for path in candidates(image) if os.path.isfile(path)]
    if not paths:
        return None
    first, *others = (read(path, classes) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if not np.array_equal(first.rows, other.rows):
            first.problems.append(f"{paths[0]} and {path} label one image differently.")
    return first


def read(path: Path, classes: int | None) -> Labels:
    rows, problems, dropped = [], [], []
    try:
        lines = files.filled_lines(files.read_text(path, limits.LABEL_FILE_BYTES))
        limits.enforce(path, len(lines), limits.LABELS_PER_IMAGE, "labels")
    except DarknetError as error:
        lines, problems = [], [str(error)]
    for number, line in lines:
        try:
            _, x, y, w, h = row = _parse(line, classes)
        except ValueError as error:
            problems.append(f"{path}:{number}: {error}")
            continue
        if w > 1e-9 < h and abs(2 * x - 1) < 1 + w and abs(2 * y - 1) < 1 + h:
            rows.append(row)
        else:
            dropped.append(f"{path}:{number}")
    return Labels(np.array(rows, np.float32).reshape(-1, 5), problems, dropped)


def _parse(line: str, classes: int | None) -> list[float]:
    words = line.split()
    if "," in line:
        raise ValueError("found a comma; write decimals with a point, and spaces between columns.")
    if len(words) != 5:
        raise ValueError(f"expected 5 columns (class x y width height), found {len(words)}.")
    try:
        class_id, x, y, w, h = row = list(map(float, words))
    except ValueError:
        raise ValueError(f"expected numbers, found {line[:60]!r}.") from None
    most = (classes or limits.CLASSES) - 1
    if not (0 <= class_id <= most and class_id.is_integer()):
        raise ValueError(f"class {words[0][:20]} is out of range: classes are 0 to {most}.")
    if max(x, y, w, h) >= _PIXELS_FROM:
        raise ValueError("these look like pixels; divide them by the image's width and height.")
    if not (w >= 0 <= h and x > -_PIXELS_FROM < y):
        raise ValueError(f"expected fractions of the image, found {line[:60]!r}.")
    return row
