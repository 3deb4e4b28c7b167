"""Measures the values that int8 convolutions will have to cover."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pydarknet.errors import DarknetError
from pydarknet.layers.convolution import Convolutional
from pydarknet.network import Network

_EARLY = 3
"""The first convolutions stay floating: in yolov4-tiny they would cause half of all the error."""


@torch.inference_mode()
def measure_ranges(network: Network, batches: Iterable[Tensor]) -> dict[int, list[list[float]]]:
    """The least and greatest value of each channel that enters each inner convolution."""
    graph = network.graph
    convolutions = [layer for layer in graph.layers if isinstance(layer, Convolutional)]
    convolutions = [x for x in convolutions[_EARLY:] if x.index not in graph.results]
    if not convolutions:
        raise DarknetError(f"{graph.cfg.origin} is too shallow for int8.")
    extremes: list[list[Tensor]] = [[] for _ in convolutions]
    for images in batches:
        inputs = network.outputs(images, [layer.sources[0] for layer in convolutions])
        for seen, x in zip(extremes, inputs, strict=True):
            seen += [x.amin((0, 2, 3)), x.amax((0, 2, 3))]
    return {
        layer.index: torch.stack(torch.stack(seen).aminmax(dim=0)).tolist()
        for layer, seen in zip(convolutions, extremes, strict=True)
    }
