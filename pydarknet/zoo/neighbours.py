"""Starting a new head, and the neck that leads to it, from the next coarser head's weights."""

import itertools
from collections.abc import Collection

import numpy as np

from pydarknet.model.graph import Graph, finest_first
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import NORM_EPSILON, Convolutional
from pydarknet.model.layers.heads import Head
from pydarknet.model.layers.joins import Route, Sam
from pydarknet.model.weights import Tensors

_PASS = 0.5
"""The weight that passes a channel on. Batch norm follows, so only its lead over noise counts."""
_NOISE = 0.3
"""The factor on the random weights of a filter that passes a channel on."""
_MEAN_SLOPE = 0.5
"""An activation's slope, in the mean over its inputs."""


def start_from_neighbours(tensors: Tensors, graph: Graph, carried: Collection[int]) -> list[Head]:
    """Initialise each new head that branches off the way to a known one. Returns those heads.

    The new neck passes on the channels that the neighbour relies on most, and the new head reads
    objectness and classes from them as the neighbour does. The neck's other filters stay random,
    to learn the finer detail.
    """
    known = set(carried)
    started = []
    for neighbour, head in itertools.pairwise(reversed(finest_first(graph.heads))):
        if neighbour.index - 1 not in known or head.index - 1 in known:
            continue
        way = _way_to(head, graph)
        readouts = _readouts(neighbour, graph, tensors, known)
        fork = next((n for n, layer in enumerate(way) if layer.index in readouts), None)
        if fork is None or head.fields != neighbour.fields:
            continue
        neck = [layer for layer in reversed(way[:fork]) if layer.stored()]
        if neck and all(_is_plain(layer) and layer.index not in known for layer in neck):
            _copy_through(tensors, neck, readouts[way[fork].index], head)
            known.update(layer.index for layer in neck)
            started.append(head)
    return started


def _is_plain(layer: Layer) -> bool:
    return isinstance(layer, Convolutional) and layer.groups == 1 and layer.owner is None


def _way_to(head: Head, graph: Graph) -> list[Layer]:
    """The layers through which the first channels come to a head, from the head backwards."""
    way = []
    layer: Layer = head
    while not (isinstance(layer, Route) and layer.groups > 1):
        source = layer.sources[-1] if isinstance(layer, Sam) else layer.sources[0]
        if source < 0:
            break
        layer = graph.layers[source]
        way.append(layer)
    return way


def _readouts(head: Head, graph: Graph, tensors: Tensors, known: set[int]) -> dict[int, np.ndarray]:
    """For the layers just before a head, how its smallest anchor's row depends on their channels.

    Each is a matrix of fields by channels: exact for the head's own input, and linearised beyond.
    """
    slot = int(np.prod(head.own_anchors, 1).argmin())
    readout = np.eye(head.fields, head.shape.channels, slot * head.fields, np.float32)
    readout[: head.box_fields] = 0  # They are relative to this head's own cells and anchors.
    readouts = {}
    for layer in _way_to(head, graph):
        readouts[layer.index] = readout
        if _is_plain(layer) and layer.index in known:
            readout = readout @ _linearised(layer, tensors)
        elif layer.stored() or layer.shape != layer.inputs[-1]:
            break
    return readouts


def _linearised(layer: Layer, tensors: Tensors) -> np.ndarray:
    """A convolution's response to a uniform change of each input channel, as a matrix."""
    matrix = tensors[f"{layer.index}.conv.weight"].sum((2, 3))
    if (gain := tensors.get(f"{layer.index}.norm.weight")) is None:
        return matrix
    deviation = np.sqrt(tensors[f"{layer.index}.norm.running_var"] + NORM_EPSILON)
    return matrix * (_MEAN_SLOPE * gain / deviation)[:, None]


def _copy_through(tensors: Tensors, neck: list[Layer], readout: np.ndarray, head: Head) -> None:
    """Lead the channels that weigh most in `readout` through the neck, to the head's rows."""
    *hidden, last = neck
    count = min([readout.shape[1], *(layer.shape.channels for layer in hidden)])
    objectness, *classes = readout[head.box_fields :] ** 2
    chosen = np.argsort(-objectness - np.mean(classes, 0), kind="stable")[:count]
    places = chosen
    for layer in hidden:
        kernel = tensors[f"{layer.index}.conv.weight"]
        centre = kernel.shape[-1] // 2
        kernel[:count] *= _NOISE
        kernel[np.arange(count), places, centre, centre] = _PASS
        places = np.arange(count)
    kernel = tensors[f"{last.index}.conv.weight"]
    centre = kernel.shape[-1] // 2
    kernel[:, places, centre, centre] += np.tile(readout[:, chosen], (len(head.slots), 1))
