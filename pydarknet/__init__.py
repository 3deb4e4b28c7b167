"""Darknet's own .cfg and .weights files in PyTorch.

`Detector` finds objects, `train` fine-tunes, `evaluate` measures and `convert` exports:

    found = Detector("yolov4-tiny")("photo.jpg")
    print(found[0].name, found[0].score, found[0].box)
"""

import importlib
from typing import TYPE_CHECKING

from pydarknet.errors import DarknetError as DarknetError

if TYPE_CHECKING:
    from pydarknet.data.training_set import TrainingSet as TrainingSet
    from pydarknet.data.writers.conversion import convert_dataset as convert_dataset
    from pydarknet.data.writers.prelabelling import save_dataset as save_dataset
    from pydarknet.evaluation.comparison import Compared as Compared
    from pydarknet.evaluation.comparison import compare as compare
    from pydarknet.evaluation.evaluate import evaluate as evaluate
    from pydarknet.evaluation.report import Report as Report
    from pydarknet.evaluation.top_k import ClassifierReport as ClassifierReport
    from pydarknet.export.convert import convert as convert
    from pydarknet.inference.classifier import Classifier as Classifier
    from pydarknet.inference.classifier import Guess as Guess
    from pydarknet.inference.detections import Detection as Detection
    from pydarknet.inference.detections import Detections as Detections
    from pydarknet.inference.detector import Detector as Detector
    from pydarknet.media.diagram import plot_network as plot_network
    from pydarknet.model.layers import Layer as Layer
    from pydarknet.network import Network as Network
    from pydarknet.ops.decode import Decoder as Decoder
    from pydarknet.training.loop import Progress as Progress
    from pydarknet.training.loss import Loss as Loss
    from pydarknet.training.train import Trained as Trained
    from pydarknet.training.train import train as train

__version__ = "0.3.0.dev0"
_MODULES = {
    "Detector": "inference.detector",
    "Detections": "inference.detections",
    "Detection": "inference.detections",
    "Classifier": "inference.classifier",
    "Guess": "inference.classifier",
    "train": "training.train",
    "Trained": "training.train",
    "Progress": "training.loop",
    "evaluate": "evaluation.evaluate",
    "Report": "evaluation.report",
    "ClassifierReport": "evaluation.top_k",
    "compare": "evaluation.comparison",
    "Compared": "evaluation.comparison",
    "convert": "export.convert",
    "convert_dataset": "data.writers.conversion",
    "save_dataset": "data.writers.prelabelling",
    "Network": "network",
    "Loss": "training.loss",
    "Decoder": "ops.decode",
    "TrainingSet": "data.training_set",
    "plot_network": "media.diagram",
    "Layer": "model.layers",
    "DarknetError": "errors",
}
"""Where each public name is defined, in the order of the API reference."""

if not TYPE_CHECKING:  # Otherwise, type checkers would take any misspelt name for an export.
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        """Import on first use, so that commands with no need of torch start at once."""
        if name in ("darknet", "dnn"):
            return importlib.import_module(f"pydarknet.{name}")
        if name in _MODULES:
            return getattr(importlib.import_module(f"pydarknet.{_MODULES[name]}"), name)
        raise AttributeError(f"module 'pydarknet' has no attribute {name!r}")

    def __dir__() -> list[str]:
        """The names that `help` and completion show."""
        return sorted({*globals(), *__all__})
