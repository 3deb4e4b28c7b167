"""Carrying weights over to a network with other classes, other anchors or more layers."""

import logging
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from pydarknet.errors import DarknetError
from pydarknet.model.class_matching import match_classes
from pydarknet.model.editing import with_classes
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.heads import Head
from pydarknet.model.layers.joins import Join, Route, Sam, Shortcut
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.model.weights import Tensors, Weights, numbered_names
from pydarknet.util import files
from pydarknet.zoo.initialization import initialized
from pydarknet.zoo.inserting import inserted_layers
from pydarknet.zoo.loading import Names, listed_names, load_graph, refuse_swapped
from pydarknet.zoo.neighbours import start_from_neighbours
from pydarknet.zoo.pretrained import read_pretrained

log = logging.getLogger(__name__)
_OPEN_GATE = 5.0
"""The initial logit of a new [sam] attention gate: 99.3% open, yet still able to learn."""


class Start(NamedTuple):
    """A training run's initial weights, and which of their layers are pretrained."""

    weights: Weights
    carried: set[int]
    """The indices of the layers whose weights were copied from the pretrained model."""


def carry_over(source: Weights | None, graph: Graph, names: Sequence[str], seed: int = 0) -> Start:
    """Initialise `graph` with the matching layers of `source`, and the other layers afresh."""
    tensors = initialized(Weights(graph), torch.Generator().manual_seed(seed)).tensors
    heads = _heads_by_feeder(graph)
    for index, head in heads.items():
        _set_priors(tensors, index, head)
    if source is None:
        log.info("No weights were given, so every layer starts at random.")
        return Start(Weights(graph, tensors, list(names)), set())

    pairs = counterparts(source.graph, graph)
    class_layer = _class_layer(graph)
    classes = match_classes(source.names, source.graph.classes, names)
    held = source.layers_held
    carried = set()
    for index, other in pairs.items():
        if other >= held:
            continue
        theirs = source.graph.layers[other]
        values = {}
        for stored in theirs.stored():
            key = f"{index}.{stored.name}"
            values[key] = source.tensors[f"{other}.{stored.name}"]
            if index in heads:
                rows = _matching_rows(source.graph, other, heads[index], classes)
                values[key] = _with_rows(tensors[key], values[key], rows)
            elif index == class_layer:
                rows = classes if other == _class_layer(source.graph) else [None] * len(classes)
                values[key] = _with_rows(tensors[key], values[key], rows)
        if index == 0 and index not in heads and isinstance(theirs, Convolutional):
            values["0.conv.weight"] = _for_channels(values["0.conv.weight"], graph.image.channels)
        if all(tensors[key].shape == array.shape for key, array in values.items()):
            tensors.update(values)
            carried.add(index)
    new = [layer for layer in graph.layers if layer.stored() and layer.index not in carried]
    _start_as_identity(tensors, graph, {x.index for x in new if not x.is_custom} - set(pairs))
    _report(source, graph, classes, len(carried), new)
    if started := start_from_neighbours(tensors, graph, carried):
        numbers = ", ".join(str(head.index) for head in started)
        log.info(f"New heads that start from what their neighbours know: {numbers}.")
    return Start(Weights(graph, tensors, list(names)), carried)


def transferred(
    cfg: files.PathLike, weights: files.PathLike | None, names: Names | None, size: SizeLike | None
) -> Weights:
    """A cfg's network with the layers of `weights` carried over, and any other classes' heads."""
    if weights is None:
        raise DarknetError(f"transfer needs the weights to carry over into {cfg}.")
    refuse_swapped(cfg, weights)
    given = load_graph(cfg).resized(size)
    listed = None if names is None else listed_names(names)
    graph = given if listed is None else with_classes(given, len(listed))
    source = read_pretrained(weights, given, graph, origin=None)
    if listed is None:
        keeps_classes = source.graph.classes == graph.classes
        listed = source.class_names if keeps_classes else numbered_names(graph.classes)
    return carry_over(source, graph, listed, seed=int(torch.randint(1 << 62, ()))).weights


def counterparts(source: Graph, target: Graph) -> dict[int, int]:
    """Map each target layer with weights to the source layer that plays the same part, if any.

    The mapping is the common subsequence with the most parameters. Of layers that are alike, it
    takes the earlier, unless `new --insert` placed that one in only one of the two networks.
    """
    theirs = _signatures(source)
    ours = _signatures(target)
    old = list(theirs)
    new = list(ours)
    their_inserts = inserted_layers(source)
    our_inserts = inserted_layers(target)
    worth = [[0] * (len(old) + 1) for _ in range(len(new) + 1)]

    def paired(i: int, j: int) -> int:
        if ours[new[i]] != theirs[old[j]]:
            return -1
        same_origin = (new[i] in our_inserts) == (old[j] in their_inserts)
        return worth[i + 1][j + 1] + 2 * target.layers[new[i]].parameters + same_origin

    for i in reversed(range(len(new))):
        for j in reversed(range(len(old))):
            worth[i][j] = max(worth[i + 1][j], worth[i][j + 1], paired(i, j))
    pairs = {}
    i = 0
    j = 0
    while i < len(new) and j < len(old):
        if worth[i][j] == paired(i, j):
            pairs[new[i]] = old[j]
            i += 1
            j += 1
        elif worth[i][j] == worth[i + 1][j]:
            i += 1
        else:
            j += 1
    return pairs


def _heads_by_feeder(graph: Graph) -> dict[int, Head]:
    """Each head by the layer before it, unless that is a user's, whose tensors are not rows."""
    return {x.index - 1: x for x in graph.heads if not graph.layers[x.index - 1].is_custom}


def _class_layer(graph: Graph) -> int | None:
    """The index of a classifier's layer with one output per class, or None if there is none."""
    with suppress(DarknetError):
        return None if graph.heads else graph.class_layer().index
    return None


def _signatures(graph: Graph) -> dict[int, Hashable]:
    """A key for each layer with weights that its counterpart must share, at any input size."""
    joins = [layer for layer in graph.layers if isinstance(layer, Join)]
    inserted = inserted_layers(graph)
    feeds_head = {_class_layer(graph), *_heads_by_feeder(graph)}
    signatures: dict[int, Hashable] = {}
    for layer in graph.layers:
        if not layer.stored():
            continue
        shapes: Hashable = tuple((s.name, s.shape) for s in layer.stored())
        if layer.index in feeds_head:
            shapes = tuple((s.name, s.shape[1:]) for s in layer.stored())
        elif layer.index == 0:
            shapes = tuple((s.name, s.shape[:1], s.shape[2:]) for s in layer.stored())
        around = [j for j in joins if min(j.sources) < layer.index < j.index]
        inside = {j.kind for j in around if j.index not in inserted or layer.index in inserted}
        is_global = layer.shape[1:] == (1, 1) and graph.image.width > 32
        stride = 0 if is_global else round(math.log2(graph.image.width / layer.shape.width))
        signatures[layer.index] = shapes, stride, frozenset(inside)
    return signatures


def _set_priors(tensors: Tensors, index: int, head: Head) -> None:
    """Initialise a head's convolution to predict 1% objectness and equally likely classes.

    Starting from probabilities of one half, the first steps can diverge.
    """
    if (bias := tensors.get(f"{index}.conv.bias")) is not None:
        rows = bias.reshape(-1, head.fields)
        rows[:, head.box_fields] = math.log(0.01 / 0.99)
        rows[:, head.box_fields + 1 :] = -math.log(max(head.classes - 1, 0.25))
        tensors[f"{index}.conv.weight"] *= 0.1


def _matching_rows(
    source: Graph, index: int, head: Head, classes: Sequence[int | None]
) -> list[int | None]:
    """For each filter of a head's convolution, the filter of the source's that means the same."""
    theirs = next((other for other in source.heads if other.index == index + 1), None)
    if theirs is None or theirs.kind != head.kind or theirs.logistic != head.logistic:
        return [None] * head.shape.channels
    slots = list(range(len(head.slots)))
    if len(theirs.slots) != len(slots):
        old = np.log(np.array(theirs.own_anchors) + 1e-9)
        new = np.log(np.array(head.own_anchors) + 1e-9)
        slots = abs(new[:, None] - old).sum(2).argmin(1).tolist()
    first_class = head.box_fields + 1
    rows: list[int | None] = []
    for slot in slots:
        start = slot * theirs.fields
        rows += range(start, start + first_class)
        rows += [None if number is None else start + first_class + number for number in classes]
    return rows


def _with_rows(fresh: np.ndarray, old: np.ndarray, rows: Sequence[int | None]) -> np.ndarray:
    return np.stack([fresh[i] if row is None else old[row] for i, row in enumerate(rows)])


def _for_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Adapt the first convolution's kernel to another number of input channels.

    Its response to a grey image stays the same, and channels added to a colour input get zero
    weights.
    """
    if channels == 1:
        return kernel.sum(1, keepdims=True)
    if kernel.shape[1] == 1:
        return kernel.repeat(channels, 1) / channels
    missing = max(channels - kernel.shape[1], 0)
    return np.pad(kernel[:, :channels], [(0, 0), (0, missing), (0, 0), (0, 0)])


def _start_as_identity(tensors: Tensors, graph: Graph, inserted: set[int]) -> None:
    """Initialise new gates, residual branches, SPP blocks and plain layers as near identities."""
    layers = graph.layers
    plain = inserted & inserted_layers(graph)
    for layer in layers:
        if isinstance(layer, Sam):
            gate = layers[layer.sources[0]]
            terms = [layers[i] for i in gate.sources] if isinstance(gate, Shortcut) else [gate]
            for term in terms:
                if term.index in inserted and f"{term.index}.conv.bias" in tensors:
                    tensors[f"{term.index}.conv.weight"][:] = 0
                    tensors[f"{term.index}.conv.bias"][:] = _OPEN_GATE / len(terms)
        elif isinstance(layer, Shortcut):
            branch = reversed(range(min(layer.sources) + 1, layer.index))
            last = next((i for i in branch if f"{i}.norm.weight" in tensors), None)
            if last in inserted:
                tensors[f"{last}.norm.weight"][:] = 0
        elif layer.index in inserted and _ends_spp(layer, layers):
            kernel = tensors[f"{layer.index}.conv.weight"]
            kernel[:] = 0
            kernel[:, -len(kernel) :, 0, 0] = np.eye(len(kernel))
        elif layer.index in plain and isinstance(layer, Convolutional):
            _pass_through(tensors, layer)


def _pass_through(tensors: Tensors, layer: Convolutional) -> None:
    """Make a convolution that keeps its input's shape copy each channel."""
    if layer.shape == layer.inputs[0]:
        kernel = tensors[f"{layer.index}.conv.weight"]
        filters = np.arange(layer.filters)
        kernel[:] = 0
        kernel[filters, filters % kernel.shape[1], layer.size // 2, layer.size // 2] = 1


def _ends_spp(layer: Layer, layers: Sequence[Layer]) -> bool:
    route = layers[layer.index - 1]
    return (
        isinstance(layer, Convolutional)
        and isinstance(route, Route)
        and isinstance(layers[route.sources[0]], MaxPool)
        and layer.size == 1
        and layer.groups == 1
        and layer.filters == route.inputs[-1].channels
    )


def _report(
    source: Weights, graph: Graph, classes: Sequence[int | None], carried: int, new: Sequence[Layer]
) -> None:
    share = 1 - sum(layer.parameters for layer in new) / graph.parameters
    fresh = f" New layers: {', '.join(str(layer.index) for layer in new)}." if new else ""
    total = carried + len(new)
    log.info(f"Carried over {carried} of {total} layers with weights, {share:.1%} by size.{fresh}")
    if source.is_whole and classes != list(range(source.graph.classes)):
        kept = sum(number is not None for number in classes)
        whose = (
            "heads keep their box and objectness rows, and" if graph.heads else "last layer keeps"
        )
        log.info(f"The {whose} {kept} of {len(classes)} class rows.")
