"""`check`: everything about a data set that is worth knowing before training."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pydarknet.data.dataset import Dataset
from pydarknet.data.samples import Sample, all_labels, extents_of
from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph, format_size
from pydarknet.model.weights import numbered_names


class Survey:
    """Problems are what would stop `train` or `map`. Notes are the rest."""

    def __init__(self, dataset: Dataset, graph: Graph | None = None) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.splits: dict[str, list[Sample]] = {}
        self._counted = "images" if dataset.is_classified else "boxes"
        names = None
        classes = None
        with self._attempt():
            names = dataset.names
            classes = dataset.classes
        for split in dataset.splits or ["train"]:
            with self._attempt():
                self._add(dataset, split)
        if dataset.holds_out and "valid" in self.splits:
            self.notes.append(dataset.hold_out_note())
        highest = (all_labels(samples)[:, 0].max(initial=0) for samples in self.splits.values())
        self.names = names or numbered_names(classes or int(max(highest, default=0)) + 1)
        self._compare_splits()
        if graph:
            self._compare_with(graph)
        self.problems = list(dict.fromkeys(self.problems))
        self.notes = list(dict.fromkeys(self.notes))

    def counts(self, split: str) -> np.ndarray:
        """Boxes per class."""
        class_ids = all_labels(self.splits[split])[:, 0].astype(int)
        return np.bincount(class_ids, minlength=len(self.names))

    def box_sizes(self) -> np.ndarray:
        """Every box's width and height in its image's pixels."""
        samples = itertools.chain.from_iterable(self.splits.values())
        return np.vstack([np.zeros((0, 2)), *(x.labels[:, 3:] * x.size for x in samples)])

    def as_json(self) -> dict[str, Any]:
        """What `check --json` writes."""
        splits = {
            split: {
                "images": len(samples),
                "boxes": int(self.counts(split).sum()),
                "boxes_per_class": self.counts(split).tolist(),
            }
            for split, samples in self.splits.items()
        }
        return {
            "names": self.names,
            "splits": splits,
            "problems": self.problems,
            "notes": self.notes,
        }

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except DarknetError as error:
            self.problems.append(str(error))

    def _add(self, dataset: Dataset, split: str) -> None:
        self.splits[split] = dataset.readable(split)
        (own,) = dataset.own_splits(split)
        findings = dataset.scan(own).findings
        if split == "test" and findings.missing_labels:
            self.notes.append("The test images have no labels.")
            self.problems += findings.problems
        else:
            self.problems += findings.all_problems()
        self.notes += findings.details()

    def _compare_splits(self) -> None:
        for split in self.splits:
            absent = [self.names[number] for number in np.flatnonzero(self.counts(split) == 0)]
            if absent:
                self.notes.append(f"No {self._counted} in {split} for: {', '.join(absent)}.")
        for (first, ours), (second, theirs) in itertools.combinations(self.splits.items(), 2):
            paths = {sample.digest: sample.path for sample in ours}
            pairs = [(paths[x.digest], x.path) for x in theirs if x.digest in paths]
            if pairs:
                self.notes.append(
                    f"Pictures in both {first} and {second}, which flatters mAP: {len(pairs):,}."
                )
            self.notes += [
                f"{a} in {first} and {b} in {second} are one picture." for a, b in pairs if a != b
            ]

    def _compare_with(self, graph: Graph) -> None:
        if graph.classes != len(self.names):
            self.notes.append(
                f"{graph.origin} has {graph.classes} classes and the data {len(self.names)}: "
                "train adapts the heads."
            )
        for split, samples in self.splits.items():
            tiny = (extents_of(samples, graph.size, graph.net.letter_box) < 1).any(1).sum()
            if tiny:
                size = format_size(graph.size)
                self.notes.append(f"{tiny:,} boxes in {split} are under one pixel at {size}.")
