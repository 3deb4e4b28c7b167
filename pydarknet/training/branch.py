"""The branch that `train --add-classes` appends to a detector: a copy of its last layers."""

from collections.abc import Collection, Iterable

from pydarknet.model.cfg import Cfg, Section
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.model.layers.heads import Head
from pydarknet.model.layers.joins import Join, Route
from pydarknet.zoo.writer import section_text

BUDGET = 0.27
"""The FLOPs that the copied layers may cost, as a share of the network's."""
_LEAST_DEPTH = 2
"""How many layers with weights before each head are copied, whatever they cost."""
_NOT_COPIED = {"stopbackward", "onlyforward", "train_only_bn", "embedding_layer"}
"""Keys that would keep the copy from learning, or that point into the original."""


def with_branch(graph: Graph) -> tuple[Graph, dict[int, int]]:
    """Append a copy of the heads and the layers before them, which reads the rest of the network.

    It also returns the index of each copied layer's copy.
    """
    copies: dict[int, int] = {}
    sections: list[str] = []
    first = len(graph.layers)
    for layer in _layers_to_copy(graph):
        sources = [copies.get(source, source) for source in layer.sources]
        values = {key: x for key, x in _values(layer.section).items() if key not in _NOT_COPIED}
        if isinstance(layer, Route):
            values["layers"] = sources
        elif sources[0] != first + len(sections) - 1:
            sections.append(section_text("route", {"layers": sources[0]}))
        if isinstance(layer, Join):
            values["from"] = sources[1:]
        copies[layer.index] = first + len(sections)
        sections.append(section_text(layer.section.name, values))
    text = "\n".join([graph.cfg.text, "### A branch for added classes\n", *sections])
    return Graph(Cfg(text, graph.origin)), copies


def without_heads(graph: Graph, before: int, net: Section) -> Graph:
    """The graph under another `[net]`, with a plain route for each head before layer `before`.

    Layers keep their numbers, and those that fed only these heads no longer run.
    """
    sections = [section_text(net.name, _values(net))]
    for layer in graph.layers:
        if isinstance(layer, Head) and layer.index < before:
            sections.append(section_text("route", {"layers": -1}))
        else:
            sections.append(section_text(layer.section.name, _values(layer.section)))
    return Graph(Cfg("\n".join(sections), f"{net.origin} with its new branch"))


def _layers_to_copy(graph: Graph) -> list[Layer]:
    """The layers nearest to the heads that fit in the budget, in the cfg's order."""
    heads = _original_heads(graph)
    depths = _depths(graph, heads)
    budget = BUDGET * sum(graph.layers[index].flops() for index in depths)
    wanted = {head.index for head in heads}
    chosen = set()
    for index in sorted(depths, key=lambda index: (depths[index], -index)):
        layer = graph.layers[index]
        is_affordable = layer.flops() <= budget or depths[index] < _LEAST_DEPTH
        if index in wanted and is_affordable and _can_be_copied(layer):
            chosen.add(index)
            wanted.update(layer.sources)
            budget -= layer.flops()
    return _learning(graph, chosen)


def _original_heads(graph: Graph) -> list[Head]:
    """The heads, but for the copies in earlier branches."""
    firsts: dict[object, Head] = {}
    for head in graph.heads:
        firsts.setdefault((head.shape, *head.own_anchors), head)
    return list(firsts.values())


def _depths(graph: Graph, heads: Iterable[Head]) -> dict[int, int]:
    """For each layer that the heads need, the fewest layers with weights between it and a head."""
    depths = {head.index: 0 for head in heads}
    for layer in reversed(graph.layers):
        if layer.index in depths:
            depth = depths[layer.index] + bool(layer.stored())
            for source in layer.sources:
                depths[source] = min(depths.get(source, depth), depth)
    del depths[-1]  # The image.
    return depths


def _can_be_copied(layer: Layer) -> bool:
    """Whether a copy can be pointed at other sources. No route can read the image."""
    reads_previous = layer.sources == (layer.index - 1,)
    is_wired_plainly = reads_previous or isinstance(layer, Route | Join)
    return is_wired_plainly and layer.index > 0 and layer.owner is None


def _learning(graph: Graph, chosen: Collection[int]) -> list[Layer]:
    """The chosen layers, less those whose copy could never differ from the original."""
    kept: dict[int, Layer] = {}
    for layer in graph.layers:
        if layer.index in chosen and (layer.stored() or kept.keys() & layer.sources):
            kept[layer.index] = layer
    return list(kept.values())


def _values(section: Section) -> dict[str, object]:
    return {key: entry.value for key, entry in section.entries.items()}
