"""`new --insert`: placing sections inside a cfg, and renumbering the references across them."""

import copy
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydarknet.errors import DarknetError
from pydarknet.model.cfg import Cfg, Fragment
from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.util import files

log = logging.getLogger(__name__)
Insertion = tuple[int, files.PathLike]
"""A layer's number, and the file whose sections are to follow that layer."""
_MARK = ", inserted"
"""Follows the layer number in the comment above an inserted section."""


class _Reference(NamedTuple):
    """A cfg key that holds layer numbers."""

    key: str
    numbers: Sequence[int]
    reads_output: bool
    """False if it means the layer itself, as `share_index` does."""


def with_insertions(graph: Graph, insertions: Sequence[Insertion]) -> Graph:
    """Put each file's sections after its layer. All layer numbers are those of `graph`.

    Whatever read that layer then reads the last of the new sections.
    """
    last = len(graph.layers) - 1
    for after, path in insertions:
        if not 0 <= after <= last:
            raise DarknetError(
                f"Cannot insert {path} after layer {after}: {graph.origin} has layers 0 to {last}."
            )
    in_order = sorted(insertions, key=lambda insertion: insertion[0])
    for after, path in reversed(in_order):  # The numbers still to come then stay valid.
        graph = _with_fragment(graph, after, Fragment.read(path))
    return graph


def inserted_layers(graph: Graph) -> set[int]:
    """The numbers of the layers that `new --insert` placed."""
    lines = files.split_lines(graph.cfg.source)
    return {x.index for x in graph.layers if lines[x.section.line - 2].rstrip().endswith(_MARK)}


def _with_fragment(graph: Graph, after: int, fragment: Fragment) -> Graph:
    count = len(fragment.sections)
    renumbered = graph.cfg.edited(
        {x.index: _renumbered(x, graph, after, count) for x in graph.layers[after + 1 :]}
    )
    _check(graph, renumbered, after, fragment)
    host = Cfg(renumbered.text, graph.origin)
    return Graph(Cfg(_joined_text(host, after, fragment), graph.origin))


def _renumbered(layer: Layer, graph: Graph, after: int, count: int) -> dict[str, object]:
    """A later layer's references, once `count` layers follow layer `after`."""
    values: dict[str, object] = {}
    for key, numbers, reads_output in _references(layer, graph):
        first_moved = after if reads_output else after + 1
        moved = []
        for number in numbers:
            target = layer.index + number if number < 0 else number
            target += count if target >= first_moved else 0
            moved.append(target - (layer.index + count) if number < 0 else target)
        values[key] = moved
    return values


def _references(layer: Layer, graph: Graph) -> Iterator[_Reference]:
    """The keys that name layers in any type of section, found by watching what it resolves."""
    resolved: dict[str, Sequence[int]] = {}

    def resolve(key: str, references: Sequence[int], most: float = math.inf) -> list[int]:
        resolved[key] = references
        return layer.resolve(key, references, most)

    probe = copy.copy(layer)
    vars(probe)["resolve"] = resolve
    probe.connect()
    read = set(resolved)
    probe.find_owner(graph.layers)
    for key, numbers in resolved.items():
        yield _Reference(key, numbers, reads_output=key in read)
    embedding = layer.section.entries.get("embedding_layer")  # Only C Darknet reads it.
    if embedding and re.fullmatch(r"-?[0-9]{1,9}", embedding.value):
        yield _Reference(embedding.key, [int(embedding.value)], reads_output=True)


def _check(graph: Graph, renumbered: Cfg, after: int, fragment: Fragment) -> None:
    """Try the insertion while each section still knows its own file and line, for messages."""
    cfg = copy.copy(renumbered)
    cfg.sections = list(renumbered.sections)
    cfg.sections[after + 2 : after + 2] = fragment.sections
    problem = f"Cannot insert {fragment.origin} after layer {after}."
    try:
        grown = Graph(cfg)
    except DarknetError as error:
        raise DarknetError(f"{problem} {error}") from None

    count = len(fragment.sections)
    last = after + count
    for old, new in zip(graph.layers[after + 1 :], grown.layers[last + 1 :], strict=True):
        if list(new.sources) != [i + count if i >= after else i for i in old.sources]:
            raise DarknetError(
                f"{problem} {old.section.where()}: [{old.kind}] reads across it, without a key "
                "that could be renumbered."
            )
    is_read = any(last in layer.sources for layer in grown.layers)
    if not (is_read or last in grown.results or grown.layers[last] in grown.heads):
        raise DarknetError(f"{problem} Nothing reads that [{graph.layers[after].kind}]'s output.")
    for layer in grown.layers[after + 1 : last + 1]:
        for warning in layer.warnings:
            log.warning(warning)


def _joined_text(host: Cfg, after: int, fragment: Fragment) -> str:
    """The host's text with the fragment in place, and the comments that number layers in step."""
    newline = "\r\n" if "\r\n" in host.source else "\n"
    lines = [line.rstrip("\r\n") for line in files.split_lines(host.source)]
    for index, section in enumerate(host.sections[after + 2 :], start=after + 1):
        comment = lines[section.line - 2]
        if comment in (f"# {index}", f"# {index}{_MARK}"):
            moved = index + len(fragment.sections)
            lines[section.line - 2] = comment.replace(str(index), str(moved))

    new = [line.rstrip("\r\n") for line in files.split_lines(fragment.source)]
    for index, section in reversed(list(enumerate(fragment.sections, start=after + 1))):
        new.insert(section.line - 1, f"# {index}{_MARK}")
    end = host.sections[after + 1].last_line
    return newline.join([*lines[:end], "", *new, *lines[end:], ""])
