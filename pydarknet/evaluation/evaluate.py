"""`evaluate`: a model and a data set in, a report out."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from pydarknet.data.datafile import DataFile
from pydarknet.data.dataset import Dataset
from pydarknet.errors import DarknetError
from pydarknet.evaluation.coco import CocoTally
from pydarknet.evaluation.report import Report
from pydarknet.evaluation.results import coco_entries, image_ids
from pydarknet.evaluation.tally import Tally
from pydarknet.inference.detector import Detector
from pydarknet.network import Network
from pydarknet.util import files, progress

FLOOR = 0.005
"""The lowest score that counts towards mAP."""


class Validation:
    """The `valid` list of a .data file, checked once and then measured as often as wanted."""

    def __init__(self, data: DataFile, classes: int) -> None:
        self.samples = Dataset.read(data.file("valid"), classes).samples
        self.difficult: list[np.ndarray | None] = [None] * len(self.samples)
        if "difficult" in data:
            path = data.file("difficult")
            self.difficult = [s.labels for s in Dataset.read(path, classes, False).samples]
            if len(self.difficult) != len(self.samples):
                raise DarknetError(f"{path} needs a line for each of {len(self.samples)} images.")

    def measure(
        self,
        detector: Detector,
        tally: Tally,
        coco: CocoTally | None = None,
        results: files.PathLike | None = None,
        quiet: bool = False,
    ) -> Report:
        detector = copy.copy(detector)
        detector.thresh = min(FLOOR, tally.thresh)
        paths = [sample.path for sample in self.samples]
        stream = progress.track(detector.in_files(paths), "Measuring", len(paths), not quiet)
        with ExitStack() as stack:
            write = results and stack.enter_context(files.json_array(results))
            ids = image_ids(paths) if results else {}
            for found, sample, difficult in zip(stream, self.samples, self.difficult, strict=True):
                tally.add(found, sample.labels, difficult)
                if coco:
                    coco.add(found, sample.labels)
                if write:
                    write(*coco_entries(found, ids[str(sample.path)]))
        report = tally.report()
        report.coco = coco.report() if coco else None
        return report


def evaluate(
    data: files.PathLike,
    model: files.PathLike | Detector | Network,
    weights: files.PathLike | None = None,
    *,
    iou: float = 0.5,
    points: int = 0,
    thresh: float = 0.25,
    coco: bool = False,
    results: files.PathLike | None = None,
    plots: files.PathLike | None = None,
    **options: Any,
) -> Report:
    """Measure a model on the `valid` list of a .data file, by Darknet's protocol.

    iou: the overlap that a true detection must pass.
    points: 0 for the area under each curve, 11 for VOC 2007, 101 for COCO.
    thresh: the score for TP, FP and FN. It has no bearing on mAP.
    coco: also compute COCO's metrics.
    results: a file for the detections, in COCO's results format.
    plots: a folder for the curves and the confusion matrix.
    Other options are those of `Detector.load`.
    """
    data_file = DataFile(data)
    files.refuse_overwriting(
        results, model, weights, data_file.file("valid"), *data_file.own_files()
    )
    if isinstance(model, Detector) and (options or weights):
        raise DarknetError("A Detector has its options already: give them when it is loaded.")
    if isinstance(model, Network):
        model = Detector(model, **options)
    detector = model if isinstance(model, Detector) else Detector.load(model, weights, **options)
    names = shared_names(data_file, detector)
    tallies = Tally(names, iou, points, thresh), CocoTally(names) if coco else None
    report = Validation(data_file, len(names)).measure(detector, *tallies, results)
    if plots is not None:
        from pydarknet.evaluation.plots import draw

        draw(report, Path(plots))
    return report


def shared_names(data: DataFile, detector: Detector) -> Sequence[str]:
    """The class names, once it is clear that the model and the data number them alike."""
    origin, classes = detector.graph.cfg.origin, detector.graph.classes
    if data.classes() not in (None, classes):
        raise DarknetError(f"{data.path} has {data.classes()} classes, but {origin} has {classes}.")
    names = data.names() or detector.names
    known = set(names)
    for number, (theirs, ours) in enumerate(zip(names, detector.names, strict=True)):
        if theirs != ours and ours in known:
            raise DarknetError(
                f"{data.path} and {origin} have their classes in different orders: class {number} "
                f"is {theirs} in the data, and {ours} in the model."
            )
    return names
