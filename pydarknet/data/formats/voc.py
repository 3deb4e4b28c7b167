"""Pascal VOC's XML, in the devkit's layout or as labelImg leaves it."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from pydarknet.data.formats.reader import SPLITS, Reader, split_of
from pydarknet.data.samples import LEFT_OUT, UNLABELLED, Findings, Sample, no_labels
from pydarknet.errors import DarknetError
from pydarknet.media import images, sources
from pydarknet.model.layers import Size
from pydarknet.ops.boxes import to_centred
from pydarknet.util import files, limits
from pydarknet.util.locating import as_path

_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject"}
_IMAGE_SETS = {"trainval": "train", "train": "train", "test": "test", "val": "valid"}
"""A later list overrides an earlier one."""


class _Object(NamedTuple):
    name: str
    corners: list[float]
    is_difficult: bool


class _Annotation(NamedTuple):
    filename: str
    size: Size
    objects: list[_Object]


class Voc(Reader):
    """One XML file per image. The classes are its names, in alphabetical order."""

    description = "Pascal VOC XML"

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        paths = list(sources.walk(origin))
        self._files = self.evidence(paths)
        if not self._files:
            raise DarknetError(f"{origin} has no Pascal VOC XML.")
        self._root = origin
        if not any(map(_is_picture, paths)):  # It is the folder of annotations.
            paths = list(sources.walk(Path(os.path.abspath(origin)).parent))
        self._pictures = defaultdict(list)
        for path in filter(_is_picture, paths):
            self._pictures[path.stem].append(path)
        self._image_sets = functools.cache(_image_sets)
        self._splits = {path: self._split(path) for path in self._files}

    @classmethod
    def evidence(cls, paths: Sequence[Path]) -> list[Path]:
        """Other XML may be there too, such as an editor's. So look at one file in each folder."""
        by_folder = defaultdict(list)
        for path in paths:
            if path.suffix.lower() == ".xml":
                by_folder[path.parent].append(path)
        found = []
        for group in by_folder.values():
            starts = (files.first_bytes(path).replace(b"\0", b"") for path in group)
            if any(b"<annotation>" in start or b"<annotation " in start for start in starts):
                found += group
        return found

    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self._splits.values()]

    def names(self) -> list[str] | None:
        readable = (x for x in self._annotations.values() if isinstance(x, _Annotation))
        return sorted({each.name for annotation in readable for each in annotation.objects}) or None

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        numbers = {name: number for number, name in enumerate(self.names() or ())}
        samples = []
        for path, annotation in self._annotations.items():
            if self._splits[path] is None and split == self.splits()[0]:
                findings.notes["Annotations in no list of ImageSets/Main, left out"].append(
                    str(path)
                )
            if self._splits[path] != split:
                continue
            try:
                if isinstance(annotation, DarknetError):
                    raise annotation
                samples.append(_sample(self._picture(path, annotation), annotation, numbers))
            except DarknetError as error:
                findings.problems.append(str(error))
        return samples + self._backgrounds(samples, split, findings)

    @functools.cached_property
    def _annotations(self) -> dict[Path, _Annotation | DarknetError]:
        annotations: dict[Path, _Annotation | DarknetError] = {}
        for path in self._files:
            try:
                annotations[path] = _read(path)
            except DarknetError as error:
                annotations[path] = error
        return annotations

    def _split(self, path: Path) -> str | None:
        listed = self._image_sets(Path(os.path.abspath(path)).parent.parent)
        return listed.get(path.stem) if listed else split_of(path, self._root)

    def _picture(self, path: Path, annotation: _Annotation) -> Path:
        """The nearest image with the file's own name. What it calls its image is often stale."""
        named = as_path(annotation.filename)
        candidates = self._pictures.get(path.stem) or self._pictures.get(named.stem)
        if not candidates:
            raise DarknetError(f"{path}: there is no image named {path.stem} or {named.name}.")
        if len(candidates) == 1:
            return candidates[0]

        def nearness(picture: Path) -> tuple[bool, int, bool]:
            shared = set(picture.absolute().parent.parts) & set(path.absolute().parent.parts)
            return picture.parent == path.parent, len(shared), picture.name == named.name

        best, second, *_ = sorted(candidates, key=nearness, reverse=True)
        if nearness(best) == nearness(second):
            raise DarknetError(f"{path} could belong to {best} or to {second}. Rename one.")
        return best

    def _backgrounds(self, samples: list[Sample], split: str, findings: Findings) -> list[Sample]:
        """labelImg writes no file for an image without boxes."""
        described = {path.stem for path in self._files}
        for annotation in self._annotations.values():
            if isinstance(annotation, _Annotation):
                described.add(as_path(annotation.filename).stem)
        folders = {sample.path.parent for sample in samples}
        backgrounds = []
        for stem, pictures in self._pictures.items():
            if stem in described:
                continue
            for picture in pictures:
                if self._split(picture) != split:
                    continue
                if picture.parent in folders:
                    findings.notes[UNLABELLED].append(str(picture))
                    backgrounds.append(Sample(picture, no_labels()))
                else:
                    findings.notes[LEFT_OUT].append(str(picture))
        return backgrounds


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES and path.parent.name not in _MASK_FOLDERS


def _image_sets(devkit: Path) -> dict[str, str]:
    """The split of each name in the lists of a devkit's folder."""
    splits = {}
    for name, split in _IMAGE_SETS.items():
        for folder in ("ImageSets", "ImageSets/Main"):
            path = devkit / folder / f"{name}.txt"
            if os.path.isfile(path):
                for _, line in files.filled_lines(files.read_text(path)):
                    listed = as_path(line)
                    has_suffix = listed.suffix.lower() in images.SUFFIXES | {".xml"}
                    splits[listed.stem if has_suffix else listed.name] = split
    return splits


def _sample(picture: Path, annotation: _Annotation, numbers: dict[str, int]) -> Sample:
    objects = annotation.objects
    corners = np.array([each.corners for each in objects]).reshape(-1, 4)
    class_ids = [numbers[each.name] for each in objects]
    labels = np.column_stack([class_ids, to_centred(corners)])
    is_difficult = np.array([each.is_difficult for each in objects], bool)
    difficult = labels[is_difficult] if is_difficult.any() else None
    return Sample(picture, labels[~is_difficult], difficult, stated_size=annotation.size)


def _read(path: Path) -> _Annotation:
    root = _parse(path)
    if root.tag != "annotation":
        raise DarknetError(f"{path} is not Pascal VOC XML: it starts with <{root.tag[:40]}>.")
    elements = root.findall("object")
    limits.enforce(path, len(elements), limits.LABELS_PER_IMAGE, "labels")
    # The devkit counts pixels from 1, and includes both ends. Labelling tools write edges.
    first_pixel = 1 if "VOC" in root.findtext("source/database", "") else 0
    objects = []
    for number, element in enumerate(elements, 1):
        name = " ".join(element.findtext("name", "").split())
        texts = [element.findtext(f"bndbox/{tag}", "") for tag in ("xmin", "ymin", "xmax", "ymax")]
        x1, y1, x2, y2 = corners = list(map(_number, texts))
        if not name or not all(map(math.isfinite, corners)):
            raise DarknetError(
                f"{path}: object {number} needs a name, and a bndbox of four numbers with a point "
                "for decimals."
            )
        corners = [min(x1, x2) - first_pixel, min(y1, y2) - first_pixel, max(x1, x2), max(y1, y2)]
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        objects.append(_Object(name, corners, is_difficult))
    sides = [_number(root.findtext(f"size/{tag}", "")) for tag in ("width", "height")]
    width, height = (int(side) if 0 < side < math.inf else 0 for side in sides)
    return _Annotation(root.findtext("filename", "").strip(), (width, height), objects)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _parse(path: Path) -> Element:
    def refuse_entity(*_: object) -> NoReturn:
        raise DarknetError(f"{path} declares an entity, which could expand without limit.")

    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(files.read_bytes(path, limits.LABEL_FILE_BYTES).lstrip(), True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code)
        raise DarknetError(f"{path}:{error.lineno}: this is not UTF-8 XML: {reason}.") from None
    except (ValueError, LookupError):
        raise DarknetError(f"{path} is in an encoding that we lack; save it as UTF-8.") from None
    return builder.close()
