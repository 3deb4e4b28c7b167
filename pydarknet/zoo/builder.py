"""The YOLOv3 and YOLOv4 family, as a backbone, a neck and heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydarknet.model.editing import Anchors
from pydarknet.zoo import blocks
from pydarknet.zoo.writer import Map, Writer, section_text

Levels = dict[int, Map]
"""Feature maps by stride."""


@dataclass(frozen=True)
class Design:
    anchors: Anchors
    masks: Sequence[Sequence[int]]
    """One mask per head, finest first."""
    net: Mapping[str, object]
    head: Mapping[str, object]
    head_at: Mapping[int, Mapping[str, object]] = field(default_factory=dict)
    """Head settings for one stride only."""
    classes: int = 80
    tiny: bool = False
    depths: Sequence[int] = (1, 2, 8, 8, 4)
    csp: bool = False
    spp: bool = False
    neck: str = "fpn"
    backbone_activation: str = "leaky"
    neck_activation: str = "leaky"
    cbn: bool = False
    attention: str | None = None
    dense: bool = False
    dilated: bool = False


class Builder:
    def __init__(self, design: Design) -> None:
        self.design = design
        self.cfg = Writer(design.backbone_activation, design.cbn)
        self.strides = [32 >> level for level in range(len(design.masks))]

    def text(self) -> str:
        levels = self.backbone(Map(-1, 3))
        self.cfg.activation = self.design.neck_activation
        self.neck(levels)
        return "\n".join([section_text("net", dict(self.design.net)), *self.cfg.paragraphs])

    def backbone(self, image: Map) -> Levels:
        if not self.design.tiny:
            return self.darknet53(image)
        return self.tiny_csp(image) if self.design.csp else self.tiny_plain(image)

    def darknet53(self, x: Map) -> Levels:
        levels, x = {}, self.cfg.conv(x, 32, 3)
        for stage, depth in enumerate(self.design.depths, 1):
            self.cfg.heading(f"Backbone, stride {2**stage}")
            x = self.cfg.conv(x, 2 * x.channels, 3, stride=2)
            if self.design.csp:
                x = self.csp_stage(x, depth, x.channels if stage == 1 else x.channels // 2)
            else:
                x = self.residual_units(x, depth, x.channels // 2)
            levels[2**stage] = x = self.enrich(x, 2**stage)
        return levels

    def residual_units(self, x: Map, depth: int, hidden: int) -> Map:
        for _ in range(depth):
            branch = self.cfg.conv(self.cfg.conv(x, hidden, 1), x.channels, 3)
            x = self.cfg.shortcut(self.attend(branch), x)
        return x

    def csp_stage(self, x: Map, depth: int, width: int) -> Map:
        bypass = self.cfg.conv(x, width, 1)
        deep = self.residual_units(self.cfg.conv(x, width, 1), depth, x.channels // 2)
        return self.cfg.conv(self.cfg.route(self.cfg.conv(deep, width, 1), bypass), x.channels, 1)

    def tiny_plain(self, x: Map) -> Levels:
        cfg, levels = self.cfg, {}
        x = cfg.conv(cfg.maxpool(cfg.conv(x, 16, 3)), 32, 3)
        for stride in (4, 8, 16, 32):
            cfg.heading(f"Backbone, stride {stride}")
            x = cfg.conv(cfg.maxpool(x), 16 * stride, 3)
            if stride == 32:
                x = cfg.conv(cfg.maxpool(x, stride=1), 1024, 3)
            levels[stride] = x = self.enrich(self.attend(x), stride)
        return levels

    def tiny_csp(self, x: Map) -> Levels:
        cfg, levels = self.cfg, {}
        x = cfg.conv(cfg.conv(x, 32, 3, stride=2), 64, 3, stride=2)
        for stride in (4, 8, 16):
            cfg.heading(f"Backbone, stride {stride}")
            x = cfg.conv(x, x.channels, 3)
            first = cfg.conv(cfg.route(x, groups=2, group_id=1), x.channels // 2, 3)
            second = cfg.conv(first, first.channels, 3)
            levels[stride] = cfg.conv(cfg.route(second, first), x.channels, 1)
            x = cfg.maxpool(self.enrich(self.attend(cfg.route(x, levels[stride])), stride))
        cfg.heading("Backbone, stride 32")
        levels[32] = self.enrich(self.attend(cfg.conv(x, x.channels, 3)), 32)
        return levels

    def attend(self, x: Map) -> Map:
        return blocks.ATTENTION[self.design.attention](self.cfg, x) if self.design.attention else x

    def enrich(self, x: Map, stride: int) -> Map:
        if self.design.dense and stride >= 16:
            x = blocks.dense(self.cfg, x)
        return blocks.dilated(self.cfg, x) if self.design.dilated and stride == 32 else x

    def neck(self, levels: Levels) -> None:
        """Top-down, with a head at each level (FPN) or with heads on a way back up (PAN)."""
        cfg, is_pan = self.cfg, self.design.neck == "pan"
        for stride in self.strides:
            cfg.heading(f"Neck, top-down, stride {stride}")
            x = levels[stride]
            if stride < 32:
                width = (8 if self.design.tiny else 16) * stride
                coarse = cfg.upsample(cfg.conv(levels[2 * stride], width, 1))
                x = cfg.route(cfg.conv(x, width, 1), coarse) if is_pan else cfg.route(coarse, x)
            levels[stride] = self.fuse(x, stride, spp=self.design.spp and stride == 32)
            if not is_pan or stride == self.strides[-1]:
                self.head(levels[stride], stride)
        for stride in reversed(self.strides[:-1] if is_pan else []):
            cfg.heading(f"Neck, bottom-up, stride {stride}")
            fine = cfg.conv(levels[stride // 2], levels[stride].channels, 3, stride=2)
            levels[stride] = self.fuse(cfg.route(fine, levels[stride]), stride)
            self.head(levels[stride], stride)

    def fuse(self, x: Map, stride: int, spp: bool = False) -> Map:
        cfg, width = self.cfg, 16 * stride
        if self.design.tiny:
            x = cfg.conv(x, width // 2, 1) if stride == 32 else cfg.conv(x, width, 3)
            return blocks.spp(cfg, x) if spp else x
        x = cfg.conv(cfg.conv(cfg.conv(x, width, 1), 2 * width, 3), width, 1)
        return cfg.conv(cfg.conv(blocks.spp(cfg, x) if spp else x, 2 * width, 3), width, 1)

    def head(self, x: Map, stride: int) -> None:
        if stride == 32 or not self.design.tiny:
            x = self.cfg.conv(x, 2 * x.channels, 3)
        self.predict(self.attend(x) if self.design.attention == "dam" else x, stride)

    def predict(self, x: Map, stride: int) -> None:
        design = self.design
        mask = design.masks[-1 - self.strides.index(stride)]
        activation = "logistic" if design.head.get("new_coords") else "linear"
        x = self.cfg.bare_conv(x, len(mask) * (design.classes + 5), activation)
        layout = {"mask": mask, "anchors": design.anchors, "num": len(design.anchors)}
        settings = {**design.head, **design.head_at.get(stride, {})}
        self.cfg.add("yolo", x, **layout, classes=design.classes, **settings)


class ElanBuilder(Builder):
    """YOLOv7-tiny. It takes none of the design's architecture options."""

    def elan(self, x: Map, width: int) -> Map:
        cfg = self.cfg
        maps = [cfg.conv(x, width, 1), cfg.conv(x, width, 1)]
        for _ in range(2):
            maps.append(cfg.conv(maps[-1], width, 3))
        return cfg.conv(cfg.route(*maps), 2 * width, 1)

    def backbone(self, image: Map) -> Levels:
        cfg = self.cfg
        levels = {4: self.elan(cfg.conv(cfg.conv(image, 32, 3, stride=2), 64, 3, stride=2), 32)}
        for stride in (8, 16, 32):
            levels[stride] = self.elan(cfg.maxpool(levels[stride // 2]), 8 * stride)
        return levels

    def neck(self, levels: Levels) -> None:
        cfg = self.cfg
        bypass = cfg.conv(levels[32], 256, 1)
        pooled = blocks.spp(cfg, cfg.conv(levels[32], 256, 1))
        levels[32] = cfg.conv(cfg.route(bypass, pooled), 256, 1)
        for stride in (16, 8):
            coarse = cfg.upsample(cfg.conv(levels[2 * stride], 8 * stride, 1))
            lateral = cfg.conv(levels[stride], 8 * stride, 1)
            levels[stride] = self.elan(cfg.route(lateral, coarse), 4 * stride)
        for stride in (16, 32):
            fine = cfg.conv(levels[stride // 2], 8 * stride, 3, stride=2)
            levels[stride] = self.elan(cfg.route(fine, levels[stride]), 4 * stride)
        for stride in (8, 16, 32):
            self.predict(cfg.conv(levels[stride], 16 * stride, 3), stride)
