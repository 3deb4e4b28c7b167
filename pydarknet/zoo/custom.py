"""`pydarknet new`: a stock architecture with other parts, or any cfg for other data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.cfg import Cfg
from pydarknet.model.editing import Anchors, deal_anchors
from pydarknet.model.graph import Graph, by_area
from pydarknet.model.layers.heads import OVERLAPS, Head, Yolo
from pydarknet.util import files
from pydarknet.zoo.builder import Builder, Design
from pydarknet.zoo.stock import DESIGNS, STOCK

_BASE = re.compile(r"^# pydarknet base: (.+?)\s*$", re.MULTILINE)
_NEEDS = "# This model needs pydarknet: it has sections or keys that C Darknet lacks.\n"


@dataclass
class Architecture:
    """Changes to a design. None leaves a part as it is."""

    scales: int | None = None
    depths: Sequence[int] | None = None
    attention: str | None = None
    dense: bool | None = None
    dilated: bool | None = None
    spp: bool | None = None
    neck: str | None = None
    csp: bool | None = None
    activation: str | None = None
    cbn: bool | None = None

    def changes(self) -> dict[str, object]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def build(self, base: str) -> Cfg:
        if base not in DESIGNS:
            raise DarknetError(
                f"--{next(iter(self.changes()))} rebuilds the network, so BASE must be one of "
                f"{', '.join(DESIGNS)}, not {base}."
            )
        return Cfg(Builder(self._applied_to(DESIGNS[base])).text(), base)

    def _applied_to(self, design: Design) -> Design:
        changes = self.changes()
        if self.depths and design.tiny:
            raise DarknetError("--depths counts residual units, and the tiny networks have none.")
        if self.depths and not (
            len(self.depths) == 5 and 0 <= min(self.depths) <= max(self.depths) <= 99
        ):
            raise DarknetError("--depths takes five counts from 0 to 99, as in 1,4,8,8,4.")
        if activation := changes.pop("activation", None):
            changes.update(backbone_activation=activation, neck_activation=activation)
        if changes.pop("scales", None) not in (None, len(design.masks)):
            assert self.scales
            if not 1 <= self.scales <= 4:
                raise DarknetError("--scales is from 1 to 4 heads, at strides 32, 16, 8 and 4.")
            anchors = interpolate(design.anchors, 3 * self.scales)
            changes.update(anchors=anchors, masks=deal_anchors(len(anchors), self.scales))
        return replace(design, **changes)  # type: ignore[arg-type]


def interpolate(anchors: Anchors, count: int) -> Anchors:
    """Another number of anchors, evenly spaced along the curve of the given ones."""
    sizes = np.log(np.maximum(by_area(anchors), 1))
    places = np.linspace(0, len(sizes) - 1, count)
    widths, heights = (np.exp(np.interp(places, range(len(sizes)), side)) for side in sizes.T)
    return [(round(width), round(height)) for width, height in zip(widths, heights, strict=True)]


def with_box_loss(graph: Graph, kind: str) -> Cfg:
    """Overlap gradients are about ten times those of mse, so the weight changes with the kind."""
    changes = {}
    for head in graph.heads:
        changes[head.index] = values = dict[str, object](iou_loss=kind)
        by_overlap, was_by_overlap = (k in OVERLAPS for k in (kind, _as_yolo(head).iou_loss))
        if by_overlap != was_by_overlap:
            values["iou_normalizer"] = 0.07 if by_overlap else 0.75
    return graph.cfg.edited(changes)


def without_class_loss(graph: Graph) -> Cfg:
    if graph.classes != 1:
        raise DarknetError(
            f"--no-class-loss is for one class, not {graph.classes}: add --classes 1."
        )
    return graph.cfg.edited({_as_yolo(head).index: {"class_loss": 0} for head in graph.heads})


def _as_yolo(head: Head) -> Yolo:
    if not isinstance(head, Yolo):
        raise head.error(f"the loss options are for [yolo] heads, not [{head.kind}].")
    return head


def with_header(graph: Graph, base: str) -> str:
    """The cfg's text under lines that name its base, and say if it needs pydarknet."""
    text = graph.cfg.text.replace(_NEEDS, "")
    origin = "" if _BASE.search(text) else f"# pydarknet base: {' '.join(base.splitlines())}\n"
    return origin + _NEEDS * graph.needs_pydarknet + "\n" * bool(origin) + text


def base_of(cfg: Cfg) -> str | None:
    """The stock name or the cfg file that `new` started from."""
    if not (match := _BASE.search(cfg.text)):
        return None
    return match[1] if match[1] in STOCK else str(files.locate(match[1], Path(cfg.origin), 1))
