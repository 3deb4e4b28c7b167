"""Finding the images that one annotation file lists, in the folders where tools put them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydarknet.data.formats.splits import splits_among
from pydarknet.util.locating import Locator, as_path

_NAMES_TRIED = 20


def image_paths(
    path: Path, names: list[str], subset: str = "", top: Path | None = None
) -> list[Path]:
    """Find each image that a file names: in the usual folder that has the first few, or nearby.

    An image that is not found gets the path where it should be. `subset` is a folder that the file
    puts these images in, and `top` the data set's root folder, which is searched last.
    """
    home = Path(os.path.abspath(path)).parent if path.parent == Path() else path.parent
    names = [name.replace("\\", "/") for name in names]
    if best := _likeliest_folder(_usual_folders(path, home, subset), names[:_NAMES_TRIED]):
        # Only a path can be stale. A bare name that is not here would find another split's image.
        locator = Locator(best / path.name)
        return [
            best / name
            if "/" not in name or os.path.isfile(best / name)
            else locator.find(name) or best / name
            for name in names
        ]
    is_in_annotations = home.name.lower() == "annotations"
    holders = [home.parent / path.name if is_in_annotations else path]
    for locator in map(Locator, [*holders, top / path.name] if top else holders):
        if any(locator.find(name) for name in names[:_NAMES_TRIED]):
            return [locator.find(name) or home / name for name in names]
    return [home / name for name in names]


def _likeliest_folder(folders: Iterator[Path], names: list[str]) -> Path | None:
    """The first folder that holds the most of these images, or None if none holds any."""
    paths = list(map(as_path, names))
    best = None
    most = 0
    for folder in folders:
        count = sum(os.path.isfile(folder / path) for path in paths)
        if count > most:
            best, most = folder, count
        if most == len(paths):
            break
    return best


def _usual_folders(path: Path, home: Path, subset: str) -> Iterator[Path]:
    """Where tools put the images of an annotation file, likeliest first."""
    own_name = path.stem.removeprefix("instances_").removeprefix("image_info_").replace("-dev", "")
    tag = subset or own_name
    own_split = splits_among([path.stem]).get(path.stem)
    for base in (home, home.parent):
        yield from (base / tag, base / "images" / tag)
        for parent in filter(os.path.isdir, (base, base / "images") if own_split else ()):
            with suppress(OSError):
                subfolders = (entry.name for entry in os.scandir(parent) if entry.is_dir())
                for name, split in sorted(splits_among(subfolders).items()):
                    if split == own_split:
                        yield from (parent / name, parent / name / "images")
        yield from (base, base / "images")
