"""Running Darknet's classifiers."""

from dataclasses import replace
from typing import NamedTuple

from pydarknet.errors import DarknetError
from pydarknet.inference.predictor import Predictor
from pydarknet.media.images import Picture
from pydarknet.media.sources import Sources
from pydarknet.model.graph import SizeLike
from pydarknet.model.levels import LevelsLike
from pydarknet.model.weights import Weights
from pydarknet.network import Network
from pydarknet.runtime.devices import Device
from pydarknet.util.files import PathLike
from pydarknet.zoo.loading import Names, load_weights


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
        model: Weights | Network,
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
        """From a cfg and its weights, or a .pt file. `Detector.load` explains the options."""
        loaded = load_weights(model, weights, names=names, size=size)
        return cls(
            replace(loaded, disposable=True),
            levels=levels,
            device=device,
            precision=precision,
            calibration=calibration,
            compile=compile,
            brief=brief,
        )

    def __call__(self, image: Picture, top: int = 5, *, rgb: bool = False) -> list[Guess]:
        """The `top` likeliest classes, best first. An array is BGR, unless `rgb` is set."""
        batch, _ = self.prepare([self.read(image, rgb)])
        (output,) = self.engine(batch)
        scores, class_ids = output.flatten().topk(min(top, self.graph.classes))
        return [
            Guess(self.names[class_id], score, class_id)
            for score, class_id in zip(scores.tolist(), class_ids.tolist(), strict=True)
        ]
