"""Finding a data set's images and annotation files that no split uses, or that are used twice."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from pydarknet.data.formats import format_in_words, signatures
from pydarknet.data.formats.pairing import pair_by_name
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import split_finder
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample
from pydarknet.media import images, saving, sources
from pydarknet.util import files
from pydarknet.util.files import PathLike

_LEFT_OUT = "Images that are in no split, or in a folder without labels, left out"
_PAPERWORK = re.compile(r"(?i)readme|licen[sc]e|requirements|citation|notes\.json|classes\.txt")
_IMAGE_SUFFIX = re.compile(f"(?i)({'|'.join(map(re.escape, images.SUFFIXES))})$")


def account(reader: Reader, splits: Mapping[str, Sequence[Sample]], findings: Findings) -> None:
    """Note each image and annotation file in the data set's folders that no split uses.

    An unread file that could change the labels or the splits is reported as a problem. `splits`
    must hold every split that the reader has.
    """
    samples = [sample for each in splits.values() for sample in each]
    folders = {os.path.dirname(path) for path in _used(samples)}
    paths = sources.walk(reader.top) if reader.top else _files_in(folders)
    spare = _spare(paths, used=itertools.chain(_used(samples), reader.own_files()))
    left_out = Listing(x for x in spare.ending_in(images.SUFFIXES) if not saving.mark_of(x))
    unread = Listing(filter(_may_describe_images, spare))

    if left_out:
        findings.notes[_LEFT_OUT] += map(str, left_out)
    for path in unread:
        kind = format_in_words(path)
        findings.notes[f"Possible annotations that were not read ({kind})"].append(str(path))
    findings.problems += _lost_labels(unread, samples, left_out)
    if unread and reader.top and reader.holds_out:
        findings.problems += _lost_splits(reader.top, unread, splits)


def note_repeats(splits: Mapping[str, Sequence[Sample]], findings: Findings) -> None:
    """Find the images that are listed twice, and the label files that serve two images."""
    owners: dict[str, Sample] = {}
    for samples in splits.values():
        counts = Counter(str(sample.file) for sample in samples)
        if repeated := [path for path, count in counts.items() if count > 1]:
            findings.notes["Images that one split lists several times"] += repeated
        for sample in samples:
            for path in sample.annotations:
                if _stem(path) != _stem(sample.file):
                    continue
                other = owners.setdefault(path, sample)
                if other is not sample and other.path.name != sample.path.name:
                    findings.problems.append(
                        f"{path} labels both {other.path} and {sample.path}. Remove or rename one."
                    )


def _stem(path: PathLike) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _used(samples: Iterable[Sample]) -> Iterator[PathLike]:
    """The samples' images and annotation files."""
    for sample in samples:
        yield sample.file
        yield from sample.annotations


def _spare(paths: Iterable[Path], used: Iterable[PathLike]) -> Listing:
    """The paths that are not among the used ones, whether either is relative or absolute."""
    # A set of the paths themselves would take 400 bytes an image.
    known = np.sort(np.fromiter(map(_identity, used), np.int64))

    def is_known(identity: int) -> bool:
        return known.take(known.searchsorted(identity), mode="clip") == identity

    return Listing(path for path in paths if not (len(known) and is_known(_identity(path))))


def _identity(path: PathLike) -> int:
    """A 64-bit hash of a file's absolute path."""
    return hash(os.path.abspath(path))


def _files_in(folders: Iterable[str]) -> Iterator[Path]:
    """The visible files that lie directly in these folders."""
    for folder in sorted(set(map(os.path.abspath, folders))):
        names = sorted(next(os.walk(folder), ("", [], []))[2])
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _may_describe_images(path: Path) -> bool:
    is_candidate = path.suffix.lower() in signatures.ANNOTATION_SUFFIXES
    return is_candidate and not _PAPERWORK.match(path.name) and os.path.isfile(path)


def _lost_labels(unread: Listing, samples: list[Sample], left_out: Listing) -> list[str]:
    """Error messages for unread annotation files named after images that count as background."""
    if not (unread and any(sample.is_unlabelled for sample in samples)):
        return []
    backgrounds = {sample.path.absolute() for sample in samples if sample.is_unlabelled}
    pictures = [path.absolute() for path in [*(sample.path for sample in samples), *left_out]]
    pairs = pair_by_name((path.absolute() for path in unread), pictures, _loose_name)
    return [
        f"{image} would count as background, but {path} looks like its labels. Give that file "
        "the name and the format of the others, or remove it."
        for path, image in pairs.items()
        if image in backgrounds and files.first_bytes(path).strip()
    ]


def _loose_name(path: Path) -> str:
    """Normalise a file's stem for matching, ignoring case, punctuation and an image suffix."""
    return re.sub(r"[\W_]+", " ", _IMAGE_SUFFIX.sub("", path.stem).casefold()).strip()


def _lost_splits(top: Path, unread: Listing, splits: Collection[str]) -> list[str]:
    """Error messages for splits that seem absent, but have images and unread annotation files."""
    paths = Listing.under(top)
    split_of = split_finder(top, paths)
    with_images = set(filter(None, map(split_of, paths.ending_in(images.SUFFIXES))))
    lost = defaultdict(list)
    for path in unread:
        split = split_of(path)
        if split in with_images - {"test", *splits}:
            lost[split].append(path)
    return [
        f"The {split} images would be left out, since {first} is not read. Give them the format "
        "of the others and a place in the data's lists, or move them away."
        for split, (first, *_) in lost.items()
    ]
