"""`convert_dataset`: merging, filtering and converting data sets into a new folder."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydarknet.data.dataset import Dataset
from pydarknet.data.formats import reader_for
from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.data_yaml import DataYaml
from pydarknet.data.formats.labels import is_label_file
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import splits_among
from pydarknet.data.samples import Findings, Sample, all_labels
from pydarknet.data.writers import merging
from pydarknet.data.writers.coco import CocoWriter
from pydarknet.data.writers.darknet import DataFileWriter, DataYamlWriter
from pydarknet.data.writers.image_files import ImageFile
from pydarknet.data.writers.merging import SourceSet
from pydarknet.data.writers.voc import VocWriter
from pydarknet.data.writers.writer import Splits, Writer
from pydarknet.errors import DarknetError
from pydarknet.model.levels import Levels, LevelsLike, parse_levels
from pydarknet.model.weights import numbered_names
from pydarknet.util import files, limits, machine, progress, replacing, writing
from pydarknet.util.files import PathLike
from pydarknet.util.iterables import ahead
from pydarknet.util.naming import Namer

log = logging.getLogger(__name__)
WRITERS: dict[str, type[Writer]] = {
    "darknet": DataFileWriter,
    "yaml": DataYamlWriter,
    "coco": CocoWriter,
    "voc": VocWriter,
}
_CREDITS = re.compile(r"(?i)(readme|licen[sc]e|citation)(-\w+)?((\.\w+)?\.(txt|md|cff))?")
_IGNORED_BOXES = {"difficult": "difficult objects", "crowds": "crowd regions"}


def convert_dataset(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    format: str = "darknet",
    classes: Sequence[str] | str | None = None,
    rename: Mapping[str, str] | None = None,
    levels: LevelsLike | None = None,
    threads: int | None = None,
) -> Path:
    """Merge, filter and convert data sets into a new folder, and return that folder.

    The splits are kept, and the sources are only read. The folder appears whole or not at all.

    Args:
        data: A data set in any format that `train` reads, or several to merge by class name.
        out: The folder to write. It must be new or empty.
        format: darknet, yaml, coco or voc.
        classes: The names of the classes to keep, after renaming, in the order to number them.
        rename: New class names by their old ones. Classes that get one name become one.
        levels: The (black, white) pixel values of images deeper than 8 bits, or "auto".
        threads: The most CPU cores to use.
    """
    if format not in WRITERS:
        raise DarknetError(f"format is one of {', '.join(WRITERS)}: not {format}.")
    if threads is not None and threads < 1:
        raise DarknetError(f"threads is a whole number from 1, not {threads}.")
    out = Path(out)
    replacing.check_folder(out)
    levels = None if levels is None else parse_levels(levels)
    rename = {_tidy(old): _tidy(new) for old, new in (rename or {}).items()}
    if classes is not None:
        classes = list(map(_tidy, [classes] if isinstance(classes, str) else classes))

    with machine.limited_to(threads or machine.cores()):
        sources = _read([data] if isinstance(data, str | os.PathLike) else data, out, levels)
        names = merging.merged_names(sources, classes, rename)
        findings = Findings()
        splits = merging.merge(sources, names, rename, findings)
        if not any(len(sample.labels) for samples in splits.values() for sample in samples):
            raise DarknetError(f"{out} would have no boxes, so it was not written.")
        with writing.new_folder(out) as folder:
            writer = WRITERS[format](folder.path, names, folder.save)
            _add_images(writer, splits, levels, findings)
            writer.describe(splits)
            _copy_credits(sources, folder)
    for note in findings.summary():
        log.warning(note)
    counts = ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
    log.info(f"Saved {out}. Classes: {len(names):,}. Images: {counts}.")
    return out


def _tidy(name: str) -> str:
    """A class name with its white space as the readers leave it."""
    return " ".join(str(name).split())


def _read(data: Sequence[PathLike], out: Path, levels: Levels | None) -> list[SourceSet]:
    if not data:
        raise DarknetError("There is no data set to read.")
    readers = [reader_for(each, classifier=None) for each in data]
    for reader in readers:
        _check_source(reader, out, is_merged=len(readers) > 1)
    named = _splits_in_names(readers)
    return [_source(reader, named.get(reader), levels) for reader in readers]


def _check_source(reader: Reader, out: Path, is_merged: bool) -> None:
    if reader.is_classified:
        raise DarknetError(f"{reader.origin} is a classifier's data, and has no boxes to write.")
    if is_merged and not reader.names():
        raise DarknetError(
            f"The classes of {reader.origin} have no names to merge by. Give it a file of names, "
            "such as a classes.txt in its folder."
        )
    for folder in filter(os.path.isdir, filter(None, [reader.top, *reader.own_files()])):
        if out.resolve().is_relative_to(folder.resolve()):
            raise DarknetError(
                f"{out} is inside {folder}, and would become part of that data. Write elsewhere."
            )


def _splits_in_names(readers: Sequence[Reader]) -> dict[Reader, str]:
    """The split of each source that is one split of a set, as are `train.json` and `val.json`."""
    named = {}
    for reader in readers:
        origin = Path(os.path.abspath(reader.origin))
        words = [origin.name] if origin.is_dir() else [origin.stem, origin.parent.name]
        splits = splits_among(words)
        states_splits = isinstance(reader, DataFile | DataYaml) or len(reader.splits()) > 1
        if splits and not states_splits:
            named[reader] = next(splits[word] for word in words if word in splits)
    is_divided = len(readers) > 1 and set(named.values()) != {"train"}
    return named if is_divided else {}


def _source(reader: Reader, split: str | None, levels: Levels | None) -> SourceSet:
    """Read and check a data set, with the splits that `check` shows, or all as one `split`."""
    holds_out = False if split else None
    dataset = Dataset(reader, levels=levels, holds_out=holds_out, unlabelled=["test"])
    dataset.check()
    splits = dict(dataset.splits)
    for unlabelled in dataset.findings.notes.get("Splits without labels", ()):
        count = len(splits.pop(unlabelled))
        log.warning(
            f"The {count:,} {unlabelled} images of {reader.origin} are left out, since without "
            "labels they would count as background."
        )
    if split:
        log.info(f"By its name, {reader.origin} goes into the {split} split.")
        splits = {split: [sample for samples in splits.values() for sample in samples]}
    names = dataset.names
    if names is None:
        highest = int(all_labels(dataset.samples)[:, 0].max(initial=0))
        names = numbered_names(dataset.classes or highest + 1)
    order = reader.numbering() or names
    return SourceSet(reader.origin, list(map(_tidy, names)), list(map(_tidy, order)), splits)


def _add_images(writer: Writer, splits: Splits, levels: Levels | None, findings: Findings) -> None:
    """Write every image with its labels, and give each sample its path in the new set."""

    def load(entry: tuple[str, Sample]) -> tuple[str, Sample, ImageFile]:
        split, sample = entry
        return split, sample, ImageFile.of_file(sample.path, levels)

    entries = ((split, sample) for split, samples in splits.items() for sample in samples)
    cores = machine.cores()
    loaded = ahead(load, entries, 2 * cores, cores)
    for split, sample, image in progress.track(loaded, "Writing", sum(map(len, splits.values()))):
        if not image.is_copy:
            findings.notes["Images saved anew, as upright 8-bit JPEG or PNG"].append(
                str(sample.path)
            )
        _note_ignored_boxes(sample, writer.ignored_as, findings)
        sample.file = writer.add(split, sample, image).file


def _note_ignored_boxes(sample: Sample, written_as: str | None, findings: Findings) -> None:
    for field, kind in _IGNORED_BOXES.items():
        labels = getattr(sample, field)
        if field != written_as and labels is not None and len(labels):
            fate = f"written as {_IGNORED_BOXES[written_as]}" if written_as else "left out"
            note = f"Images with {kind}, which this format lacks, {fate}"
            findings.notes[note].append(str(sample.path))


def _copy_credits(sources: Iterable[SourceSet], folder: writing.NewFolder) -> None:
    """Copy the sources' READMEs and licences, which say who or what labelled them."""
    namer = Namer(folder.path)
    homes = (x.origin if x.origin.is_dir() else x.origin.parent for x in sources)
    for home in dict.fromkeys(homes):
        with files.reporting(home), os.scandir(home) as entries:
            paths = sorted(home / x.name for x in entries if _CREDITS.fullmatch(x.name))
        for path in paths:
            if path.is_file() and not is_label_file(path):  # Such as those of licence plates.
                contents = files.read_bytes(path, limits.TEXT_BYTES)
                folder.save(namer.claim(path.stem, path.suffix), [contents])
