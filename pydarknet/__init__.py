"""Darknet's own .cfg and .weights files in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from pydarknet.errors import DarknetError

if TYPE_CHECKING:
    from pydarknet.data.training_set import TrainingSet
    from pydarknet.evaluation.evaluate import evaluate
    from pydarknet.inference.classifier import Classifier
    from pydarknet.inference.detections import Detections
    from pydarknet.inference.detector import Detector
    from pydarknet.network import Network
    from pydarknet.ops.decode import Decoder
    from pydarknet.training.loss import Loss
    from pydarknet.training.train import train

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "DarknetError",
    "Decoder",
    "Detections",
    "Detector",
    "Loss",
    "Network",
    "TrainingSet",
    "evaluate",
    "train",
]

_HOMES = {
    "Classifier": "inference.classifier",
    "Decoder": "ops.decode",
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "Loss": "training.loss",
    "Network": "network",
    "TrainingSet": "data.training_set",
    "evaluate": "evaluation.evaluate",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that commands with no need of torch start at once."""
    if name in ("darknet", "dnn"):
        return importlib.import_module(f"pydarknet.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"pydarknet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'pydarknet' has no attribute {name!r}")
