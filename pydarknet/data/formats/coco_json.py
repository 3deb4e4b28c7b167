"""COCO's JSON: one file, or a folder in COCO's or Roboflow's layout."""

import copy
import itertools
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pydarknet.data.formats import parsing, signatures
from pydarknet.data.formats.listed_images import image_paths
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import SPLITS, splits_by_name
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError, first_few
from pydarknet.model.class_matching import spellings
from pydarknet.ops.boxes import enclosing_turned
from pydarknet.util import files, limits

Document = dict[str, Any]
_Fields = dict[str, tuple[str, Callable[[object], bool]]]
"""By key: the kind of value that is expected, in words and as a test."""
_UNSTATED = (None, "")
_OWN_KEYS = {b"file_name", b"category_id", b"supercategory", b"iscrowd"}
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_unlabeled")


class CocoJson(Reader):
    """Reads a COCO data set. The classes are its categories, in the order of their ids."""

    format = "COCO JSON"

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        self.is_one_file = not origin.is_dir()
        self._files = {"train": origin} if self.is_one_file else _by_split(origin)
        self._documents: dict[str, Document] = {}

    @classmethod
    def evidence(cls, paths: Listing) -> Listing:
        def is_coco(path: Path) -> bool:
            start = files.first_bytes(path)
            is_object = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
            keys = set(re.findall(rb'"(\w+)"\s*:', start + files.last_bytes(path)))
            # Label Studio's notes.json has categories too, and nothing else.
            has_lists = b"categories" in keys and keys & {b"images", b"annotations"}
            return (
                is_object and bool(keys & _OWN_KEYS or has_lists) and not signatures.format_of(path)
            )

        named = paths.ending_in([".json"])
        return Listing(x for x in named if not x.name.startswith(_OTHER_TASKS) and is_coco(x))

    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self._files]

    def only(self, split: str) -> Reader:
        narrowed = copy.copy(self)
        narrowed._files = {split: self._files[split]}
        return narrowed

    def names(self) -> list[str] | None:
        return list(dict.fromkeys(self._spellings().values())) or None

    def own_files(self) -> list[Path]:
        return list(self._files.values())

    def document(self, split: str) -> Document:
        """The parsed JSON of one split, with the kinds of its fields checked."""
        if split not in self._documents:
            self._documents[split] = _load(self._files[split])
        return self._documents[split]

    def categories(self, split: str) -> dict[Any, str]:
        """Category names by id, without the parent category that Roboflow adds."""
        document = self.document(split)
        with _well_formed(self._files[split]):
            if len({isinstance(each["id"], str) for each in document["categories"]}) > 1:
                raise DarknetError(f"{self._files[split]}: its category ids mix numbers and text.")
            categories = sorted(document["categories"], key=lambda category: category["id"])
            if len(categories) > 1 and categories[0].get("supercategory") == "none":
                first, *others = categories
                is_parent = all(other.get("supercategory") == first["name"] for other in others)
                used = (each["category_id"] for each in document.get("annotations", ()))
                if is_parent and first["id"] not in used:
                    categories = others
            for each in categories:
                if each["name"] is None or not str(each["name"]).strip():
                    raise DarknetError(f"{self._files[split]}: category {each['id']} has no name.")
            names = {each["id"]: parsing.class_name(str(each["name"])) for each in categories}
            if len(names) < len({(each["id"], str(each["name"])) for each in categories}):
                raise DarknetError(f"{self._files[split]}: two categories have one id.")
            return names

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        path = self._files[split]
        document = self.document(split)
        spelling = self._spellings()
        numbers = {name: number for number, name in enumerate(self.names() or ())}
        class_ids = {key: numbers[spelling[name]] for key, name in self.categories(split).items()}
        with _well_formed(path):
            pictures = document["images"]
            places = {picture["id"]: place for place, picture in enumerate(pictures)}
            if len(places) < len(pictures):
                raise DarknetError(f"{path}: two images have one id.")
            annotations = document.get("annotations", [])
            if "annotations" not in document:
                findings.missing_labels = f"{path} has no annotations."
            owners, labels, is_crowd = _table(path, annotations, places, class_ids, findings)
            counts = np.bincount(owners[~is_crowd], minlength=len(pictures))
            limits.enforce(path, int(counts.max(initial=0)), limits.LABELS_PER_IMAGE, "labels")
            objects = _grouped(labels[~is_crowd], owners[~is_crowd], len(pictures))
            crowds = _grouped(labels[is_crowd], owners[is_crowd], len(pictures))
            paths = image_paths(path, [picture["file_name"] for picture in pictures])
            findings.problems += [
                f"{path} has {count} entries for {image}, so that each has only some of its boxes."
                for image, count in Counter(paths).items()
                if count > 1
            ]
            source = (str(path),)
            return [
                Sample(
                    file=image,
                    labels=rows,
                    crowds=regions if len(regions) else None,
                    annotations=source,
                    stated_size=parsing.stated_size(picture.get("width"), picture.get("height")),
                    image_id=picture["id"],
                )
                for picture, image, rows, regions in zip(
                    pictures, paths, objects, crowds, strict=True
                )
            ]

    def _spellings(self) -> dict[str, str]:
        """The class that each category's name stands for, in the categories' order."""
        return spellings([x for split in self.splits() for x in self.categories(split).values()])


def _by_split(folder: Path) -> dict[str, Path]:
    paths = list(CocoJson.evidence(Listing.under(folder)))
    if not paths:
        raise DarknetError(f"{folder} has no COCO JSON.")
    named = splits_by_name(folder, paths)
    chosen = list(named) or paths
    by_split: dict[str, Path] = {}
    for path in chosen:
        split = named.get(path, "train")
        if by_split.setdefault(split, path) != path and split != "test":
            raise DarknetError(
                f"{folder} has several COCO files for one split. In its place, give one of:"
                + first_few(list(map(str, chosen)), most=10)
            )
    return by_split


def _load(path: Path) -> Document:
    document = parsing.read_json(path)
    if not (isinstance(document, dict) and "images" in document and "categories" in document):
        raise DarknetError(f"{path} is not COCO JSON: expected images, annotations and categories.")
    for section, fields in _FIELDS.items():
        _check_entries(f"{path}: {section}", document.get(section, []), fields)
    return document


def _is_id(value: object) -> bool:
    return parsing.is_text(value) or parsing.number(value).is_integer()


_ID = ("a whole number or text", _is_id)
_SIDE = ("a number", lambda x: x in _UNSTATED or not math.isnan(parsing.number(x)))
_FIELDS: dict[str, _Fields] = {
    "images": {
        "id": _ID,
        "file_name": ("a path", parsing.is_text),
        "width": _SIDE,
        "height": _SIDE,
    },
    "categories": {"id": _ID, "name": ("text", lambda x: x is None or _is_id(x))},
    "annotations": {
        "id": ("a whole number or text", lambda x: x in _UNSTATED or _is_id(x)),
        "image_id": _ID,
        "category_id": _ID,
        "area": (
            "a number, 0 or more",
            lambda x: x in _UNSTATED or 0 <= parsing.number(x) < math.inf,
        ),
        "iscrowd": ("0 or 1", lambda x: x in (*_UNSTATED, 0, 1, "0", "1")),
    },
}


def _check_entries(where: str, entries: object, fields: _Fields) -> None:
    """Refuse anything but a list of objects whose fields, where present, are of the right kind."""
    if not (isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
        raise DarknetError(f"{where} must be a list of objects.")
    for key, (kind, is_valid) in fields.items():
        for place, entry in enumerate(entries):
            if key in entry and not is_valid(entry[key]):
                shown = reprlib.repr(entry[key])
                raise DarknetError(f"{where}[{place}].{key} must be {kind}, not {shown}.")


@contextmanager
def _well_formed(path: Path) -> Iterator[None]:
    """Report a missing field as an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise DarknetError(f"{path} is not COCO JSON: an entry has no {error}.") from None


def _table(
    path: Path,
    annotations: list[Document],
    places: dict[Any, int],
    class_ids: dict[Any, int],
    findings: Findings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each valid annotation's image index, label in pixels and crowd flag, as three arrays."""
    owners = np.array([places.get(each["image_id"], -1) for each in annotations], int)
    classes = np.array([class_ids.get(each["category_id"], -1) for each in annotations], int)
    is_crowd = np.fromiter((each.get("iscrowd") or 0 for each in annotations), float) != 0
    rotations = np.fromiter(map(_rotation, annotations), float)
    coordinates = itertools.chain.from_iterable(map(_box, annotations))
    boxes = np.fromiter(coordinates, np.float64).reshape(-1, 4)
    faults = {
        "its image_id is not among the images": owners < 0,
        "its category_id is not among the categories": classes < 0,
        "its bbox is not left, top, width and height": ~(abs(boxes) < limits.IMAGE_PIXELS).all(1),
        "its rotation is not a number": ~np.isfinite(rotations),
    }
    for fault, is_faulty in faults.items():
        for place in np.flatnonzero(is_faulty):
            number = annotations[place].get("id", place)
            findings.problems.append(f"{path}: annotation {number}: {fault}.")
    is_sound = ~np.any(list(faults.values()), axis=0)
    boxes = boxes[is_sound]
    centred = np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]])
    labels = np.column_stack([classes[is_sound], enclosing_turned(centred, rotations[is_sound])])
    return owners[is_sound], labels, is_crowd[is_sound]


def _box(annotation: Document) -> list[float]:
    """An annotation's left, top, width and height, with NaN for whatever is no number."""
    box = annotation.get("bbox")
    if isinstance(box, list) and len(box) == 4:
        return list(map(parsing.number, box))
    return [math.nan] * 4


def _rotation(annotation: Document) -> float:
    """The degrees by which CVAT's box is turned about its centre."""
    attributes = annotation.get("attributes")
    return parsing.number(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0


def _grouped(labels: np.ndarray, owners: np.ndarray, count: int) -> list[np.ndarray]:
    labels = labels[np.argsort(owners, kind="stable")]
    bounds = [0, *np.bincount(owners, minlength=count).cumsum().tolist()]
    return [labels[start:stop] for start, stop in itertools.pairwise(bounds)]
