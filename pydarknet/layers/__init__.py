"""One definition per section type. Defining a class registers it."""

from pydarknet.layers import classifier, convolution, dropout, heads, joins, pooling, resampling
from pydarknet.layers.base import SECTIONS, UNSUPPORTED, Layer, Shape, Size, SizeError, Stored
from pydarknet.layers.net import Net

__all__ = [
    "SECTIONS",
    "UNSUPPORTED",
    "Layer",
    "Net",
    "Shape",
    "Size",
    "SizeError",
    "Stored",
    "classifier",
    "convolution",
    "dropout",
    "heads",
    "joins",
    "pooling",
    "resampling",
]
