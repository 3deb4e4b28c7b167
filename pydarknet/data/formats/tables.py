"""The readers of CSV files: TensorFlow's table of boxes, and Roboflow's table of classes."""

import re
from collections.abc import Mapping
from pathlib import Path

from pydarknet.data.formats import parsing, signatures
from pydarknet.data.formats.annotated import FileOfImages
from pydarknet.data.formats.annotations import Annotation, Box
from pydarknet.data.formats.classified import sample_of_class
from pydarknet.data.samples import Sample
from pydarknet.errors import DarknetError

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_NEEDED = ("filename", "class", *_EDGES)
_SYNONYMS = {
    "filename": ("image", "imagename", "imagepath", "file", "filepath", "path"),
    "class": ("label", "classname", "name"),
}
"""Other headings that a column may have, likeliest first."""


class TensorFlowCsv(FileOfImages):
    """Reads the CSV of TensorFlow's detection tutorials and of Roboflow, with a row per box."""

    format = signatures.TENSORFLOW_CSV
    omits_backgrounds = True

    def _read(self, path: Path) -> list[Annotation]:
        rows = parsing.read_csv(path)
        _, header = next(rows, (1, []))
        columns = _columns(path, header)
        annotations: dict[str, Annotation] = {}
        for line, cells in rows:
            row = {key: cells[column] for key, column in columns.items()}
            name = row["filename"]
            if not name:
                raise DarknetError(f"{path}:{line}: this row has no filename.")
            size = parsing.stated_size(row.get("width"), row.get("height"))
            annotation = annotations.setdefault(name, Annotation(path, name, size))
            if not all(annotation.size):
                annotation.size = size
            elif all(size) and size != annotation.size:
                annotation.problems.append(
                    f"{path}:{line}: width and height are the image's, and differ from those in "
                    f"an earlier row of {name}."
                )
            if row["class"] or any(row[edge] for edge in _EDGES):
                _add_box(annotation, row, where=f"{path}:{line}")
        return list(annotations.values())


def _columns(path: Path, header: list[str]) -> dict[str, int]:
    """Find the column of each value by its heading, in any order, case or punctuation."""
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    columns = {}
    for key in (*_NEEDED, "width", "height"):
        heading = next((x for x in (key, *_SYNONYMS.get(key, ())) if x in headings), None)
        if headings.count(heading or key) > 1:
            raise DarknetError(f"{path} has several columns named {heading}. Keep one.")
        if heading:
            columns[key] = headings.index(heading)
        elif key in _NEEDED:
            raise DarknetError(
                f"{path} has no column named {key}. The first row of a TensorFlow CSV names "
                f"these: {', '.join(_NEEDED)}."
            )
    return columns


def _add_box(annotation: Annotation, row: Mapping[str, str], where: str) -> None:
    left, top, right, bottom = (parsing.number(row[edge]) for edge in _EDGES)
    box = Box(parsing.composed_class_name(row["class"]), (left, top, right, bottom))
    if not box.is_valid:
        annotation.problems.append(
            f"{where}: a box needs a class, and four numbers with a point for decimals."
        )
    elif right < left or bottom < top:
        annotation.problems.append(
            f"{where}: xmax and ymax must be the box's right and bottom, not less than xmin and "
            "ymin."
        )
    else:
        annotation.boxes.append(box)


class ClassTable(FileOfImages):
    """Reads Roboflow's `_classes.csv`, with a row per image and a column of 0 or 1 per class."""

    format = signatures.CLASS_TABLE
    is_classified = True

    def _read(self, path: Path) -> list[Annotation]:
        rows = parsing.read_csv(path)
        _, header = next(rows, (1, []))
        headings = [cell.lower() for cell in header]
        if "filename" not in headings:
            raise DarknetError(f"{path} needs a first row that names filename, and each class.")
        column = headings.index("filename")
        del header[column]
        names = list(map(parsing.composed_class_name, header))
        if not (all(names) and len(set(names)) == len(names) > 1):
            raise DarknetError(f"{path} needs two or more classes, each with a name of its own.")
        self._declared |= dict.fromkeys(names)
        annotations = []
        for line, cells in rows:
            image_name = cells.pop(column)
            flags = list(map(parsing.number, cells))
            if not (image_name and all(flag in (0, 1) for flag in flags)):
                raise DarknetError(f"{path}:{line}: a row needs a filename, and 0 or 1 per class.")
            classes = [name for name, flag in zip(names, flags, strict=True) if flag]
            if not classes:
                self.findings.notes["Rows without a class, left out"].append(f"{path}:{line}")
                continue
            annotation = Annotation(path, image_name, boxes=[Box(classes[0], (0, 0, 1, 1))])
            if len(classes) > 1:
                annotation.problems.append(
                    f"{path}:{line}: {image_name} has several classes: {', '.join(classes[:5])}. "
                    "A classifier learns one per image, so keep one, or remove the row."
                )
            annotations.append(annotation)
        return annotations

    def _sample(self, image: Path, annotation: Annotation, class_ids: Mapping[str, int]) -> Sample:
        return sample_of_class(image, class_ids[annotation.boxes[0].name])
