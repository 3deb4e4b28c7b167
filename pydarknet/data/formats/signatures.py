"""Recognising annotation formats by a file's first bytes, to choose a reader or refuse by name."""

import re
from collections.abc import Iterable
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.util import files

CLASS_TABLE = "Roboflow's _classes.csv"
CVAT = "CVAT XML"
LABELME = "labelme JSON"
TENSORFLOW_CSV = "TensorFlow CSV"

_IMAGE = rb"\.(?i:jpe?g|png|bmp|tiff?|webp)"
_NUMBER = rb"-?[\d.]+(?:e-?\d+)?"
_ZEROS_AND_ONES = rb'([" ]*[,;\t][" ]*[01](\.0)?){2,}[",; \t]*([\r\n]|\Z)'
_SIGNATURES = {
    ".csv": {
        rb"(?i)\A.*ImageID.*LabelName": "Open Images CSV",
        rb"\A.*region_shape_attributes": "VIA CSV",
        rb"(?i)(?<![a-z])x[_ -]?min(?![a-z])": TENSORFLOW_CSV,
        rb"(?is)\A\W*filename.*" + _IMAGE + _ZEROS_AND_ONES: CLASS_TABLE,
        _IMAGE + rb'"?(,' + _NUMBER + rb"){4}": "RetinaNet CSV",
    },
    ".json": {
        rb'"shapes"\s*:|\A[^[]*"imageData"\s*:': LABELME,
        rb'(?s)"annotations?"\s*:.*"coordinates"\s*:': "CreateML JSON",
        rb'"(rectangle|polygon)labels"': "Label Studio JSON",
        rb'"shape_attributes"': "VIA JSON",
        rb'"classTitle"': "Supervisely JSON",
        rb'"box2d"': "BDD100K JSON",
        rb'(?s)"asset"\s*:.*"regions"': "VoTT JSON",
    },
    ".xml": {rb"<annotations>": CVAT, rb"(?s)<dataset>.*<images>": "dlib XML"},
    ".txt": {
        _IMAGE + rb" (" + _NUMBER + rb",){4}\d+": "keras-yolo3 text",
        rb"\A[A-Za-z_][\w-]*( " + _NUMBER + rb"){14}": "KITTI text",
        rb"\Aimagesource:|\A(" + _NUMBER + rb" ){8}[A-Za-z]": "DOTA text",
        rb"\A(" + _NUMBER + rb",){7}": "VisDrone or MOT text",
        rb"\A[A-Za-z][\w -]*( \d+\.\d+){4}\s": "Open Images text",
    },
    ".tfrecord": {rb"": "TFRecord"},
    ".record": {rb"": "TFRecord"},
    ".parquet": {rb"": "Parquet"},
}
ANNOTATION_SUFFIXES = frozenset([*_SIGNATURES, ".jsonl", ".tsv", ".mat"])
"""The suffixes of files that may hold annotations, in any format."""
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_SAMPLES_PER_FOLDER = 20


def format_of(path: Path) -> str | None:
    """The name of a file's annotation format, if it has one of these signatures, or else None."""
    signatures = _SIGNATURES.get(path.suffix.lower(), {})
    # Without its zeros, UTF-16 is recognised too, and its reader can say what is wrong.
    start = files.first_bytes(path).replace(b"\0", b"") if signatures else b""
    # Roboflow's exports of masks have a file of this name too, without that column.
    if path.name == "_classes.csv" and b"filename" in start.lower():
        return CLASS_TABLE
    return next((name for each, name in signatures.items() if re.search(each, start)), None)


def suffixes_of(name: str) -> list[str]:
    """The suffixes of the files in which `format_of` can find this format."""
    return [suffix for suffix, formats in _SIGNATURES.items() if name in formats.values()]


def refuse_formats(paths: Iterable[Path]) -> None:
    """Raise an error naming the format, if any of these files has a signature.

    It is for files that no reader has claimed.
    """
    looked_at: dict[tuple[Path, str], int] = {}
    for path in paths:
        group = path.parent, path.suffix
        looked_at[group] = looked_at.get(group, 0) + 1
        if looked_at[group] <= _SAMPLES_PER_FOLDER and (name := format_of(path)):
            raise DarknetError(
                f"{path} is {name}, which pydarknet does not read. Export or convert the labels "
                "as YOLO, COCO or Pascal VOC."
            )


def refuse_archives(paths: Iterable[Path]) -> None:
    """Raise an error that asks for unpacking, if any of these files is an archive."""
    for path in paths:
        if path.suffix.lower() in _ARCHIVES and path.is_file():
            kind = path.suffix.lower().lstrip(".")
            raise DarknetError(f"{path} is a {kind} archive. Unpack it, and give the folder.")
