"""`compare`: the accuracy, size and speed of several models on one data set."""

import codecs
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple, Unpack

from pydarknet.data.dataset import Dataset
from pydarknet.data.formats import reader_for
from pydarknet.errors import DarknetError
from pydarknet.evaluation.evaluate import (
    Split,
    measure,
    open_split,
    predictor_for,
    split_to_measure,
)
from pydarknet.evaluation.report import Report
from pydarknet.evaluation.run_split import kept_groups
from pydarknet.evaluation.top_k import ClassifierReport
from pydarknet.inference.detector import DetectorKeywords
from pydarknet.inference.predictor import Model, load_model
from pydarknet.inference.timing import time_in_turns
from pydarknet.model.graph import format_size
from pydarknet.model.layers import Size
from pydarknet.model.weights import Weights
from pydarknet.util import csv_text, files, replacing, writing
from pydarknet.zoo.loading import is_whole_model, require_file

log = logging.getLogger(__name__)
_OUR_CSV = replacing.starting_like(
    rb"(\xef\xbb\xbf)?model,size,(mAP50|top-1),", "a comparison of ours"
)


class Compared(NamedTuple):
    """One model's row in the table that `compare` returns."""

    model: str
    """The model's path or name, as it was given."""
    size: Size
    """The input's width and height."""
    report: Report | ClassifierReport
    """All its figures, as `evaluate` returns them."""
    parameters: int | None
    """The number of parameters, as `info` counts them. None for an ONNX file."""
    bflops: float | None
    """Billions of floating-point operations per image, as `info` counts them. None for ONNX."""
    milliseconds: float
    """The median latency on this machine, from an image in memory to its result."""

    @property
    def accuracy(self) -> dict[str, float]:
        """mAP50 and mAP50-95 over the classes that have ground truth, or top-1 and top-5."""
        if isinstance(self.report, Report):
            return {"mAP50": self.report.map_present, "mAP50-95": self.report.map50_95}
        return {"top-1": self.report.top1, "top-5": self.report.top5}


def compare(
    data: files.PathLike,
    models: Sequence[Model],
    *,
    split: Split | None = None,
    csv: files.PathLike | None = None,
    **options: Unpack[DetectorKeywords],
) -> list[Compared]:
    """Measure the accuracy, parameters, BFLOPs and latency of several models, as a row for each.

    The models are timed in turns on the same images, once warm, so that all meet the same noise.

    Args:
        data: The data set, as for `evaluate`.
        models: All detectors or all classifiers: runs' backup folders, .pt or .onnx files,
            catalogue names or `Network`s.
        split: The split to measure, as for `evaluate`.
        csv: A file to write the table to. `-` is standard output.
        options: Keyword arguments for every model's `Detector` or `Classifier`.
    """
    if isinstance(models, str | os.PathLike) or not models:
        raise DarknetError("Give a list of the models to compare.")
    replacing.check(csv, _OUR_CSV)
    for model in models:
        if isinstance(model, str | os.PathLike) and not is_whole_model(model):
            require_file(model)
            raise DarknetError(
                f"{model} is not a whole model. Give a run's folder, or make one file with: "
                "pydarknet convert CFG WEIGHTS model.pt"
            )
    loaded = [load_model(x, None, options.get("names"), options.get("size")) for x in models]
    labels = [
        os.fspath(model) if isinstance(model, str | os.PathLike) else each.info.origin
        for model, each in zip(models, loaded, strict=True)
    ]
    kinds = {each.info.is_detector: label for label, each in zip(labels, loaded, strict=True)}
    if len(kinds) > 1:
        raise DarknetError(
            f"{kinds[True]} is a detector and {kinds[False]} a classifier. Compare one kind."
        )
    is_classifier = not loaded[0].info.is_detector
    reader = reader_for(data, is_classifier)
    split = split_to_measure(reader, split)
    predictors = [predictor_for(each, None, is_classifier, options) for each in loaded]

    datasets: dict[object, Dataset] = {}
    reports = []
    for model, label, predictor in zip(models, labels, predictors, strict=True):
        keeps_groups = kept_groups(model, None)
        reading = predictor.info.classes, predictor.levels, keeps_groups  # All that the data needs.
        if reading not in datasets:
            datasets[reading] = open_split(reader, split, predictor, keeps_groups=keeps_groups)
        log.info(f"Measuring {label}")
        reports.append(measure(predictor, datasets[reading]))
    times = time_in_turns(predictors, [sample.path for sample in datasets[reading].samples])

    rows = []
    for label, model, report, milliseconds in zip(labels, loaded, reports, times, strict=True):
        parameters = model.graph.parameters if isinstance(model, Weights) else None
        bflops = model.graph.flops / 1e9 if isinstance(model, Weights) else None
        rows.append(Compared(label, model.info.size, report, parameters, bflops, milliseconds))
    if csv is not None:
        _write_csv(csv, rows)
    return rows


def _write_csv(path: files.PathLike, rows: Sequence[Compared]) -> None:
    cells: list[list[object]] = [["model", "size", *rows[0].accuracy, "parameters", "BFLOPs", "ms"]]
    for row in rows:
        accuracy = [round(share, 6) for share in row.accuracy.values()]
        costs = [row.parameters, row.bflops and round(row.bflops, 6), round(row.milliseconds, 3)]
        cells.append([csv_text.as_text(row.model), format_size(row.size), *accuracy, *costs])
    if str(path) == "-":
        print(csv_text.lines(cells), end="")
    else:  # The byte-order mark tells Excel that it is UTF-8.
        writing.write_bytes(path, codecs.BOM_UTF8 + csv_text.encoded(cells), _OUR_CSV)
