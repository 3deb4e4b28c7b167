"""What the readers of named classes share, whether a file describes one image or lists many."""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from pydarknet.data.formats import names
from pydarknet.data.formats.annotations import Annotation
from pydarknet.data.formats.listed_images import image_paths
from pydarknet.data.formats.pairing import Pairing
from pydarknet.data.formats.reader import Reader
from pydarknet.data.formats.splits import (
    Division,
    prevailing,
    splits_among,
    splits_by_folder,
    splits_by_name,
)
from pydarknet.data.listing import Listing
from pydarknet.data.samples import Findings, Sample, no_labels
from pydarknet.errors import DarknetError
from pydarknet.media import images, saving, sources
from pydarknet.model.class_matching import spellings
from pydarknet.util.locating import as_path

_RENDERINGS = re.compile(r"Segmentation(Class|Object).*|AnnotationsVisualization")
"""Matches folders of masks and visualisations, whose files are named like the real images."""


class Annotated(Reader):
    """Reads a format in which each image has an `Annotation`, whose classes are names.

    Classes that the files declare come first, in that order, and the rest alphabetically.
    """

    _annotations: dict[Path, Annotation]
    """The annotation of each image that has one."""
    _division: Division

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        self._paths = Listing.under(origin) if self.top else Listing([origin])
        self._files = list(self.evidence(self._paths)) if self.top else [origin]
        if not self._files:
            raise DarknetError(f"{origin} has no {self.format}.")
        self._declared: dict[str, None] = {}
        """The class names that the files list apart from their labels, in order."""
        self._absent: set[Path] = set()
        """The images that an annotation names, and that are not there."""

    @property
    def description(self) -> str:
        return self.format + self._division.description

    def splits(self) -> list[str]:
        return self._division.splits or ["train"]

    def names(self) -> list[str] | None:
        declared = dict.fromkeys(self._spellings[name] for name in self._declared)
        return [*declared, *sorted(set(self._spellings.values()) - declared.keys())] or None

    def numbering(self) -> list[str] | None:
        return self.names() if self._declared else names.numbering(self.names(), self._names_files)

    def samples(self, split: str, classes: int | None, findings: Findings) -> list[Sample]:
        numbers = {name: number for number, name in enumerate(self.names() or ())}
        class_ids = {name: numbers[spelling] for name, spelling in self._spellings.items()}
        pictures = self._division.images.get(split, Listing())
        in_split = set(map(str, pictures))
        labelled = []
        for image, annotation in self._annotations.items():
            if str(image) not in in_split:
                continue
            findings.problems += annotation.problems
            for kind in annotation.notes:
                findings.notes[kind].append(str(image))
            if image not in self._absent:
                labelled.append(self._sample(image, annotation, class_ids))
        return labelled + [Sample(x, no_labels()) for x in pictures if x not in self._annotations]

    def own_files(self) -> list[Path]:
        return [*self._names_files, *self._division.lists]

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        """The class that each declared or used name stands for."""
        pictures = itertools.chain.from_iterable(self._division.images.values())
        annotations = filter(None, map(self._annotations.get, pictures))
        used = {box.name for annotation in annotations for box in annotation.boxes}
        return spellings(used.union(self._declared))

    @functools.cached_property
    def _names_files(self) -> list[Path]:
        return names.names_files(self._paths)

    def _pictures(self) -> list[Path]:
        paths = self._paths.ending_in(images.SUFFIXES)
        return [path for path in paths if _is_picture(path) and not saving.mark_of(path)]

    def _sample(self, image: Path, annotation: Annotation, class_ids: Mapping[str, int]) -> Sample:
        return annotation.sample(image, class_ids)


class FilePerImage(Annotated):
    """Reads a folder in which each labelled image has an annotation file of its own."""

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        top = origin
        if not any(map(_is_picture, self._paths)):  # It is the folder of annotations.
            self._files = [Path(os.path.abspath(path)) for path in self._files]
            top = self.top = Path(os.path.abspath(origin)).parent
            self._paths = Listing.under(top)
        pictures = self._pictures()
        self._annotations = self._pair(list(map(self._read_or_report, self._files)), pictures)
        file_of = {image: annotation.file for image, annotation in self._annotations.items()}
        # Labelling tools write no file for an image without boxes.
        labelled_folders = {image.parent for image in file_of}
        kept = {x: file_of.get(x, x) for x in pictures if x.parent in labelled_folders}
        by_image = splits_by_folder(top, kept)
        by_file = splits_by_folder(top, self._files)
        by_folder = by_image | {image: by_file[x] for image, x in kept.items() if x in by_file}
        self._division = Division(self._paths, Listing(kept), by_folder.get, annotations=file_of)
        self.findings.include(self._division.findings)

    def _read(self, path: Path) -> Annotation:
        """Parse one image's annotation file, or raise `DarknetError`."""
        raise NotImplementedError

    def _read_or_report(self, path: Path) -> Annotation:
        try:
            return self._read(path)
        except DarknetError as error:
            return Annotation(path, problems=[str(error)])

    def _pair(self, annotations: list[Annotation], pictures: list[Path]) -> dict[Path, Annotation]:
        """Map each labelled image to its annotation, and report annotations that have no image.

        The file's own name is tried first, since the image's name in it is often stale.
        """
        stated = {each.file: as_path(each.image_name) for each in annotations}
        pairing = Pairing(
            names={path: [path.stem, name.stem] for path, name in stated.items()},
            images={image: image.stem for image in pictures},
            stated=stated,
        )
        image_of = pairing.image_of
        paired = {image_of[each.file]: each for each in annotations if each.file in image_of}
        unpaired = [each for each in annotations if each.file not in image_of]
        originals = set(map(_contents, paired.values() if unpaired else ()))
        for each in unpaired:
            is_beside_others = each.file.parent in pairing.paired_folders
            if _contents(each) in originals and not is_beside_others:
                continue  # It is in a folder of copies, which is counted as not read.
            self.findings.problems += each.problems or [_why_unpaired(each.file, pairing)]
        return paired


class FileOfImages(Annotated):
    """Reads one file that lists many images with their labels, or a folder of such files."""

    omits_backgrounds: ClassVar[bool] = False
    """Whether the format has no way to list an image without objects."""

    def __init__(self, origin: Path) -> None:
        super().__init__(origin)
        self._annotations = {}
        pictures = self._pictures()
        by_folder = splits_by_folder(origin, pictures)
        stated = self._read_all(pictures)
        split_of = {}
        for image, splits in stated.items():
            if split := prevailing({*splits, by_folder.get(image)}):
                split_of[image] = split
            if len(splits) > 1:
                self.findings.notes[f"Images in several splits, kept in {split}"].append(str(image))
        kept = dict.fromkeys(self._annotations)
        if self.omits_backgrounds:
            # In a folder that several splits share, an unlisted image may be any split's.
            places = {(image.parent, split_of.get(image)) for image in kept}
            kept |= dict.fromkeys(x for x in pictures if (x.parent, by_folder.get(x)) in places)
        basis = "file or subset" if any(stated.values()) else "folder"
        self._division = Division(self._paths, Listing(kept), (by_folder | split_of).get, basis)
        self.findings.include(self._division.findings)
        self.is_one_file = not (self.top or split_of)

    def own_files(self) -> list[Path]:
        return [*self._files, *super().own_files()]

    def _read(self, path: Path) -> list[Annotation]:
        """Parse one file into an annotation per image, or raise `DarknetError`."""
        raise NotImplementedError

    def _read_all(self, pictures: Sequence[Path]) -> dict[Path, set[str]]:
        """Collect every file's annotations, and return the splits that they put each image in."""
        as_walked = {os.path.abspath(image): image for image in pictures}
        by_file = splits_by_name(self.top, self._files) if self.top else {}
        stated: dict[Path, set[str]] = defaultdict(set)
        for path in self._files:
            annotations = self._read(path)
            by_subset = splits_among(each.subset for each in annotations)
            for found, annotation in self._located(path, annotations):
                image = as_walked.get(os.path.abspath(found), found)
                self._add(image, annotation)
                split = prevailing({by_subset.get(annotation.subset), by_file.get(path)})
                stated[image].update([split] if split else [])
        return stated

    def _located(
        self, path: Path, annotations: list[Annotation]
    ) -> Iterator[tuple[Path, Annotation]]:
        by_subset = defaultdict(list)
        for annotation in annotations:
            by_subset[annotation.subset].append(annotation)
        for subset, group in by_subset.items():
            file_names = [self._with_suffix(each.image_name) for each in group]
            yield from zip(image_paths(path, file_names, subset, self.top), group, strict=True)

    def _add(self, image: Path, annotation: Annotation) -> None:
        """Keep an image's first annotation. A later one, as in a file of all splits, must agree."""
        first = self._annotations.setdefault(image, annotation)
        if first is annotation and not os.path.isfile(image):
            self._absent.add(image)
            first.problems.append(f"{first.file} labels {image}, which does not exist.")
        elif first is not annotation:
            first.problems += annotation.problems
            if sorted(first.boxes) != sorted(annotation.boxes):
                first.problems.append(
                    f"{image} has one set of labels in {first.file}, and another in "
                    f"{annotation.file}. Remove the wrong one."
                )

    def _with_suffix(self, name: str) -> str:
        """Complete an image's name that has no suffix, as CVAT writes a video's frames."""
        path = as_path(name)
        if path.suffix.lower() in images.SUFFIXES or len(self._suffixes[path.name]) != 1:
            return name
        return name + min(self._suffixes[path.name])

    @functools.cached_property
    def _suffixes(self) -> dict[str, set[str]]:
        """The suffixes of the nearby images, by their stem."""
        suffixes = defaultdict(set)
        for path in self._paths if self.top else sources.walk(self.origin.parent):
            if _is_picture(path):
                suffixes[path.stem].add(path.suffix)
        return suffixes


def _contents(annotation: Annotation) -> tuple[object, ...]:
    """What an annotation file has in common with a copy of it in another folder."""
    return annotation.file.name, annotation.image_name, annotation.size, *annotation.boxes


def _why_unpaired(path: Path, pairing: Pairing) -> str:
    if path in pairing.ties:
        first, second = pairing.ties[path]
        return f"{path} could belong to {first} or to {second}. Rename one."
    return f"{path} has no image of its own named {path.stem}. Restore that, or remove this."


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES and not _RENDERINGS.fullmatch(path.parent.name)
