"""The writer of COCO JSON, in the layout that CVAT imports."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydarknet.data.formats.coco_json import Document
from pydarknet.data.samples import Sample
from pydarknet.data.writers.writer import USUAL_SPELLINGS, Splits, TextFile, Writer, pixel_boxes


class CocoWriter(Writer):
    """Writes a JSON file and a folder of images for each split. As in COCO, ids count from 1."""

    ignored_as = "crowds"

    def image_folder(self, split: str) -> Path:
        return Path("images", USUAL_SPELLINGS.get(split, split))

    def set_files(self, splits: Splits) -> Iterator[TextFile]:
        for split, samples in splits.items():
            name = f"instances_{USUAL_SPELLINGS.get(split, split)}.json"
            yield Path("annotations", name), self._document(samples)

    def _document(self, samples: Sequence[Sample]) -> Iterator[str]:
        """One split's JSON in pieces, so that it is never in memory as a whole."""
        categories = (
            {"id": number, "name": name, "supercategory": ""}
            for number, name in enumerate(self.names, 1)
        )
        pictures = (
            {"id": number, "file_name": x.path.name, "width": x.size[0], "height": x.size[1]}
            for number, x in enumerate(samples, 1)
        )
        yield '{\n"info": {},\n"licenses": []'
        yield from _section("categories", categories)
        yield from _section("images", pictures)
        yield from _section("annotations", _annotations(samples))
        yield "\n}\n"


def _section(key: str, entries: Iterable[Document]) -> Iterator[str]:
    yield f',\n"{key}": ['
    for number, entry in enumerate(entries):
        yield (",\n" if number else "\n") + json.dumps(entry)
    yield "\n]"


def _annotations(samples: Sequence[Sample]) -> Iterator[Document]:
    numbers = itertools.count(1)
    for image_id, sample in enumerate(samples, 1):
        for class_id, (left, top, right, bottom), is_ignored in pixel_boxes(sample):
            width = round(right - left, 2)
            height = round(bottom - top, 2)
            yield {
                "id": next(numbers),
                "image_id": image_id,
                "category_id": class_id + 1,
                "bbox": [left, top, width, height],
                "area": round(width * height, 4),
                "iscrowd": int(is_ignored),
                "segmentation": [],
            }
