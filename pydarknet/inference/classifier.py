"""Running Darknet's classifiers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Unpack, overload

import numpy as np
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.inference import scheduling
from pydarknet.inference.inputs import Input, PictureBatch, from_tensor
from pydarknet.inference.predictor import Model, Predictor, PredictorKeywords
from pydarknet.media.images import Picture
from pydarknet.util.files import PathLike


class Guess(NamedTuple):
    """One class that a classifier proposes for an image, with its probability."""

    name: str
    """The class name."""
    score: float
    """The class's probability, from 0 to 1."""
    class_id: int
    """The class's number, counted from 0."""


Labelled = tuple[str, list[Guess]]
"""An image file's path, and its likeliest classes."""


class Classifier(Predictor):
    """Classifies whole images with a Darknet classifier.

    Each image is scaled to cover the network's input, and then centre-cropped.

    Args:
        model: A cfg, a .pt or .onnx file, a run's backup folder, or a `Network`.
        weights: The weights file, if `model` is a cfg.
        **options: `names`, `size`, `levels`, `calibration`, `device`, `precision`, `compile` and
            `brief`, as for `Detector`.
    """

    _is_detector = False

    def __init__(
        self, model: Model, weights: PathLike | None = None, **options: Unpack[PredictorKeywords]
    ) -> None:
        super().__init__(model, weights, **options)

    @overload
    def __call__(self, image: Picture, top: int = 5, *, rgb: bool = False) -> list[Guess]: ...

    @overload
    def __call__(
        self, image: PictureBatch, top: int = 5, *, rgb: bool = False
    ) -> list[list[Guess]]: ...

    def __call__(
        self, image: Picture | PictureBatch, top: int = 5, *, rgb: bool = False
    ) -> list[Guess] | list[list[Guess]]:
        """Classify an image, giving its likeliest classes, best first. A batch gives a list each.

        Args:
            image: An image, a list of images or a tensor, in any form that a `Detector` takes.
            top: How many classes to return for each image.
            rgb: Whether NumPy arrays are RGB rather than BGR.
        """
        _check_top(top)
        if isinstance(image, Tensor):
            return self(from_tensor(image), top, rgb=True)
        if isinstance(image, list | tuple):
            return [self._guesses(row, top) for row in self.probabilities(image, rgb=rgb)]
        (row,) = self._run([Input.of(image, self.read(image, rgb))])
        return self._guesses(row, top)

    def probabilities(
        self, images: Iterable[Picture], *, rgb: bool = False
    ) -> Iterator[np.ndarray]:
        """Yield an array of every class's probability for each image, working in batches.

        Args:
            images: Any number of images: paths, encoded bytes, open files, PIL images or arrays.
            rgb: Whether NumPy arrays are RGB rather than BGR.
        """

        def read(image: Picture) -> Input:
            return Input.of(image, self.read(image, rgb))

        def start(batch: Sequence[Input], slots: int) -> Callable[[], np.ndarray]:
            rows = self._run(batch)
            return lambda: rows

        return scheduling.handled(scheduling.each_result(self.runner, start, read, images))

    def in_files(
        self, paths: Iterable[PathLike], top: int = 5, on_error: scheduling.OnError | None = None
    ) -> Iterator[Labelled]:
        """Yield each image file's path and its likeliest classes, working in batches.

        Args:
            paths: The image files.
            top: How many classes to give for each image.
            on_error: Is given the error for each file that cannot be read, which is then skipped.
                Without it, the error is raised.
        """
        _check_top(top)

        def start(batch: Sequence[Input], slots: int) -> Callable[[], Iterable[Labelled]]:
            sources = [str(item.source) for item in batch]
            guesses = [self._guesses(row, top) for row in self._run(batch)]
            return lambda: zip(sources, guesses, strict=True)

        results = scheduling.each_result(self.runner, start, self._read_file, paths)
        return scheduling.handled(results, on_error)

    def _run(self, batch: Sequence[Input]) -> np.ndarray:
        images = [item.pixels for item in batch]
        return self.runner.probabilities(images, list(map(self._fit, images)))

    def _guesses(self, probabilities: np.ndarray, top: int) -> list[Guess]:
        best = np.argsort(-probabilities, kind="stable")[:top].tolist()
        return [Guess(self.names[n], float(probabilities[n]), n) for n in best]


def _check_top(top: int) -> None:
    if top < 0:
        raise DarknetError(f"top is a number of classes, not {top}.")
