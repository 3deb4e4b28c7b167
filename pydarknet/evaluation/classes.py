"""A model's detections in a data set's classes."""

import logging
from dataclasses import replace

import numpy as np

from pydarknet.data.class_matching import match_classes
from pydarknet.data.dataset import Dataset
from pydarknet.errors import DarknetError
from pydarknet.inference.detections import Detections
from pydarknet.inference.detector import Detector
from pydarknet.model.weights import numbered_names

log = logging.getLogger(__name__)
_UNMATCHED = -1


class ClassMap:
    """Classes match by name. Where either side has no names, they match by number."""

    def __init__(self, dataset: Dataset, detector: Detector) -> None:
        classes = detector.graph.classes
        origin = detector.graph.origin
        has_names = detector.names != numbered_names(classes)
        if not (has_names and dataset.names):
            self.names = dataset.names or detector.names
            _check_count(dataset, len(self.names), classes, origin)
            self._class_ids = np.arange(classes)
            return

        self.names = dataset.names
        matches = match_classes(detector.names, classes, self.names)
        lacking = [name for name, match in zip(self.names, matches, strict=True) if match is None]
        if len(lacking) == len(matches):
            raise DarknetError(
                f"{origin} has none of the classes of {dataset.origin}, such as {self.names[0]}."
            )
        if lacking:
            log.warning(f"{origin} has no class for, and so scores 0 on: {', '.join(lacking)}.")
        self._class_ids = np.full(classes, _UNMATCHED)
        for class_id, match in enumerate(matches):
            if match is not None:
                self._class_ids[match] = class_id
        if matches != list(range(classes)):
            count = len(matches) - len(lacking)
            log.info(f"Matched {count} of the model's {classes} classes to the data's, by name.")

    def __call__(self, found: Detections) -> Detections:
        class_ids = self._class_ids[found.class_ids]
        return replace(found, class_ids=class_ids, class_names=self.names)[class_ids != _UNMATCHED]


def _check_count(dataset: Dataset, named: int, classes: int, origin: str) -> None:
    message = f"{dataset.origin} has {dataset.classes} classes, but {origin} has {classes}."
    if named != classes:
        raise DarknetError(f"{message} To match them by name, give the model's with --names.")
    if dataset.classes not in (None, classes):
        log.warning(f"{message} As in Darknet, the cfg decides.")
        dataset.override_classes(classes)
