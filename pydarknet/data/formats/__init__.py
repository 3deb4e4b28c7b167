"""One reader for each way that people receive a data set, and the choice between them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from pydarknet.data.formats.classified import ClassFolders, ClassList
from pydarknet.data.formats.coco_json import CocoJson
from pydarknet.data.formats.darknet_folder import DarknetFolder
from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.data_yaml import DataYaml
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.voc import Voc
from pydarknet.errors import DarknetError, first_few, quote
from pydarknet.media import sources
from pydarknet.util import files

_FILE_READERS = {".yaml": DataYaml, ".yml": DataYaml, ".json": CocoJson}
_FOLDER_READERS: dict[str, type[Reader]] = {"coco": CocoJson, "voc": Voc, "darknet": DarknetFolder}
"""By the prefix that picks one, as in `voc:folder`."""
_DATA_KEY = re.compile(rb"^\s*(\w+)\s*=", re.MULTILINE)


def reader_for(data: files.PathLike, classifier: bool = False) -> Reader:
    """The reader of a file or a folder, as data for a detector or for a classifier."""
    if classifier:
        return _class_reader(Path(data))
    prefix, _, rest = os.fspath(data).partition(":")
    if prefix in _FOLDER_READERS and os.path.isdir(rest) and not os.path.exists(data):
        return _FOLDER_READERS[prefix](Path(rest))
    path = Path(data)
    if os.path.isdir(path):
        return reader_for(_only_reading(path))
    if path.suffix.lower() == ".xml":
        raise DarknetError(f"{path} describes one image. Give the folder of the whole data set.")
    return _FILE_READERS.get(path.suffix.lower(), DataFile)(path)


def looks_classified(data: files.PathLike) -> bool:
    """Whether this is plainly a classifier's data, for those who have no cfg to ask."""
    path = Path(data)
    if os.path.isdir(path):
        with suppress(DarknetError):
            return not _readings(path) and bool(ClassFolders(path))
        return False
    is_data_file = path.suffix.lower() == ".data"
    return is_data_file and {b"labels", b"top"} <= set(_DATA_KEY.findall(files.first_bytes(path)))


def _class_reader(path: Path) -> Reader:
    if os.path.isdir(path):
        return ClassFolders(path)
    if path.suffix.lower() in (*_FILE_READERS, ".xml"):
        raise DarknetError(
            f"{path} has boxes. A classifier needs a .data file, or a folder for each class."
        )
    return ClassList(path)


def _readings(folder: Path) -> dict[str, str]:
    """Each DATA that a folder could mean for a detector, with what shows it."""
    paths = list(sources.walk(folder))
    readings = {
        str(path): reader.description
        for reader in (DataFile, DataYaml)
        for path in reader.evidence(paths)
    }
    is_described = bool(readings)
    for prefix, reader in _FOLDER_READERS.items():
        # A .data file or a data.yaml accounts for the Darknet labels around it.
        evidence = [] if reader is DarknetFolder and is_described else reader.evidence(paths)
        if evidence:
            readings[f"{prefix}:{folder}"] = f"{reader.description}, such as {evidence[0]}"
    return readings


def _only_reading(folder: Path) -> str:
    """The one DATA that a folder can mean."""
    readings = _readings(folder)
    if not readings:
        raise DarknetError(
            f"{folder} holds no labels that we know: no .data file, data.yaml, COCO JSON, Pascal "
            "VOC XML, or Darknet .txt files beside the images or under labels/."
        )
    if len(readings) > 1:
        choices = [f"{quote(name)}, for {what}" for name, what in readings.items()]
        raise DarknetError(
            f"{folder} can be read in {len(choices)} ways. In its place, give one of:"
            + first_few(choices, most=10)
        )
    return next(iter(readings))
