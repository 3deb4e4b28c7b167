"""Matching a data set's class names to a model's classes."""

import re
import unicodedata
from collections.abc import Collection, Sequence

_SYNONYMS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}
"""Darknet's spellings of COCO class names, mapped to COCO's own."""


def match_classes(
    model_names: Sequence[str] | None, model_classes: int, names: Sequence[str]
) -> list[int | None]:
    """For each of a data set's class names, the index of the model's matching class, or None.

    Names match exactly or, failing that, loosely. If the class counts are equal, an unmatched name
    takes the model's class of the same index, if that is free.
    """
    if model_names is not None and list(model_names) == list(names):
        return list(range(len(names)))
    loosely = {_plain(name): number for number, name in enumerate(model_names or ())}
    exactly = {name: number for number, name in enumerate(model_names or ())}
    matches = [exactly.get(name) for name in names]
    taken = set(matches)
    for place, name in enumerate(names):
        if matches[place] is None and loosely.get(_plain(name)) not in taken | {None}:
            matches[place] = loosely[_plain(name)]
            taken.add(matches[place])
    if model_classes == len(names):
        for place, match in enumerate(matches):
            if match is None and place not in taken:
                matches[place] = place
    return matches


def is_same_class(name: str, other: str) -> bool:
    """Whether two names differ only in case, spacing, or Darknet's spelling of COCO's classes."""
    return _plain(name) == _plain(other)


def composed(name: str) -> str:
    """A name whose accents are joined to their letters. A Mac often stores the two apart."""
    return unicodedata.normalize("NFC", name)


def spellings(names: Collection[str]) -> dict[str, str]:
    """Map each name to itself or, if that is among the names too, to its `composed` twin.

    Composing them all could change the alphabetical order that a model was trained with.
    """
    present = set(names)
    return {name: composed(name) if composed(name) in present else name for name in names}


def _plain(name: str) -> str:
    letters = re.sub(r"[\s_-]", "", composed(name).casefold())
    return _SYNONYMS.get(letters, letters)
