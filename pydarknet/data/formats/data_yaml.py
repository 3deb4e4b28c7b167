"""The data.yaml of Ultralytics and Roboflow. Its `download` entry is never run."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydarknet.data.formats import labels
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import SPLITS, splits_among
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample
from pydarknet.errors import DarknetError
from pydarknet.util import files, limits
from pydarknet.util.locating import Locator, as_path
from pydarknet.zoo.loading import read_names

SUFFIXES = (".yaml", ".yml")
_NOTHING: tuple[object, ...] = ("", "~", "null", "Null", "NULL", [], None)


class DataYaml(Reader):
    """Reads a data.yaml: class names, and folders or lists of images with Darknet labels."""

    format = "a data.yaml"

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        self._entries = {key: x for key, x in _load(origin).items() if x not in _NOTHING}
        self._locator = Locator(origin)
        named = _split_keys(self._entries)
        self._written = {
            split: [
                text for key in sorted(named) if named[key] == split for text in self._texts(key)
            ]
            for split in SPLITS
            if split in named.values()
        }
        if not (self._written or "names" in self._entries):
            raise DarknetError(f"{origin} has no `train`, `val` or `names`, as a data.yaml does.")

    @classmethod
    def evidence(cls, paths: Listing) -> Listing:
        def describes_data(path: Path) -> bool:
            keys = keys_of(path)
            return bool(keys & {"names", "nc"} and _split_keys(keys))

        return Listing(filter(describes_data, paths.ending_in(SUFFIXES)))

    @property
    def has_paths(self) -> bool:
        """Whether the file says where the images are. Some hold only the class names."""
        return bool(self._written)

    def splits(self) -> list[str]:
        """The splits that the file names, less absent optional ones: Roboflow lists all three."""
        present = [split for split in self._written if self._sources(split, must_exist=False)]
        is_roboflow = all(
            text.startswith("../") for each in self._written.values() for text in each
        )
        optional = ["valid", "test"] if is_roboflow else ["test"]
        return [split for split in self._written if split in present or split not in optional]

    def names(self) -> list[str] | None:
        names = self._entries.get("names")
        if names is None:
            return None
        if isinstance(names, str):
            path = self._find(names)
            if path is None:
                raise DarknetError(f"{self.origin}: its names file, {names}, is not there.")
            return read_names(path)
        if isinstance(names, dict):
            numbers = [str(number) for number in range(len(names))]
            if set(names) != set(numbers):
                raise DarknetError(f"{self.origin}: names must be numbered 0 to {len(names) - 1}.")
            names = [names[number] for number in numbers]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise DarknetError(f"{self.origin}: each of names must be one piece of text.")
        if self._stated_count() not in (None, len(names)):
            raise DarknetError(
                f"{self.origin} has {len(names)} names, but nc: {self._entries['nc']}."
            )
        return [" ".join(name.split()) for name in names]

    def classes(self) -> int | None:
        return super().classes() or self._stated_count()

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        images = Listing()
        for source in self._sources(split, must_exist=True):
            earlier = set(map(os.path.abspath, images))  # CVAT lists a subset under two keys.
            for image in labels.images_in(source, findings):
                if os.path.abspath(image) not in earlier:
                    images.append(image)
        return labels.labelled(images, classes, findings, keypoints="kpt_shape" in self._entries)

    def own_files(self) -> list[Path]:
        named = [path for split in self._written for path in self._sources(split, must_exist=False)]
        return [self.origin, *named]

    def _stated_count(self) -> int | None:
        if "nc" not in self._entries:
            return None
        match = re.fullmatch(r"([1-9]\d{0,8})(\.0*)?", str(self._entries["nc"]))
        if match is None:
            raise DarknetError(f"{self.origin}: nc must be a whole number above 0.")
        return int(match[1])

    def _texts(self, key: str) -> list[str]:
        value = self._entries[key]
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise DarknetError(f"{self.origin}: {key} must be a path, or a list of paths.")
        return texts

    def _sources(self, split: str, must_exist: bool) -> list[Path]:
        found = {written: self._find(written) for written in self._written[split]}
        for written, path in found.items():
            if must_exist and path is None:
                note = " We never run its `download` entry." if "download" in self._entries else ""
                raise DarknetError(f"{self.origin}: {written} is not there.{note}")
        return list(filter(None, found.values()))

    def _find(self, written: str) -> Path | None:
        """Locate a path that the file names. Its `path` entry is tried first, but may be stale."""
        home = self.origin.parent
        path = as_path(written)
        root = as_path(self._texts("path")[0]) if "path" in self._entries else Path()
        inside = Path(*(part for part in path.parts if part != ".."))
        # Roboflow writes ../train/images for a folder beside this file.
        candidates = [home / root / inside, home / root / path, home / inside, root / path]
        for candidate in candidates:
            if os.path.exists(candidate):
                return candidate
        return self._locator.find((root / path).as_posix())


def is_yaml(path: Path) -> bool:
    """Whether a path is named like a YAML file."""
    return path.suffix.lower() in SUFFIXES


def keys_of(path: Path) -> set[str]:
    """The top-level keys near the start and the end of a YAML file, without parsing it."""
    text = files.first_bytes(path) + files.last_bytes(path) if is_yaml(path) else b""
    return {key.decode() for key in re.findall(rb"(?:^|[\r\n])(?:\xef\xbb\xbf)?(\w+) *:", text)}


def _split_keys(keys: Iterable[str]) -> dict[str, str]:
    """The keys that name a split. One of several words, such as `val_split`, is a setting."""
    return splits_among(key for key in keys if key.isalnum())


def _load(path: Path) -> dict[str, Any]:
    """Parse YAML with all values as text, so that a class named `no` or `1.10` keeps its name."""
    import yaml

    text = files.read_text(path, limits.YAML_BYTES)
    try:
        document = yaml.load(text, yaml.BaseLoader)
        limits.enforce(path, _count_values(document, {}), limits.YAML_VALUES, "values with aliases")
        json.dumps(document, ensure_ascii=False).encode()
    except (UnicodeError, OverflowError):
        raise DarknetError(
            f"{path} has an escape, such as \\ud800, that is no character."
        ) from None
    except yaml.MarkedYAMLError as error:
        where = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        raise DarknetError(f"{where}: this is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise DarknetError(f"{path} is not YAML, or is nested too deeply.") from None
    if not isinstance(document, dict):
        raise DarknetError(f"{path} is not a data.yaml: expected keys such as train and names.")
    return document


def _count_values(value: object, counted: dict[int, int]) -> int:
    """How many values a YAML document would hold if every alias were written out."""
    if not isinstance(value, list | dict):
        return 1
    if id(value) not in counted:
        items = value.values() if isinstance(value, dict) else value
        counted[id(value)] = 1 + sum(_count_values(item, counted) for item in items)
    return counted[id(value)]
