"""Detections in the formats of the COCO and VOC evaluation servers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pydarknet.data.dataset import Dataset
from pydarknet.data.formats.coco_json import CocoJson
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError
from pydarknet.inference.detections import Detections
from pydarknet.model.class_matching import composed
from pydarknet.ops.boxes import scale_of, to_xywh
from pydarknet.util import replacing, writing
from pydarknet.util.naming import file_name_for

_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_VOC_RESULTS = replacing.starting_like(rb".+( \d+\.\d+){5}\s", "a file of VOC results")


class CocoResults:
    """Converts detections to COCO results entries. Data from one COCO file keeps its ids."""

    def __init__(self, dataset: Dataset, samples: Sequence[Sample], names: Sequence[str]) -> None:
        self.document: dict[str, Any] | None = None
        """The parsed COCO annotation file, if the data comes from exactly one."""
        reader = dataset.reader
        own_splits = dataset.own_splits
        if isinstance(reader, CocoJson) and len(own_splits) == 1:
            self.document = reader.document(own_splits[0])
            ids = {composed(name): key for key, name in reader.categories(own_splits[0]).items()}
            self.category_ids = [ids[composed(name)] for name in names]
            self.image_ids = [sample.image_id for sample in samples]
        else:
            is_coco = len(names) == len(_COCO_IDS)
            self.category_ids = _COCO_IDS if is_coco else list(range(1, len(names) + 1))
            self.image_ids = _ids_from_names([sample.path for sample in samples])
        self._samples = samples

    def entries(self, number: int, found: Detections) -> list[dict[str, Any]]:
        """Convert the detections of sample `number` to entries of a COCO results file."""
        frame = self._samples[number].label_frame if self.document else None
        zoom = scale_of(frame or found.size).astype(float) / scale_of(found.size)
        boxes = to_xywh(found.clipped().boxes * zoom).round(2).tolist()
        return [
            {
                "image_id": self.image_ids[number],
                "category_id": self.category_ids[each.class_id],
                "bbox": box,
                "score": round(each.score, 6),
            }
            for box, each in zip(boxes, found, strict=True)
        ]


def _ids_from_names(paths: Sequence[Path]) -> list[Any]:
    """Make image ids from file names: the trailing numbers if unique, else stems, else paths."""
    stems = [path.stem for path in paths]
    endings = [re.search(r"[0-9]{1,18}$", stem) for stem in stems]
    numbers = [int(ending[0]) for ending in endings if ending]
    for ids in (numbers, stems):
        if len(ids) == len(paths) and len(set(ids)) == len(set(paths)):
            return list(ids)
    return list(map(str, paths))


def write_voc(
    results: Iterable[Detections], names: Sequence[str], folder: Path, prefix: str
) -> None:
    """Write detections as VOC results: a file per class, a line per box, pixels counted from 1."""
    file_names = [file_name_for(f"{prefix}{name}.txt") for name in names]
    if len(set(file_names)) < len(file_names):
        raise DarknetError("VOC results need a distinct name for each class.")
    for name in file_names:
        replacing.check(folder / name, _VOC_RESULTS)
    lines: list[list[str]] = [[] for _ in names]
    for found in results:
        boxes = np.clip(found.boxes + 1, 1, scale_of(found.size))
        for box, score, class_id in zip(boxes, found.scores, found.class_ids, strict=True):
            numbers = " ".join(f"{number:f}" for number in (score, *box))
            lines[class_id].append(f"{Path(str(found.source)).stem} {numbers}\n")
    for name, text in zip(file_names, lines, strict=True):
        writing.write_text(folder / name, "".join(text), _VOC_RESULTS)
