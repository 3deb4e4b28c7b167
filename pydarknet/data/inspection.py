"""Checking that each image decodes, and reading its size and hash.

The results are kept in the user's cache folder, so an unchanged image is decoded only once.
"""

import hashlib
import os
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from pydarknet.data import box_layouts
from pydarknet.data.samples import NO_AREA, Findings, Sample, has_area
from pydarknet.errors import DarknetError
from pydarknet.media import images
from pydarknet.media.jpeg import is_jpeg
from pydarknet.model.graph import format_size
from pydarknet.model.layers import Size
from pydarknet.model.levels import Levels
from pydarknet.ops.boxes import scale_of, to_corners
from pydarknet.util import cache, files, limits, machine, progress
from pydarknet.util.iterables import ahead

_FACTS = np.dtype(
    [("stamp", "<u8"), ("width", "<u4"), ("height", "<u4"), ("digest", "V16"), ("is_jpeg", "?")]
)
"""What is known of an image file. `stamp` is a hash of its path, length and timestamps."""
_SLACK = 1.02
"""The factor by which boxes may overflow their image and still fit. They often do a little."""


def inspect(
    samples: list[Sample], key: str, levels: Levels | None, findings: Findings
) -> list[Sample]:
    """Return the samples whose images decode, with sizes filled in and labels in fractions.

    `key` names this list of images in the cache.
    """
    facts, errors = _facts(samples, key, levels)
    findings.problems += errors.values()
    readable = []
    sizes: dict[Size, Size] = {}
    for place, sample in enumerate(samples):
        if place not in errors:
            _, width, height, digest, sample.is_jpeg = facts.item(place)
            sample.size = sizes.setdefault((width, height), (width, height))  # Equal ones share.
            sample.digest = digest.hex()
            readable.append(sample)

    in_pixels = defaultdict(list)
    for sample in readable:
        if sample.stated_size is not None:
            in_pixels[sample.stated_size, sample.size].append(sample)
    box_layouts.check_units([x for group in in_pixels.values() for x in group], findings)
    for (stated, actual), group in in_pixels.items():
        frame = _label_frame(group, stated, actual, findings)
        for sample in group:
            _to_fractions(sample, frame)
    box_layouts.check_layout(readable, starts_at_corner=bool(in_pixels), findings=findings)
    for sample in readable if in_pixels else ():
        is_kept = has_area(sample.labels)
        if not is_kept.all():
            findings.notes[NO_AREA] += [str(sample.path)] * int((~is_kept).sum())
            sample.labels = sample.labels[is_kept]
    return readable


def _facts(
    samples: list[Sample], key: str, levels: Levels | None
) -> tuple[np.ndarray, dict[int, str]]:
    """A row of `_FACTS` for each sample, and the error message of each unreadable one, by place."""
    name = hashlib.sha256(os.fsencode(f"{key} {levels} {cv2.__version__}")).hexdigest()[:32]
    entry = f"images/{name}.bin"
    stamps = np.fromiter(map(_stamp, samples), np.uint64, len(samples))
    facts = _recalled(stamps, cache.read(cache.folder(), entry))

    def examine(place: np.intp) -> str | None:
        path = samples[place].path
        try:
            data = files.read_bytes(path, limits.IMAGE_BYTES)
            width, height = images.size_of(images.decode(data, path, levels=levels))
        except DarknetError as error:
            return str(error)
        digest = hashlib.sha256(data).digest()[:16]
        facts[place] = stamps[place], width, height, digest, is_jpeg(data)
        return None

    unknown = np.flatnonzero(facts["stamp"] != stamps)
    cores = machine.cores()
    results = ahead(examine, unknown, depth=4 * cores, threads=cores)
    shown = progress.track(results, "Checking", len(unknown))
    errors = {int(place): error for place, error in zip(unknown, shown, strict=True) if error}
    if len(errors) < len(unknown):
        sound = np.delete(facts, list(errors))
        cache.write(cache.folder(), entry, sound[sound["stamp"].argsort()].tobytes())
    return facts, errors


def _stamp(sample: Sample) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(files.stamp(sample.file))).digest()[:8])


def _recalled(stamps: np.ndarray, entry: bytes) -> np.ndarray:
    """Look stamps up in a cache entry, which is sorted by them. Absent ones get another's row."""
    if not entry or len(entry) % _FACTS.itemsize:
        return np.zeros(len(stamps), _FACTS)
    cached = np.frombuffer(entry, _FACTS)
    return cached.take(cached["stamp"].searchsorted(stamps), mode="clip")


def _label_frame(group: list[Sample], stated: Size, actual: Size, findings: Findings) -> Size:
    """Decide whether pixel boxes refer to the annotation's stated image size or the actual one.

    If the two differ, either the stated size is wrong or the images were resized afterwards. The
    tighter frame that holds all the boxes is the likelier one.
    """
    if stated == actual or not all(stated):
        return actual
    labels = np.vstack([sample.labels for sample in group])
    reach = to_corners(labels[:, 1:])[:, 2:].max(0, initial=0)
    overflow = {size: (reach / size).max() for size in (actual, stated)}
    fits_actual = overflow[actual] <= _SLACK
    fits_stated = overflow[stated] <= _SLACK
    has_same_shape = abs(stated[0] * actual[1] / (stated[1] * actual[0]) - 1) < 0.01
    was_enlarged = has_same_shape and stated[0] < actual[0] and fits_stated and len(labels) > 0
    was_resized = was_enlarged or (not fits_actual and overflow[stated] < overflow[actual])

    sizes = f"labelled at {format_size(stated)}, but the image is {format_size(actual)}"
    if stated == actual[::-1] and _is_turned(group[0].path, actual) and fits_stated:
        findings.problems += [
            f"{sample.path}: {sizes} once turned by its EXIF orientation, so its boxes may be "
            "sideways. Save it without that orientation, the way that it was labelled."
            for sample in group
        ]
        return actual
    outcome = "boxes scaled with them" if was_resized else "boxes taken in their own pixels"
    note = f"Images of another size than their labels state, {outcome}"
    findings.notes[note] += [f"{sample.path} ({sizes})" for sample in group]
    return stated if was_resized else actual


def _is_turned(path: Path, upright: Size) -> bool:
    return images.stored_size(files.read_bytes(path, limits.IMAGE_BYTES)) != upright


def _to_fractions(sample: Sample, frame: Size) -> None:
    scale = np.array([1, *scale_of(frame)], float)

    def scaled(labels: np.ndarray) -> np.ndarray:
        return (labels / scale).astype(np.float32)

    sample.labels = scaled(sample.labels)
    if sample.difficult is not None:
        sample.difficult = scaled(sample.difficult)
    if sample.crowds is not None:
        sample.crowds = scaled(sample.crowds)
    sample.stated_size = None
    sample.label_frame = None if frame == sample.size else frame
