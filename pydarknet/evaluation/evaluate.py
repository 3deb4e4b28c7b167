"""`evaluate`: measuring a detector's mAP or a classifier's accuracy on a data set."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Unpack

from pydarknet.data.dataset import Dataset, lack_of
from pydarknet.data.formats import reader_for
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import SPLITS
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.evaluation import coco_metrics
from pydarknet.evaluation.classes import ClassMap
from pydarknet.evaluation.mean_average_precision import MeanAveragePrecision
from pydarknet.evaluation.mistakes import Mistakes
from pydarknet.evaluation.report import Report
from pydarknet.evaluation.run_split import kept_groups
from pydarknet.evaluation.server_formats import CocoResults
from pydarknet.evaluation.top_k import ClassifierReport, rank_classes
from pydarknet.inference.classifier import Classifier
from pydarknet.inference.detections import Detections
from pydarknet.inference.detector import Detector, DetectorKeywords
from pydarknet.inference.predictor import Model, Predictor, load_model
from pydarknet.inference.thresholds import Thresh, Thresholds
from pydarknet.model.formats.onnx_metadata import is_onnx
from pydarknet.model.layers.heads import THRESH
from pydarknet.network import Network
from pydarknet.runtime.distributed import ALONE, ProcessGroup
from pydarknet.util import files, progress, replacing, writing
from pydarknet.zoo.loading import load_graph, refuse_swapped

_LOWEST_SCORE = 0.005
"""The confidence threshold for the detections that count towards mAP."""
_ABOUT_BOXES = ("nms", "classes", "tile", "letterbox")
Split = Literal["train", "valid", "test", "all"]


def evaluate(
    data: files.PathLike,
    model: Model | Detector | Classifier,
    weights: files.PathLike | None = None,
    *,
    split: Split | None = None,
    iou: float = 0.5,
    points: int = 0,
    thresh: Thresh = THRESH,
    coco: bool = False,
    results: files.PathLike | None = None,
    plots: files.PathLike | None = None,
    mistakes: files.PathLike | None = None,
    json: files.PathLike | None = None,
    group: ProcessGroup = ALONE,
    **options: Unpack[DetectorKeywords],
) -> Report | ClassifierReport:
    """Measure a detector's mAP or a classifier's accuracy on a data set, by Darknet's protocol.

    It returns a `Report` for a detector, and a `ClassifierReport` for a classifier. The model's
    classes are matched to the data's by name.

    Args:
        data: The data set: a .data file, a data.yaml, an annotation file or a folder.
        model: A loaded `Detector` or `Classifier`, or any model that `Detector` takes.
        weights: The weights file, if `model` is a cfg.
        split: The split to evaluate: train, valid, test or all. The default is valid, or all of one
            annotation file without splits.
        iou: The IoU with a ground-truth box that a true positive must exceed.
        points: The recall points that AP is sampled at: 11 for VOC 2007, 101 for COCO, or 0 for the
            whole area under the precision-recall curve.
        thresh: The confidence threshold for TP, FP, FN and the mistakes. mAP uses all detections
            above 0.005, or above this if it is lower. Classes can have their own.
        coco: Also compute COCO's metrics, which needs pycocotools.
        results: A file to write the detections to, in COCO's results format.
        plots: A folder for the precision-recall and F1 curves and the confusion matrix.
        mistakes: A folder for the images with the most errors, and an HTML page that ranks them.
        json: A file to write the report to, as JSON.
        group: torchrun's processes, if they share the images. Each must then make this call.
        options: Keyword arguments for `Detector`, if the model is not loaded yet.
    """
    Thresholds.parse(thresh, THRESH)  # Refuses a bad value before the slow part.
    is_classifier = not _is_detector(model, weights)
    if is_classifier and (coco or results or plots or mistakes):
        raise DarknetError(
            "The model is a classifier. --coco, --results, --plots and --mistakes are for "
            "detectors."
        )
    if not group.leads:
        results = plots = mistakes = json = None
    reader = reader_for(data, is_classifier)
    split = split_to_measure(reader, split)
    inputs = [model, weights, options.get("names"), *reader.own_files()]
    for output in (results, json):
        replacing.check(output, replacing.JSON, inputs)
    if coco:
        coco_metrics.require_pycocotools()
    gallery = None if mistakes is None else Mistakes(Path(mistakes))
    predictor = predictor_for(model, weights, is_classifier, options)
    with group.leader_first():
        dataset = open_split(reader, split, predictor, keeps_groups=kept_groups(model, weights))
    report = measure(
        predictor,
        dataset,
        iou=iou,
        points=points,
        thresh=thresh,
        coco=coco,
        results=results,
        gallery=gallery,
        group=group,
    )
    if json is not None:
        writing.write_json(json, report.as_json())
    if isinstance(report, Report):
        if gallery:
            gallery.write(report)
        if plots is not None:
            from pydarknet.evaluation.plots import draw

            draw(report, Path(plots))
    return report


def measure(
    predictor: Detector | Classifier,
    dataset: Dataset,
    *,
    iou: float = 0.5,
    points: int = 0,
    thresh: Thresh = THRESH,
    coco: bool = False,
    results: files.PathLike | None = None,
    gallery: Mistakes | None = None,
    group: ProcessGroup = ALONE,
) -> Report | ClassifierReport:
    """Measure a loaded model on a data set that has been read. The options are `evaluate`'s."""
    thresholds = Thresholds.parse(thresh, THRESH)
    class_map = ClassMap(dataset, predictor)
    by_class = class_map.in_data_order(thresholds.of_each(predictor.names))
    metric = MeanAveragePrecision(class_map.names, iou, points, thresholds.usual, by_class)
    samples = dataset.samples
    if isinstance(predictor, Classifier):
        return rank_classes(predictor, samples, class_map.names, class_map.matches, group)

    def measured(own: Sequence[Sample]) -> Iterator[Detections]:
        return progress.track(
            detections(predictor, own, thresholds.lowest), "Measuring", len(own), group.leads
        )

    found = map(class_map, group.mapped(measured, samples))
    server = CocoResults(dataset, samples, class_map.names)
    report = _match_all(found, samples, metric, server, results, coco, gallery)
    report.thresholds = str(thresholds)
    report.best_thresholds = _best_thresholds(report, class_map, predictor.names)
    return report


def _best_thresholds(report: Report, class_map: ClassMap, model_names: Sequence[str]) -> str:
    """Each class's best threshold, as a `thresh` for the model, by the model's names."""
    by_class = {}
    for each, match in zip(report.classes, class_map.matches, strict=False):
        if match is not None and each.best_thresh is not None:
            name = model_names[match]
            is_plain = "," not in name and model_names.count(name) == 1
            by_class[name if is_plain else str(match)] = each.best_thresh
    return str(Thresholds(report.thresh, by_class))


def _match_all(
    each_found: Iterator[Detections],
    samples: Sequence[Sample],
    metric: MeanAveragePrecision,
    server: CocoResults,
    results: files.PathLike | None,
    coco: bool,
    gallery: Mistakes | None,
) -> Report:
    all_entries = []
    with ExitStack() as stack:
        write = stack.enter_context(writing.json_array(results)) if results else None
        for number, found in enumerate(each_found):
            sample = samples[number]
            verdict = metric.add(found, sample.labels, sample.difficult, sample.crowds)
            entries = server.entries(number, found) if write or coco else []
            if write:
                write(*entries)
            if coco:
                all_entries += entries
            if gallery:
                gallery.add(verdict)

    report = metric.report()
    if coco:
        image_ids = server.image_ids
        category_ids = server.category_ids
        if server.document:
            annotations = server.document["annotations"]
        else:
            annotations = coco_metrics.annotations_of(samples, image_ids, category_ids)
        report.coco = coco_metrics.coco_metrics(annotations, all_entries, image_ids, category_ids)
    return report


def split_to_measure(reader: Reader, split: Split | None) -> Split:
    """Choose the split to evaluate, and raise an error if the data lacks it.

    The default is `valid`, or `all` for one annotation file without splits.
    """
    if split not in (None, *SPLITS, "all"):
        raise DarknetError(f"A split is train, valid, test or all, not {split}.")
    split = split or ("all" if reader.is_one_file else "valid")
    own = reader.splits()
    can_hold_out = split == "valid" and reader.holds_out and "train" in own
    if not (split in own or can_hold_out or (split == "all" and own)):
        raise DarknetError(lack_of(reader, split))
    return split


def open_split(
    reader: Reader,
    split: Split,
    model: Predictor,
    needs_labels: bool = True,
    keeps_groups: bool = True,
) -> Dataset:
    """Read and check the split to evaluate, or all splits, with a model's classes and levels."""
    dataset = Dataset(
        reader,
        SPLITS if split == "all" else [split],
        classes=model.info.classes,
        levels=model.levels,
        holds_out=reader.holds_out and split != "all",
        keeps_groups=keeps_groups,
        unlabelled=() if needs_labels else SPLITS,
    )
    dataset.check()
    if not dataset.samples:
        raise DarknetError(f"{dataset.origin} has no {split} images.")
    return dataset


def detections(
    detector: Detector, samples: Sequence[Sample], thresh: float
) -> Iterator[Detections]:
    """Detect objects in each sample, down to mAP's lowest score or to `thresh` if that is lower."""
    criteria = detector.criteria(thresh=min(_LOWEST_SCORE, thresh))
    return detector.in_files([sample.path for sample in samples], criteria)


def _is_detector(model: Model | Predictor, weights: files.PathLike | None) -> bool:
    """Whether a model has detection heads. A cfg's weights are not read for this."""
    if isinstance(model, Predictor):
        return model.info.is_detector
    if isinstance(model, Network):
        return bool(model.graph.heads)
    if isinstance(model, str | os.PathLike) and not is_onnx(model):
        refuse_swapped(model, weights)
        return bool(load_graph(model, warn=False).heads)
    return load_model(model, weights).info.is_detector


def predictor_for(
    model: Model | Detector | Classifier,
    weights: files.PathLike | None,
    is_classifier: bool,
    options: DetectorKeywords,
) -> Detector | Classifier:
    """Load a model as a `Detector` or a `Classifier`, with the options that apply to its kind."""
    if isinstance(model, Predictor):
        if options or weights:
            kind = type(model).__name__
            raise DarknetError(f"A {kind} has its options already: give them when it is loaded.")
        return model
    if not is_classifier:
        return Detector(model, weights, **options)
    shared: dict[str, Any] = {key: x for key, x in options.items() if key not in _ABOUT_BOXES}
    return Classifier(model, weights, **shared)
