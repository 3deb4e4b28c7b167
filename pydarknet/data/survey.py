"""The statistics, problems and notes that `pydarknet check` reports about a data set."""

from typing import Any

import numpy as np

from pydarknet.data.dataset import Dataset, lack_of
from pydarknet.data.samples import all_labels, extents_of
from pydarknet.model.graph import Graph, format_size
from pydarknet.model.weights import numbered_names


class Survey:
    """A data set's class counts, box sizes, problems and notes, optionally checked against a cfg.

    Problems are what would stop `train` or `map`. Notes are only warnings.
    """

    def __init__(self, dataset: Dataset, graph: Graph | None = None) -> None:
        self.reading = dataset.reading
        self.splits = dataset.splits
        self.has_boxes = not dataset.reader.is_classified
        self._samples = dataset.samples
        highest = int(all_labels(self._samples)[:, 0].max(initial=0))
        self.names = dataset.names or numbered_names(dataset.classes or highest + 1)
        self.problems = list(dict.fromkeys(dataset.findings.problems))
        self.notes = list(dict.fromkeys(dataset.findings.details()))
        if not self.splits:
            self.problems.append(lack_of(dataset.reader, "train"))
        elif not (self.problems or len(all_labels(self._samples))):
            self.problems.append(f"{dataset.origin} has no boxes to learn from or to measure on.")
        elif "valid" not in self.splits:
            self.notes.append(
                f"{lack_of(dataset.reader, 'valid')} Only --recipe fast then measures accuracy, "
                "on images that it holds out."
            )
        self._note_absent_classes()
        if graph:
            from pydarknet.data.design import advice  # It imports torch, which takes seconds.

            self._compare_with(graph)
            if remedy := advice(graph, self.splits.get("train", []), dataset.origin):
                self.notes.append(remedy)

    def counts(self, split: str) -> np.ndarray:
        """The number of boxes of each class in one split."""
        class_ids = all_labels(self.splits[split])[:, 0].astype(int)
        return np.bincount(class_ids, minlength=len(self.names))

    def box_sizes(self) -> np.ndarray:
        """Every box's width and height in its image's pixels."""
        sizes = np.array([sample.size for sample in self._samples], np.float32).reshape(-1, 2)
        counts = [len(sample.labels) for sample in self._samples]
        return all_labels(self._samples)[:, 3:] * np.repeat(sizes, counts, 0)

    def as_json(self) -> dict[str, Any]:
        """The survey as the dictionary that `check --json` writes."""
        splits = {
            split: {
                "images": len(samples),
                "boxes": int(self.counts(split).sum()),
                "boxes_per_class": self.counts(split).tolist(),
            }
            for split, samples in self.splits.items()
        }
        return {
            "reading": self.reading,
            "names": self.names,
            "splits": splits,
            "problems": self.problems,
            "notes": self.notes,
        }

    def _note_absent_classes(self) -> None:
        counted = "boxes" if self.has_boxes else "images"
        for split in self.splits:
            absent = [self.names[number] for number in np.flatnonzero(self.counts(split) == 0)]
            if absent:
                self.notes.append(f"No {counted} in {split} for: {', '.join(absent)}.")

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
