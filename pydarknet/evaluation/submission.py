"""`valid`: result files for an evaluation server, at Darknet's settings for them."""

import logging
from pathlib import Path
from typing import Any

from pydarknet.data.datafile import DataFile
from pydarknet.errors import DarknetError
from pydarknet.evaluation.evaluate import shared_names
from pydarknet.evaluation.results import coco_entries, image_ids, write_voc
from pydarknet.inference.detector import Detector
from pydarknet.media.sources import listed
from pydarknet.util import files, progress

log = logging.getLogger(__name__)


def write_submission(
    data: files.PathLike,
    model: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    kind: str | None = None,
    out: files.PathLike | None = None,
    prefix: str | None = None,
    **options: Any,
) -> None:
    """`prefix` starts the names of the files, in place of the usual ones."""
    data_file = DataFile(data)
    kind, folder = (
        kind or data_file.text("eval", "voc"),
        Path(out or data_file.text("results", "results")),
    )
    if kind not in ("coco", "voc"):
        raise DarknetError(f"{data} has eval = {kind}, but results are written for coco or voc.")
    paths = listed(data_file.file("valid"))
    detector = Detector.load(model, weights, thresh=0.001, nms=0.6, **options)
    detector.nms_in_pixels, names = True, shared_names(data_file, detector)
    results = progress.track(detector.in_files(paths), "Detecting", len(paths))
    if kind == "voc":
        write_voc(results, names, folder, prefix or "comp4_det_test_")
    else:
        ids = image_ids(paths)
        with files.json_array(folder / f"{prefix or 'coco_results'}.json") as write:
            for found in results:
                write(*coco_entries(found, ids[str(found.source)]))
    log.info(f"Wrote {kind.upper()} results for {len(paths):,} images to {folder}")
