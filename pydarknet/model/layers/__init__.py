"""One definition per section type. Defining a class registers it."""

from pydarknet.model.layers import (
    classification,
    convolution,
    dropout,
    heads,
    joins,
    pooling,
    resampling,
)
from pydarknet.model.layers.base import SECTIONS, UNSUPPORTED, Layer, Shape, Size, SizeError, Stored
from pydarknet.model.layers.net import Net

__all__ = [
    "SECTIONS",
    "UNSUPPORTED",
    "Layer",
    "Net",
    "Shape",
    "Size",
    "SizeError",
    "Stored",
    "classification",
    "convolution",
    "dropout",
    "heads",
    "joins",
    "pooling",
    "resampling",
]
