"""The writer of Pascal VOC XML, in the devkit's layout."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from pydarknet.data.formats.names import NAMES_FILE
from pydarknet.data.formats.voc import OWN_DATABASE
from pydarknet.data.samples import Sample
from pydarknet.data.writers.writer import (
    USUAL_SPELLINGS,
    Splits,
    TextFile,
    Writer,
    lines,
    pixel_boxes,
)


class VocWriter(Writer):
    """Writes an XML file per image and a list per split. Edges count from 0, as in labelImg."""

    ignored_as = "difficult"

    def image_folder(self, split: str) -> Path:
        return Path("JPEGImages")

    def label_files(self, split: str, sample: Sample) -> Iterator[TextFile]:
        root = Element("annotation")
        _add_fields(root, folder=sample.path.parent.name, filename=sample.path.name)
        _add_fields(SubElement(root, "source"), database=OWN_DATABASE)
        width, height = sample.size
        _add_fields(SubElement(root, "size"), width=width, height=height, depth=3)
        for class_id, corners, is_ignored in pixel_boxes(sample):
            element = SubElement(root, "object")
            _add_fields(element, name=self.names[class_id], pose="Unspecified", truncated=0)
            _add_fields(element, difficult=int(is_ignored))
            # Many readers take only integers, so a whole number has no point.
            left, top, right, bottom = (f"{edge:.12g}" for edge in corners)
            _add_fields(SubElement(element, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
        ElementTree.indent(root)
        text = ElementTree.tostring(root, "unicode")
        yield Path("Annotations", f"{sample.path.stem}.xml"), lines([text])

    def set_files(self, splits: Splits) -> Iterator[TextFile]:
        for split, samples in splits.items():
            name = f"{USUAL_SPELLINGS.get(split, split)}.txt"
            yield Path("ImageSets/Main", name), lines(sample.path.stem for sample in samples)
        yield Path(NAMES_FILE), lines(self.names)  # The XML holds no order, nor unused classes.


def _add_fields(parent: Element, **fields: object) -> None:
    for tag, value in fields.items():
        SubElement(parent, tag).text = str(value)
