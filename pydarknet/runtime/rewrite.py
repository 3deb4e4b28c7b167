"""Rewires a graph for inference: drops identity layers, and fuses residual sums and pools.

Types must match exactly, since a user's subclass may compute something else.
"""

from collections import Counter
from collections.abc import Sequence

from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.dropout import Empty
from pydarknet.model.layers.joins import Route, Shortcut
from pydarknet.model.layers.pooling import MaxPool

Wiring = list[list[int]]
"""For each layer, the indices of the layers that it reads. A dropped layer reads none."""


def rewire(graph: Graph, results: Sequence[int]) -> tuple[Wiring, list[int]]:
    """Simplify a graph. Returns each layer's new sources, and the layers that hold the results."""
    sources = [list(layer.sources) for layer in graph.layers]
    results = list(results)
    _drop_identities(graph, sources, results)
    _fuse_residuals(graph, sources, results)
    _pool_before_joining(graph, sources, results)
    return sources, results


def count_readers(sources: Sequence[Sequence[int]], results: Sequence[int]) -> Counter[int]:
    """How often each layer's output is read. Being a result counts."""
    return Counter(number for numbers in [*sources, results] for number in numbers)


def only_feeder(index: int, sources: Sequence[Sequence[int]], readers: Counter[int]) -> int | None:
    """A layer's first source, if nothing else reads that and it has one input itself."""
    source = sources[index][0]
    is_private = source >= 0 and readers[source] == 1 and len(sources[source]) == 1
    return source if is_private else None


def _drop_identities(graph: Graph, sources: Wiring, results: list[int]) -> None:
    origins: dict[int, int] = {}
    for layer in filter(_passes_through, graph.layers):
        (source,) = layer.sources
        origins[layer.index] = origins.get(source, source)
    _replace(origins, sources, results)


def _fuse_residuals(graph: Graph, sources: Wiring, results: list[int]) -> None:
    """Fuse each shortcut into the convolution before it, which gains a second source."""
    readers = count_readers(sources, results)
    fused = {}
    for layer in filter(is_plain_sum, graph.layers):
        earlier, later = sorted(sources[layer.index])
        is_convolution = later >= 0 and type(graph.layers[later]) is Convolutional
        if is_convolution and readers[later] == 1:
            sources[later].append(earlier)
            fused[layer.index] = later
    _replace(fused, sources, results)


def _pool_before_joining(graph: Graph, sources: Wiring, results: list[int]) -> None:
    """Have a max pool that is a route's only reader pool the route's sources directly."""
    readers = count_readers(sources, results)
    for layer in graph.layers:
        if type(layer) is MaxPool and not layer.maxpool_depth:
            (route,) = sources[layer.index]
            if route >= 0 and is_plain_join(graph.layers[route]) and readers[route] == 1:
                sources[layer.index] = sources[route]
                sources[route] = []


def _replace(replacements: dict[int, int], sources: Wiring, results: list[int]) -> None:
    for gone in replacements:
        sources[gone].clear()
    for numbers in [*sources, results]:
        numbers[:] = [replacements.get(number, number) for number in numbers]


def _passes_through(layer: Layer) -> bool:
    if type(layer) is Route:
        return len(layer.sources) == 1 and layer.groups == 1
    return isinstance(layer, Empty) and not layer.is_custom


def is_plain_join(layer: Layer) -> bool:
    """Whether a layer is a route of whole maps."""
    return type(layer) is Route and layer.groups == 1


def is_plain_sum(layer: Layer) -> bool:
    """Whether a layer adds two maps of one shape, with no weights and no activation."""
    return (
        type(layer) is Shortcut
        and layer.activation == "linear"
        and layer.weights_type == "none"
        and layer.inputs == [layer.shape, layer.shape]
    )
