"""The files in a data set's folder that list its class names."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydarknet.data.formats import data_yaml
from pydarknet.data.listing import Listing
from pydarknet.errors import DarknetError
from pydarknet.model.class_matching import composed
from pydarknet.zoo.loading import read_names

NAMES_FILE = "classes.txt"
USUAL_NAMES = (NAMES_FILE, "_darknet.labels")
_OTHER_NAMES = ("labels.txt", "darknet.labels")


def names_files(paths: Listing) -> list[Path]:
    """Pick the class names files among `paths`, keeping only those of the likeliest kind.

    A .names file ranks low, since a run's backup folder may hold one too.
    """
    kinds: list[Iterable[Path]] = [
        _named(paths, USUAL_NAMES),
        (x for x in paths.ending_in(data_yaml.SUFFIXES) if "names" in data_yaml.keys_of(x)),
        paths.ending_in([".names"]),
        _named(paths, _OTHER_NAMES),
    ]
    return next(filter(None, map(list, kinds)), [])


def names_in(paths: Sequence[Path]) -> list[str] | None:
    """Read the class names from these files, and raise an error if the files disagree."""
    lists = [_read(path) for path in paths]
    for path, names in zip(paths, lists, strict=True):
        if names != lists[0]:
            raise DarknetError(
                f"{paths[0]} and {path} name the classes differently. Remove the wrong one."
            )
    return lists[0] if lists and lists[0] else None


def numbering(names: list[str] | None, paths: Sequence[Path]) -> list[str] | None:
    """The class order for a format without class ids, from a names file that lists all `names`.

    Without such a file it is None, unless there is only one class.
    """
    as_in_data = {composed(name): name for name in names or ()}
    listed = [as_in_data.get(composed(name), name) for name in names_in(paths) or ()]
    if listed and set(names or ()) <= set(listed):
        return listed
    return names if names and len(names) == 1 else None


def _named(paths: Listing, names: Sequence[str]) -> list[Path]:
    return [path for path in paths.ending_in(names) if path.name.lower() in names]


def _read(path: Path) -> list[str] | None:
    return data_yaml.DataYaml(path).names() if data_yaml.is_yaml(path) else read_names(path)
