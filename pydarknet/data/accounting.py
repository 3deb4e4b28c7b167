"""Finding a data set's images and annotation files that no split uses, or that are used twice."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from pydarknet.data.formats import format_in_words, signatures
from pydarknet.data.formats.pairing import pair_by_name
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import splits_by_folder
from pydarknet.data.samples import Findings, Sample
from pydarknet.media import images, saving, sources
from pydarknet.util import files

_LEFT_OUT = "Images that are in no split, or in a folder without labels, left out"
_PAPERWORK = re.compile(r"(?i)readme|licen[sc]e|requirements|citation|notes\.json|classes\.txt")
_IMAGE_SUFFIX = re.compile(f"(?i)({'|'.join(map(re.escape, images.SUFFIXES))})$")


def account(reader: Reader, splits: Mapping[str, Sequence[Sample]], findings: Findings) -> None:
    """Note each image and annotation file in the data set's folders that no split uses.

    An unread file that could change the labels or the splits is reported as a problem. `splits`
    must hold every split that the reader has.
    """
    samples = [sample for each in splits.values() for sample in each]
    used = {sample.path for sample in samples}.union(*(sample.annotations for sample in samples))
    known = set(map(os.path.abspath, [*used, *reader.own_files()]))
    paths = list(sources.walk(reader.top)) if reader.top else _beside(used)
    spare = [path for path in paths if os.path.abspath(path) not in known]
    left_out = [x for x in spare if x.suffix.lower() in images.SUFFIXES and not saving.mark_of(x)]
    unread = list(filter(_may_describe_images, spare))

    if left_out:
        findings.notes[_LEFT_OUT] += map(str, left_out)
    for path in unread:
        kind = format_in_words(path)
        findings.notes[f"Possible annotations that were not read ({kind})"].append(str(path))
    findings.problems += _lost_labels(unread, samples, left_out)
    if reader.top and reader.holds_out:
        findings.problems += _lost_splits(reader.top, paths, unread, splits)


def note_repeats(splits: Mapping[str, Sequence[Sample]], findings: Findings) -> None:
    """Find the images that are listed twice, and the label files that serve two images."""
    owners: dict[Path, Path] = {}
    for samples in splits.values():
        counts = Counter(sample.path for sample in samples)
        if repeated := [str(path) for path, count in counts.items() if count > 1]:
            findings.notes["Images that one split lists several times"] += repeated
        for sample in samples:
            own_files = (path for path in sample.annotations if path.stem == sample.path.stem)
            for path in own_files:
                other = owners.setdefault(path, sample.path)
                if other.name != sample.path.name:
                    findings.problems.append(
                        f"{path} labels both {other} and {sample.path}. Remove or rename one."
                    )


def _beside(used: Iterable[Path]) -> list[Path]:
    """List the visible files in the folders that hold the `used` images and annotation files."""
    paths = []
    for folder in sorted({os.path.abspath(parent) for parent in {path.parent for path in used}}):
        names = sorted(next(os.walk(folder), ("", [], []))[2])
        paths += [Path(folder, name) for name in names if not name.startswith(".")]
    return paths


def _may_describe_images(path: Path) -> bool:
    is_candidate = path.suffix.lower() in signatures.ANNOTATION_SUFFIXES
    return is_candidate and not _PAPERWORK.match(path.name) and os.path.isfile(path)


def _lost_labels(unread: list[Path], samples: list[Sample], left_out: list[Path]) -> list[str]:
    """Error messages for unread annotation files named after images that count as background."""
    backgrounds = {x.path.absolute() for x in samples if not (x.annotations or len(x.labels))}
    if not (unread and backgrounds):
        return []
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


def _lost_splits(
    top: Path, paths: list[Path], unread: list[Path], splits: Collection[str]
) -> list[str]:
    """Error messages for splits that seem absent, but have images and unread annotation files."""
    by_folder = splits_by_folder(top, paths)
    with_images = {split for x, split in by_folder.items() if x.suffix.lower() in images.SUFFIXES}
    lost = defaultdict(list)
    for path in unread:
        split = by_folder.get(path)
        if split in with_images - {"test", *splits}:
            lost[split].append(path)
    return [
        f"The {split} images would be left out, since {first} is not read. Give them the format "
        "of the others and a place in the data's lists, or move them away."
        for split, (first, *_) in lost.items()
    ]
