"""The values that a network's tensors start with, where no weights fill them."""

import math
from dataclasses import replace

import numpy as np
import torch

from pydarknet.model.layers import Stored, custom
from pydarknet.model.weights import Weights


def initialized(weights: Weights, generator: torch.Generator | None = None) -> Weights:
    """The weights with every missing tensor filled in, as Darknet or the layer's modules do it."""
    tensors = {}
    for layer in weights.graph.layers:
        keyed = {f"{layer.index}.{stored.name}": stored for stored in layer.stored()}
        if keyed.keys() <= weights.tensors.keys():
            values = [weights.tensors[key] for key in keyed]
        elif layer.follows_parts:
            seed = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
            values = list(custom.initial_values(layer, seed).values())
        else:
            values = [_initial(stored, generator) for stored in keyed.values()]
        for key, initial in zip(keyed, values, strict=True):
            tensors[key] = weights.tensors.get(key, initial)
    return replace(weights, tensors=tensors)


def _initial(stored: Stored, generator: torch.Generator | None) -> np.ndarray:
    if stored.fill is not None:
        return np.full(stored.shape, stored.fill, np.float32)
    bound = math.sqrt(2 / math.prod(stored.shape[1:]))
    values = torch.empty(stored.shape, dtype=torch.float32, device="cpu")
    return values.uniform_(-bound, bound, generator=generator).numpy()
