"""Detections in the formats of the COCO and VOC evaluation servers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.inference.detections import Detections
from pydarknet.util import files

_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def image_ids(paths: Iterable[Path]) -> dict[str, int | str]:
    """The number that ends each file's name, if all have their own. Otherwise the names."""
    stems = {str(path): path.stem for path in paths}
    digits = {path: re.search(r"[0-9]{1,18}$", stem) for path, stem in stems.items()}
    numbers = {path: int(match[0]) for path, match in digits.items() if match}
    for ids in (numbers, stems):
        if len(set(ids.values())) == len(stems):
            return dict(ids)
    return {path: path for path in stems}


def coco_entries(found: Detections, image_id: int | str) -> list[dict[str, Any]]:
    """A model of 80 classes gets COCO's category numbers. Others count from 1."""
    classes = len(found.class_names)
    categories = _COCO_IDS if classes == len(_COCO_IDS) else range(1, classes + 1)
    near, far = np.split(found.clipped().boxes.astype(float), 2, 1)
    boxes = np.hstack([near, far - near]).round(2).tolist()
    return [
        {"image_id": image_id, "category_id": categories[i], "bbox": box, "score": round(score, 6)}
        for box, (_, score, _, i) in zip(boxes, found, strict=True)
    ]


def write_voc(
    results: Iterable[Detections], names: Sequence[str], folder: Path, prefix: str
) -> None:
    """One file per class, with a line per box in pixels counted from 1."""
    stems = [re.sub(r'[\\/:*?"<>|\0]', "_", name) for name in names]
    if len(set(stems)) < len(stems):
        raise DarknetError("VOC results need a distinct name for each class.")
    lines: list[list[str]] = [[] for _ in names]
    for found in results:
        boxes = (found.boxes + 1).clip(1, found.size * 2)
        for box, score, class_id in zip(boxes, found.scores, found.class_ids, strict=True):
            numbers = " ".join(f"{number:f}" for number in (score, *box))
            lines[class_id].append(f"{Path(str(found.source)).stem} {numbers}\n")
    for stem, text in zip(stems, lines, strict=True):
        files.write_text(folder / f"{prefix}{stem}.txt", "".join(text))
