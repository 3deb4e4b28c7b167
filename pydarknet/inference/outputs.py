"""Outputs for detections: Darknet's JSON, label files and a preview window."""

import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.inference.detections import NO_TRACK, Detections
from pydarknet.media import video
from pydarknet.util import files, replacing, urls, writing
from pydarknet.util.naming import Namer

log = logging.getLogger(__name__)
Sink = Callable[[Detections], None]
"""An output that is called with the detections of each image or frame in turn."""
_RELATIVE_KEYS = ("center_x", "center_y", "width", "height")
_ESCAPE = 27


def shown(found: Detections) -> Detections:
    """The detections without those of classes named `dont_show...`, as Darknet hides them."""
    is_shown = [not name.startswith("dont_show") for name in found.names]
    return found if all(is_shown) else found[is_shown]


def track_ids_of(found: Detections) -> list[int | None]:
    """Each detection's track id, or None where it has none yet. Without tracking, it is empty."""
    ids = [] if found.track_ids is None else found.track_ids.tolist()
    return [None if each == NO_TRACK else each for each in ids]


@contextmanager
def json_file(path: files.PathLike, live: bool = False) -> Iterator[Sink]:
    """A sink for Darknet's `-out` format, with each frame's time. If `live`, it survives a kill."""
    numbers = itertools.count(1)

    def entry(found: Detections) -> dict[str, Any]:
        number = next(numbers)
        objects: list[dict[str, Any]] = [
            {
                "class_id": each.class_id,
                "name": each.name,
                "relative_coordinates": dict(zip(_RELATIVE_KEYS, box, strict=True)),
                "confidence": round(each.score, 6),
            }
            for each, box in zip(found, found.relative.round(6).tolist(), strict=True)
        ]
        for each, track_id in zip(objects, track_ids_of(found), strict=False):
            each["track_id"] = track_id
        about: dict[str, Any] = {"frame_id": found.frame or number, "filename": found.source}
        if found.time is not None:
            about["time"] = round(found.time, 6)
        if found.clock:
            about["clock"] = found.clock.isoformat(timespec="milliseconds")
        return about | {"objects": objects}

    with writing.json_array(path, live) as write:
        yield lambda found: write(entry(found))


def _distinct(found: Detections) -> Detections:
    """Each distinct box once, with its best class."""
    _, firsts = np.unique(found.boxes, axis=0, return_index=True)
    return found[np.sort(firsts)]


def as_labels(found: Detections) -> Detections:
    """The detections that can be labels: each box once, and only its part inside the image."""
    inside = found.clipped()
    has_area = inside.relative[:, 2:].min(1) > 0
    return _distinct(inside[has_area])


def write_labels(found: Detections, path: Path, overwrite: bool) -> None:
    """Write a Darknet label file: a line for each distinct box, with its best class."""
    best = _distinct(found)
    rows = zip(best.class_ids, best.relative, strict=True)
    text = "".join(f"{i} {x:.4f} {y:.4f} {w:.4f} {h:.4f}\n" for i, (x, y, w, h) in rows)
    rule = replacing.unless_overwrite(replacing.same_text(text), overwrite)
    writing.write_text(path, text, rule)


def stem_of(source: str | None, is_live: bool = False) -> str:
    """The file name stem for outputs made from a source. A live URL's has its host."""
    name = str(source)
    if urls.is_url(name) and (is_live or Path(name).suffix.lower() not in video.SUFFIXES):
        return re.sub(r"[^\w.-]+", "_", name.partition("://")[2]).strip("_") or "stream"
    return Path(name).stem


def frame_stem(found: Detections) -> str:
    """The file name stem for outputs made from one image or frame, such as `clip_000012`."""
    stem = stem_of(found.source, is_live=found.clock is not None)
    return f"{stem}_{found.frame:06}" if found.frame else stem


def label_folder(folder: Path, overwrite: bool) -> Sink:
    """A sink that writes a Darknet label file per image or frame, with boxes clipped."""
    namer = Namer(folder)

    def write(found: Detections) -> None:
        stem = frame_stem(found)
        path = namer.claim(stem, ".txt", remember=found.clock is None)
        if path.stem != stem:
            log.warning(f"Another input has that name, so the labels of {found.source} are {path}.")
        write_labels(as_labels(found), path, overwrite)

    return write


def why_no_window() -> str | None:
    """Why OpenCV cannot open a window here, if it cannot."""
    if re.search(r"GUI:\s+NONE", cv2.getBuildInformation()):
        return (
            "this OpenCV has no windows. Run: pip uninstall opencv-python-headless && "
            "pip install --force-reinstall opencv-python"
        )
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return "there is no display" if sys.platform == "linux" and not has_screen else None


def show(found: Detections) -> None:
    """Show detections in a window. An image waits for a key, a video does not. Q or Esc stops."""
    try:
        cv2.imshow(str(found.source) if found.clock else "pydarknet", found.draw())
    except cv2.error as error:
        raise DarknetError(f"Cannot open a window: {error.err}.") from error
    key = cv2.waitKey(1 if found.frame else 0) & 0xFF
    if key in (_ESCAPE, ord("q")):
        raise KeyboardInterrupt
