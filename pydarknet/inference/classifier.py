"""Running Darknet's classifiers."""

from typing import Any, NamedTuple

from pydarknet.errors import DarknetError
from pydarknet.inference.predictor import Predictor
from pydarknet.media.images import Picture, to_pixels
from pydarknet.model.weights import Weights
from pydarknet.network import Network


class Guess(NamedTuple):
    name: str
    score: float
    class_id: int


class Classifier(Predictor):
    """Scales an image to cover the network's input, and classifies its centre.

    It takes the options that `Detector` does, less those about boxes.
    """

    def __init__(self, model: Weights | Network, **options: Any) -> None:
        if model.graph.heads:
            raise DarknetError(f"{model.graph.cfg.origin} is a detector. Use `pydarknet detect`.")
        super().__init__(model, **options)

    def __call__(self, image: Picture, top: int = 5, *, rgb: bool = False) -> list[Guess]:
        """The likeliest classes, best first."""
        batch, _ = self.prepare([to_pixels(image, self.graph.image.channels, rgb)])
        scores, ids = self.engine(batch)[0].flatten().topk(min(top, self.graph.classes))
        return [
            Guess(self.names[i], s, i) for s, i in zip(scores.tolist(), ids.tolist(), strict=True)
        ]
