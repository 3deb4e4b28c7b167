"""The reader of a folder of images with Darknet labels, which has no .data file or data.yaml."""

import itertools
import os
from pathlib import Path

from pydarknet.data.formats import labels, names
from pydarknet.data.formats.pairing import pair_by_name
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import Division, split_finder
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample
from pydarknet.media import images, sources


class DarknetFolder(Reader):
    """Reads images and their .txt labels from a folder.

    Lists or subfolders define the splits. Subfolders without any labels are left out, unless their
    whole split is unlabelled.
    """

    format = "images with Darknet labels"

    def __init__(self, origin: Path, names_file: Path | None = None) -> None:
        super().__init__(origin)
        pictures = Listing(sources.in_folder(origin))
        paths = Listing.under(origin)
        self._label_files = _LabelFiles(pictures, paths)
        labelled = self._label_files.example_by_folder
        split_of = split_finder(origin, pictures)
        labelled_splits = set(map(split_of, labelled.values()))

        def is_data(image: Path) -> bool:
            is_unlabelled_split = split_of(image) not in labelled_splits | {None}
            return image.parent in labelled or is_unlabelled_split or not labelled

        self._division = Division(paths, Listing(filter(is_data, pictures)), split_of)
        self.findings = self._division.findings
        self._names_files = names.names_files(Listing([names_file]) if names_file else paths)
        self._names_files = self._names_files or _names_near_labels(pictures[0])

    @classmethod
    def evidence(cls, paths: Listing) -> Listing:
        pictures = paths.ending_in(images.SUFFIXES)
        for image in pictures:
            if found := Listing(filter(labels.is_label_file, labels.files_of(image))):
                return found
        return Listing(itertools.islice(_LabelFiles(pictures, paths).elsewhere.values(), 1))

    @property
    def description(self) -> str:
        return self.format + self._division.description

    def splits(self) -> list[str]:
        return self._division.splits

    def names(self) -> list[str] | None:
        return names.names_in(self._names_files)

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        pictures = self._division.images[split]
        return labels.labelled(pictures, classes, findings, files_of=self._label_files.of)

    def own_files(self) -> list[Path]:
        return [*self._names_files, *self._division.lists]


class _LabelFiles:
    """Finds the images' label files: in the usual places, or else matched by name."""

    def __init__(self, pictures: Listing, paths: Listing) -> None:
        self.example_by_folder: dict[Path, Path] = {}
        """For each folder that has labelled images, one of them."""
        label_folders = set()
        for image in pictures:
            for path in labels.files_of(image):
                self.example_by_folder.setdefault(image.parent, image)
                label_folders.add(os.path.dirname(path))
        texts = paths.ending_in([".txt"])
        spare = (x for x in texts if os.path.dirname(os.path.abspath(x)) not in label_folders)
        bare = (image for image in pictures if image.parent not in self.example_by_folder)
        pairs = pair_by_name(spare, bare, lambda path: path.stem)
        self.elsewhere = {image: x for x, image in pairs.items() if labels.is_label_file(x)}
        """The label file of each image that has it in none of the usual places."""
        self.example_by_folder |= {image.parent: image for image in self.elsewhere}

    def of(self, image: Path) -> list[Path]:
        return [self.elsewhere[image]] if image in self.elsewhere else labels.files_of(image)


def _names_near_labels(image: Path) -> list[Path]:
    """Find class names files in or above the labels' folder, when DATA is the images' folder."""
    folders = [path.parent for path in labels.candidates(image)[1:]]
    folders += [folder.parent for folder in folders]
    paths = (folder / name for folder in folders for name in names.USUAL_NAMES)
    return list(filter(os.path.isfile, paths))
