"""Holding out validation images from a data set that has none.

Near copies of a training image would flatter accuracy. So a video's frames are held out in
stretches, and Roboflow's augmented copies with their picture. Both are known by their file names.
"""

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydarknet.data.samples import Sample

_ONE_IN = 5
_STRETCH = 300
"""How many frame numbers are held out together: ten seconds at 30 frames a second."""
_FAIR_SHARES = (0.1, 0.35)
"""The least and the most of the frames that stretches may hold out."""
_MOST_COPIES = 50
"""More files than this from one name are not copies, but pictures that all had a common name."""
_ROBOFLOW_COPY = re.compile(r"(.+?)_[a-z]{3,4}\.rf\..+", re.IGNORECASE)
"""Matches `picture_jpg.rf.HASH`, also with a second export's hash or a `(1)` after it."""
_FRAME = re.compile(
    r"""
    (?P<video>
        .*frames?                                   # clip_frame_000026, and CVAT's frame_000026
        | .*[-_.](mp4|m4v|mov|avi|mkv|webm|wmv|mpg) # Roboflow's clip_mp4-0026
        | youtube                                   # Roboflow's youtube-26
        | out(put)?                                 # ffmpeg's customary out0026
    )
    [-_. ]?(?P<number>\d+)
    """,
    re.IGNORECASE | re.VERBOSE,
)


class _Frame(NamedTuple):
    folder: str
    video: str
    number: int


def held_out(samples: Sequence[Sample], keeps_groups: bool = True) -> dict[str, list[Sample]]:
    """Split samples into training and validation, holding out about a fifth.

    Each is chosen by a hash, so that adding images moves no others. Without `keeps_groups`, that is
    always the hash of the file's bytes.
    """
    held = [_is_chosen(sample.digest) for sample in samples]
    if keeps_groups:
        for place, is_held in _held_in_groups(samples):
            held[place] = is_held
    trained = {sample.digest for sample, is_held in zip(samples, held, strict=True) if not is_held}
    if not trained:
        return {"train": list(samples), "valid": []}
    return {  # By digest, so that identical files stay together whatever their names.
        "train": [sample for sample in samples if sample.digest in trained],
        "valid": [sample for sample in samples if sample.digest not in trained],
    }


def _held_in_groups(samples: Sequence[Sample]) -> Iterator[tuple[int, bool]]:
    """The place of each augmented copy and video frame, and whether it is held out."""
    counts = Counter(filter(None, (_original(sample.path.stem) for sample in samples)))
    frames = {}
    for place, sample in enumerate(samples):
        path = sample.path
        original = _original(path.stem)
        picture = original if original and counts[original] <= _MOST_COPIES else path.stem
        if match := _FRAME.fullmatch(picture):
            folder = sys.intern(str(path.parent))
            frames[place] = _Frame(folder, sys.intern(match["video"]), int(match["number"]))
        elif picture != path.stem:
            yield place, _is_chosen(_hash(picture))
    yield from zip(frames, _held_frames(list(frames.values())), strict=True)


def _original(stem: str) -> str | None:
    """The name of the picture that a file is Roboflow's copy of, if it is one."""
    copy = _ROBOFLOW_COPY.fullmatch(stem)
    return copy[1] if copy else None


def _held_frames(frames: list[_Frame]) -> list[bool]:
    """Whether each frame is held out."""
    held = list(map(_is_in_held_stretch, frames))
    least, most = _FAIR_SHARES
    if least * len(held) <= sum(held) <= most * len(held):
        return held
    # There are too few stretches to choose from, so the footage's last fifth is held out.
    in_order = sorted(set(frames))
    count = max(len(in_order) // _ONE_IN, 1)
    last = set(in_order[1:][-count:])  # The first frame always trains.
    return [frame in last for frame in frames]


def _is_in_held_stretch(frame: _Frame) -> bool:
    """Whether a frame is in the one stretch of every five that its video holds out."""
    span, place = divmod(frame.number // _STRETCH, _ONE_IN)
    return int(_hash(f"{frame.video} {span}"), 16) % _ONE_IN == place


def _is_chosen(digest: str) -> bool:
    return int(digest, 16) % _ONE_IN == 0


def _hash(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()
