"""A model's classes among a data set's."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pydarknet.data.class_matching import match_classes
from pydarknet.data.dataset import Dataset
from pydarknet.errors import DarknetError
from pydarknet.inference.detections import Detections
from pydarknet.inference.predictor import Predictor
from pydarknet.model.weights import numbered_names

log = logging.getLogger(__name__)
_UNMATCHED = -1


class ClassMap:
    """Classes match by name. Where either side has no names, they match by number."""

    def __init__(self, dataset: Dataset, model: Predictor) -> None:
        classes = model.graph.classes
        origin = model.graph.origin
        self.names = dataset.names or model.names
        self.matches: Sequence[int | None] = range(classes)
        """The model's class for each name."""
        if dataset.names and model.names != numbered_names(classes):
            self.matches = match_classes(model.names, classes, self.names)
            self._report(dataset, classes, origin)
        else:
            _check_count(dataset, len(self.names), classes, origin)
        self._class_ids = np.full(classes, _UNMATCHED)
        for class_id, match in enumerate(self.matches):
            if match is not None:
                self._class_ids[match] = class_id

    def __call__(self, found: Detections) -> Detections:
        """The detections of the data's classes, numbered as the data numbers them."""
        class_ids = self._class_ids[found.class_ids]
        return replace(found, class_ids=class_ids, class_names=self.names)[class_ids != _UNMATCHED]

    def _report(self, dataset: Dataset, classes: int, origin: str) -> None:
        pairs = zip(self.names, self.matches, strict=True)
        lacking = [name for name, match in pairs if match is None]
        if len(lacking) == len(self.names):
            raise DarknetError(
                f"{origin} has none of the classes of {dataset.origin}, such as {self.names[0]}."
            )
        if lacking:
            log.warning(f"{origin} has no class for, and so scores 0 on: {', '.join(lacking)}.")
        if self.matches != list(range(classes)):
            count = len(self.names) - len(lacking)
            log.info(f"Matched {count} of the model's {classes} classes to the data's, by name.")


def _check_count(dataset: Dataset, named: int, classes: int, origin: str) -> None:
    message = f"{dataset.origin} has {dataset.classes} classes, but {origin} has {classes}."
    if named != classes:
        raise DarknetError(f"{message} To match them by name, give the model's with --names.")
    if dataset.classes not in (None, classes):
        log.warning(f"{message} As in Darknet, the cfg decides.")
        dataset.override_classes(classes)
