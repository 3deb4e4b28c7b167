"""Running Darknet's classifiers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.inference.predictor import Model, Predictor, load_model
from pydarknet.media.images import Picture, swap_red_and_blue
from pydarknet.media.sources import Sources
from pydarknet.model.graph import SizeLike
from pydarknet.model.levels import LevelsLike
from pydarknet.runtime.devices import Device
from pydarknet.runtime.onnx_runtime import OnnxEngine
from pydarknet.util.files import PathLike
from pydarknet.util.iterables import ahead, batched
from pydarknet.zoo.loading import Names


class Guess(NamedTuple):
    """One class, and its chance."""

    name: str
    score: float
    class_id: int


class Classifier(Predictor):
    """Scales an image to cover the network's input, and classifies its centre.

    Its options are those of `Detector`, less the ones about boxes.
    """

    def __init__(
        self,
        model: Model,
        *,
        levels: LevelsLike | None = None,
        device: Device = None,
        precision: str = "fp32",
        calibration: Sources | None = None,
        compile: bool = False,
        brief: bool = False,
    ) -> None:
        if model.graph.heads:
            raise DarknetError(f"{model.graph.origin} is a detector. Use `pydarknet detect`.")
        super().__init__(
            model,
            letterbox=None,
            levels=levels,
            device=device,
            precision=precision,
            calibration=calibration,
            compile=compile,
            brief=brief,
        )

    @classmethod
    def load(
        cls,
        model: PathLike,
        weights: PathLike | None = None,
        *,
        names: Names | None = None,
        size: SizeLike | None = None,
        levels: LevelsLike | None = None,
        device: Device = None,
        precision: str = "fp32",
        calibration: Sources | None = None,
        compile: bool = False,
        brief: bool = False,
    ) -> "Classifier":
        """From a cfg and its weights, or a .pt or .onnx file. See `Detector.load`."""
        return cls(
            load_model(model, weights, names, size),
            levels=levels,
            device=device,
            precision=precision,
            calibration=calibration,
            compile=compile,
            brief=brief,
        )

    def __call__(self, image: Picture, top: int = 5, *, rgb: bool = False) -> list[Guess]:
        """The `top` likeliest classes, best first. An array is BGR, unless `rgb` is set."""
        (chances,) = self._run([self.read(image, rgb)])
        scores, class_ids = chances.topk(min(top, self.graph.classes))
        return [
            Guess(self.names[class_id], score, class_id)
            for score, class_id in zip(scores.tolist(), class_ids.tolist(), strict=True)
        ]

    def chances(self, images: Iterable[Picture]) -> Iterator[np.ndarray]:
        """For each of many images, every class's chance."""
        for batch in batched(ahead(self.read, images), self.engine.batch):
            yield from self._run(batch).numpy()

    def _run(self, images: Sequence[np.ndarray]) -> Tensor:
        if isinstance(self.engine, OnnxEngine) and self.engine.model.is_end_to_end:
            each = [self.engine.run_whole(swap_red_and_blue(pixels), {}) for pixels in images]
            return torch.from_numpy(np.concatenate(each))
        batch, _ = self.prepare(images)
        (output,) = self.engine(batch)
        return output.flatten(1)
