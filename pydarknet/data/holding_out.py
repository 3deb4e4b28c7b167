"""Holding out validation images from a data set that has none.

Near copies of a training image would flatter accuracy. So a video's frames are held out in
stretches, and Roboflow's augmented copies with their picture. Both are known by their file names.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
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
    folder: Path
    video: str
    number: int


def held_out(samples: Sequence[Sample], keeps_groups: bool = True) -> dict[str, list[Sample]]:
    """Split samples into training and validation, holding out about a fifth.

    Each is chosen by a hash, so that adding images moves no others. Without `keeps_groups`, that is
    always the hash of the file's bytes.
    """
    held = {sample.path: _is_chosen(sample.digest) for sample in samples}
    if keeps_groups:
        pictures = _pictures(samples)
        held |= {path: _is_chosen(_hash(x)) for path, x in pictures.items() if x != path.stem}
        held |= _held_frames(pictures)
    trained = {sample.digest for sample in samples if not held[sample.path]}
    if not trained:
        return {"train": list(samples), "valid": []}
    return {  # By digest, so that identical files stay together whatever their names.
        "train": [sample for sample in samples if sample.digest in trained],
        "valid": [sample for sample in samples if sample.digest not in trained],
    }


def _pictures(samples: Sequence[Sample]) -> dict[Path, str]:
    """The name of each file's picture: its stem, less what Roboflow adds to a copy."""
    names = {}
    for sample in samples:
        copy = _ROBOFLOW_COPY.fullmatch(sample.path.stem)
        names[sample.path] = copy[1] if copy else sample.path.stem
    counts = Counter(names.values())
    return {path: x if counts[x] <= _MOST_COPIES else path.stem for path, x in names.items()}


def _held_frames(pictures: dict[Path, str]) -> dict[Path, bool]:
    """For the pictures that are named as a video's frames, whether each is held out."""
    frames = {
        path: _Frame(path.parent, match["video"], int(match["number"]))
        for path, name in pictures.items()
        if (match := _FRAME.fullmatch(name))
    }
    held = {path: _is_in_held_stretch(frame) for path, frame in frames.items()}
    least, most = _FAIR_SHARES
    if least * len(held) <= sum(held.values()) <= most * len(held):
        return held
    # There are too few stretches to choose from, so the footage's last fifth is held out.
    in_order = sorted(set(frames.values()))
    count = max(len(in_order) // _ONE_IN, 1)
    last = set(in_order[1:][-count:])  # The first frame always trains.
    return {path: frame in last for path, frame in frames.items()}


def _is_in_held_stretch(frame: _Frame) -> bool:
    """Whether a frame is in the one stretch of every five that its video holds out."""
    span, place = divmod(frame.number // _STRETCH, _ONE_IN)
    return int(_hash(f"{frame.video} {span}"), 16) % _ONE_IN == place


def _is_chosen(digest: str) -> bool:
    return int(digest, 16) % _ONE_IN == 0


def _hash(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()
