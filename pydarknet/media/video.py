"""Video files, cameras and streams, read and written through OpenCV."""

import queue
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.util import files

SUFFIXES = frozenset(
    f".{suffix}" for suffix in "mp4 m4v mov avi mkv webm mpg mpeg ts mts wmv flv 3gp".split()
)


class Video:
    """A file gives every frame. A live source gives the newest, and drops stale ones."""

    def __init__(self, source: str | int, live: bool = False) -> None:
        self.source, self.live = source, live
        # A camera's URL often holds its password, which must not reach logs and results.
        public = re.sub(r"(://)(?:[^/]*@)?([^?]*).*", r"\1\2", str(source))
        self.name = f"camera{source}" if isinstance(source, int) else public
        self.rate, self.length, self._last = 25.0, 0, 0

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Frames with their numbers from 1, decoded on another thread."""
        capture = self._open()
        frames: queue.Queue[tuple[int, np.ndarray] | None] = queue.Queue(1 if self.live else 4)
        stop, number = threading.Event(), 0
        reader = threading.Thread(target=self._read, args=(capture, frames, stop), daemon=True)
        reader.start()
        try:
            while frame := frames.get():
                number = frame[0]
                yield frame
        finally:
            stop.set()
            reader.join(2)
        if number == 0:
            raise DarknetError(f"Cannot read a frame from {self.name}.")
        self._last = number

    def check_complete(self) -> None:
        """After reading: refuse a file that ended well before its stated length."""
        # The length can be an estimate, or include frames that an edit list hides.
        if self._last < 0.9 * self.length - 1:
            raise DarknetError(f"{self.name} ends after {self._last} of its {self.length} frames.")

    def _open(self) -> cv2.VideoCapture:
        if not self.live and "://" not in self.name:
            files.first_bytes(self.name)
        capture = cv2.VideoCapture(self.source)
        if not capture.isOpened():
            raise DarknetError(f"Cannot open {self.name} as a video.")
        if 0 < (rate := capture.get(cv2.CAP_PROP_FPS)) <= 1000:
            self.rate = rate
        self.length = 0 if self.live else max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        return capture

    def _read(self, capture: cv2.VideoCapture, frames: queue.Queue, stop: threading.Event) -> None:
        def offer(item: object) -> None:
            while not stop.is_set():
                with suppress(queue.Full):
                    return frames.put(item, timeout=0.05)

        try:
            number = 0
            while not stop.is_set() and (read := capture.read())[0]:
                if self.live:
                    with suppress(queue.Empty):
                        frames.get_nowait()
                offer((number := number + 1, read[1]))
        finally:
            capture.release()
            offer(None)


class Recorder:
    """Writes frames to a video, which takes its name when it is closed."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path, self.rate, self.count = path, rate, 0
        self._stack = ExitStack()
        self._writer: cv2.VideoWriter | None = None

    def write(self, frame: np.ndarray) -> None:
        if self._writer is None:
            self._size = frame.shape[1], frame.shape[0]
            self._writer = self._stack.enter_context(self._opened())
        is_same = frame.shape[1::-1] == self._size  # OpenCV drops other sizes without a word.
        self._writer.write(frame if is_same else cv2.resize(frame, self._size))
        self.count += 1

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def _opened(self) -> Iterator[cv2.VideoWriter]:
        codec = {".avi": "MJPG", ".webm": "VP80"}.get(self.path.suffix.lower(), "mp4v")
        with files.atomic(self.path) as partial:
            fourcc = cv2.VideoWriter.fourcc(*codec)
            writer = cv2.VideoWriter(str(partial), fourcc, self.rate, self._size)
            if not writer.isOpened():
                raise DarknetError(f"OpenCV cannot write {self.path}. Try .mp4 or .avi.")
            yield writer
            writer.release()
            # OpenCV does not report a failed write, so count what arrived.
            if cv2.VideoCapture(str(partial)).get(cv2.CAP_PROP_FRAME_COUNT) < 0.99 * self.count:
                raise DarknetError(f"Cannot write all of {self.path}. Is the disk full?")
