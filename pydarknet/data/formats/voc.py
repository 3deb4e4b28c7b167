"""The reader of Pascal VOC XML annotations, in the devkit's layout or labelImg's."""

from collections import defaultdict
from pathlib import Path

from pydarknet.data.formats import names, parsing
from pydarknet.data.formats.annotated import FilePerImage
from pydarknet.data.formats.annotations import Annotation, Box, bounds
from pydarknet.data.listing import Listing
from pydarknet.errors import DarknetError
from pydarknet.util import files, limits
from pydarknet.zoo.loading import read_names

OWN_DATABASE = "pydarknet"
"""The `source/database` of the XML that we write. It vouches for the set's classes.txt."""
_EDGES = ("xmin", "ymin", "xmax", "ymax")


class Voc(FilePerImage):
    """Reads Pascal VOC data, one XML file per image. Classes are numbered alphabetically.

    In a set that pydarknet wrote, they are those of its classes.txt. In other sets, such a file may
    be left over from another format.
    """

    format = "Pascal VOC XML"

    def __init__(self, origin: Path) -> None:
        self._own_sets: dict[Path, None] = {}
        """The root folders of the sets that pydarknet wrote, in the order that they are read."""
        super().__init__(origin)
        for path in (folder / names.NAMES_FILE for folder in self._own_sets):
            if path.is_file():
                self._declared |= dict.fromkeys(map(parsing.class_name, read_names(path)))

    @classmethod
    def evidence(cls, paths: Listing) -> Listing:
        """The XML files of each folder in which at least one file is a VOC annotation.

        Other folders may hold unrelated XML, such as an editor's settings.
        """
        by_folder: dict[Path, Listing] = defaultdict(Listing)
        for path in paths.ending_in([".xml"]):
            by_folder[path.parent].append(path)
        groups = (group for group in by_folder.values() if any(map(_is_voc, group)))
        return Listing(path for group in groups for path in group)

    def _read(self, path: Path) -> Annotation:
        root = parsing.read_xml(path, limits.LABEL_FILE_BYTES)
        if root.tag != "annotation":
            raise DarknetError(f"{path} is not Pascal VOC XML: it starts with <{root.tag[:40]}>.")
        database = root.findtext("source/database", "")
        if database == OWN_DATABASE:
            self._own_sets[path.parent.parent] = None
        # The devkit counts pixels from 1, and includes both ends. Labelling tools write edges.
        first_pixel = 1 if "VOC" in database else 0
        boxes = []
        for number, element in enumerate(root.findall("object"), 1):
            edges = [parsing.number(element.findtext(f"bndbox/{tag}")) for tag in _EDGES]
            left, top, right, bottom = bounds(edges)
            rotation = element.findtext("attributes/attribute[name='rotation']/value")
            box = Box(
                name=parsing.class_name(element.findtext("name", "")),
                corners=(left - first_pixel, top - first_pixel, right, bottom),
                rotation=parsing.number(rotation or 0),
                is_difficult=element.findtext("difficult", "").strip().lower() in ("1", "true"),
            )
            if not box.is_valid:
                raise DarknetError(
                    f"{path}: object {number} needs a name, and a bndbox of four numbers with a "
                    "point for decimals."
                )
            boxes.append(box)
        size = parsing.stated_size(root.findtext("size/width"), root.findtext("size/height"))
        return Annotation(path, root.findtext("filename", "").strip(), size, boxes)


def _is_voc(path: Path) -> bool:
    start = files.first_bytes(path).replace(b"\0", b"")
    return b"<annotation>" in start or b"<annotation " in start
