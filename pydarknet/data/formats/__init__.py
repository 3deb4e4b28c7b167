"""The readers of the supported data set formats, and detection of a file's or folder's format."""

import os
import re
from pathlib import Path

from pydarknet.data.formats import signatures
from pydarknet.data.formats.classified import ClassFolders, ClassList
from pydarknet.data.formats.coco_json import CocoJson
from pydarknet.data.formats.cvat import Cvat
from pydarknet.data.formats.darknet_folder import DarknetFolder
from pydarknet.data.formats.data_file import DataFile
from pydarknet.data.formats.data_yaml import DataYaml
from pydarknet.data.formats.labelme import Labelme
from pydarknet.data.formats.pairing import pair_by_name
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.tables import ClassTable, TensorFlowCsv
from pydarknet.data.formats.voc import Voc
from pydarknet.data.listing import Listing
from pydarknet.errors import DarknetError, first_few, quote
from pydarknet.media import images
from pydarknet.util import files

_FILE_READERS: dict[str, type[Reader]] = {".yaml": DataYaml, ".yml": DataYaml, ".json": CocoJson}
_FILES_OF_IMAGES = {reader.format: reader for reader in (Cvat, TensorFlowCsv, ClassTable)}
_USUAL_READERS: dict[str, type[Reader]] = {"coco": CocoJson, "voc": Voc, "darknet": DarknetFolder}
_OTHER_READERS: dict[str, type[Reader]] = {"labelme": Labelme, "cvat": Cvat, "csv": TensorFlowCsv}
"""These give way to the usual formats, beside which they often lie as a source or a copy."""
_FOLDER_READERS = _USUAL_READERS | _OTHER_READERS
"""The readers of folders, by the prefix that selects one, as in `voc:folder`."""
_CLASSIFIER_NEEDS = "A classifier needs a .data file, a folder for each class, or a _classes.csv."
_DATA_KEY = re.compile(rb"^\s*(\w+)\s*=", re.MULTILINE)


def reader_for(data: files.PathLike, classifier: bool | None = False) -> Reader:
    """Detect the format of a data set's file or folder, and return a reader for it.

    `classifier` says whether the data is for a classifier or a detector. With None, that is
    inferred from the data.
    """
    prefix, _, rest = os.fspath(data).partition(":")
    if prefix in _FOLDER_READERS and os.path.isdir(rest) and not os.path.exists(data):
        if classifier:
            raise DarknetError(f"{data} has boxes. {_CLASSIFIER_NEEDS}")
        return _FOLDER_READERS[prefix](Path(rest))
    path = Path(data)
    return _for_folder(path, classifier) if os.path.isdir(path) else _for_file(path, classifier)


def format_in_words(path: Path) -> str:
    """Describe an annotation file that was not read, with the way to read it if there is one."""
    name = signatures.format_of(path)
    for prefix, reader in _OTHER_READERS.items():
        if reader.format == name:
            return f"{name}, which {prefix}:FOLDER reads"
    return name or f"{path.suffix.lower()} files"


def _for_file(path: Path, classifier: bool | None) -> Reader:
    suffix = path.suffix.lower()
    signatures.refuse_archives([path])
    name = signatures.format_of(path)
    if name in _FILES_OF_IMAGES:
        _check_task(_FILES_OF_IMAGES[name], path, classifier)
        return _FILES_OF_IMAGES[name](path)
    if name != Labelme.format:
        signatures.refuse_formats([path])
    if classifier and suffix in (*_FILE_READERS, ".xml"):
        raise DarknetError(f"{path} has boxes. {_CLASSIFIER_NEEDS}")
    if suffix == ".xml" or name == Labelme.format:
        raise DarknetError(f"{path} describes one image. Give the folder of the whole data set.")
    if suffix == ".csv":
        return ClassTable(path) if classifier else TensorFlowCsv(path)  # It says what is wrong.
    if suffix in _FILE_READERS:
        reader = _FILE_READERS[suffix](path)
        has_only_names = isinstance(reader, DataYaml) and not reader.has_paths
        return DarknetFolder(path.parent, names_file=path) if has_only_names else reader
    if classifier is None:
        classifier = {b"labels", b"top"} <= set(_DATA_KEY.findall(files.first_bytes(path)))
    return ClassList(path) if classifier else DataFile(path)


def _for_folder(folder: Path, classifier: bool | None) -> Reader:
    paths = Listing.under(folder)
    readings = {} if classifier else _readings(folder, paths)
    if len(readings) > 1:
        choices = [f"{quote(name)}, for {what}" for name, what in readings.items()]
        raise DarknetError(
            f"{folder} can be read in {len(choices)} ways. In its place, give one of:"
            + first_few(choices, most=10)
        )
    if readings:
        del paths  # The reader lists the folder again.
        reader = reader_for(next(iter(readings)), classifier)
        reader.top = reader.top or folder
        return reader
    tables = ClassTable.evidence(paths)
    picture_folders = {path.parent for path in paths.ending_in(images.SUFFIXES)}
    # A table with no images beside it may only be an index of a folder for each class.
    if tables and (not classifier or any(path.parent in picture_folders for path in tables)):
        _check_task(ClassTable, tables[0], classifier)
        return ClassTable(folder)
    if not classifier:
        signatures.refuse_formats(paths)
    try:
        if classifier or (classifier is None and not _has_file_per_image(paths)):
            return ClassFolders(folder)
        reason = ""
    except DarknetError as error:
        reason = f" {error}"
    if tables:
        return ClassTable(folder)
    for other in _OTHER_READERS.values():
        for path in other.evidence(paths):
            _check_task(other, path, classifier)
    signatures.refuse_formats(paths)
    signatures.refuse_archives(paths)
    raise DarknetError(reason.strip() if classifier else _nothing_known(folder, paths) + reason)


def _check_task(reader: type[Reader], path: Path, classifier: bool | None) -> None:
    """Refuse a format of boxes for a classifier, and one of classes for a detector."""
    if classifier and not reader.is_classified:
        raise DarknetError(f"{path} has boxes. {_CLASSIFIER_NEEDS}")
    if classifier is False and reader.is_classified:
        raise DarknetError(f"{path} has a class for each image, and a detector needs boxes.")


def _has_file_per_image(paths: Listing) -> bool:
    """Whether annotation files are named after images, which a classifier has no use for."""
    annotations = paths.ending_in(signatures.ANNOTATION_SUFFIXES)
    pictures = paths.ending_in(images.SUFFIXES)
    return bool(pair_by_name(annotations, pictures, lambda path: path.stem))


def _nothing_known(folder: Path, paths: Listing) -> str:
    unknown = paths.ending_in(signatures.ANNOTATION_SUFFIXES)
    others = f" Files of other formats: {len(unknown):,}, first {unknown[0]}." if unknown else ""
    return (
        f"{folder} holds no labels that we know: no .data file, data.yaml, COCO JSON, Pascal VOC "
        "XML, labelme JSON, CVAT XML, TensorFlow CSV, or Darknet .txt files named after its "
        f"images.{others}"
    )


def _readings(folder: Path, paths: Listing) -> dict[str, str]:
    """The ways to read a folder as detection data: each DATA argument, with its format's name."""
    readings = {
        str(path): reader.format
        for reader in (DataFile, DataYaml)
        for path in reader.evidence(paths)
    }
    # A .data file or a data.yaml accounts for the Darknet labels around it.
    usual = {x: r for x, r in _USUAL_READERS.items() if not (readings and r is DarknetFolder)}
    for readers in (usual, _OTHER_READERS):
        for prefix, reader in readers.items():
            if evidence := reader.evidence(paths):
                readings[f"{prefix}:{folder}"] = f"{reader.format}, such as {evidence[0]}"
        if readings:
            break
    return readings
