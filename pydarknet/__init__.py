"""Darknet's own .cfg and .weights files in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from pydarknet.errors import DarknetError

if TYPE_CHECKING:
    from pydarknet.classifier import Classifier
    from pydarknet.detections import Detections
    from pydarknet.detector import Detector
    from pydarknet.evaluation.run import evaluate
    from pydarknet.network import Network
    from pydarknet.training.loss import Loss
    from pydarknet.training.run import train

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "DarknetError",
    "Detections",
    "Detector",
    "Loss",
    "Network",
    "evaluate",
    "train",
]

_HOMES = {
    "Classifier": "classifier",
    "Detections": "detections",
    "Detector": "detector",
    "Loss": "training.loss",
    "Network": "network",
    "evaluate": "evaluation.run",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that commands with no need of torch start at once."""
    if name in ("darknet", "dnn"):
        return importlib.import_module(f"pydarknet.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"pydarknet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'pydarknet' has no attribute {name!r}")
