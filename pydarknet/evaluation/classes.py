"""Matching a model's classes to a data set's, for evaluation."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pydarknet.data.dataset import Dataset
from pydarknet.errors import DarknetError, first_few
from pydarknet.inference.detections import Detections
from pydarknet.inference.predictor import Predictor
from pydarknet.model.class_matching import is_same_class, match_classes
from pydarknet.model.weights import numbered_names

log = logging.getLogger(__name__)
_UNMATCHED = -1


class ClassMap:
    """Renumbers a model's classes as a data set's.

    Classes match by name. Where either side has no names, they match by number.
    """

    def __init__(self, dataset: Dataset, model: Predictor) -> None:
        classes = model.info.classes
        origin = model.info.origin
        self.names = dataset.names or model.names
        self.matches: Sequence[int | None] = range(classes)
        """For each of the data set's classes, the model's class id, or None if it has none."""
        if not dataset.names:
            _note_stated_count(dataset, classes, origin)
        elif model.names == numbered_names(classes):
            self.matches = _by_number(dataset, classes, origin)
        else:
            self.matches = _by_name(dataset, model.names, origin)
        self._class_ids = np.full(classes, _UNMATCHED)
        for class_id, match in enumerate(self.matches):
            if match is not None:
                self._class_ids[match] = class_id

    def in_data_order(self, values: np.ndarray) -> np.ndarray:
        """Reorder a value per model class as the data's classes. Those it lacks get any."""
        return values[[match or 0 for match in self.matches]]

    def __call__(self, found: Detections) -> Detections:
        """Renumber detections with the data set's class ids, dropping classes that it lacks."""
        class_ids = self._class_ids[found.class_ids]
        return replace(found, class_ids=class_ids, class_names=self.names)[class_ids != _UNMATCHED]


def _by_name(dataset: Dataset, model_names: list[str], origin: str) -> list[int | None]:
    names = dataset.names or []
    order = dataset.reader.numbering() or names
    matches = match_classes(model_names, len(model_names), order)
    if order != names:
        matches = [matches[order.index(name)] for name in names]
    pairs = [
        (name, model_names[n]) for name, n in zip(names, matches, strict=True) if n is not None
    ]
    if not pairs:
        raise DarknetError(
            f"{origin} has none of the classes of {dataset.origin}, such as {names[0]}."
        )
    if lacking := [name for name, match in zip(names, matches, strict=True) if match is None]:
        log.warning(f"{origin} has no class for, and so scores 0 on: {', '.join(lacking)}.")
    if renamed := [f"{ours} = {own}" for ours, own in pairs if not is_same_class(ours, own)]:
        log.warning(
            "These classes of the data and of the model differ in name, and are matched by number. "
            "If that is wrong, give the model's classes the data's names with --names."
            + first_few(renamed, most=100)
        )
    elif matches != list(range(len(model_names))):
        log.info(f"Matched {len(pairs)} of the model's {len(model_names)} classes by name.")
    return matches


def _by_number(dataset: Dataset, classes: int, origin: str) -> Sequence[int]:
    """Match classes by id, for a model without names: the id of each of the data's class names."""
    order = dataset.reader.numbering()
    advice = "To match them by name, give the model's with --names."
    if order is None:
        raise DarknetError(
            f"The classes of {origin} have no names, and those of {dataset.origin} have no "
            f"numbers. {advice}"
        )
    if len(order) != classes:
        raise DarknetError(
            f"{dataset.origin} has {len(order)} classes, but {origin} has {classes}. {advice}"
        )
    return range(classes) if order == dataset.names else list(map(order.index, dataset.names or ()))


def _note_stated_count(dataset: Dataset, classes: int, origin: str) -> None:
    if (stated := dataset.reader.classes()) not in (None, classes):
        log.warning(
            f"{dataset.origin} has {stated} classes, but {origin} has {classes}. As in Darknet, "
            "the cfg decides."
        )
