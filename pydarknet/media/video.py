"""Frames from files and streams through PyAV, and from cameras through OpenCV."""

from __future__ import annotations

import itertools
import os
import queue
import re
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.util import files

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

SUFFIXES = frozenset(
    ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .ts .mts .m2ts .wmv .asf .flv .3gp .ogv .vob .mxf "
    ".h264 .h265 .264 .265 .hevc .mjpeg .mjpg .y4m".split()
)
_NETWORK_TIMEOUT_SECONDS = 30
_FRAMES_AHEAD = 4


class Frame(NamedTuple):
    """One picture of a video."""

    number: int
    """From 1."""
    time: float
    """Seconds from the start."""
    pixels: np.ndarray
    """Upright BGR, in bytes unless the video has 16 bits."""


def is_url(name: str) -> bool:
    """Whether a source is on the network, or at least named like that."""
    return re.match(r"[a-zA-Z]{3,}://", name) is not None


def comment_of(path: Path) -> str:
    """The comment in a video file's metadata."""
    with Video(str(path)).opened() as container:
        return container.metadata.get("comment") or container.metadata.get("COMMENT", "")


class Video:
    """A file gives every frame. A live source gives the newest, and drops stale ones.

    What is known of the video is filled in by the time that its first frame arrives.
    """

    def __init__(self, source: str | int) -> None:
        self.source = source
        self.is_camera = isinstance(source, int) or source.startswith("/dev/video")
        self.name = f"camera{source}" if isinstance(source, int) else source
        if is_url(self.name):  # It often holds a password, which must not reach logs and results.
            self.name = re.sub(r"(://)(?:[^/]*@)?([^?#]*).*", r"\1\2", self.name)
        self.live = self.is_camera
        self.rate = Fraction(25)
        self.time_base = Fraction(1, 1000)
        self.length: int | None = None
        """How many frames it says that it has. Only a progress bar may rely on this."""
        self.last_number: int | None = None
        """Once it has been read to its end."""
        self._damage: str | None = None

    def __iter__(self) -> Iterator[Frame]:
        """The frames, decoded on another thread. Call `check_whole` afterwards."""
        frames: queue.Queue[Frame | Exception | None] = queue.Queue(_FRAMES_AHEAD)
        stop = threading.Event()
        reader = threading.Thread(target=self._read, args=(frames, stop), daemon=True)
        reader.start()
        self.last_number = None
        last_number = None
        try:
            while (item := frames.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                last_number = item.number
                yield item
        finally:
            stop.set()
            reader.join(2)
        if last_number is None:
            raise DarknetError(f"Cannot read a frame from {self.name}.")
        self.last_number = last_number

    def check_whole(self) -> None:
        """After reading: say so if frames were lost."""
        if self._damage:
            raise DarknetError(f"{self.name} {self._damage}. Frames read: {self.last_number:,}.")

    @contextmanager
    def opened(self) -> Iterator[InputContainer]:
        """The file or stream as PyAV's container."""
        import av

        source = str(self.source)
        options = {}
        if not is_url(source):
            files.first_bytes(source)
            source = f"file:{source}"  # FFmpeg would take a colon in the name for a protocol's.
        elif source.lower().startswith("http") and self._suffix in (".mp4", ".mov", ".m4v"):
            # Their index may come last, and not every server lets a reader go back.
            source = f"cache:{source}"
            options["read_ahead_limit"] = "-1"
        # Since version 19, which Python 3.10 cannot have, PyAV takes metadata that is not UTF-8.
        is_strict = int(av.__version__.partition(".")[0]) < 19
        leniency: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
        try:
            container = av.open(
                source,
                container_options=options,
                timeout=_NETWORK_TIMEOUT_SECONDS if is_url(self.name) else None,
                **leniency,
            )
        except av.FFmpegError as error:  # Its own text would show a URL's password.
            raise DarknetError(f"Cannot open {self.name} as a video: {error.strerror}.") from None
        with container:
            yield container

    @property
    def _suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    def _read(self, frames: queue.Queue, stop: threading.Event) -> None:
        def offer(item: object) -> None:
            while not stop.is_set():
                with suppress(queue.Full):
                    return frames.put(item, timeout=0.05)

        self._damage = None
        try:
            with closing(self._from_camera() if self.is_camera else self._decoded()) as source:
                for frame in source:
                    if stop.is_set():
                        break
                    if self.live:
                        with suppress(queue.Empty):
                            frames.get_nowait()
                    offer(frame)
        except Exception as error:
            offer(error)
        offer(None)

    def _from_camera(self) -> Generator[Frame]:
        capture = cv2.VideoCapture(self.source)
        try:
            if not capture.isOpened():
                raise DarknetError(f"Cannot open {self.name} as a video.")
            rate = capture.get(cv2.CAP_PROP_FPS)
            if 0 < rate <= 1000:
                self.rate = Fraction(rate).limit_denominator(1001)
            start = None
            for number in itertools.count(1):
                is_read, pixels = capture.read()
                if not is_read:
                    return
                start = start or time.perf_counter()
                yield Frame(number, time.perf_counter() - start, pixels)
        finally:
            capture.release()

    def _decoded(self) -> Generator[Frame]:
        with self.opened() as container:
            stream = self._picture_stream(container)
            start = start_time(container)
            previous = None
            for number, frame in enumerate(self._frames(container, stream), 1):
                seconds = None if frame.pts is None else float(frame.pts * self.time_base) - start
                if previous is not None and (seconds is None or seconds <= previous):
                    seconds = previous + 1 / float(self.rate)  # Some formats have no true times.
                previous = seconds or 0.0
                yield Frame(number, previous, _upright_pixels(frame))
            if self._is_cut_short(container):
                self._damage = "is cut short"

    def _picture_stream(self, container: InputContainer) -> VideoStream:
        stream: Any = container.streams.best("video")  # Not cover art, nor a thumbnail.
        if stream is None or stream.codec_context is None:
            raise DarknetError(f"{self.name} has no picture that we can decode.")
        stream.codec_context.thread_type = "AUTO"
        self.rate = _fraction(stream.guessed_rate or stream.average_rate or self.rate)
        self.time_base = _fraction(stream.time_base or self.time_base)
        self.length = stream.frames or None
        is_named_file = self._suffix in SUFFIXES and self.name.lower().startswith(("http", "file"))
        has_end = is_named_file or bool(container.duration) or bool(_known_size(container))
        self.live = is_url(self.name) and not has_end
        return stream

    def _frames(self, container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
        """Every frame that decodes. Any that does not is remembered as damage."""
        import av

        has_begun = False  # A recording may start between key frames, and nothing is amiss.
        for packet in self._packets(container, stream):
            has_begun = has_begun or (packet is not None and packet.is_keyframe)
            try:
                frames = stream.decode(packet)
                is_sound = not any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames = []
                is_sound = False
            if has_begun and not is_sound:
                self._note_damage()
            yield from frames

    def _packets(self, container: InputContainer, stream: VideoStream) -> Iterator[Packet | None]:
        """The stream's whole packets, then None, which drains the decoder."""
        import av

        try:
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    self._note_damage()
                elif packet.size:
                    yield packet
        except av.FFmpegError as error:
            self._damage = f"breaks off: {error.strerror}"
        yield None

    def _note_damage(self) -> None:
        if not self.live:  # Streams lose packets as a matter of course.
            self._damage = "has damaged frames"

    def _is_cut_short(self, container: InputContainer) -> bool:
        """Whether the file's own index or header speaks of bytes past its end."""
        ends = [
            entry.pos + entry.size
            for stream in container.streams
            for entry in stream.index_entries[-1:]
        ]
        if os.path.isfile(self.name):
            ends.append(_stated_size(files.first_bytes(self.name)))
        return 0 < _known_size(container) < max(ends, default=0)


def start_time(container: InputContainer) -> float:
    """The timestamp, in seconds, at which a container starts to play."""
    return (container.start_time or 0) / 1e6


def _fraction(ratio: Any) -> Fraction:
    """PyAV has a type of its own."""
    return Fraction(ratio.numerator, ratio.denominator)


def _known_size(container: InputContainer) -> int:
    """Its bytes, or 0 if it has no end."""
    return max(container.size or 0, 0)


def _upright_pixels(frame: VideoFrame) -> np.ndarray:
    is_deep = frame.format.components[0].bits == 16  # Such as a thermal camera's.
    pixels = frame.to_ndarray(format="bgr48le" if is_deep else "bgr24")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def _stated_size(start: bytes) -> int:
    """The bytes that an AVI, ASF or Matroska header promises. FFmpeg only logs a shortfall."""
    if start.startswith(b"RIFF") and start[4:8] != b"\xff\xff\xff\xff":
        return 8 + int.from_bytes(start[4:8], "little")
    if properties := re.search(rb"(?s)\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", start):
        return int.from_bytes(properties[1], "little")
    if segment := re.match(rb"(?s)\x1a\x45\xdf\xa3.{,100}?\x18\x53\x80\x67\x01(.{7})", start):
        is_unknown = segment[1] == b"\xff" * 7
        return 0 if is_unknown else segment.end() + int.from_bytes(segment[1], "big")
    return 0
