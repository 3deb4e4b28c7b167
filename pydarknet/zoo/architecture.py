"""The options with which `pydarknet new` rebuilds a stock architecture from other parts."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from pydarknet.errors import DarknetError
from pydarknet.model.cfg import Cfg
from pydarknet.model.editing import deal_anchors
from pydarknet.model.graph import Anchors, by_area
from pydarknet.zoo.builder import Builder, Design
from pydarknet.zoo.scales import pooled, with_finer_anchors
from pydarknet.zoo.stock import DESIGNS


@dataclass
class Architecture:
    """Changes to a stock design's backbone, neck and heads. None leaves a part as it is."""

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
        """The options that are not None, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def build(self, base: str) -> Cfg:
        """The cfg of a stock design with these changes."""
        if base not in DESIGNS:
            option = next(name for name in self.changes() if name != "scales")
            raise DarknetError(
                f"--{option} rebuilds the network, so BASE must be one of "
                f"{', '.join(DESIGNS)}, not {base}."
            )
        return Cfg(Builder(self._applied_to(DESIGNS[base])).text(), base)

    def _applied_to(self, design: Design) -> Design:
        changes = self.changes()
        if self.depths and design.tiny:
            raise DarknetError("--depths counts residual units, and the tiny networks have none.")
        if self.depths and (len(self.depths) != 5 or not set(self.depths) <= set(range(100))):
            raise DarknetError("--depths takes five counts from 0 to 99, as in 1,4,8,8,4.")
        if activation := changes.pop("activation", None):
            changes.update(backbone_activation=activation, neck_activation=activation)
        changes.pop("scales", None)
        if self.scales is not None and self.scales != len(design.masks):
            if not 1 <= self.scales <= 4:
                raise DarknetError("--scales is from 1 to 4 heads, at strides 32, 16, 8 and 4.")
            anchors, masks = _anchors_for(design, self.scales)
            changes.update(anchors=anchors, masks=masks)
        return replace(design, **changes)  # type: ignore[arg-type]


def _anchors_for(design: Design, scales: int) -> tuple[Anchors, list[list[int]]]:
    """The anchors and masks for another number of scales. With more, the old heads keep theirs."""
    if scales < len(design.masks):
        return interpolate(design.anchors, 3 * scales), deal_anchors(3 * scales, scales)
    by_head: list[Anchors] = [[design.anchors[number] for number in mask] for mask in design.masks]
    while len(by_head) < scales:
        by_head = with_finer_anchors(by_head, stride=64 >> len(by_head))
    return pooled(by_head)


def interpolate(anchors: Anchors, count: int) -> Anchors:
    """Resample anchors to `count` of them, interpolating their log sizes in order of area."""
    sizes = np.log(np.maximum(by_area(anchors), 1))
    places = np.linspace(0, len(sizes) - 1, count)
    widths, heights = (np.exp(np.interp(places, range(len(sizes)), side)) for side in sizes.T)
    return [(round(width), round(height)) for width, height in zip(widths, heights, strict=True)]
