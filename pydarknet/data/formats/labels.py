"""Darknet's label files: where they are, and what they say."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pydarknet.data.samples import (
    NO_AREA,
    POLYGONS,
    UNLABELLED,
    Findings,
    Sample,
    has_area,
    no_labels,
)
from pydarknet.errors import DarknetError
from pydarknet.media import sources
from pydarknet.util import files, limits

_PIXELS_FROM = 2.0
"""A box may reach outside the frame, but no fraction is this large."""


def candidates(image: Path) -> list[Path]:
    """Where an image's label file may be."""
    *folders, name = Path(os.path.abspath(image)).parts
    places = [folders]
    for usual in ("images", "JPEGImages"):
        if usual in folders:
            last = len(folders) - 1 - folders[::-1].index(usual)
            places.append([*folders[:last], "labels", *folders[last + 1 :]])
    stem, _ = os.path.splitext(name)
    return [Path(*place, f"{stem}.txt") for place in places]


def images_in(source: Path, findings: Findings) -> list[Path]:
    """The images under a folder, or those that a list names."""
    if source.is_dir():
        return sources.in_folder(source)
    images = []
    for number, written, found in sources.in_list(source):
        if found is None:
            findings.problems.append(f"{source}:{number}: {written} does not exist.")
        else:
            images.append(found)
    return images


def labelled(
    images: Sequence[Path], classes: int | None, findings: Findings, keypoints: bool = False
) -> list[Sample]:
    """Each image with the labels of its file. With `keypoints`, more columns follow each box."""
    samples = []
    unlabelled = []
    for image in images:
        paths = [path for path in candidates(image) if os.path.isfile(path)]
        labels = read(paths[0], classes, findings, keypoints) if paths else no_labels()
        for other in paths[1:]:
            if not np.array_equal(labels, read(other, classes, Findings(), keypoints)):
                findings.problems.append(f"{paths[0]} and {other} label one image differently.")
        if not paths:
            unlabelled.append(str(image))
        samples.append(Sample(image, labels))
    if images and len(unlabelled) == len(images):
        places = " and ".join(map(str, candidates(images[0])))
        findings.missing_labels = (
            f"No image has a label file. For the first, we looked for {places}."
        )
    elif unlabelled:
        findings.notes[UNLABELLED] += unlabelled
    return samples


def read(
    path: Path, classes: int | None, findings: Findings, keypoints: bool = False
) -> np.ndarray:
    """The good rows of one file."""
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
            findings.notes[POLYGONS].append(f"{path}:{number}")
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
    """The centred box around some points."""
    return [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
