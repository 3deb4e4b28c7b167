"""`evaluate`: a model and a data set in, a report out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypedDict

from typing_extensions import Unpack

from pydarknet.data.dataset import Dataset
from pydarknet.data.formats.coco_json import CocoJson
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.evaluation import coco_metrics
from pydarknet.evaluation.classes import ClassMap
from pydarknet.evaluation.mistakes import Mistakes
from pydarknet.evaluation.report import Report
from pydarknet.evaluation.server_formats import CocoResults
from pydarknet.evaluation.tally import Tally
from pydarknet.inference.criteria import Classes
from pydarknet.inference.detections import Detections
from pydarknet.inference.detector import Detector
from pydarknet.media.sources import Sources
from pydarknet.model.graph import SizeLike
from pydarknet.model.levels import LevelsLike
from pydarknet.network import Network
from pydarknet.runtime.devices import Device
from pydarknet.util import files, progress, writing
from pydarknet.zoo.loading import Names

_LOWEST_SCORE = 0.005
"""That counts towards mAP."""


class DetectorOptions(TypedDict, total=False):
    """What `evaluate` passes on to `Detector.load`."""

    names: Names | None
    size: SizeLike | None
    nms: float
    classes: Classes | None
    tile: SizeLike | bool | None
    letterbox: bool | None
    levels: LevelsLike | None
    device: Device
    precision: str
    calibration: Sources | None
    compile: bool
    brief: bool


def evaluate(
    data: files.PathLike,
    model: files.PathLike | Detector | Network,
    weights: files.PathLike | None = None,
    *,
    split: str | None = None,
    iou: float = 0.5,
    points: int = 0,
    thresh: float = 0.25,
    coco: bool = False,
    results: files.PathLike | None = None,
    plots: files.PathLike | None = None,
    mistakes: files.PathLike | None = None,
    json: files.PathLike | None = None,
    **options: Unpack[DetectorOptions],
) -> Report:
    """Measure a model on a data set, by Darknet's protocol. Classes are matched by name.

    Args:
        data: A .data file, a data.yaml, a COCO .json or a folder.
        model: What `Detector.load` takes, or a detector or a network.
        weights: The cfg's weights.
        split: train, valid, test or all. The default is valid, or the whole of one COCO file.
        iou: The overlap that a true detection must pass.
        points: 0 for the area under each curve, 11 for VOC 2007, 101 for COCO.
        thresh: The score for TP, FP, FN and the mistakes. It has no bearing on mAP.
        coco: Also compute COCO's metrics.
        results: A file for the detections, in COCO's results format.
        plots: A folder for the curves and the confusion matrix.
        mistakes: A folder for the worst images, and a page that ranks them.
        json: A file for all the figures.
        options: As for `Detector.load`.
    """
    dataset, split = open_split(data, split)
    inputs = [model, weights, options.get("names"), *dataset.reader.own_files()]
    for output in (results, json):
        writing.check_json_output(output, *inputs)
    if coco:
        coco_metrics.require_pycocotools()
    gallery = None if mistakes is None else Mistakes(Path(mistakes))
    detector = _detector(model, weights, options)
    dataset.levels = detector.levels
    dataset.fallback_classes = detector.graph.classes
    class_map = ClassMap(dataset, detector)
    tally = Tally(class_map.names, iou, points, thresh)
    samples = dataset.samples(split)
    server = CocoResults(dataset, split, samples, class_map.names)

    all_entries = []
    with ExitStack() as stack:
        write = stack.enter_context(writing.json_array(results)) if results else None
        stream = progress.track(detections(detector, samples, thresh), "Measuring", len(samples))
        for number, found in enumerate(map(class_map, stream)):
            sample = samples[number]
            verdict = tally.add(found, sample.labels, sample.difficult, sample.crowds)
            entries = server.entries(number, found) if write or coco else []
            if write:
                write(*entries)
            if coco:
                all_entries += entries
            if gallery:
                gallery.add(verdict)

    report = tally.report()
    if coco:
        image_ids = server.image_ids
        category_ids = server.category_ids
        if server.document:
            annotations = server.document["annotations"]
        else:
            annotations = coco_metrics.annotations_of(samples, image_ids, category_ids)
        report.coco = coco_metrics.coco_metrics(annotations, all_entries, image_ids, category_ids)
    if json is not None:
        writing.write_json(json, report.as_json())
    if gallery:
        gallery.write(report)
    if plots is not None:
        from pydarknet.evaluation.plots import draw

        draw(report, Path(plots))
    return report


def open_split(data: files.PathLike, split: str | None) -> tuple[Dataset, str]:
    """A data set, and the split to measure, which it has."""
    if split not in (None, "train", "valid", "test", "all"):
        raise DarknetError(f"A split is train, valid, test or all, not {split}.")
    dataset = Dataset(data)
    is_one_file = isinstance(dataset.reader, CocoJson) and dataset.reader.is_one_file
    split = split or ("all" if is_one_file else "valid")
    first, *others = dataset.own_splits(split)
    if not others:
        dataset.reader.focus(first)
    return dataset, split


def detections(
    detector: Detector, samples: Sequence[Sample], thresh: float
) -> Iterator[Detections]:
    """All that counts towards mAP, or towards the counts at `thresh`."""
    criteria = detector.criteria(thresh=min(_LOWEST_SCORE, thresh))
    return detector.in_files([sample.path for sample in samples], criteria)


def _detector(
    model: files.PathLike | Detector | Network,
    weights: files.PathLike | None,
    options: DetectorOptions,
) -> Detector:
    if isinstance(model, Detector):
        if options or weights:
            raise DarknetError("A Detector has its options already: give them when it is loaded.")
        return model
    if isinstance(model, Network):
        return Detector(model, **options)  # type: ignore[misc]
    return Detector.load(model, weights, **options)
