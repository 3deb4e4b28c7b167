"""The `valid` command: writing result files for the COCO and VOC evaluation servers."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from pydarknet.data.formats import reader_for
from pydarknet.data.formats.coco_json import CocoJson
from pydarknet.errors import DarknetError
from pydarknet.evaluation.classes import ClassMap
from pydarknet.evaluation.evaluate import Split, open_split, split_to_measure
from pydarknet.evaluation.run_split import kept_groups
from pydarknet.evaluation.server_formats import CocoResults, write_voc
from pydarknet.inference.detections import Detections
from pydarknet.inference.detector import Detector, DetectorKeywords
from pydarknet.runtime.distributed import ALONE, ProcessGroup
from pydarknet.util import files, progress, replacing, writing

log = logging.getLogger(__name__)


def write_submission(
    data: files.PathLike,
    model: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    split: Split | None = None,
    kind: str | None = None,
    out: files.PathLike | None = None,
    prefix: str | None = None,
    group: ProcessGroup = ALONE,
    **options: Unpack[DetectorKeywords],
) -> None:
    """Run a detector on a split, at Darknet's thresholds, and write an evaluation server's files.

    `kind` is coco or voc, and `out` is the folder. `prefix` starts the files' names, in place of
    the usual ones. The processes of `group` share the images, and the first writes the files.
    """
    reader = reader_for(data)
    usual_kind = "coco" if isinstance(reader, CocoJson) else "voc"
    kind = kind or reader.text("eval", usual_kind)
    if kind not in ("coco", "voc"):
        raise DarknetError(f"{data} has eval = {kind}, but results are written for coco or voc.")
    folder = Path(out) if out else reader.output_folder("results")
    split = split_to_measure(reader, split)
    detector = Detector.load(model, weights, **options)
    with group.leader_first():
        keeps_groups = kept_groups(model, weights)
        dataset = open_split(reader, split, detector, needs_labels=False, keeps_groups=keeps_groups)
    class_map = ClassMap(dataset, detector)
    samples = dataset.samples

    criteria = replace(detector.criteria(thresh=0.001, nms=0.6), nms_in_pixels=True)

    def detected(paths: Sequence[Path]) -> Iterator[Detections]:
        return progress.track(
            detector.in_files(paths, criteria), "Detecting", len(paths), group.leads
        )

    results = map(class_map, group.mapped(detected, [sample.path for sample in samples]))
    if not group.leads:
        deque(results, maxlen=0)  # Every process takes part in each exchange.
    elif kind == "voc":
        write_voc(results, class_map.names, folder, prefix or "comp4_det_test_")
    else:
        server = CocoResults(dataset, samples, class_map.names)
        path = folder / f"{prefix or 'coco_results'}.json"
        replacing.check(path, replacing.JSON, reader.own_files())
        with writing.json_array(path) as write:
            for number, found in enumerate(results):
                write(*server.entries(number, found))
    log.info(f"Wrote {kind.upper()} results for {len(samples):,} images to {folder}")
