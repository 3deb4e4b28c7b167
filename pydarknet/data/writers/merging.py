"""Merging data sets by class name, with renamed and filtered classes."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pydarknet.data.formats.splits import SPLITS
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError, quote, suggest
from pydarknet.model.class_matching import match_classes
from pydarknet.ops.boxes import clip, iou, scale_of, sides, to_centred, to_corners

log = logging.getLogger(__name__)
_BOX_FIELDS = ("labels", "difficult", "crowds")
"""The fields of `Sample` that hold boxes."""
_SAME_OBJECT_IOU = 0.5
_THINNEST_PIXELS = 0.02
"""A thinner box could have no area once it is rounded for writing."""
_MOST_LISTED = 10


@dataclass
class SourceSet:
    """One of the data sets to merge, read and checked."""

    origin: Path
    names: list[str]
    """The name of each class id in the samples."""
    order: list[str]
    """The class names in the set's own order. A format without numbers may keep one aside."""
    splits: dict[str, list[Sample]]


@dataclass(slots=True)
class _Entry:
    """A picture of the merged set."""

    split: str
    sample: Sample

    def absorb(self, split: str, twin: Sample, findings: Findings) -> None:
        """Add the objects of a later set's copy. If either is held out, the picture is."""
        note = "Pictures in several sets, written once with the objects of all"
        findings.notes[note].append(f"{self.sample.path} and {twin.path}")
        if split != self.split:
            self.split = split if self.split == "train" else self.split
            note = f"Pictures that the sets have in different splits, kept in {self.split}"
            findings.notes[note].append(str(self.sample.path))
        for field in _BOX_FIELDS:
            setattr(self.sample, field, _union(getattr(self.sample, field), getattr(twin, field)))


def merged_names(
    sources: Sequence[SourceSet], classes: Sequence[str] | None, rename: Mapping[str, str]
) -> list[str]:
    """The classes of the merged set: `classes`, or else all, in the order that they first occur."""
    old_names = [name for source in sources for name in source.order]
    _require_among(rename, old_names, "to rename")
    names = list(dict.fromkeys(rename.get(name, name) for name in old_names))
    if classes is not None:
        _require_among(classes, names, "to keep, after renaming" if rename else "to keep")
        names = list(dict.fromkeys(classes))
    for name in names:
        if not name or not all(map(_is_writable, name)):
            raise DarknetError(f"{name!r} cannot be the name of a class. Give it a --rename.")
    _warn_of_look_alikes(sources, names, rename)
    return names


def merge(
    sources: Sequence[SourceSet],
    names: Sequence[str],
    rename: Mapping[str, str],
    findings: Findings,
) -> dict[str, list[Sample]]:
    """All the sources' samples by split, numbered by `names`. It changes the sources' samples.

    A picture that several sources have is kept once, with the objects of all.
    """
    numbers = {name: number for number, name in enumerate(names)}
    for source in sources:
        new_ids = np.array([numbers.get(rename.get(name, name), -1) for name in source.names])
        for sample in itertools.chain(*source.splits.values()):
            _relabel(sample, new_ids, findings)
    _warn_of_background(sources, names)

    entries: list[_Entry] = []
    earlier: dict[str, list[_Entry]] = defaultdict(list)
    for source in sources:
        own = []
        for split, samples in source.splits.items():
            for sample in samples:
                for twin in earlier.get(sample.digest, ()):
                    twin.absorb(split, sample, findings)
                if sample.digest not in earlier:
                    own.append(_Entry(split, sample))
        if source is not sources[-1]:
            for entry in own:  # Only now, since the copies within one set are kept.
                earlier[entry.sample.digest].append(entry)
        entries += own
    splits = {split: [x.sample for x in entries if x.split == split] for split in SPLITS}
    return {split: samples for split, samples in splits.items() if samples}


def _require_among(wanted: Iterable[str], names: Sequence[str], purpose: str) -> None:
    for name in wanted:
        if name not in names:
            hint = suggest(name, names) or f" It has {_listed(names)}."
            raise DarknetError(f"The data has no class {name} {purpose}.{hint}")


def _is_writable(letter: str) -> bool:
    """Whether both XML and a line of UTF-8 text can hold a character."""
    return letter >= " " and not ("\ud800" <= letter <= "\udfff" or letter in "\ufffe\uffff")


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def _relabel(sample: Sample, new_ids: np.ndarray, findings: Findings) -> None:
    """Renumber a sample's boxes, drop those whose new id is -1, and clip the rest to the image."""
    had_objects = len(sample.labels) > 0
    scale = scale_of(sample.size)
    for field in _BOX_FIELDS:
        labels = getattr(sample, field)
        if labels is None or not len(labels):
            continue
        class_ids = new_ids[labels[:, 0].astype(int)]
        corners = to_corners(labels[:, 1:].astype(float))
        inside = clip(corners, (0, 0, 1, 1))
        is_wanted = class_ids >= 0
        has_area = (sides(inside * scale) >= _THINNEST_PIXELS).all(1)
        is_cut = (abs(corners - inside) * scale > 1).any(1) | ~has_area
        if (is_wanted & is_cut).any():
            findings.notes["Images whose boxes were clipped to them"].append(str(sample.path))
        rows = np.column_stack([class_ids, to_centred(inside)])
        setattr(sample, field, rows[is_wanted & has_area].astype(np.float32))
    if had_objects and not len(sample.labels):
        findings.notes["Images with no box left, kept as background"].append(str(sample.path))


def _union(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """The first labels, and those of the second that are of other objects."""
    if first is None or second is None:
        return second if first is None else first
    overlaps = iou(to_corners(second[:, None, 1:]), to_corners(first[None, :, 1:]))
    is_known = ((overlaps > _SAME_OBJECT_IOU) & (second[:, :1] == first[:, 0])).any(1)
    return np.vstack([first, second[~is_known]])


def _warn_of_background(sources: Sequence[SourceSet], names: Sequence[str]) -> None:
    labelled = [
        {int(x) for each in itertools.chain(*source.splits.values()) for x in each.labels[:, 0]}
        for source in sources
    ]
    anywhere = set().union(*labelled)
    for source, own in zip(sources, labelled, strict=True):
        if lacking := [names[number] for number in sorted(anywhere - own)]:
            log.warning(
                f"{source.origin} has no boxes of {_listed(lacking)}. Any such objects in its "
                "images will count as background."
            )


def _warn_of_look_alikes(
    sources: Sequence[SourceSet], names: Sequence[str], rename: Mapping[str, str]
) -> None:
    """Warn of names such as `Dog` and `dog` in two sets. In one set, they are meant to differ."""
    kept = [{rename.get(name, name) for name in source.order} & set(names) for source in sources]
    for first, second in itertools.combinations(kept, 2):
        ours = sorted(first - second)
        theirs = sorted(second - first)
        # With no count of classes, nothing is matched by its number.
        for other, match in zip(theirs, match_classes(ours, 0, theirs), strict=True):
            if match is not None:
                log.warning(
                    f"{ours[match]} and {other} stay two classes. If they are one, add "
                    f"--rename {quote(f'{other}={ours[match]}')}."
                )
