"""A data set in any format, read and checked once for a command."""

import itertools
import logging
import os
from collections.abc import Collection

from pydarknet.data import accounting
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import SPLITS
from pydarknet.data.holding_out import held_out
from pydarknet.data.inspection import inspect
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError, first_few
from pydarknet.model.levels import Levels
from pydarknet.util import limits

log = logging.getLogger(__name__)


class Dataset:
    """The requested splits of a data set, read and validated. `check` raises any problems found.

    Args:
        reader: The reader of the data set's format.
        splits: The splits to read. Those that the data lacks are skipped.
        classes: The number of classes, if the data has no names. The default is its own count.
        levels: The pixel values that mean black and white in images deeper than 8 bits.
        holds_out: Whether to take validation images from the training images, if there are none.
            The default is the format's.
        keeps_groups: Whether video frames and augmented copies are held out in groups.
        unlabelled: The splits that need no labels.
    """

    def __init__(
        self,
        reader: Reader,
        splits: Collection[str] = SPLITS,
        *,
        classes: int | None = None,
        levels: Levels | None = None,
        holds_out: bool | None = None,
        keeps_groups: bool = True,
        unlabelled: Collection[str] = (),
    ) -> None:
        own = reader.splits()
        holds_out = reader.holds_out if holds_out is None else holds_out
        self.holds_out = holds_out and "train" in own and "valid" not in own
        needed = {*splits, "train"} if self.holds_out and "valid" in splits else {*splits}
        self.own_splits = [split for split in own if split in needed]
        """The splits on disk that are read. Held-out validation images come from `train`."""
        is_one_split = len(self.own_splits) == 1 and "train" not in needed
        self.reader = reader.only(self.own_splits[0]) if is_one_split else reader
        self.origin = reader.origin
        self.names = self.reader.names()
        self.classes = len(self.names) if self.names else classes or self.reader.classes()
        limits.enforce(self.origin, self.classes or 0, limits.CLASSES, "classes")
        self.findings = Findings()
        self.findings.include(reader.findings)

        self.splits: dict[str, list[Sample]] = {}
        """The samples whose images can be decoded, by split."""
        for split, samples in self._listed(unlabelled, is_accounted="train" in needed).items():
            key = f"{os.path.abspath(self.origin)} {split}"
            self.splits[split] = inspect(samples, key, levels, self.findings)
        if self.holds_out and "train" in self.splits:
            self.splits |= held_out(self.splits["train"], keeps_groups)
        self.splits = {x: self.splits[x] for x in SPLITS if x in splits and x in self.splits}
        self._note_shared_pictures()

    @property
    def samples(self) -> list[Sample]:
        """The samples of all the loaded splits, in one list."""
        return [sample for samples in self.splits.values() for sample in samples]

    @property
    def reading(self) -> str:
        """A summary for the user of the data set's format, class count and images per split."""
        counts = ", ".join(f"{len(samples):,} {split}" for split, samples in self.splits.items())
        named = f"Classes: {len(self.names):,}." if self.names else "Its classes have no names."
        sentence = (
            f"Read {self.origin} as {self.reader.description}. {named} Images: {counts or 0}."
        )
        if self.holds_out and self.splits.keys() & {"train", "valid"}:
            sentence += " It has no validation images, so about a fifth are held out."
        return sentence

    def check(self) -> None:
        """Log the data set's summary and warnings, and raise `DarknetError` if it has problems."""
        log.info(self.reading)
        if self.findings.problems:
            message = f"{self.origin} has problems. `pydarknet check` lists them all."
            raise DarknetError(message + first_few(self.findings.problems))
        for note in self.findings.summary():
            log.warning(note)

    def require(self, split: str) -> list[Sample]:
        """Return one split's samples, or raise `DarknetError` if it is missing or empty."""
        if split not in self.splits:
            raise DarknetError(lack_of(self.reader, split))
        if not self.splits[split]:
            raise DarknetError(f"{self.origin} has no {split} images.")
        return self.splits[split]

    def _listed(self, unlabelled: Collection[str], is_accounted: bool) -> dict[str, list[Sample]]:
        """Read the wanted splits' labels. With the training split, also look for unused files."""
        listed = {}
        for split in self.reader.splits() if is_accounted else self.own_splits:
            findings = Findings()
            try:
                listed[split] = self.reader.samples(split, self.classes, findings)
            except DarknetError as error:
                findings.problems.append(str(error))
            if split in self.own_splits:
                self._add(split, listed.get(split, []), findings, split in unlabelled)
        if is_accounted:
            accounting.account(self.reader, listed, self.findings)
        wanted = {split: listed.get(split, []) for split in self.own_splits}
        accounting.note_repeats(wanted, self.findings)
        return wanted

    def _add(
        self, split: str, samples: list[Sample], findings: Findings, may_be_unlabelled: bool
    ) -> None:
        self.findings.include(findings)
        backgrounds = [str(sample.file) for sample in samples if sample.is_unlabelled]
        if findings.missing_labels and may_be_unlabelled:
            self.findings.notes["Splits without labels"].append(split)
        elif findings.missing_labels:
            self.findings.problems.append(findings.missing_labels)
        elif backgrounds:
            self.findings.notes["Images with no label file, taken as background"] += backgrounds

    def _note_shared_pictures(self) -> None:
        for (first, ours), (second, theirs) in itertools.combinations(self.splits.items(), 2):
            paths = {sample.digest: sample.file for sample in ours}
            pairs = [f"{paths[x.digest]} and {x.file}" for x in theirs if x.digest in paths]
            if pairs:
                note = f"Pictures in both {first} and {second}, which flatters accuracy"
                self.findings.notes[note] += pairs


def lack_of(reader: Reader, split: str) -> str:
    """An error message saying that the data set lacks a split, and naming those that it has."""
    others = f" It has {' and '.join(reader.splits())}." if reader.splits() else ""
    return f"{reader.origin} has no {reader.missing(split)}.{others}"
