"""Opening a video file or stream, and decoding its frames, through PyAV."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.util import files, urls

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer

NETWORK_SECONDS = 30
"""The timeout for opening or reading a remote video file."""


class Track(NamedTuple):
    """A video track's frame rate, time base and pixel shape, which an annotated copy must match."""

    rate: Fraction = Fraction(25)
    time_base: Fraction = Fraction(1, 1000)
    pixel_aspect: Fraction = Fraction(1)
    """The width of an upright pixel over its height."""
    length: int | None = None
    """The frame count in the file's header. Only a progress bar may rely on it."""


class Decoded(NamedTuple):
    """One decoded frame."""

    pixels: np.ndarray
    """The upright BGR image, as uint8, or as uint16 for a 16-bit video."""
    timestamp: float | None
    """Seconds from the start, if the format says."""


@contextmanager
def opened(
    source: str,
    options: Mapping[str, str] | None = None,
    timeouts: tuple[float, float] = (NETWORK_SECONDS, NETWORK_SECONDS),
) -> Iterator[InputContainer]:
    """Open a file or URL as a PyAV container. `timeouts` are for a URL's opening and each read."""
    import av

    name = urls.safe_name(source.removeprefix("cache:"))
    is_remote = urls.is_url(source.removeprefix("cache:"))
    if not is_remote:
        files.first_bytes(source)
    try:
        container = av.open(
            source if is_remote else f"file:{source}",  # A colon in a name would mean a protocol.
            container_options=dict(options or {}),
            timeout=timeouts if is_remote else None,
        )
    except av.FFmpegError as error:  # Its own text would show a URL's password.
        reason = "there is no answer" if isinstance(error, av.ExitError) else error.strerror
        hint = " In a password, write / ? # @ as %2F %3F %23 %40."
        hint = hint if urls.may_have_raw_password(source) else ""
        raise DarknetError(f"Cannot open {name} as a video: {reason}.{hint}") from None
    with container:
        yield container


class Decoding:
    """Decodes a container's video track, and records whether any frames were damaged or lost."""

    def __init__(self, container: InputContainer, name: str) -> None:
        stream: Any = container.streams.best("video")  # Not cover art, nor a thumbnail.
        if stream is None or stream.codec_context is None:
            raise DarknetError(f"{name} has no picture that we can decode.")
        self.container = container
        self.stream = stream
        self._stored_aspect = _fraction(stream.sample_aspect_ratio or 1)
        self.track = Track(
            rate=_fraction(stream.guessed_rate or stream.average_rate or Track().rate),
            time_base=_fraction(stream.time_base or Track().time_base),
            pixel_aspect=self._stored_aspect,
            length=stream.frames or None,
        )
        """The video track's properties. Its pixel aspect follows the last frame's rotation."""
        self.damage: str | None = None
        """What is wrong with the video, if anything, worded to follow its name in an error."""

    def packets(self) -> Iterator[Packet]:
        """Yield the packets of every track, noting corrupt video or a read error in `damage`."""
        import av

        try:
            for packet in self.container.demux():
                if packet.is_corrupt and packet.stream_index == self.stream.index:
                    self.damage = "has damaged frames"
                elif packet.size:
                    yield packet
        except av.FFmpegError as error:
            self.damage = f"breaks off: {error.strerror}"

    def pictures(self, packets: Iterable[Packet]) -> Iterator[Decoded]:
        """Decode packets into upright BGR frames with timestamps, skipping any that fail."""
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()  # A frame's own would be set up anew, with its threads.
        start = start_time(self.container)
        for frame in self._frames(packets):
            turns = round(frame.rotation / 90)
            aspect = 1 / self._stored_aspect if turns % 2 else self._stored_aspect
            self.track = self.track._replace(pixel_aspect=aspect)
            is_deep = frame.format.components[0].bits == 16  # Such as a thermal camera's.
            pixels = converter.reformat(
                frame, format="bgr48le" if is_deep else "bgr24"
            ).to_ndarray()
            seconds = None if frame.pts is None else float(frame.pts * self.track.time_base) - start
            yield Decoded(np.ascontiguousarray(np.rot90(pixels, turns)), seconds)

    def is_cut_short(self, source: str) -> bool:
        """Whether the file is truncated: its index or header refers to bytes past its end."""
        ends = [
            entry.pos + entry.size
            for stream in self.container.streams
            for entry in stream.index_entries[-1:]
        ]
        if os.path.isfile(source):
            ends.append(_stated_size(files.first_bytes(source)))
        return 0 < known_size(self.container) < max(ends, default=0)

    def _frames(self, packets: Iterable[Packet]) -> Iterator[VideoFrame]:
        import av

        own = (packet for packet in packets if packet.stream_index == self.stream.index)
        has_begun = False  # A recording may start between key frames, and nothing is amiss.
        for packet in itertools.chain(own, [None]):  # None drains the decoder.
            has_begun = has_begun or (packet is not None and packet.is_keyframe)
            try:
                frames = self.stream.decode(packet)
                is_sound = not any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames = []
                is_sound = False
            if has_begun and not is_sound:
                self.damage = self.damage or "has damaged frames"
            yield from frames


def start_time(container: InputContainer) -> float:
    """The timestamp, in seconds, at which a container starts to play."""
    return (container.start_time or 0) / 1e6


def known_size(container: InputContainer) -> int:
    """A container's size in bytes, or 0 if that is unknown."""
    return max(container.size or 0, 0)


def _fraction(ratio: Any) -> Fraction:
    """Convert a PyAV ratio to a Python Fraction."""
    return Fraction(ratio.numerator, ratio.denominator)


def _stated_size(start: bytes) -> int:
    """The file size in an AVI, ASF or Matroska header, or 0. FFmpeg only logs a shortfall."""
    if start.startswith(b"RIFF") and start[4:8] != b"\xff\xff\xff\xff":
        return 8 + int.from_bytes(start[4:8], "little")
    if properties := re.search(rb"(?s)\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", start):
        return int.from_bytes(properties[1], "little")
    if segment := re.match(rb"(?s)\x1a\x45\xdf\xa3.{,100}?\x18\x53\x80\x67\x01(.{7})", start):
        is_unknown = segment[1] == b"\xff" * 7
        return 0 if is_unknown else segment.end() + int.from_bytes(segment[1], "big")
    return 0
