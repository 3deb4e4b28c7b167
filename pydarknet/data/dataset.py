"""A data set in any format: its classes and its splits, read and checked once for every command."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from pydarknet.data import formats
from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.reader import SPLITS
from pydarknet.data.inspection import inspect
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError, first_few
from pydarknet.model.levels import Levels
from pydarknet.util import files, limits

log = logging.getLogger(__name__)
_HELD_OUT_ONE_IN = 5


class Scan(NamedTuple):
    """The images of one of the data's own splits that can be read, and what else was found."""

    samples: list[Sample]
    findings: Findings


class Dataset:
    """DATA, read in place. `classes` is for data that does not say how many it has."""

    def __init__(
        self,
        data: files.PathLike,
        classes: int | None = None,
        levels: Levels | None = None,
        *,
        classifier: bool = False,
    ) -> None:
        self.reader = formats.reader_for(data, classifier)
        self.is_classified = classifier
        """Whether each image has one class, and no boxes."""
        self.origin = self.reader.origin
        self.levels = levels
        self.fallback_classes = classes
        self._overriding_classes: int | None = None
        own = self.reader.splits()
        self.holds_out = self.reader.holds_out and "train" in own and "valid" not in own
        self.splits = [x for x in SPLITS if x in own or (x == "valid" and self.holds_out)]
        self._scans: dict[str, Scan] = {}
        self._announced: set[str] = set()

    @property
    def names(self) -> list[str] | None:
        """The class names, if the data has them."""
        return self.reader.names()

    @property
    def classes(self) -> int | None:
        """How many classes there are, if that is known."""
        classes = self._overriding_classes or self.reader.classes() or self.fallback_classes
        limits.enforce(self.origin, classes or 0, limits.CLASSES, "classes")
        return classes

    def override_classes(self, classes: int) -> None:
        """Take this count in place of the one that the data states."""
        self._overriding_classes = classes

    @property
    def settings(self) -> DataFile | None:
        """The .data file, which alone can say where and how often to write."""
        return self.reader if isinstance(self.reader, DataFile) else None

    def output_folder(self, key: str) -> Path:
        """Where `backup` or `results` go."""
        return self.settings.output_folder(key) if self.settings else Path(key)

    def own_splits(self, split: str) -> list[str]:
        """The data's own splits that `train`, `valid`, `test` or `all` is taken from."""
        if split == "all" and self.splits:
            return self.reader.splits()
        if split in self.splits:
            return ["train" if split == "valid" and self.holds_out else split]
        lack = f"`{split} = ...` line" if self.settings else f"{split} images"
        others = f" It has {' and '.join(self.splits)}." if self.splits else ""
        raise DarknetError(f"{self.origin} has no {lack}.{others}")

    def samples(
        self, split: str, *, needs_labels: bool = True, may_be_empty: bool = False
    ) -> list[Sample]:
        """A split's images. Problems stop it, and notes are logged once."""
        for own in self.own_splits(split):
            findings = self.scan(own).findings
            self._refuse(findings.all_problems() if needs_labels else findings.problems)
            if own not in self._announced:
                self._announced.add(own)
                if needs_labels:
                    for note in findings.summary():
                        log.warning(note)
                if own == "train" and self.holds_out and split != "all":
                    log.info(self.hold_out_note())
        samples = self.readable(split)
        if not (samples or may_be_empty):
            raise DarknetError(f"{self.origin} has no {split} images.")
        return samples

    def labelled_boxes(self, split: str) -> list[Sample]:
        """Like `samples`, for whoever needs only fractions. A .data file's images stay unopened."""
        if self.settings is None:
            return self.samples(split)
        findings = Findings()
        samples = self.reader.samples(split, self.classes, findings)
        self._refuse(findings.all_problems())
        return samples

    def readable(self, split: str) -> list[Sample]:
        """A split's images that can be read, whatever is wrong with the rest."""
        samples = [sample for own in self.own_splits(split) for sample in self.scan(own).samples]
        if not self.holds_out or split in ("test", "all"):
            return samples
        # By content, so that copies stay together and adding images moves none.
        is_held = [int(sample.digest, 16) % _HELD_OUT_ONE_IN == 0 for sample in samples]
        if all(is_held):
            return samples if split == "train" else []
        return [x for x, held in zip(samples, is_held, strict=True) if held == (split == "valid")]

    def hold_out_note(self) -> str:
        """What every command says of a split that we made."""
        held = len(self.readable("valid"))
        total = held + len(self.readable("train"))
        return (
            f"{self.origin} has no validation images, so about a fifth are held out, chosen by "
            f"content: {held:,} of {total:,}."
        )

    def scan(self, own_split: str) -> Scan:
        """Read and inspect one of the data's own splits, noting all that is wrong."""
        if own_split not in self._scans:
            findings = Findings()
            samples = self.reader.samples(own_split, self.classes, findings)
            key = f"{os.path.abspath(self.origin)} {own_split}"
            self._scans[own_split] = Scan(inspect(samples, key, self.levels, findings), findings)
        return self._scans[own_split]

    def _refuse(self, problems: list[str]) -> None:
        if problems:
            message = f"{self.origin} has problems. `pydarknet check` lists them all."
            raise DarknetError(message + first_few(problems))
