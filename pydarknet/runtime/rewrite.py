"""Rewires a graph for inference: layers that do nothing go, and sums join their convolutions."""

from collections import Counter
from collections.abc import Sequence

from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.dropout import Dropout, Empty
from pydarknet.model.layers.joins import Route, Shortcut
from pydarknet.model.layers.pooling import MaxPool


def rewire(graph: Graph, results: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """Each layer's new sources, and the new results.

    A convolution's second source is its residual. A max pool with several pools each and then
    joins them, which copies less.
    """
    sources, results = [list(layer.sources) for layer in graph.layers], list(results)

    def bypass(replacements: dict[int, int]) -> None:
        for numbers in [*sources, results]:
            numbers[:] = [replacements.get(number, number) for number in numbers]

    origins: dict[int, int] = {}
    for layer in filter(_passes_through, graph.layers):
        origins[layer.index] = origins.get(layer.sources[0], layer.sources[0])
        sources[layer.index].clear()
    bypass(origins)

    readers = count_readers(sources, results)
    fused = {}
    for layer in filter(_is_plain_sum, graph.layers):
        earlier, later = sorted(sources[layer.index])
        is_free = later >= 0 and isinstance(graph.layers[later], Convolutional)
        if is_free and readers[later] == 1:
            sources[later].append(earlier)
            sources[layer.index].clear()
            fused[layer.index] = later
    bypass(fused)

    for layer in graph.layers:
        if isinstance(layer, MaxPool) and not layer.maxpool_depth:
            (route,) = sources[layer.index]
            if route >= 0 and _is_plain_join(graph.layers[route]) and readers[route] == 1:
                sources[layer.index], sources[route] = sources[route], []
    return sources, results


def count_readers(sources: Sequence[Sequence[int]], results: Sequence[int]) -> Counter[int]:
    return Counter(number for numbers in [*sources, results] for number in numbers)


def _passes_through(layer: Layer) -> bool:
    if isinstance(layer, Route):
        return len(layer.sources) == layer.groups == 1
    return isinstance(layer, Dropout | Empty)


def _is_plain_join(layer: Layer) -> bool:
    return isinstance(layer, Route) and layer.groups == 1


def _is_plain_sum(layer: Layer) -> bool:
    return (
        isinstance(layer, Shortcut)
        and (layer.activation, layer.weights_type) == ("linear", "none")
        and layer.inputs == [layer.shape] * 2
    )
