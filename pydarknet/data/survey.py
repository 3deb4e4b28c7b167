"""`check`: everything about a data set that is worth knowing before training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from pydarknet.data.datafile import DataFile
from pydarknet.data.dataset import Dataset
from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph, format_size
from pydarknet.zoo.loading import numbered_names

T = TypeVar("T")


@dataclass
class Survey:
    splits: dict[str, Dataset] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What would stop `train` or `map`."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: DataFile, graph: Graph | None = None) -> "Survey":
        survey = cls()
        names = survey._attempt(data.names)
        classes = survey._attempt(data.classes) or (graph.classes if graph else None)
        for key in [key for key in ("train", "valid") if key in data] or ["train"]:
            survey._attempt(lambda key=key: survey._add(key, Dataset.scan(data.file(key), classes)))  # type: ignore[misc]
        ids = [dataset.labels[:, 0].max(initial=0) for dataset in survey.splits.values()]
        survey.names = names or numbered_names(classes or int(max(ids, default=0)) + 1)
        survey._compare_splits()
        if graph:
            survey._compare_with(graph)
        return survey

    def counts(self, split: str) -> np.ndarray:
        return np.bincount(self.splits[split].labels[:, 0].astype(int), minlength=len(self.names))

    def _attempt(self, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except DarknetError as error:
            self.problems.append(str(error))
            return None

    def _add(self, key: str, dataset: Dataset) -> None:
        self.splits[key] = dataset
        self.problems += dataset.problems
        self.notes += [f"{where}: no area inside the image; dropped." for where in dataset.dropped]
        if len(dataset.unlabelled) < len(dataset.samples):
            self.notes += [f"{path}: no label file; background." for path in dataset.unlabelled]

    def _compare_splits(self) -> None:
        for key in self.splits:
            if absent := [self.names[i] for i in np.flatnonzero(self.counts(key) == 0)]:
                self.notes.append(f"No boxes in {key} for: {', '.join(absent)}.")
        paths = [{s.path.resolve() for s in dataset.samples} for dataset in self.splits.values()]
        if len(paths) == 2 and (shared := paths[0] & paths[1]):
            self.notes.append(
                f"{len(shared):,} images are in both train and valid, which flatters mAP."
            )

    def _compare_with(self, graph: Graph) -> None:
        if graph.classes != len(self.names):
            self.notes.append(
                f"{graph.cfg.origin} has {graph.classes} classes and the data {len(self.names)}: "
                "train adapts the heads."
            )
        for key, dataset in self.splits.items():
            if tiny := (dataset.extents(graph.size, graph.net.letter_box) < 1).any(1).sum():
                self.notes.append(
                    f"{tiny:,} boxes in {key} are under one pixel at {format_size(graph.size)}."
                )
