"""Where detections go: JSON, label files, pictures, videos and a window. No input is replaced."""

import itertools
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.inference.detections import Detections
from pydarknet.media import drawing, images, sources, video
from pydarknet.media.video import Recorder, Video
from pydarknet.util import files

log = logging.getLogger(__name__)
Sink = Callable[[Detections], None]
_RELATIVE = ("center_x", "center_y", "width", "height")


def shown(found: Detections) -> Detections:
    """By Darknet's convention, classes named `dont_show...` are left out."""
    hidden = [name.startswith("dont_show") for name in found.names]
    return found[np.logical_not(hidden)] if any(hidden) else found


@contextmanager
def json_file(path: files.PathLike) -> Iterator[Sink]:
    """Darknet's `-out` format."""
    numbers = itertools.count(1)

    def entry(found: Detections) -> dict[str, Any]:
        objects = [
            {
                "class_id": class_id,
                "name": name,
                "relative_coordinates": dict(zip(_RELATIVE, box, strict=True)),
                "confidence": round(score, 6),
            }
            for (name, score, _, class_id), box in zip(
                found, found.relative.round(6).tolist(), strict=True
            )
        ]
        number = next(numbers)
        return {"frame_id": found.frame or number, "filename": found.source, "objects": objects}

    with files.json_array(path) as write:
        yield lambda found: write(entry(found))


def write_labels(found: Detections, path: Path, overwrite: bool) -> None:
    """A line per box, with its best class."""
    best = found[np.sort(np.unique(found.boxes, axis=0, return_index=True)[1])]
    rows = zip(best.class_ids, best.relative, strict=True)
    text = "".join(f"{i} {x:.4f} {y:.4f} {w:.4f} {h:.4f}\n" for i, (x, y, w, h) in rows)
    (files.write_text if overwrite else files.write_unless_different)(path, text)


class Namer:
    """Output names after the inputs' own, numbered where two would clash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._taken: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}

    def claim(self, stem: str, suffix: str, is_free: Callable[[Path], bool]) -> Path:
        for number in self._numbers.setdefault(stem + suffix, itertools.count(1)):
            path = self.folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}"
            if path.name.casefold() not in self._taken and is_free(path):
                break
        self._taken.add(path.name.casefold())
        return path


def stem_of(found: Detections) -> str:
    name = Path(str(found.source)).stem
    return re.sub(r"[^\w.-]+", "_", name) if "://" in str(found.source) else name


def label_folder(folder: Path, overwrite: bool) -> Sink:
    namer = Namer(folder)

    def write(found: Detections) -> None:
        stem = stem_of(found) + (f"_{found.frame:06}" if found.frame else "")
        path = namer.claim(stem, ".txt", lambda _: True)
        if path.stem != stem:
            log.warning(f"Another input has that name, so the labels of {found.source} are {path}.")
        inside = found.clipped()
        write_labels(inside[(inside.relative[:, 2:] > 0).all(1)], path, overwrite)

    return write


class Pictures:
    """Saves drawings on another thread: a JPEG per image, and an MP4 per video.

    `out` is a folder, or the one file to write.
    """

    def __init__(self, out: Path, inputs: Sequence[Path | Video]) -> None:
        self.out, self.namer = out, Namer(out)
        self.is_file = out.suffix.lower() in images.SUFFIXES | video.SUFFIXES and not out.is_dir()
        is_video = out.suffix.lower() in video.SUFFIXES
        if self.is_file and [isinstance(x, Video) for x in inputs] != [is_video]:
            kind = "video" if is_video else "image"
            raise DarknetError(f"{out} can hold one {kind}. For these sources, name a folder.")
        files.refuse_overwriting(out, *map(sources.location, inputs))
        self._videos = {x.name: x for x in inputs if isinstance(x, Video)}
        self._inputs = {os.path.realpath(x) for x in inputs if isinstance(x, Path)}
        self._pool, self._pending = ThreadPoolExecutor(1), deque[Future[None]]()
        self._recorder: Recorder | None = None
        self._last_frame: tuple[str | None, float] = None, 0
        self.written: list[Path] = []

    def __call__(self, found: Detections) -> None:
        self._pending.append(
            self._pool.submit(self._add_frame if found.frame else self._save, found)
        )
        while len(self._pending) > 2:
            self._pending.popleft().result()

    def close(self) -> None:
        self._pending.append(self._pool.submit(self._end_video))
        self._pool.shutdown()
        for job in self._pending:
            job.result()
        if self.written:
            many = f"{len(self.written):,} files in {self.out}"
            log.info(f"Saved {self.written[0] if len(self.written) == 1 else many}")

    def _save(self, found: Detections) -> None:
        def is_free(path: Path) -> bool:
            is_input = os.path.realpath(path) in self._inputs
            return not is_input and (not path.exists() or drawing.is_drawing(path))

        path = self.out if self.is_file else self.namer.claim(stem_of(found), ".jpg", is_free)
        drawing.save(path, found.draw())
        self.written.append(path)

    def _add_frame(self, found: Detections) -> None:
        assert found.source and found.frame
        source, number = self._last_frame
        if not self._recorder or found.source != source or found.frame <= number:
            self._end_video()
            claim = self.namer.claim(stem_of(found), ".mp4", lambda path: not path.exists())
            self._recorder = Recorder(
                self.out if self.is_file else claim, self._videos[found.source].rate
            )
            self.written.append(self._recorder.path)
        drawn = found.draw()
        while self._recorder.count < found.frame:  # Standing in for dropped frames keeps the pace.
            self._recorder.write(drawn)
        self._last_frame = found.source, found.frame

    def _end_video(self) -> None:
        if self._recorder:
            with closing(self._recorder):
                self._recorder = None


def window_obstacle() -> str | None:
    """Why OpenCV cannot open a window here, if it cannot."""
    if re.search(r"GUI:\s+NONE", cv2.getBuildInformation()):
        return (
            "this OpenCV has no windows. Run: pip uninstall opencv-python-headless && "
            "pip install --force-reinstall opencv-python"
        )
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return "there is no display" if sys.platform == "linux" and not has_screen else None


def show(found: Detections) -> None:
    """An image waits for a key, and a video does not. Q and Escape stop."""
    cv2.imshow("pydarknet", found.draw())
    if cv2.waitKey(1 if found.frame else 0) & 0xFF in (27, ord("q")):
        raise KeyboardInterrupt
