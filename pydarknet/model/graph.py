"""A cfg as checked layers with shapes. Only a user's own layers need torch here."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from pydarknet.errors import DarknetError, suggest
from pydarknet.model.cfg import NET, Cfg, Changes, Section
from pydarknet.model.layers import SECTIONS, UNSUPPORTED, Layer, Net, Shape, Size, SizeError, Stored
from pydarknet.model.layers.classification import Connected, Cost
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.heads import Head
from pydarknet.util import limits

SizeLike = Size | int | str
Anchors = Sequence[tuple[float, float]]
"""Anchor boxes, as (width, height) pairs."""


class Graph:
    """The layers of a cfg, each with its sources and its shape."""

    def __init__(self, cfg: Cfg) -> None:
        self.cfg = cfg
        self.origin = cfg.origin
        self.net = Net(cfg.sections[0])
        kinds = [_definition(section) for section in cfg.sections[1:]]
        self.image = Shape(self.net.channels, self.net.height, self.net.width)
        if not all(self.image):
            raise self.net.error("[net] needs width, height and channels.")
        if all(kind is Cost for kind in kinds):
            raise self.net.error("there are no layers after [net].")
        try:
            self.layers = self._place(kinds, self.size)
        except SizeError as error:
            raise DarknetError(f"{error}{self._size_advice(kinds)}") from None
        self.heads = [layer for layer in self.layers if isinstance(layer, Head)]
        for head in self.heads:
            self._check_head(head)
        if self.heads:
            limits.enforce(cfg.origin, self.classes, limits.CLASSES, "classes")
        limits.enforce(cfg.origin, self.parameters, limits.PARAMETERS, "parameters")
        unit = f"bytes of activations at {format_size(self.size)}"
        limits.enforce(cfg.origin, self.activation_bytes, limits.ACTIVATION_BYTES, unit)

    @property
    def size(self) -> Size:
        """The input's width and height."""
        return self.image.width, self.image.height

    @property
    def results(self) -> list[int]:
        """The output layers' indices: each head's input, or a classifier's last non-cost layer."""
        last = max(layer.index for layer in self.layers if not isinstance(layer, Cost))
        return [head.index - 1 for head in self.heads] or [last]

    @property
    def classes(self) -> int:
        """How many classes the heads, or a classifier's output, have."""
        if self.heads:
            return self.heads[-1].classes
        return self.layers[self.results[0]].shape.volume

    @property
    def parameters(self) -> int:
        """How many values its .weights file holds."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def activation_bytes(self) -> int:
        """The bytes of the input and all layer outputs together, for one image in float32."""
        return 4 * (self.image.volume + sum(layer.shape.volume for layer in self.layers))

    @property
    def largest_map_bytes(self) -> int:
        """The bytes of the largest layer output, for one image in float32."""
        return 4 * max(layer.shape.volume for layer in self.layers)

    @property
    def flops(self) -> int:
        """FLOPs per image, as Darknet counts them."""
        return sum(layer.flops() for layer in self.layers)

    @property
    def builtin_flops(self) -> int:
        """`flops` without the user's own layers, which take a second to count."""
        return sum(layer.flops() for layer in self.layers if not layer.is_custom)

    @property
    def custom_sections(self) -> str:
        """The user's own section types in it, as in `[a], [b]`. It is empty if there are none."""
        return ", ".join(dict.fromkeys(f"[{x.section.name}]" for x in self.layers if x.is_custom))

    @property
    def needs_pydarknet(self) -> bool:
        """Whether it has sections or keys that C Darknet lacks."""
        return bool(self.net.levels) or any(layer.needs_pydarknet() for layer in self.layers)

    def stored(self, layers: int | None = None) -> dict[str, Stored]:
        """The tensors of the first `layers` layers in file order, keyed as `12.conv.weight`."""
        return {
            f"{layer.index}.{stored.name}": stored
            for layer in self.layers[:layers]
            for stored in layer.stored()
        }

    def warnings(self, training: bool = False) -> list[str]:
        """Warnings about ignored or repeated cfg keys. `training` adds those of training keys."""
        found = []
        for settings in [self.net, *self.layers]:
            section = settings.section
            found += settings.warnings
            for key, value, _, line in section.repeats:
                matters = training or settings is not self.net or key in Net.for_detection
                if matters and value != section.entries[key].value:
                    where = f"{section.origin}:{line}"
                    found.append(f"{where}: {key} is repeated; the first value is used.")
            for key in sorted(settings.untrained):
                if training and settings.is_set(key):
                    where = section.where(key)
                    found.append(f"{where}: training ignores {key}, which pydarknet lacks.")
        return found

    def edited(self, changes: Changes) -> Graph:
        """The graph of this cfg with some keys set, by layer number."""
        return Graph(self.cfg.edited(changes))

    def resized(self, size: SizeLike | None) -> Graph:
        """The same network for another input size."""
        width, height = self.size if size is None else parse_size(size)
        if (width, height) == self.size:
            return self
        graph = self.edited({NET: {"width": width, "height": height}})
        for ours, theirs in zip(self.layers, graph.layers, strict=True):
            if ours.stored() != theirs.stored():
                raise DarknetError(
                    f"{self.origin} has a {ours.kind} layer that needs {format_size(self.size)}."
                )
        return graph

    def for_augmentation(self) -> Graph:
        """A graph with this one's `[net]` and heads, and none of the user's own layers.

        Augmentation reads no more, so a loader's worker process never needs the user's code.
        """
        if not self.custom_sections:
            return self
        lines = ["[net]", "[avgpool]"]
        for head in self.heads:
            lines += ["[convolutional]", f"filters={head.shape.channels}", "[yolo]"]
        cfg = Cfg("\n".join(lines), self.origin)
        cfg.sections[0] = self.net.section
        cfg.sections[3::2] = [replace(x.section, name=_builtin_kind(x)) for x in self.heads]
        return Graph(cfg)

    def head_convolution(self, head: Head) -> Convolutional:
        """The convolution just before a head, which produces its predictions."""
        layer = self.layers[head.index - 1]
        if not isinstance(layer, Convolutional) or head.index == 0:
            raise head.error(f"[{head.kind}] must follow a convolution for its size to change.")
        return layer

    def class_layer(self) -> Convolutional | Connected:
        """The layer of a classifier that has one output for each class."""
        last = next((layer for layer in reversed(self.layers) if layer.stored()), None)
        if not isinstance(last, Convolutional | Connected) or last.shape.channels != self.classes:
            raise DarknetError(
                f"{self.origin} has no detection head, nor a last layer with an output per class."
            )
        return last

    def anchor_scale(self, head: Head) -> tuple[float, float]:
        """Network pixels per unit of a head's anchors, across and down."""
        across, down = head.anchor_units((head.shape.width, head.shape.height), self.size)
        return self.image.width / across, self.image.height / down

    def anchors_of(self, head: Head) -> list[tuple[float, float]]:
        """The anchors that one head predicts for, in network pixels."""
        across, down = self.anchor_scale(head)
        return [(width * across, height * down) for width, height in head.own_anchors]

    @property
    def anchors(self) -> list[tuple[float, float]]:
        """The distinct anchors that the heads predict for, in network pixels."""
        return by_area({anchor for head in self.heads for anchor in self.anchors_of(head)})

    @property
    def anchors_per_head(self) -> list[int]:
        """How many anchors each head predicts for, finest head first."""
        return [len(head.slots) for head in finest_first(self.heads)]

    def _place(self, kinds: list[type[Layer]], size: Size) -> list[Layer]:
        width, height = size
        image = Shape(self.image.channels, height, width)
        layers: list[Layer] = []
        for kind, section in zip(kinds, self.cfg.sections[1:], strict=True):
            layers.append(kind(section, layers, image))
        return layers

    def _size_advice(self, kinds: list[type[Layer]]) -> str:
        width, height = self.size
        for step in (32, 64, 128):
            below = max(width // step, 1) * step, max(height // step, 1) * step
            above = math.ceil(width / step) * step, math.ceil(height / step) * step
            sizes = sorted({below, above})
            with suppress(DarknetError):
                for size in sizes:
                    self._place(kinds, size)
                return (
                    f" The strides cannot take {format_size(self.size)}; the nearest sizes that "
                    f"work are {' and '.join(map(format_size, sizes))}."
                )
        return ""

    def _check_head(self, head: Head) -> None:
        wanted = len(head.slots) * head.fields
        if head.shape.channels != wanted:
            raise self.layers[max(head.index - 1, 0)].error(
                f"the [{head.kind}] on line {head.section.line} needs filters={wanted}, which is "
                f"{len(head.slots)} anchors x ({head.classes} classes + {head.box_fields + 1}), "
                f"but gets {head.shape.channels}.",
                "filters",
            )
        if head.classes != self.classes:
            message = f"classes={head.classes}, but the last head has {self.classes}."
            raise head.error(message, "classes")


def _builtin_kind(head: Head) -> str:
    """The name of the built-in section that a head is, or is derived from."""
    builtin = next(x for x in type(head).__mro__ if issubclass(x, Layer) and not x.is_custom)
    return getattr(builtin, "kind", "yolo")


def _definition(section: Section) -> type[Layer]:
    if section.name in SECTIONS:
        return SECTIONS[section.name]
    if section.name in UNSUPPORTED:
        problem = f"[{section.name}]: {UNSUPPORTED[section.name]} are not supported."
    else:
        problem = (
            f"unknown section [{section.name[:40]}].{suggest(section.name, SECTIONS)} If a Python "
            "file defines it, import that first: pydarknet --import FILE COMMAND ..."
        )
    raise DarknetError(f"{section.where()}: {problem}")


def parse_size(size: SizeLike) -> Size:
    """Width and height from `416`, `"640x384"` or `(640, 384)`."""
    with suppress(TypeError, ValueError):
        if isinstance(size, str):
            sides = [int(side) for side in re.split("[xX×,]", size)]
        else:
            listed = size if isinstance(size, tuple | list) else [size]
            sides = [operator.index(side) for side in listed]
        if len(sides) in (1, 2) and min(sides) > 0:
            return sides[0], sides[-1]
    raise DarknetError(f"A size is one positive number, or WIDTHxHEIGHT, not {size!r}.")


def format_size(size: Size) -> str:
    """Format a width and height as text, such as `640x384`."""
    return f"{size[0]}x{size[1]}"


def finest_first(heads: Iterable[Head]) -> list[Head]:
    """Sort heads by stride, so that the one with the finest grid is first."""
    return sorted(heads, key=lambda head: -head.shape.width)


def by_area(anchors: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Anchors from the smallest to the largest."""
    return sorted(anchors, key=lambda anchor: anchor[0] * anchor[1])
