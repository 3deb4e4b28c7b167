"""Finding and parsing Darknet's .txt label files."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pydarknet.data.formats import signatures
from pydarknet.data.listing import Listing
from pydarknet.data.samples import (
    NO_AREA,
    POLYGONS,
    Findings,
    Sample,
    has_area,
    no_labels,
)
from pydarknet.errors import DarknetError
from pydarknet.media import sources
from pydarknet.util import files, limits, urls

_PIXELS_FROM = 2.0
"""Coordinates from this value up are taken for pixels.

No overflowing box's fraction is so large.
"""
_SIXTH_COLUMN = "Boxes with a sixth column, taken for a score or a track and ignored"


def candidates(image: Path) -> list[Path]:
    """The paths where an image's label file may be: beside it, or in a parallel labels folder."""
    folder, name = os.path.split(os.path.abspath(image))
    stem, _ = os.path.splitext(name)
    return [Path(place, f"{stem}.txt") for place in _label_folders(folder)]


@functools.lru_cache(256)
def _label_folders(image_folder: str) -> list[str]:
    folders = Path(image_folder).parts
    places = [folders]
    lowered = [folder.lower() for folder in folders]
    for usual in ("images", "jpegimages"):
        if usual in lowered:
            last = len(folders) - 1 - lowered[::-1].index(usual)
            spellings = ["labels"] if folders[last].islower() else ["labels", "Labels", "LABELS"]
            places += [(*folders[:last], name, *folders[last + 1 :]) for name in spellings]
    return [os.path.join(*place) for place in places]


def files_of(image: Path) -> list[Path]:
    """The label files that an image has. Usually that is one."""
    return list(filter(os.path.isfile, candidates(image)))


def is_label_file(path: Path) -> bool:
    """Whether a text file looks like Darknet labels, valid or not. An empty file does."""
    start = files.first_bytes(path).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    is_numbers = re.match(rb"(?:[-+.,\de]+[ \t]+){3}[-+.\d]", start) is not None
    return not start or (is_numbers and not signatures.format_of(path))


def images_in(source: Path, findings: Findings) -> Listing:
    """The paths of the images under a folder or in a list file. Missing ones become problems."""
    if source.is_dir():
        return Listing(sources.in_folder(source))
    images = Listing()
    for number, written, found in sources.in_list(source):
        if found is None:
            findings.problems.append(
                f"{source}:{number}: {urls.safe_name(written)} does not exist."
            )
        else:
            images.append(found)
    return images


def labelled(
    images: Listing,
    classes: int | None,
    findings: Findings,
    *,
    keypoints: bool = False,
    files_of: Callable[[Path], list[Path]] = files_of,
) -> list[Sample]:
    """Read each image's label file into a `Sample`. With `keypoints`, extra columns are ignored."""
    samples = []
    for image in images:
        paths = files_of(image)
        labels = read(paths[0], classes, findings, keypoints) if paths else no_labels()
        for other in paths[1:]:
            if not np.array_equal(labels, read(other, classes, Findings(), keypoints)):
                findings.problems.append(f"{paths[0]} and {other} label one image differently.")
        samples.append(Sample(image, labels, annotations=tuple(map(str, paths))))
    if images and not any(sample.annotations for sample in samples):
        places = " and ".join(map(str, candidates(images[0])[:2]))
        findings.missing_labels = (
            f"No image has a label file. For the first, we looked for {places}."
        )
    return samples


def read(
    path: Path, classes: int | None, findings: Findings, keypoints: bool = False
) -> np.ndarray:
    """Parse a label file into rows of class, x, y, w and h, reporting bad lines in `findings`."""
    try:
        lines = files.filled_lines(files.read_text(path, limits.LABEL_FILE_BYTES))
        limits.enforce(path, len(lines), limits.LABELS_PER_IMAGE, "labels")
    except DarknetError as error:
        findings.problems.append(str(error))
        return no_labels()
    rows = {}
    for number, line in lines:
        words = line.split()[:5] if keypoints else line.split()
        try:
            rows[number] = _parse(words, classes)
        except ValueError as error:
            findings.problems.append(f"{path}:{number}: {error}")
            continue
        if len(words) > 5:
            findings.notes[_SIXTH_COLUMN if len(words) == 6 else POLYGONS].append(
                f"{path}:{number}"
            )
    labels = np.array(list(rows.values()), np.float32).reshape(-1, 5)
    is_kept = has_area(labels)
    if not is_kept.all():
        findings.notes[NO_AREA] += [f"{path}:{n}" for n in np.array(list(rows))[~is_kept]]
    return labels[is_kept]


def _parse(words: list[str], classes: int | None) -> list[float]:
    line = " ".join(words)
    if "," in line:
        raise ValueError("found a comma; write decimals with a point, and spaces between columns.")
    is_polygon = len(words) >= 7 and len(words) % 2 == 1
    if len(words) == 6 and re.fullmatch(r"-?\d+(\.0*)?|0?\.\d+|\d(\.\d+)?e-\d+", words[5]):
        words = words[:5]  # A track's number, or a score. An angle would seldom be either.
    if len(words) != 5 and not is_polygon:
        raise ValueError(f"expected 5 columns (class x y width height), found {len(words)}.")
    try:
        class_id, *numbers = map(float, words)
    except ValueError:
        raise ValueError(f"expected numbers, found {line[:60]!r}.") from None
    most = (classes or limits.CLASSES) - 1
    if not (class_id.is_integer() and 0 <= class_id <= most):
        raise ValueError(f"class {words[0][:20]} is out of range: classes are 0 to {most}.")
    if max(numbers) >= _PIXELS_FROM:
        raise ValueError("these look like pixels; divide them by the image's width and height.")
    x, y, w, h = _around(numbers[::2], numbers[1::2]) if is_polygon else numbers
    if not all(abs(number) < _PIXELS_FROM for number in numbers) or min(w, h) < 0:
        raise ValueError(f"expected fractions of the image, found {line[:60]!r}.")
    return [class_id, x, y, w, h]


def _around(xs: list[float], ys: list[float]) -> list[float]:
    """The bounding box of a polygon's points, as centre x, centre y, width and height."""
    return [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
