"""Score thresholds: one for all classes, with others for some, as in `0.3,dog=0.5`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydarknet.errors import DarknetError, suggest
from pydarknet.model.class_matching import composed

Classes = Iterable[str | int] | str | int
"""Class names or numbers."""
Thresh = float | str | Mapping[str, float] | Mapping[int, float]
"""A score for all classes, scores by class name or number, or text such as `0.3,dog=0.5`."""


class Thresholds(NamedTuple):
    """The score that a detection must exceed: `usual`, unless its class is in `by_class`."""

    usual: float
    by_class: Mapping[str, float]

    @classmethod
    def parse(cls, thresh: Thresh | None, usual: float) -> "Thresholds":
        """Read a user's `thresh`. `usual` is for the classes that it says nothing of."""
        entries: dict[str, Any] = {}
        if isinstance(thresh, Mapping):
            entries = {str(name): score for name, score in thresh.items()}
        elif isinstance(thresh, str):
            for entry in thresh.split(","):
                name, _, score = (part.strip() for part in entry.rpartition("="))
                if name in entries:
                    raise _misread(thresh)
                entries[name] = score
        elif thresh is not None:
            entries = {"": thresh}
        try:
            scores = {name: float(score) for name, score in entries.items()}
        except (TypeError, ValueError):
            raise _misread(thresh) from None
        if not all(0 <= score <= 1 for score in scores.values()):
            raise DarknetError(f"A thresh is from 0 to 1, not {thresh}.")
        return cls(scores.pop("", usual), scores)

    @property
    def lowest(self) -> float:
        """The lowest of all the thresholds."""
        return min([self.usual, *self.by_class.values()])

    def of_each(self, names: Sequence[str]) -> np.ndarray:
        """The threshold of each of a model's classes, by class id."""
        scores = np.full(len(names), self.usual, np.float32)
        for name, score in self.by_class.items():
            scores[list(class_numbers(name, names))] = score
        return scores

    def __str__(self) -> str:
        named = (f"{name}={score:g}" for name, score in self.by_class.items())
        return ",".join([f"{self.usual:g}", *named])


def _misread(thresh: object) -> DarknetError:
    return DarknetError(
        f"A thresh is a score, with any classes' own after it, as in 0.3,dog=0.5: not {thresh}."
    )


def class_numbers(classes: Classes, names: Sequence[str]) -> tuple[int, ...]:
    """Convert class names or numbers to class ids. A name that several classes share gives all."""
    if isinstance(classes, str | int):
        classes = [classes]
    spelled = list(map(composed, names))
    numbers = []
    for wanted in map(str, classes):
        spelling = composed(wanted)
        if spelling in spelled:
            numbers += [number for number, name in enumerate(spelled) if name == spelling]
        elif wanted.isdecimal() and int(wanted) < len(names):
            numbers.append(int(wanted))
        else:
            raise DarknetError(f"The model has no class {wanted}.{suggest(wanted, names)}")
    return tuple(numbers)
